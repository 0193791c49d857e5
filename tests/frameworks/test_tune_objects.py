"""Tune's spaces, resources and wrappers as `adapt` reads them, with no cluster."""

import functools
import pickle
import random
from argparse import Namespace

import numpy as np
import pytest
from ray import cloudpickle

import trialyard as ty
from trialyard.interop.adapt import adapt, plain_resources
from trialyard.interop.computed import ComputingSpace
from trialyard.model.settings import checked_settings
from trialyard.search.policy import make_policy

pytestmark = pytest.mark.slow


def train(config):
    pass


def configs(space, count, sampler=None):
    unset = dict.fromkeys(["options", "max_concurrent_trials", "stop", "trial_timeout"])
    given = {"name": "s", "num_samples": 1, "metric": "loss", "mode": "min", "seed": 0, "max_failures": 0}
    settings = checked_settings(unset | given | {"adaptive": False, "reuse_actors": False, "verbose": 0})
    ours = pickle.loads(cloudpickle.dumps(ComputingSpace(adapt(train, space, None).param_space)))
    search = make_policy(ours, settings, sampler, None)
    return [ours.config(search.suggest(number)) for number in range(count)]


@pytest.mark.parametrize("sampler", [None, "tpe"])
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("randint", (-1, 3)),
        ("qrandint", (1, 12, 4)),
        ("qrandint", (1, 4)),
        ("lograndint", (1, 4)),
        ("qlograndint", (2, 8, 2)),
        ("quniform", (1, 2, 0.25)),
        ("quniform", (2, 6, 2)),
        ("qloguniform", (0.5, 2, 0.5)),
        ("choice", (["a", None, 3],)),
    ],
)
def test_a_discrete_space_gives_the_values_that_it_gives_in_tune(tune, kind, arguments, sampler):
    domain = getattr(tune, kind)(*arguments)
    theirs = {domain.sample(random_state=seed) for seed in range(200)}
    ours = {config["x"] for config in configs({"x": domain}, 100, sampler)}
    assert sorted(map(repr, ours)) == sorted(map(repr, theirs))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [("uniform", (2, 5)), ("loguniform", (1, 100)), ("randn", (10, 2)), ("qrandn", (10, 2, 0.1))],
)
def test_a_continuous_space_has_the_quartiles_that_it_has_in_tune(tune, kind, arguments):
    domain = getattr(tune, kind)(*arguments)
    ours = [config["x"] for config in configs({"x": domain}, 4000)]
    theirs = domain.sample(size=4000, random_state=0)
    assert np.percentile(ours, [25, 50, 75]) == pytest.approx(np.percentile(theirs, [25, 50, 75]), rel=0.12)


def test_tunes_spaces_nest_in_grids_choices_and_lists(tune):
    space = {"a": tune.grid_search([0, tune.randint(5, 6)]), "b": [ty.choice([{"c": tune.choice([7])}])]}
    assert configs(space, 2) == [{"a": 0, "b": [{"c": 7}]}, {"a": 5, "b": [{"c": 7}]}]


@pytest.mark.parametrize("sampler", [None, "tpe"])
def test_sample_from_reads_other_parameters_in_any_order_and_follows_the_seed(tune, sampler):
    space = {
        "sum": tune.sample_from(lambda config: config["model"]["twice"] + config.get("noise")),
        "model": {"twice": tune.sample_from(lambda spec: spec.config.x * 2)},
        "noise": tune.sample_from(lambda: np.random.rand() + random.random()),
        "x": tune.uniform(0, 1),
    }
    state, drawn = random.getstate(), configs(space, 5, sampler)
    assert all(each["sum"] == 2 * each["x"] + each["noise"] for each in drawn)
    assert len({each["noise"] for each in drawn}) == 5
    assert drawn == configs(space, 5, sampler)
    assert sampler or random.getstate() == state


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda config: config["a"], "of a, b need each other"),
        (lambda config: config["typo"], "function of b failed: KeyError.'typo'"),
        (lambda config: {"grid_search": [1]}, "A grid cannot come from sample_from"),
    ],
)
def test_a_sample_from_that_cannot_be_computed_is_named(tune, function, message):
    with pytest.raises(ty.InvalidRequestError, match=message):
        configs({"a": tune.sample_from(lambda config: config["b"]), "b": tune.sample_from(function)}, 1)


def test_tunes_spaces_are_drawn_inside_objects_and_refused_where_they_cannot_be(tune):
    space = {
        "args": Namespace(n=tune.choice([3]), twice=tune.sample_from(lambda spec: spec.config.args.n * 2))
    }
    assert configs(space, 1) == [{"args": Namespace(n=3, twice=6)}]
    with pytest.raises(ty.InvalidRequestError, match="at rates/0 cannot be drawn"):
        configs({"rates": np.array([tune.uniform(0, 1)])}, 1)


