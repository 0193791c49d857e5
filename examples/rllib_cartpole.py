"""Trains RLlib's PPO on CartPole, with two learners on two nodes of this machine. Needs ray[rllib]
and torch.
"""

from ray.rllib.algorithms.ppo import PPOConfig

import trialyard as ty

RETURN = "env_runners/episode_return_mean"

config = (
    PPOConfig()
    .environment("CartPole-v1")
    .env_runners(num_env_runners=0)
    .learners(num_learners=2)
    .training(lr=ty.loguniform(3e-4, 1e-3), train_batch_size_per_learner=500, num_epochs=4)
)

if __name__ == "__main__":
    with ty.LocalCluster([{"name": "left", "num_cpus": 2}, {"name": "right", "num_cpus": 1}]):
        results = ty.run(config, metric=RETURN, mode="max", stop={"training_iteration": 3}, adaptive=True)
    print("Mean return:", results.best.metrics["env_runners"]["episode_return_mean"])
    print("Checkpoint:", results.best.checkpoint)
