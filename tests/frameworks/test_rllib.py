"""RLlib's algorithms under `ty.run`. What needs no cluster is in test_rllib_requests.py."""

import json
import os
import re
import threading

import pytest
import ray

import trialyard as ty
from support.urgent import history, urgent_work

pytestmark = pytest.mark.slow


def test_the_example_trains_and_leaves_a_checkpoint(example):
    output = example("rllib_cartpole.py", {})
    assert float(re.search(r"^Mean return: (\S+)", output, re.M)[1]) > 0
    assert os.path.isdir(re.search(r"^Checkpoint: (.+)", output, re.M)[1] + "/learner_group")


def test_ppo_with_two_learners_on_two_nodes_is_preempted_and_carries_on(cluster, tune, tmp_path):
    import gymnasium
    from ray.rllib.algorithms.ppo import PPOConfig

    def whereabouts(_=None):
        return [os.environ["TRIALYARD_NODE_NAME"], ray.util.get_current_placement_group().id.hex()]

    def weight_sum(algorithm):
        (answer, _) = algorithm.learner_group.foreach_learner(
            lambda learner: sum(each.sum().item() for each in learner.module["default_policy"].parameters())
        )
        return answer.get()

    def on_loaded(algorithm, **_):
        (tmp_path / "loaded").write_text(json.dumps([algorithm.iteration, weight_sum(algorithm)]))

    def on_result(algorithm, result, **_):
        result["main"], result["weights"] = whereabouts(), weight_sum(algorithm)
        result["learner_places"] = [
            each.get() for each in algorithm.learner_group.foreach_learner(whereabouts)
        ]
        result["runner_places"] = algorithm.env_runner_group.foreach_env_runner(
            whereabouts, local_env_runner=False
        )
        result["is_resumed"] = (tmp_path / "loaded").exists()

    tune.register_env("pole", lambda _: gymnasium.make("CartPole-v1"))
    config = (
        PPOConfig()
        .environment("pole")
        .env_runners(num_env_runners=1, num_cpus_per_env_runner=0.5)
        .resources(num_cpus_for_main_process=0.5)
        .learners(num_learners=2, num_cpus_per_learner=1.5)
        .training(lr=tune.loguniform(1e-4, 1e-3), train_batch_size_per_learner=128, num_epochs=1)
        .callbacks(on_train_result=on_result, on_checkpoint_loaded=on_loaded)
    )
    with urgent_work(ty.Resources(), lambda: len(history(tmp_path / "ppo")) > 1):
        options = {"grace_period": 120}
        results = ty.run(
            config, adaptive=True, stop={"is_resumed": 1}, options=options, name="ppo", storage_path="."
        )
    (trial,) = results.trials
    assert (trial.status, trial.preemptions, trial.failures) == ("stopped", 1, 0), trial.error
    assert 1e-4 <= trial.config["lr"] <= 1e-3
    before, after = trial.history[-2:]
    assert json.loads((tmp_path / "loaded").read_text()) == [before["training_iteration"], before["weights"]]
    assert after["num_env_steps_sampled_lifetime"] == before["num_env_steps_sampled_lifetime"] + 256
    for report in (before, after):
        assert sorted(node for node, _ in report["learner_places"]) == ["head", "worker"]
        groups = [group for _, group in report["learner_places"] + report["runner_places"]]
        assert groups == [report["main"][1]] * 3


def test_an_algorithm_with_no_remote_actors_leaves_a_checkpoint_that_rllib_loads(cluster):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module import RLModule

    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    space = {"train_batch_size_per_learner": 128, "num_epochs": 1, "model_config": {"fcnet_hiddens": [7]}}
    (trial,) = ty.run(config, param_space=space, stop={"num_env_steps_sampled_lifetime": 256}).trials
    assert (trial.status, len(trial.history)) == ("stopped", 2), trial.error
    module = RLModule.from_checkpoint(trial.checkpoint / "learner_group/learner/rl_module/default_policy")
    assert module.model_config["fcnet_hiddens"] == [7]


def test_a_range_of_learners_shrinks_and_keeps_its_progress(cluster, tmp_path):
    from ray.rllib.algorithms.ppo import PPOConfig

    def on_result(algorithm, result, **_):
        result["is_alone"] = len(algorithm.learner_group) == 1

    config = PPOConfig().environment("CartPole-v1").training(train_batch_size_per_learner=128, num_epochs=1)
    east, ended = {"zone": "east"}, threading.Event()
    with urgent_work(
        ty.Resources(cpu=0.5, label_selector=east), lambda: history(tmp_path / "ppo"), ended.is_set
    ):
        results = ty.run(
            config.callbacks(on_train_result=on_result),
            resources=ty.Learners((1, 2), cpus_per_learner=0.5, label_selector=east),
            adaptive=True,
            stop={"is_alone": 1},
            options={"grace_period": 120},
            name="ppo",
            storage_path=tmp_path,
        )
        ended.set()
    (trial,) = results.trials
    assert (trial.status, trial.preemptions, trial.failures) == ("stopped", 1, 0), trial.error
    before, after = (report["num_env_steps_sampled_lifetime"] for report in trial.history[-2:])
    assert after == before + 128
