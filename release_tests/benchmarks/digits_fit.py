"""A trial of about 0.2 s. It has a module of its own so that the empty trials do not import scikit-learn."""

from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier


def fit(config):
    images, labels = load_digits(return_X_y=True)
    model = RandomForestClassifier(60, random_state=0).fit(images[:1400], labels[:1400])
    return {"accuracy": model.score(images[1400:], labels[1400:])}
