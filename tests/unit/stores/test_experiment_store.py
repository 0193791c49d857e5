"""An experiment's store when writes fail or are torn, and what `trialyard results` makes of it."""

import csv
import io
import json
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

import trialyard as ty
from trialyard.executor import checkpoints, exports
from trialyard.executor.store import Row, Store
from trialyard.trial.messages import Piece, Reported


@pytest.fixture
def store(tmp_path):
    (tmp_path / "sweep").mkdir()
    with closing(Store(tmp_path / "sweep")) as opened:
        opened.set_meta(settings={"name": "sweep", "metric": "score", "mode": "max"})
        yield opened


def report(store, row, score, is_best=None):
    """With `is_best`, the report has a checkpoint."""
    store.add_report(row, json.dumps({"score": score}), score)
    if is_best is not None:
        arrived = tempfile.mkdtemp(dir=store.path)
        Path(arrived, "score").write_text(str(score))
        store.add_checkpoint(row, arrived, is_best)


def kept(path):
    return sorted(each.read_text() for each in path.glob("trial-*/*/score"))


def scores(path):
    return [[each["score"] for each in trial.history] for trial in ty.load(path)]


def test_old_checkpoints_go_only_once_the_new_one_is_committed_and_the_best_stays(store):
    row = Row(0, "{}", "{}")
    report(store, row, 9, is_best=True)
    report(store, row, 1, is_best=False)
    store.commit()
    report(store, row, 2, is_best=False)
    assert kept(store.path) == ["1", "2", "9"]
    assert (ty.load(store.path).trials[0].checkpoint / "score").read_text() == "1"
    store.commit()
    assert kept(store.path) == ["2", "9"]


def test_after_a_full_disk_nothing_more_is_committed_and_the_last_commit_stays(store):
    row, other = Row(0, "{}", "{}"), Row(1, "{}", "{}")
    report(store, row, 1, is_best=False)
    store.save(other)
    store.commit()
    # SQLite then fails as it does on a full disk.
    store._db.execute("PRAGMA max_page_count = 1")
    store.add_report(other, json.dumps({"score": 5, "text": "x" * 100_000}), 5)
    report(store, row, 2, is_best=False)
    with pytest.raises(ty.TrialyardError, match=r"disk is full.*make room and resume"):
        store.commit()
    store._db.execute("PRAGMA max_page_count = 100000")
    with pytest.raises(ty.TrialyardError, match="disk is full"):
        store.commit()
    assert scores(store.path) == [[1], []]
    assert (ty.load(store.path).trials[0].checkpoint / "score").read_text() == "1"


def test_a_commit_that_was_torn_at_any_point_leaves_the_one_before(store, tmp_path):
    row, log = Row(0, "{}", "{}"), store.path / "experiment.db-wal"
    report(store, row, 1)
    store.commit()
    before = log.stat().st_size
    report(store, row, 2)
    store.commit()
    whole = log.read_bytes()
    for cut in range(before, len(whole), 1021):
        for filling in (b"", bytes([255]) * (len(whole) - cut)):
            torn = Path(tempfile.mkdtemp(dir=tmp_path))
            shutil.copy(store.path / "experiment.db", torn)
            (torn / log.name).write_bytes(whole[:cut] + filling)
            assert scores(torn) == [[1]]
    assert scores(store.path) == [[1, 2]]


def test_a_checkpoint_that_was_cut_short_is_not_mixed_into_the_next(store):
    receiver, top = checkpoints.Receiver(store.path), Piece(0, ".", 0, None)
    assert receiver.sift([top, Piece(0, "weights", 0o644, b"half")]) == []
    (event,) = receiver.sift([top, Piece(0, "weights", 0o644, b"whole"), Reported(0, "{}", None, "there")])
    assert [path.read_bytes() for path in store.path.rglob("weights")] == [b"whole"]
    assert Path(event.checkpoint, "weights").exists()


def test_what_a_killed_driver_left_between_a_rename_and_its_commit_is_removed(store):
    row = Row(0, "{}", "{}")
    report(store, row, 1, is_best=False)
    store.commit()
    named = row.checkpoint
    report(store, row, 2, is_best=False)
    checkpoints.discard_unnamed(store.path, {named})
    assert kept(store.path) == ["1"]


def test_an_experiment_has_one_writer(store):
    with pytest.raises(ty.InvalidRequestError, match="Another driver is running"):
        Store(store.path)


@pytest.mark.parametrize("content", [b"", b"not a database, but long enough to be taken for one" * 9])
def test_a_file_that_is_no_store_is_named_in_the_error(tmp_path, content):
    (tmp_path / "experiment.db").write_bytes(content)
    with pytest.raises(ty.InvalidRequestError, match=r"experiment\.db cannot be"):
        ty.load(tmp_path)


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+2", "@SUM(A1)", "\t=1", "\r=1", "\n=1", " =1", '=",\n=2'])
def test_text_stays_text_in_the_csv_and_numbers_stay_numbers(store, text):
    row = Row(0, "{}", json.dumps({"name": text, "lr": -0.5}), status="failed", error=text)
    store.add_report(row, json.dumps({text: text, "score": -3}), -3)
    store.commit()
    file = io.StringIO(newline="")

    exports.write_csv(ty.load(store.path), file)

    (record,) = csv.DictReader(io.StringIO(file.getvalue(), newline=""))
    assert [record[name] for name in ("config/name", f"'{text}", "error")] == [f"'{text}"] * 3
    assert (record["config/lr"], record["score"]) == ("-0.5", "-3")


def test_the_json_is_strict(store):
    store.add_report(Row(0, "{}", "{}"), json.dumps({"score": float("nan"), "more": [float("inf")]}), None)
    store.commit()
    exports.write_json(ty.load(store.path), file := io.StringIO())
    assert json.loads(file.getvalue())[0]["metrics"] == {"score": None, "more": [None]}
