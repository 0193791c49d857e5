"""Trains a linear model on four one-GPU learners that no single node could hold.

Averaging their gradients must give the weights that one process gets from all the data.
"""

import itertools
import tempfile

import numpy as np
import ray
from harness import is_smoke_test, publish, require, require_completed

import trialyard as ty

LEARNERS, FEATURES, ROWS = 4, 16, 512


def shard(rank):
    inputs = np.random.default_rng(rank).normal(size=(ROWS, FEATURES))
    return inputs, inputs @ np.arange(FEATURES)


def gradient(inputs, targets, weights):
    return 2 * inputs.T @ (inputs @ weights - targets) / len(targets)


class Learner:
    def __init__(self):
        self.data = shard(ty.get_context().rank)

    def gradient(self, weights):
        return gradient(*self.data, weights)

    def place(self):
        return ty.get_context().node_name, [str(device) for device in ray.get_gpu_ids()]


def train(config):
    learners, weights = ty.start_learners(Learner), np.zeros(FEATURES)
    for _ in range(config["steps"]):
        weights = weights - config["rate"] * np.mean(
            ray.get([learner.gradient.remote(weights) for learner in learners]), axis=0
        )
    return {"weights": weights, "places": ray.get([learner.place.remote() for learner in learners])}


def train_alone(config):
    inputs, targets = map(np.concatenate, zip(*map(shard, range(LEARNERS)), strict=True))
    weights = np.zeros(FEATURES)
    for _ in range(config["steps"]):
        weights -= config["rate"] * gradient(inputs, targets, weights)
    return weights


def main():
    rates, steps = ([0.05], 20) if is_smoke_test(__doc__) else ([0.001, 0.003, 0.01, 0.05], 300)
    with tempfile.TemporaryDirectory() as storage:
        results = ty.run(
            train,
            param_space={"rate": ty.grid_search(rates), "steps": steps},
            resources=ty.Learners(num_learners=LEARNERS, gpus_per_learner=1),
            storage_path=storage,
        )
        require_completed(results)
        differences = []
        for trial in results.trials:
            places = trial.metrics["places"]
            stretches = [node for node, _ in itertools.groupby(node for node, _ in places)]
            require(len(stretches) == len(set(stretches)) == 2, f"not two stretches of ranks: {places}")
            require(len({(node, *gpus) for node, gpus in places}) == LEARNERS, f"a GPU is shared: {places}")
            differences.append(float(np.abs(trial.metrics["weights"] - train_alone(trial.config)).max()))
    publish({"trials": len(differences), "learners": LEARNERS, "largest_weight_difference": max(differences)})
    require(max(differences) < 1e-9, "the learners' weights differ from those of one process")


if __name__ == "__main__":
    main()