@pytest.mark.parametrize("sampler", [None, "tpe"])
def test_the_spaces_that_sample_from_returns_are_drawn(tune, sampler):
    space = {
        "n": 2,
        "ours": tune.sample_from(lambda config: ty.randint(config["n"], 3)),
        "nested": tune.sample_from(
            lambda: {"a": [tune.randint(4, 5)], "b": tune.sample_from(lambda c: c["n"])}
        ),
        "chosen": tune.sample_from(lambda: tune.choice([tune.randint(6, 7)])),
    }
    assert configs(space, 1, sampler) == [{"n": 2, "ours": 2, "nested": {"a": [4], "b": 2}, "chosen": 6}]


def test_declared_resources_keep_tunes_meaning_and_the_argument_beats_them(tune):
    class Sized(tune.Trainable):
        @classmethod
        def default_resource_request(cls, config):
            return tune.PlacementGroupFactory([{"CPU": config["n"]}])

    factory = tune.PlacementGroupFactory([{"CPU": 1}, {"GPU": 1}], strategy="SPREAD")
    assert plain_resources(factory) == ty.Bundles([{"CPU": 1}, {"GPU": 1}], "SPREAD")
    headless = plain_resources(tune.PlacementGroupFactory([{}, {"CPU": 2}]))
    assert [bundle.get("CPU") for bundle in headless.bundles] == [None, 2]
    assert adapt(Sized, {}, None).resources({"n": 3}).bundles == [{"CPU": 3}]
    declared = tune.with_resources(Sized, {"gpu": 1, "a100": 1})
    assert adapt(declared, {}, None).resources.bundles == [{"GPU": 1, "a100": 1}]
    assert adapt(declared, {}, {"cpu": 2}).resources == {"cpu": 2}


def test_only_a_function_that_names_tune_gets_tunes_working_folder(tune):
    def helper():
        tune.report({})

    def importing(config):
        from ray.tune import report  # noqa: F401

    def is_moved(function):
        return hasattr(adapt(function, {}, None).trainable.function, "own_folder")

    assert all(
        map(is_moved, [lambda config: helper(), importing, functools.partial(lambda a, b: tune.report(b), 1)])
    )
    assert not any(map(is_moved, [train, lambda config: ty.report(config)]))


def test_what_is_not_supported_is_refused_by_name_with_the_alternative(tune, tmp_path):
    from ray.tune import schedulers, search

    pbt = schedulers.PopulationBasedTraining(hyperparam_mutations={"lr": [1]})
    by, nested = {"metric": "m", "mode": "max"}, {"x": ty.choice([{"y": ty.uniform(0, 1)}])}
    refusals = [
        ({"early_stopping": schedulers.ASHAScheduler()} | by, "AsyncHyperBandScheduler .* as scheduler"),
        ({"search": schedulers.MedianStoppingRule()} | by, "MedianStoppingRule .* as scheduler"),
        ({"scheduler": "asha"}, "scheduler must be .* go in early_stopping"),
        ({"scheduler": schedulers.ASHAScheduler()}, "AsyncHyperBandScheduler needs metric and mode"),
        ({"scheduler": schedulers.ASHAScheduler(metric="other")} | by, "goes by 'other'"),
        ({"scheduler": schedulers.ResourceChangingScheduler()}, "ResourceChangingScheduler .* range"),
        ({"scheduler": pbt, "search": "tpe"} | by, "PopulationBasedTraining changes the configs"),
        ({"search": search.BasicVariantGenerator(constant_grid_search=True)}, "constant_grid_search"),
        ({"search": search.BasicVariantGenerator(random_state=1), "seed": 1}, "seed is given .* too"),
        ({"search": search.Searcher(), "param_space": {"x": ty.uniform(0, 1)}}, "space of its own"),
        ({"search": search.Searcher(), "param_space": nested}, "cannot search x, a choice with further"),
        ({"stop": tune.stopper.MaximumIterationStopper(1)}, "MaximumIterationStopper.* early_stopping"),
        ({"resources": tune.PlacementGroupFactory([{"CPU": 1}], name="x")}, "beyond bundles .* ty.Bundles"),
        ({"trainable": tune.Tuner.__new__(tune.Tuner)}, "Tuner .* ty.patch_tune.* pass its trainable"),
        ({"trainable": tune.with_parameters(lambda config, a, b: 0, a=1)}, "missing .* 'b'"),
        ({"trainable": "nothing"}, "'nothing' is not the name of an RLlib algorithm"),
    ]
    for arguments, message in refusals:
        with pytest.raises(ty.InvalidRequestError, match=message):
            ty.run(**{"trainable": train, "storage_path": tmp_path} | arguments)
