"""A store whose bytes have changed gives what was written, or an error that names it: never anything else."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from random import Random

import numpy as np
import pytest

import trialyard as ty
from support.stored import batch_of, stored
from trialyard.manager.store import Store as ManagerStore
from trialyard.storage.store import Store

FIXTURES = Path(__file__).parents[2] / "fixtures"


def read_experiment(path):
    return [
        (t.config, t.status, t.history, t.report_times, t.attempts, t.error) for t in ty.load(path.parent)
    ]


def take_over(path):
    Store(path.parent).close()
    return read_experiment(path)


def read_manager(path):
    with closing(ManagerStore(path)) as store:
        return store.records()


@pytest.fixture
def experiment(tmp_path):
    trials = [
        ({"n": n, "data": list(range(99))}, [{"loss": n / step} for step in range(1, 9)]) for n in range(40)
    ]
    return stored(tmp_path, trials) / "experiment.db"


@pytest.fixture
def manager(tmp_path):
    path = Path(shutil.copy(FIXTURES / "manager-1-busy.db", tmp_path / "manager.db"))
    read_manager(path)
    return path


@pytest.mark.parametrize(
    ("store", "read"), [("experiment", read_experiment), ("experiment", take_over), ("manager", read_manager)]
)
def test_a_changed_byte_is_noticed_or_changes_nothing(request, store, read):
    path, random, noticed = request.getfixturevalue(store), Random(0), 0
    whole, expected = path.read_bytes(), read(path)
    used = [place for place, byte in enumerate(whole) if byte]
    for place in [*range(0, 100, 3), *random.sample(used, 200)]:
        for leftover in path.parent.glob("*.db*"):
            leftover.unlink()
        path.write_bytes(whole[:place] + bytes([whole[place] ^ random.randint(1, 255)]) + whole[place + 1 :])
        try:
            assert read(path) == expected, place
        except ty.TrialyardError as error:
            assert str(path) in str(error) and "damaged" in str(error), place
            noticed += 1
    assert noticed > 100


@pytest.mark.parametrize(
    "rows",
    [
        "reports WHERE trial = 3 AND step = 8",
        "reports WHERE trial = 39",
        "attempts WHERE trial = 0",
        "trials WHERE number = 39",
        "configs WHERE trial = 7",
        "constants",
    ],
)
def test_a_record_that_has_vanished_is_noticed(experiment, rows):
    with closing(sqlite3.connect(experiment)) as db, db:
        db.execute(f"DELETE FROM {rows}")
    with pytest.raises(ty.InvalidRequestError, match=r"experiment\.db.*damaged.*missing.*Restore it"):
        read_experiment(experiment)


def test_a_managers_record_that_has_vanished_is_noticed(manager):
    with closing(sqlite3.connect(manager)) as db, db:
        db.execute("DELETE FROM records WHERE kind = 'lease'")
    with pytest.raises(ty.InvalidRequestError, match=r"manager\.db.*damaged.*trialyard stop"):
        read_manager(manager)


@pytest.mark.parametrize("score", [-0.0, float("nan"), float("inf"), 3, True, 1e-320, np.float64(0.1)])
def test_no_value_is_taken_for_damage(tmp_path, score):
    batch = batch_of([({}, [{}], "\x00 \U0001f52c")])
    batch.reports[0] = batch.reports[0]._replace(score=score)
    with closing(Store(tmp_path)) as store:
        store.commit(batch)
        (trial,) = store.trials()
    assert trial.reports[0].score == (score if score == score else None)
