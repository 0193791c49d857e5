"""Tunes a small network on scikit-learn's digits with TPE, and stops poor trials early with ASHA."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import trialyard as ty

EPOCHS, SAMPLES = 30, 24

images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(images / 16, labels, stratify=labels, random_state=0)


def train(config):
    model = MLPClassifier((config["width"],), learning_rate_init=config["lr"], batch_size=64, random_state=0)
    for _ in range(EPOCHS):
        model.partial_fit(x_train, y_train, classes=range(10))
        ty.report({"accuracy": model.score(x_test, y_test)})


if __name__ == "__main__":
    results = ty.run(
        train,
        param_space={"lr": ty.loguniform(1e-5, 1e-1), "width": ty.choice([16, 64, 128])},
        num_samples=SAMPLES,
        metric="accuracy",
        mode="max",
        search="tpe",
        early_stopping="asha",
        max_concurrent_trials=1,  # Each draw then knows all earlier results, and the seed fixes the sweep.
        seed=0,
    )
    print("Best configuration:", results.best.config)
    print(f"Accuracy: {results.best.metrics['accuracy']:.4f}")
    print(f"Epochs: {sum(len(trial.history) for trial in results.trials)} of {EPOCHS * SAMPLES}")
