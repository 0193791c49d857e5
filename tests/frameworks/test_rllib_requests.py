"""An RLlib config's bundles and search spaces as `adapt` reads them, with no cluster."""

import pytest

import trialyard as ty
from trialyard.interop.adapt import adapt
from trialyard.interop.computed import ComputingSpace
from trialyard.model.resources import layout_of

pytestmark = pytest.mark.slow


@pytest.fixture
def ppo():
    from ray.rllib.algorithms.ppo import PPOConfig

    return PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=1)


def grid_of(adapted):
    space = ComputingSpace(adapted.param_space)
    return [space.config(space.grid_values(number)) for number in range(space.grid_size)]


def test_the_bundles_are_rllibs_own_in_its_order_with_the_learners_as_a_gang(ppo):
    ppo.learners(num_learners=2, num_gpus_per_learner=1).evaluation(
        evaluation_num_env_runners=1, evaluation_interval=1
    )
    resources = adapt(ppo.training(lr=ty.loguniform(1e-4, 1e-2)), None, None).resources
    assert resources.bundles == [{"CPU": 1}] * 3 + [{"GPU": 1}] * 2
    assert layout_of(resources).request.gang == 2


def test_tunes_ways_of_naming_an_algorithm_give_the_same(ppo):
    for trainable in ("PPO", ppo.algo_class):
        adapted = adapt(trainable, ppo, None)
        assert (adapted.origin, adapted.resources.bundles) == (ppo.algo_class, [{"CPU": 1}] * 2)


def test_a_search_over_the_layout_gives_each_trial_its_own_bundles(ppo, tune):
    adapted = adapt(ppo.env_runners(num_env_runners=tune.grid_search([0, 2])), None, None)
    assert [len(adapted.resources(config).bundles) for config in grid_of(adapted)] == [1, 3]


def test_spaces_are_found_in_the_model_config_and_param_space_is_laid_over_the_rest(ppo, tune):
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    ppo.rl_module(model_config=DefaultModelConfig(fcnet_hiddens=tune.grid_search([[8], [16]])))
    over = {"env_config": {"b": 2}, "train_batch_size_per_learner": 256, "lambda_": 0.5}
    configs = grid_of(adapt(ppo.environment(env_config={"a": 1}), over, None))
    built = [type(ppo)().update_from_dict(config) for config in configs]
    assert [each.model_config["fcnet_hiddens"] for each in built] == [[8], [16]]
    for each in built:
        assert (each.env_config, each.train_batch_size_per_learner, each.lambda_) == (
            {"a": 1, "b": 2},
            256,
            0.5,
        )


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"gpus_per_learner": 1, "custom_resources_per_learner": {"a100": 1}},
        {"num_learners": (1, 3), "cpus_per_learner": 2, "label_selector": {"zone": "east"}},
        {
            "num_learners": 2,
            "gpus_per_learner": 0.5,
            "num_env_runners": 2,
            "main_cpus": 0.5,
            "colocate": True,
        },
    ],
)
def test_learners_as_resources_sets_the_configs_layout(ppo, arguments):
    learners = ty.Learners(**arguments)
    assert layout_of(adapt(ppo, None, learners).resources).request == layout_of(learners).request


def test_mistakes_are_refused_before_any_trial(ppo):
    for param_space, resources, message in [
        ({"gama": 0.9}, None, "'gama', which PPOConfig lacks. Did you mean 'gamma'"),
        (None, {"cpu": 2}, "RLlib asks for its own bundles"),
        ({"minibatch_size": 10**6}, None, "RLlib refuses this config: .*minibatch_size"),
    ]:
        with pytest.raises(ty.InvalidRequestError, match=message):
            adapt(ppo, param_space, resources)
