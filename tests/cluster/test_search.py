"""Search and early stopping in whole sweeps. tests/unit/interop/test_study.py has the logic."""

import re
import tempfile
import time
from pathlib import Path

import optuna
import pytest

import trialyard as ty
from support.cluster import wait_until
from support.urgent import history, urgent_work

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_tpe_and_asha_reach_97_percent_on_digits_in_under_half_the_epochs(cluster, drivers):
    output = drivers.start(cluster.env, (EXAMPLES / "early_stopping.py").read_text()).finish()
    used, unpruned = map(int, re.search(r"^Epochs: (\d+) of (\d+)", output, re.M).groups())
    assert float(re.search(r"^Accuracy: (\S+)", output, re.M)[1]) > 0.97
    assert used < unpruned / 2


def test_a_pruned_trial_ends_as_stopped_at_that_very_report(cluster, tmp_path):
    def train(config):
        for step in range(1, 6):
            ty.report({"loss": config["slope"] * step})
            (tmp_path / f"{config['slope']}-past-{step}").touch()

    space, pruner = {"slope": ty.grid_search([1, 4])}, optuna.pruners.ThresholdPruner(upper=10)
    results = ty.run(train, param_space=space, metric="loss", mode="min", early_stopping=pruner)
    assert [(trial.status, len(trial.history)) for trial in results.trials] == [
        ("completed", 5),
        ("stopped", 3),
    ]
    assert sorted(path.name for path in tmp_path.glob("4-*")) == ["4-past-1", "4-past-2"]


def test_a_search_of_20_that_is_killed_at_8_resumes_to_20_and_remembers_the_8(cluster, drivers, tmp_path):
    source = """
        import pathlib, time
        import optuna
        import trialyard as ty

        class CountsWhatItKnows(optuna.samplers.RandomSampler):
            def sample_independent(self, study, trial, name, distribution):
                return sum(each.value for each in study.trials if each.value is not None) + 1

        def train(config):
            while ty.get_context().trial_id == "trial-00008" and not pathlib.Path("go-on").exists():
                time.sleep(0.05)
            return {"score": config["x"]}

        ty.run(
            train, param_space={"x": ty.randint(0, 10**7)}, num_samples=20, metric="score", mode="max",
            search=CountsWhatItKnows(), max_concurrent_trials=1, name="search", storage_path=".",
        )
    """

    def statuses():
        return (
            [trial.status for trial in ty.load(tmp_path / "search").trials]
            if history(tmp_path / "search")
            else []
        )

    driver = drivers.start(cluster.env, source)
    wait_until(lambda: statuses() == ["completed"] * 8 + ["running"], "the ninth trial to start")
    driver.kill()
    driver.wait()
    (tmp_path / "go-on").touch()
    trials = ty.resume(tmp_path / "search").trials
    # Each draw is one more than the sum of all the scores that the sampler knows.
    assert [trial.config["x"] for trial in trials] == [2**number for number in range(20)]
    assert {trial.status for trial in trials} == {"completed"}


def test_a_preempted_trial_is_one_trial_to_the_search_and_no_step_is_judged_twice(cluster, tmp_path):
    class Recording(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            judged.append((len(study.trials), trial.last_step, trial.intermediate_values[trial.last_step]))
            return False

    def train(config):
        first_attempt = not ty.get_checkpoint()
        if first_attempt:
            with tempfile.TemporaryDirectory() as folder:
                ty.report({"loss": 1}, checkpoint=folder)
        ty.report({"loss": 2})
        ty.report({"loss": 3})
        if first_attempt:
            time.sleep(600)
        ty.report({"loss": 4})

    judged = []
    east = ty.Resources(cpu=2, label_selector={"zone": "east"})
    with urgent_work(east, lambda: len(history(tmp_path / "sweep")) == 3):
        results = ty.run(
            train,
            param_space={"x": ty.uniform(0, 1)},
            metric="loss",
            mode="min",
            search="tpe",
            early_stopping=Recording(),
            resources=east,
            adaptive=True,
            options={"grace_period": 0},
            name="sweep",
            storage_path=tmp_path,
        )
    assert [(trial.status, trial.preemptions) for trial in results.trials] == [("completed", 1)]
    assert judged == [(1, step, step) for step in (1, 2, 3, 4)]


def test_a_sweep_that_does_not_use_ray_tune_never_imports_it(cluster, drivers):
    source = """
        import sys
        import trialyard as ty

        def train(config):
            return {"loss": 0, "tune": "ray.tune" in sys.modules}

        results = ty.run(train, param_space={"x": ty.uniform(0, 1)}, metric="loss", mode="min", search="tpe")
        print("Imported:", results.best.metrics["tune"], "ray.tune" in sys.modules)
    """
    assert "Imported: False False" in drivers.start(cluster.env, source).finish()


@pytest.mark.parametrize("argument", [{"search": "tep"}, {"early_stopping": 3}])
def test_a_bad_search_is_refused_before_anything_is_stored(tmp_path, argument):
    with pytest.raises(ty.InvalidRequestError, match=f"{next(iter(argument))} must be"):
        ty.run(lambda config: 0, metric="loss", mode="min", storage_path=tmp_path / "out", **argument)
    assert not list(tmp_path.glob("out/*"))
