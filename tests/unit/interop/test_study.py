"""Optuna's search and early stopping, fed as a sweep feeds them."""

import math
import warnings

import optuna
import pytest

import trialyard as ty
from trialyard.model.param_space import ParamSpace
from trialyard.model.settings import checked_settings
from trialyard.search.policy import make_policy
from trialyard.storage.records import COMPLETED, FAILED, STOPPED, TrialRow

samplers, pruners = optuna.samplers, optuna.pruners
LINE = {"x": ty.uniform(-10, 10)}


def search_of(space, sampler=None, pruner=None, **changes):
    unset = dict.fromkeys(["options", "max_concurrent_trials", "stop", "trial_timeout"])
    given = {"name": "s", "num_samples": 1, "metric": "loss", "mode": "min", "seed": 0, "max_failures": 0}
    flags = {"adaptive": False, "reuse_actors": False, "verbose": 0}
    return make_policy(ParamSpace(space), checked_settings(unset | given | flags | changes), sampler, pruner)


def play(search, numbers, curve=lambda config: [config["x"] ** 2]):
    """Runs trials one by one. Returns each one's row with its sampled values, config and scores."""
    played = []
    for number in numbers:
        sampled, scores, pruned = search.suggest(number), [], False
        config = search.space.config(sampled)
        for step, score in enumerate(curve(config), 1):
            scores.append((step, score))
            if pruned := search.prunes and search.should_stop(number, step, score):
                break
        row = TrialRow(number, STOPPED if pruned else COMPLETED, pruned=pruned, score=score)
        search.finish(row)
        played.append(((row, sampled), config, scores))
    return played


def resumed(search, played):
    for stored, _, scores in played:
        search.recall(*stored, scores)
    return search


def xs(played):
    return [config["x"] for _, config, _ in played]


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_tpe_closes_in_on_the_best_point(mode, sign):
    drawn = xs(play(search_of(LINE, "tpe", mode=mode), range(60), lambda c: [sign * (c["x"] - 7) ** 2]))
    assert sum(abs(x - 7) < 2 for x in drawn[30:]) > 15  # Random draws would give 6.


@pytest.mark.parametrize("sampler", [None, "tpe"])
def test_the_seed_fixes_the_draws(sampler):
    first, again, other = (xs(play(search_of(LINE, sampler, seed=seed), range(15))) for seed in (1, 1, 2))
    assert first == again != other


def test_a_grid_is_still_covered_and_nested_choices_keep_their_objects():
    sgd = {"momentum": ty.uniform(0, 1)}
    space = {
        "x": ty.grid_search([1, 2, 3]),
        "layers": ty.choice([[8], [8, 8]]),
        "optimizer": ty.choice([sgd, {"beta": ty.randint(1, 3)}]),
        "flag": ty.choice([1, True]),
    }
    with warnings.catch_warnings(action="error"):
        configs = [config for _, config, _ in play(search_of(space, "tpe"), range(30))]
    assert [config["x"] for config in configs] == [1, 2, 3] * 10
    assert {tuple(config["layers"]) for config in configs} == {(8,), (8, 8)}
    assert {config["optimizer"].get("beta") for config in configs} == {None, 1, 2}
    assert {type(config["flag"]) for config in configs} == {int, bool}


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: "tpe",
        lambda: samplers.RandomSampler(seed=0),
        lambda: samplers.QMCSampler(seed=0),
        lambda: samplers.NSGAIISampler(seed=0),
        lambda: samplers.GridSampler({"x": list(range(-10, 10))}),
    ],
    ids=["tpe", "random", "qmc", "nsga", "grid"],
)
def test_a_resumed_sampler_does_not_repeat_its_draws(make):
    before = play(search_of(LINE, make()), range(8))
    after = play(resumed(search_of(LINE, make()), before), range(8, 20))
    assert len(set(xs(before + after))) == 20


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_sampler_that_runs_out_of_points_has_tried_each_also_across_a_resume():
    space = {"x": ty.randint(0, 6)}
    before = play(search_of(space, samplers.BruteForceSampler()), range(3))
    after = play(resumed(search_of(space, samplers.BruteForceSampler()), before), range(3, 8))
    assert sorted(xs(before + after)[:6]) == list(range(6))


@pytest.mark.parametrize("make", [lambda: "asha", lambda: "median", lambda: pruners.HyperbandPruner(1, 9)])
def test_a_resumed_pruner_stops_the_same_trials_at_the_same_steps(make):
    def curve(config):
        return [abs(config["x"]) + 1 / step for step in range(1, 10)]

    calm = play(search_of(LINE, pruner=make()), range(30), curve)
    after = play(resumed(search_of(LINE, pruner=make()), calm[:12]), range(12, 30), curve)
    lengths = [len(scores) for _, _, scores in after]
    assert lengths == [len(scores) for _, _, scores in calm[12:]]
    assert min(lengths) < max(lengths) == 9


def test_the_pruner_sees_our_numbers_whichever_trial_reports_first():
    class OddOnes(pruners.BasePruner):
        def prune(self, study, trial):
            return trial.number % 2 == 1

    search = search_of(LINE, pruner=OddOnes())
    assert [search.should_stop(number, 1, 0.0) for number in (3, 0, 2, 1)] == [True, False, False, True]


@pytest.mark.parametrize(("status", "score"), [(FAILED, -1e9), (COMPLETED, None), (COMPLETED, math.nan)])
def test_a_trial_with_no_usable_score_teaches_the_sampler_nothing(status, score):
    class CountsCompleted(samplers.RandomSampler):
        def sample_independent(self, study, *_):
            return len(study.get_trials(states=[optuna.trial.TrialState.COMPLETE]))

    search = search_of(LINE, CountsCompleted())
    search.suggest(0)
    search.finish(TrialRow(0, status, score=score))
    assert xs(play(search, [1, 2])) == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sampler": "tep"}, "Did you mean 'tpe'"),
        ({"pruner": samplers.RandomSampler()}, "'asha', 'median' or an Optuna pruner object"),
        ({"sampler": samplers.TPESampler}, "an Optuna sampler object"),
        ({"pruner": "asha", "metric": None, "mode": None}, "need metric and mode"),
        ({"sampler": samplers.GridSampler({"y": [1]})}, "GridSampler cannot draw from this param_space.* x,"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(ty.InvalidRequestError, match=message):
        search_of(LINE, **arguments).suggest(0)
