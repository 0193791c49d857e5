"""Tunes a support vector machine on scikit-learn's digits, over three nodes on this machine.

Only the two workers have the custom resource `solver`, so the trials run there.
"""

from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.svm import SVC

import trialyard as ty

images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(images, labels, stratify=labels, random_state=0)


def train(config):
    accuracy = cross_val_score(SVC(**config), x_train, y_train, cv=3).mean()
    return {"accuracy": accuracy, "node": ty.get_context().node_name}


if __name__ == "__main__":
    workers = [{"name": name, "num_cpus": 1, "resources": {"solver": 1}} for name in ("left", "right")]
    with ty.LocalCluster([{"name": "head", "num_cpus": 1}, *workers]):
        results = ty.run(
            train,
            param_space={"C": ty.loguniform(0.1, 100), "gamma": ty.loguniform(1e-5, 1e-2)},
            num_samples=24,
            metric="accuracy",
            mode="max",
            resources={"cpu": 1, "solver": 1},
            seed=0,
        )
    best = results.best.config
    print("Trials ran on:", ", ".join(sorted({trial.metrics["node"] for trial in results.trials})))
    print("Best configuration:", best)
    print(f"Held-out accuracy: {SVC(**best).fit(x_train, y_train).score(x_test, y_test):.4f}")
