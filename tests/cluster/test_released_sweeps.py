"""Unfinished sweeps of every kind, as released versions stored them, finish with their own code."""

import shutil
import sys
from pathlib import Path

import pytest

import trialyard as ty
from support.cluster import cli
from trialyard.client import connection

FIXTURES = Path(__file__).parents[1] / "fixtures"
QUICK = ("unfinished-1/optuna_function", "unfinished-1/command")

pytestmark = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="The stored functions are bytecode of Python 3.11."
)


def stored(*kinds):
    paths = [path for kind in kinds for path in sorted(FIXTURES.glob(f"unfinished-*/{kind}"))]
    names = [str(path.relative_to(FIXTURES)) for path in paths]
    return [
        pytest.param(path, id=name, marks=[] if name in QUICK else [pytest.mark.slow])
        for path, name in zip(paths, names, strict=True)
    ]


def resumed(cluster, fixture, tmp_path):
    """In a process of its own, which has none of the script's modules."""
    path = shutil.copytree(fixture, tmp_path / "moved")
    before = ty.load(path)
    cli(cluster.env, "resume", path)
    after = ty.load(path)
    assert [trial.config for trial in after][: len(before)] == [trial.config for trial in before]
    assert [trial.failures for trial in after] == [0] * len(after)
    return after.trials


@pytest.mark.parametrize(
    "fixture", stored("optuna_function", "command", "replicas", "tune_function", "tune_class")
)
def test_the_held_trial_goes_on_from_its_checkpoint_and_the_rest_run(cluster, tmp_path, fixture):
    trials = resumed(cluster, fixture, tmp_path)

    assert {trial.status for trial in trials} == {"stopped" if fixture.name == "tune_class" else "completed"}
    assert [trial.metrics["start"] for trial in trials] == [0, 2, 0]
    for trial in trials:
        x = trial.config["x"]
        assert [(each["step"], each["y"]) for each in trial.history] == [(n, x * n) for n in (1, 2, 3, 4)]
        particular = {"replicas": {"world_size": 2}, "tune_function": {"data": 6, "double": 2 * x}}
        assert particular.get(fixture.name, {}).items() <= trial.metrics.items()


@pytest.mark.parametrize("fixture", stored("rllib_config"))
def test_an_rllib_config_trains(cluster, tmp_path, fixture):
    (trial,) = resumed(cluster, fixture, tmp_path)

    assert (trial.status, [each["training_iteration"] for each in trial.history]) == ("stopped", [1, 2])
    assert (trial.checkpoint / "learner_group").is_dir()


def test_a_cluster_of_another_version_is_refused_before_anything_is_migrated(cluster, tmp_path, monkeypatch):
    path = shutil.copytree(FIXTURES / "unfinished-1/command", tmp_path / "moved")
    before = (path / "experiment.db").read_bytes()
    monkeypatch.setattr(connection, "WORKER_PROTOCOL", connection.WORKER_PROTOCOL + 1)

    with pytest.raises(ty.TrialyardError, match="runs an older trialyard than this driver"):
        ty.resume(path)
    with pytest.raises(ty.TrialyardError, match="runs an older trialyard than this driver"):
        ty.run(len, storage_path=tmp_path / "new")

    assert (path / "experiment.db").read_bytes() == before
    assert not any((tmp_path / "new").iterdir())
