"""Every store that a released version wrote must open, and one from a later version must be left alone."""

import pickle
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import trialyard as ty
from trialyard.executor import store as experiment_store
from trialyard.manager import store as manager_store
from trialyard.model.quantities import STEP
from trialyard.model.queues import parse_queues
from trialyard.scheduler.records import restore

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
