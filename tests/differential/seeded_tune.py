"""Seeded Tune experiments that run one trial at a time. What became of each is written to NAME.json.

Its arguments are the folder for that, and the resources of a trial.
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

import numpy
from ray import tune
from ray.tune.schedulers import (
    ASHAScheduler,
    HyperBandScheduler,
    MedianStoppingRule,
    PopulationBasedTraining,
)
from ray.tune.search import ConcurrencyLimiter
from ray.tune.search.optuna import OptunaSearch
from ray.tune.stopper import TrialPlateauStopper

OUT = Path(sys.argv[1]).absolute()
VARYING = {"date", "timestamp", "pid", "hostname", "node_ip", "trial_id", "time_total_s"}
VARYING |= {"time_this_iter_s", "time_since_restore"}


def function(config):
    step, total = 0, 0.0
    if checkpoint := tune.get_checkpoint():
        step, total = json.loads(Path(checkpoint.path, "state.json").read_text())
    while step < config["steps"]:
        step, total = step + 1, total + config["rate"]
        if step == config.get("fails_at") and (not checkpoint or config["rate"] > 1):
            raise KeyError("on purpose")
        metrics = {"score": min(total, 2.5), "inner": {"step": numpy.int64(step)}}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state.json").write_text(json.dumps([step, total]))
            saves = step % config["saves_every"] == 0
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder) if saves else None)
    return {"score": total, "inner": {"step": -1}}


class Stepper(tune.Trainable):
    def setup(self, config):
        self.total = 0.0

    def step(self):
        self.total += self.config["rate"]
        return {"score": self.total, "wave": self.iteration % 3, "timesteps_this_iter": 10}

    def save_checkpoint(self, folder):
        return {"total": self.total}

    def load_checkpoint(self, state):
        self.total = state["total"]

    def reset_config(self, config):
        self.total = 0.0
        return True


class Journal(tune.Callback):
    def __init__(self):
        self.calls, self.order = [], []

    def __getattribute__(self, name):
        if not name.startswith(("on_trial_", "on_checkpoint", "on_experiment_end", "setup")):
            return super().__getattribute__(name)

        def note(trial=None, result=None, **_):
            if trial and trial not in self.order:
                self.order.append(trial)
            about = trial and [self.order.index(trial), trial.status]
            self.calls.append([name, about, result and result["training_iteration"]])
            if result and result.get("wave") == 1:
                result["should_checkpoint"] = True

        return note

    def __reduce__(self):
        return Journal, ()


def experiments():
    rates = tune.grid_search([0.9, 0.2, 0.5])
    by = {"metric": "score", "mode": "max"}
    yield (
        "asha",
        function,
        {"rate": tune.uniform(0, 1), "steps": 5, "saves_every": 1, "kind": tune.choice([len, abs])},
        by
        | {"scheduler": ASHAScheduler(max_t=8, reduction_factor=2), "num_samples": 5, "reuse_actors": True},
        {
            "checkpoint_config": tune.CheckpointConfig(num_to_keep=2),
            "stop": TrialPlateauStopper("score", 1e-9, 2),
        },
    )
    yield (
        "hyperband",
        Stepper,
        {"rate": rates},
        by | {"scheduler": HyperBandScheduler(max_t=4, reduction_factor=2)},
        {"checkpoint_config": tune.CheckpointConfig(2, "wave", "min", checkpoint_frequency=3)},
    )
    median = MedianStoppingRule("training_iteration", grace_period=3, min_samples_required=1)
    yield (
        "median",
        function,
        {"rate": tune.grid_search([0.5, 0.2]), "steps": 5, "saves_every": 2},
        by | {"scheduler": median},
        {},
    )
    mutations = {"rate": tune.uniform(0, 1), "added": [1, 2, 3]}
    yield (
        "pbt",
        Stepper,
        {"rate": tune.grid_search([0.9, 0.2])},
        by | {"scheduler": PopulationBasedTraining("training_iteration", None, None, 2, 0, mutations)},
        {"stop": {"training_iteration": 5}},
    )
    yield (
        "optuna",
        function,
        {"rate": tune.uniform(0, 1), "steps": 2, "saves_every": 9},
        by
        | {"search_alg": ConcurrencyLimiter(OptunaSearch(seed=1), 1), "num_samples": 3, "reuse_actors": True},
        {"stop": lambda trial, result: result["score"] > 1},
    )
    yield (
        "failures",
        function,
        {"rate": tune.grid_search([0.5, 2]), "steps": 3, "saves_every": 1, "fails_at": 3},
        {},
        {"failure_config": tune.FailureConfig(max_failures=1)},
    )


def described(result):
    lines = Path(result.path, "result.json").read_text().splitlines()
    return {
        "config": repr(result.config),
        "last": repr(sorted((k, v) for k, v in result.metrics.items() if k not in VARYING)),
        "keys": sorted(result.metrics),
        "history": [{k: v for k, v in json.loads(line).items() if k not in VARYING} for line in lines],
        "files": sorted({name.partition(".out.")[0] for name in os.listdir(result.path)}),
        "latest": result.checkpoint
        and [Path(result.checkpoint.path).name, os.listdir(result.checkpoint.path)],
        "kept": [[Path(each.path).name, its["training_iteration"]] for each, its in result.best_checkpoints],
        "error": result.error and [type(result.error).__name__, isinstance(result.error, KeyError)],
    }


for name, trainable, space, tuning, running in experiments():
    random.seed(1)
    numpy.random.seed(1)
    journal = Journal()
    results = tune.Tuner(
        tune.with_resources(trainable, json.loads(sys.argv[2])),
        param_space=space,
        tune_config=tune.TuneConfig(**tuning),
        run_config=tune.RunConfig(name, str(OUT), callbacks=[journal], verbose=0, **running),
    ).fit()
    trials = sorted(results, key=lambda each: [trial.path for trial in journal.order].index(each.path))
    found = {"calls": journal.calls, "trials": [described(each) for each in trials]}
    (OUT / f"{name}.json").write_text(json.dumps(found, indent=1))
