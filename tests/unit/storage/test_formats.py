"""Every store that a released version wrote must open, and one from a later version must be left alone."""

import pickle
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import trialyard as ty
from trialyard import pickles
from trialyard.manager import store as manager_store
from trialyard.model.quantities import STEP
from trialyard.model.queues import parse_queues
from trialyard.scheduler.records import restore
from trialyard.storage import store as experiment_store

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(params=range(1, experiment_store.FORMAT + 1))
def experiment(request, tmp_path):
    return shutil.copytree(FIXTURES / f"experiment-{request.param}", tmp_path / "experiment")


@pytest.fixture(params=range(1, manager_store.FORMAT + 1))
def manager(request, tmp_path):
    return Path(shutil.copy(FIXTURES / f"manager-{request.param}.db", tmp_path))


def test_an_experiment_of_any_format_is_read_without_unpickling(experiment, monkeypatch):
    monkeypatch.setattr(pickle, "loads", None)
    shutil.rmtree(experiment / "code")

    results = ty.load(experiment)

    assert [trial.status for trial in results] == ["completed", "pending", "pending"]
    assert [[each["step"] for each in trial.history] for trial in results] == [[1, 2, 3, 4], [1, 2], []]
    assert [trial.config["held"] for trial in results] == [False, True, False]
    first, second, _ = results
    assert first.metrics["y"] == 4 * first.config["x"]
    assert (second.checkpoint / "step").read_text() == "2"


def test_a_managers_store_of_any_format_gives_back_its_node_jobs_and_lease(manager):
    with closing(manager_store.Store(manager)) as store:
        core, now = restore(parse_queues(None), store.records())

    (node,), (lease,) = core.ledger.nodes.values(), core.ledger.leases.values()
    assert (node.spec.name, node.spec.total["license"], node.spec.labels["zone"]) == ("head", STEP, "west")
    assert [job.spec.name for job in core.ledger.jobs.values()] == ["running", "waiting"]
    assert lease.job.spec.name == "running"
    core.tick(now)
    assert list(core.ledger.leases) == [lease.id]
    assert core.ledger.next_lease > lease.id


@pytest.mark.parametrize("loads", [pickles.loads, pickle.loads], ids=["in-a-trainable", "by-a-user"])
@pytest.mark.parametrize("version", range(1, experiment_store.FORMAT + 1))
def test_pickled_results_are_whole_in_any_format(version, loads):
    stored = loads((FIXTURES / f"results-{version}.pickle").read_bytes())
    # Once more, since a resumed sweep may pickle them again.
    returned, loaded = pickle.loads(pickle.dumps(stored))

    for results, kind in ((returned, complex), (loaded, "complex")):
        best = results.best
        assert isinstance(best, ty.Trial) and [trial.status for trial in results] == ["completed"] * 2
        assert (best.id, best.config) == ("trial-00001", {"x": 2, "shape": (3, 4), "kind": kind})
        assert [each["score"] for each in best.history] == [2, 4]
        assert best.checkpoint == results.path / "trial-00001" / "checkpoint_000002"
        assert (len(best.report_times), len(best.attempts)) == (2, 0 if version == 1 else 1)


def from_the_future(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")
    return path.read_bytes()


@pytest.mark.parametrize("opening", ["load", "resume"])
def test_a_newer_experiment_is_refused_and_left_as_it_is(experiment, opening):
    before = from_the_future(experiment / "experiment.db")
    with pytest.raises(ty.InvalidRequestError, match=r"format 99.*Upgrade trialyard"):
        getattr(ty, opening)(experiment)
    assert (experiment / "experiment.db").read_bytes() == before


def test_a_newer_managers_store_is_refused_and_left_as_it_is(manager):
    before = from_the_future(manager)
    with pytest.raises(ty.InvalidRequestError, match=r"format 99.*Upgrade trialyard"):
        manager_store.Store(manager)
    assert manager.read_bytes() == before


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("manager-*-busy.db")), ids=lambda path: path.name)
def test_a_managers_store_gives_back_its_ended_jobs_and_its_draining_node(fixture, tmp_path):
    with closing(manager_store.Store(Path(shutil.copy(fixture, tmp_path)))) as store:
        core, now = restore(parse_queues(None), store.records())
    core.tick(now)

    states = {name: node.state for name, node in core.ledger.nodes.items()}
    assert states == {"head": "alive", "worker": "draining"}
    outcomes = {job.spec.name: job.outcome for job in core.ledger.jobs.values() if not job.hosting}
    assert (len(outcomes), outcomes["running"], outcomes["replicas"]) == (8, "failed", "")
    submitted = [(job.state, job.num_samples) for job in core.ledger.jobs.values() if job.hosting]
    assert submitted == [("paused", 2)] * (fixture.name >= "manager-3")


def contents(path):
    return {each: each.read_bytes() for each in path.rglob("*") if each.is_file()}


def fields(path):
    return [
        (t.config, t.status, t.history, t.checkpoint, t.best_checkpoint, t.failures) for t in ty.load(path)
    ]


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("unfinished-1/*")), ids=lambda path: path.name)
def test_reading_format_1_changes_nothing_and_migrating_it_loses_nothing(fixture, tmp_path):
    path = shutil.copytree(fixture, tmp_path / "old")
    before, read = contents(path), fields(path)
    assert contents(path) == before

    experiment_store.Store(path).close()

    assert fields(path) == read and contents(path) != before
    for trial in ty.load(path):
        assert (trial.attempts, trial.report_times) == ([], [None] * len(trial.history))


def test_a_migration_that_is_killed_half_way_leaves_the_old_format(tmp_path):
    path = shutil.copytree(FIXTURES / "experiment-1", tmp_path / "old")
    read = fields(path)
    source = f"""
import os, pathlib
from trialyard.storage import formats, store
formats.Packer = lambda: os._exit(7)
store.Store(pathlib.Path({str(path)!r}))
"""
    assert subprocess.call([sys.executable, "-c", source]) == 7
    with closing(sqlite3.connect(path / "experiment.db")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
    assert fields(path) == read


def test_a_trial_that_a_median_pruner_let_finish_is_not_migrated_as_pruned(tmp_path):
    path = shutil.copytree(FIXTURES / "experiment-1", tmp_path / "old")
    with closing(sqlite3.connect(path / "experiment.db")) as db, db:
        db.executemany("UPDATE trials SET pruned = ? WHERE number = ?", [(b"\0", 0), (b"\1", 1), (True, 2)])
    with closing(experiment_store.Reader(path)) as reader:
        assert [trial.row.pruned for trial in reader.trials()] == [0, 1, 1]
