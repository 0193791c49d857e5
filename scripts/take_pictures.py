"""Takes the manual's pictures of the dashboard, from real sweeps on a local cluster whose GPUs are declared.

    scripts/environment test && PYTHONPATH=tests .venv/bin/python scripts/take_pictures.py docs

It needs Chromium, and about two minutes.
"""

import os
import pickle
import sys
import tempfile
import time
from pathlib import Path

import trialyard as ty
from support.browser import chromium, click, complaints, emulate, shows, sign_in
from support.cluster import cli, status, wait_until

NODES = [
    {"name": "head", "num_cpus": 2, "resources": {"license": 2}},
    {"name": "gpu-1", "num_cpus": 4, "num_gpus": 2},
    {"name": "gpu-2", "num_cpus": 4, "num_gpus": 2},
]
QUEUES = {"research": {"guarantee": {"GPU": 2}}, "product": {"guarantee": {"GPU": 2}}}
SPACE = {
    "lr": ty.loguniform(1e-4, 1.0),
    "layers": ty.choice([(16,), (64,), (64, 32)]),
    "activation": ty.choice(["relu", "tanh", "logistic"]),
    "momentum": ty.uniform(0.5, 1.05),  # Above 1 is a mistake, so some trials fail.
    "epochs": 20,
    "pause": 0,
}


def train(config):
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier

    pixels, labels = load_digits(return_X_y=True)
    model = MLPClassifier(
        config["layers"],
        config["activation"],
        solver="sgd",
        learning_rate_init=config["lr"],
        momentum=config["momentum"],
        random_state=0,
    )
    saved = ty.get_checkpoint()
    done, model = pickle.loads((saved / "model").read_bytes()) if saved else (0, model)
    for epoch in range(done + 1, config["epochs"] + 1):
        model.partial_fit(pixels[:1400] / 16, labels[:1400], classes=range(10))
        metrics = {"accuracy": model.score(pixels[1400:] / 16, labels[1400:]), "loss": model.loss_}
        print(f"epoch {epoch}: loss {model.loss_:.4f}, accuracy {metrics['accuracy']:.4f}")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model").write_bytes(pickle.dumps((epoch, model)))
            ty.report(metrics, checkpoint=folder)
        time.sleep(config["pause"])


def submit(name, samples, resources, changes, **options):
    settings = {"metric": "accuracy", "mode": "max", "adaptive": True, "seed": 1, "options": options}
    return ty.submit(
        train, name=name, num_samples=samples, param_space=SPACE | changes, resources=resources, **settings
    )


def take(browser, file, height):
    emulate(browser, height=height)
    time.sleep(3)  # Charts are drawn once they are in view.
    browser.save_screenshot(file)
    if found := complaints(browser):
        sys.exit(f"The page has errors: {found}")


def main(target):
    with ty.LocalCluster(NODES, QUEUES) as cluster, chromium() as browser:
        search = submit("digits-search", 48, {"cpu": 1, "gpu": 1}, {}, queue="research")
        search.wait()
        slow = {"momentum": 0.9, "lr": ty.loguniform(0.003, 0.1), "epochs": 30, "pause": 0.5}
        long = submit("digits-long", 8, {"cpu": 1, "gpu": 1, "memory": "512MiB"}, slow, queue="research")
        wait_until(lambda: sum(len(each.history) > 8 for each in long.results()) == 4, "its trials")
        urgent = submit("digits-urgent", 2, {"cpu": 2, "gpu": 1}, slow | {"epochs": 20}, queue="product")
        licensed = submit("digits-licensed", 3, {"cpu": 1, "license": 1}, slow)
        wait_until(lambda: sum(len(each.history) > 3 for each in urgent.results()) == 2, "the preemption")

        browser.get(status(cluster.env)["dashboard_url"])
        sign_in(browser, cluster.env["TRIALYARD_TOKEN"])
        take(browser, target / "dashboard.png", 1060)
        preempted = browser.find_element("css selector", "#interruptions a").get_attribute("href")
        click(browser, "#jobs a", "digits-search")
        shows(browser, "#best", "Best trial")
        take(browser, target / "job.png", 1420)
        browser.get(preempted)
        shows(browser, ".attempt", "2. ")
        take(browser, target / "trial.png", 1220)
        for job in (long, urgent, licensed):
            cli(cluster.env, "cancel", job.id)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as home:
        os.environ["TRIALYARD_HOME"] = home
        os.chdir(home)
        main(folder)
