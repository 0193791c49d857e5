"""`points_to_evaluate`: which trials they make, and what a sampler learns from them."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pytest

import trialyard as ty
from support.driving import Driven, settings_of
from trialyard.interop.computed import Computed, ComputingSpace
from trialyard.model.points import with_points
from trialyard.search.policy import make_policy
from trialyard.userfiles.job_file import load_job
from trialyard.userfiles.spelling import argument_text


@dataclass(frozen=True)
class Model:
    depth: object
    width: int = 8


def configs(given, points, num_samples=1, search=None):
    space = with_points(ComputingSpace(given), points)
    policy = make_policy(space, settings_of(), search, None)
    return [space.config(policy.suggest(number)) for number in range(space.trial_count(num_samples))]


@pytest.mark.parametrize("search", [None, "tpe"])
def test_each_point_is_one_sample_and_covers_the_grids_that_it_leaves_as_in_tunes_own_example(search):
    space = {"a": ty.grid_search([1, 2]), "b": ty.randint(0, 2)}
    points = [{"a": 2, "b": 2}, {"a": 1}, {"b": 2}]
    found = configs(space, points, 4, search)
    assert [each["a"] for each in found] == [2, 1, 1, 2, 1, 2]
    assert [each["b"] == 2 for each in found] == [True, False, True, True, False, False]
    assert len(configs(space, points, 1, search)) == 4


@pytest.mark.parametrize("search", [None, "tpe"])
@pytest.mark.parametrize(
    ("node", "value", "expected", "is_inside"),
    [
        (ty.uniform(0, 1), 1, 1, True),
        (ty.uniform(0, 1), 5.0, 5.0, False),
        (ty.loguniform(1, 2), None, None, False),
        (ty.randint(0, 3), 3, 3, False),
        (ty.choice([0, 1]), True, True, False),
        (ty.choice([1.0, 2.0]), 2, 2, True),
        (ty.grid_search(["a", "b"]), "c", "c", False),
        ("constant", "other", "other", False),
        ({"k": 1, "x": ty.uniform(0, 1)}, {"x": 0.5}, {"k": 1, "x": 0.5}, True),
        ({"x": ty.grid_search([1, 2])}, 7, 7, False),
        ([ty.randint(0, 9), 4], [3, 4], [3, 4], True),
        ([ty.randint(0, 9), 4], [3], [3], False),
        (ty.choice([{"a": 1, "b": 2}, {"a": 1}]), {"a": 1}, {"a": 1}, True),
        (ty.choice([{"n": "a"}, {"n": "b", "k": ty.randint(5, 6)}]), {"n": "b"}, {"n": "b", "k": 5}, True),
        (ty.choice([{"n": "a"}, {"n": "b", "k": ty.randint(0, 1)}]), {"k": 9}, {"n": "b", "k": 9}, False),
        (ty.choice([{"rate": 1}, {"rates": 1}]), {"rates": 2}, {"rates": 2}, False),
        (ty.choice([0.5, 1.5]), np.float64(0.5), np.float64(0.5), True),
        (Model(ty.randint(1, 9)), {"depth": 3}, Model(3), True),
        (Model(ty.randint(1, 9)), Model(3, 16), Model(3, 16), False),
        (np.zeros(2), np.ones(2), np.ones(2), False),
    ],
)
def test_a_trial_gets_a_points_value_as_it_is_inside_the_space_or_not(
    search, node, value, expected, is_inside
):
    assert repr(configs({"p": node}, [{"p": value}], 2, search)[0]) == repr({"p": expected})
    assert with_points(ComputingSpace({"p": node}), [{"p": value}]).points[0].is_inside == is_inside


def test_a_key_may_be_a_path_and_computed_parameters_see_the_points_values():
    space = {"m": {"x": ty.uniform(0, 1)}, "y": Computed(lambda config: config["m"]["x"] * 2)}
    found = configs(space, [{"m/x": 0.25}, {"m": {"x": 9}}, {"m/x": 1, "y": 0}])
    assert [(each["m"]["x"], each["y"]) for each in found] == [(0.25, 0.5), (9, 18), (1, 0)]


@pytest.mark.parametrize(
    ("points", "error"),
    [
        ({"rate": 1}, "must be a list of dicts"),
        ([3], r"points_to_evaluate\[0\] must be a dict"),
        ([{}, {"rte": 1}], r"\[1\] has 'rte', which param_space lacks. Did you mean 'rate'"),
        ([{"model": {"dept": 1}}], "Did you mean 'model/depth'"),
        ([{"model": {"colour": 1}}], "which the Model at model lacks"),
        ([{"option": {"nme": "a"}}], "Did you mean .*/name'"),
        ([{"rate": ty.uniform(0, 1)}], r"\[0\]/rate is a search space"),
    ],
)
def test_mistakes_are_refused(points, error):
    with pytest.raises(ty.InvalidRequestError, match=error):
        configs(
            {
                "rate": ty.uniform(0, 1),
                "model": Model(ty.randint(1, 9)),
                "option": ty.choice([None, {"name": "a"}]),
            },
            points,
        )


def test_a_key_that_is_like_none_of_the_space_is_passed_on_with_a_warning():
    space = with_points(ComputingSpace({"rate": 1}), [{"init": "a"}, {"init": "b"}])
    assert ["init" in each for each in space.warnings] == [True]
    assert space.config(space.fixed_values(1)) == {"rate": 1, "init": "b"}


def test_optuna_learns_from_the_points_inside_the_space_also_after_a_resume(tmp_path):
    given = {
        "param_space": {"x": ty.uniform(0, 1), "c": ty.choice(["a", "b"])},
        "points_to_evaluate": [{"x": 0.5, "c": "b"}, {"x": 7, "c": "a"}, {"x": 0.25, "c": "a"}],
        "search": "tpe",
    }
    for ended in (2, 1):
        with closing((sweep := Driven(tmp_path, **given)).store):
            slot = sweep.grant()
            for _ in range(ended):
                slot.start().report(1.0).end()
    assert [each.config for each in sweep.trials] == given["points_to_evaluate"]
    learnt = [each.params for each in sweep._calls._policy._study.trials if each.state.name == "COMPLETE"]
    assert learnt == given["points_to_evaluate"][::2]


def test_a_job_files_points_keep_their_spelling_and_their_mistakes_have_a_line(tmp_path):
    file, start = (
        tmp_path / "job.yaml",
        "command: echo {id} {rate}\nparam_space: {rate: {choice: [0.1, 1]}}\n",
    )
    file.write_text(f"{start}time_budget_s: 60\npoints_to_evaluate:\n- {{id: 008, rate: 0.10}}\n")
    given = load_job(file).run_arguments
    (config,) = configs(given["param_space"], given["points_to_evaluate"])
    assert (argument_text(config["id"]), argument_text(config["rate"])) == ("008", "0.10")
    file.write_text(
        f"{start}points_to_evaluate:\n- {{id: 1, rte: 1}}\n- {{id: 2, rate: {{uniform: [0, 1]}}}}\n"
    )
    with pytest.raises(
        ty.InvalidRequestError, match=r"(?s):4: .*Did you mean 'rate'.*:5: .*is a search space"
    ):
        load_job(file)
