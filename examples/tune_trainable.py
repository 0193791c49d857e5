"""One trainable, written for Ray Tune, run by Tune's `Tuner` and then by `ty.run`. Needs ray[tune]."""

import json
import tempfile
from pathlib import Path

from ray import tune

import trialyard as ty


def descend(config, target):
    step, x = 0, 0.0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            step, x = json.loads(Path(folder, "state.json").read_text())
    while step < 5:
        step, x = step + 1, x - config["lr"] * 2 * (x - target)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state.json").write_text(json.dumps([step, x]))
            tune.report({"loss": (x - target) ** 2}, checkpoint=tune.Checkpoint.from_directory(folder))


def summary(config, metrics):
    return config["lr"], metrics["training_iteration"], metrics["loss"]


if __name__ == "__main__":
    ty.init()  # Tune then uses the same cluster.
    trainable = tune.with_resources(tune.with_parameters(descend, target=3.0), {"cpu": 1})
    space = {"lr": tune.grid_search([0.01, 0.1, 0.3])}
    with tempfile.TemporaryDirectory() as storage:
        settings = tune.RunConfig(storage_path=storage, verbose=0)
        theirs = tune.Tuner(trainable, param_space=space, run_config=settings).fit()
        ours = ty.run(trainable, param_space=space, storage_path=storage)
        print("Tuner: ", sorted(summary(result.config, result.metrics) for result in theirs))
        print("ty.run:", sorted(summary(trial.config, trial.metrics) for trial in ours.trials))
