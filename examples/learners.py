"""Learns a policy for a contextual bandit, with env runners on a CPU node and learners on a GPU node.

The GPUs here are only declared, so this runs on any machine. Each learner holds a copy of the weights and
computes the policy gradient of its share of the episodes; the trial's main process averages them.
"""

import numpy as np
import ray

import trialyard as ty

FEATURES, ACTIONS = 4, 3
BEST_WEIGHTS = np.random.default_rng(0).normal(size=(FEATURES, ACTIONS))


def policy(weights, states):
    odds = np.exp(states @ weights)
    return odds / odds.sum(axis=1, keepdims=True)


class Placed:
    def node(self):
        return ty.get_context().node_name


class EnvRunner(Placed):
    def __init__(self):
        self.random = np.random.default_rng(ty.get_context().rank)

    def sample(self, weights):
        states = self.random.normal(size=(512, FEATURES))
        actions = (policy(weights, states).cumsum(axis=1) < self.random.random((512, 1))).sum(axis=1)
        return states, actions, (actions == (states @ BEST_WEIGHTS).argmax(axis=1)).astype(float)


class Learner(Placed):
    def gradient(self, weights, episodes):
        states, actions, rewards = episodes
        surprise = np.eye(ACTIONS)[actions] - policy(weights, states)
        return states.T @ (surprise * (rewards - rewards.mean())[:, None]) / len(states)


def train(config):
    runners, learners = ty.start_env_runners(EnvRunner), ty.start_learners(Learner)
    places = {
        "env_runners": ray.get([each.node.remote() for each in runners]),
        "learners": ray.get([each.node.remote() for each in learners]),
    }
    weights = np.zeros((FEATURES, ACTIONS))
    for _ in range(100):
        batches = [runner.sample.remote(weights) for runner in runners]
        gradients = [
            each.gradient.remote(weights, batch) for each, batch in zip(learners, batches, strict=True)
        ]
        weights = weights + config["lr"] * np.mean(ray.get(gradients), axis=0)
        ty.report({"reward": np.mean([rewards for _, _, rewards in ray.get(batches)]), **places})


def tune():
    return ty.run(
        train,
        param_space={"lr": ty.grid_search([0.1, 5])},
        metric="reward",
        mode="max",
        resources=ty.Learners(
            num_learners=2, gpus_per_learner=1, num_env_runners=2, main_cpus=0.5, cpus_per_env_runner=0.5
        ),
    )


if __name__ == "__main__":
    with ty.LocalCluster([{"name": "cpu", "num_cpus": 2}, {"name": "gpu", "num_cpus": 0, "num_gpus": 2}]):
        print(tune().best.metrics)
