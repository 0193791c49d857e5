"""Trains RLlib's PPO on CartPole to a mean return of 100, with two learners that no single node could
hold.
"""

import os
import tempfile

from harness import is_smoke_test, publish, require
from ray.rllib.algorithms.ppo import PPOConfig

import trialyard as ty

RETURN = "env_runners/episode_return_mean"


def note_learners_nodes(algorithm, result, **_):
    answers = algorithm.learner_group.foreach_learner(lambda _: os.environ["TRIALYARD_NODE_NAME"])
    result["learner_nodes"] = [answer.get() for answer in answers]


def main():
    target = 30 if is_smoke_test(__doc__) else 100
    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
        .learners(num_learners=2, num_cpus_per_learner=2)
        .training(lr=1e-3, train_batch_size_per_learner=1000, num_epochs=6, vf_loss_coeff=0.01)
        .rl_module(model_config={"fcnet_hiddens": [32, 32]})
        .callbacks(on_train_result=note_learners_nodes)
        .debugging(seed=0)
    )
    with tempfile.TemporaryDirectory() as storage:
        (trial,) = ty.run(
            config, stop={RETURN: target, "training_iteration": 50}, storage_path=storage
        ).trials
    require(trial.status == "stopped", f"the trial is {trial.status}: {trial.error}")
    reached = trial.metrics["env_runners"]["episode_return_mean"]
    publish(
        {"mean_return": reached, "iterations": len(trial.history), "seconds": trial.metrics["time_total_s"]}
    )
    require(len(set(trial.metrics["learner_nodes"])) == 2, "the learners share a node")
    require(reached >= target, f"the mean return is below {target}")


if __name__ == "__main__":
    main()
