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
from support.driving import Driven
from support.stored import stored
from trialyard.model.messages import Ended, Outcome, Piece, Reported
from trialyard.storage import exports
from trialyard.storage.receiver import Receiver
from trialyard.storage.records import Batch
from trialyard.storage.store import Store
from trialyard.storage.trial_files import TrialFiles


@pytest.fixture
def sweep(tmp_path):
    (tmp_path / "sweep").mkdir()
    driven = Driven(tmp_path / "sweep", num_samples=2, mode="max")
    with closing(driven.store):
        yield driven


@pytest.fixture
def store(sweep):
    return sweep.store


def kept(path):
    return sorted(each.read_text() for each in path.glob("trial-*/*/m"))


def scores(path):
    return [[each["m"] for each in trial.history] for trial in ty.load(path)]


def test_old_checkpoints_go_once_the_new_one_is_committed_and_the_best_stays(sweep):
    slot = sweep.grant().start()
    for score in (9, 1, 2):
        slot.report(score, saves=True)
    sweep.store.close()
    assert kept(sweep.path) == ["2", "9"]
    assert (sweep.trials[0].checkpoint / "m").read_text() == "2"


def test_after_a_full_disk_nothing_more_is_committed_or_sent_and_the_last_commit_stays(sweep, store):
    slot = sweep.grant().start().report(0, saves=True).report(1, saves=True)
    # SQLite then fails as it does on a full disk.
    store._db.execute("PRAGMA max_page_count = 1")
    large = slot.reported(2, saves=True)._replace(metrics=json.dumps({"m": 2, "text": "x" * 100_000}))
    with pytest.raises(ty.TrialyardError, match=r"disk is full.*make room and resume"):
        slot.say(large, Ended(0, 1, 0, Outcome.COMPLETED))
    assert len(slot.tasks) == 1
    store._db.execute("PRAGMA max_page_count = 100000")
    with pytest.raises(ty.TrialyardError, match="disk is full"):
        store.commit(Batch())
    store.close()
    assert scores(store.path) == [[0, 1], []]
    assert (ty.load(store.path).trials[0].checkpoint / "m").read_text() == "1"


def test_a_commit_that_was_torn_at_any_point_leaves_the_one_before(sweep, store, tmp_path):
    slot, log = sweep.grant().start().report(1), store.path / "experiment.db-wal"
    before = log.stat().st_size
    slot.report(2)
    whole = log.read_bytes()
    for cut in range(before, len(whole), 1021):
        for filling in (b"", bytes([255]) * (len(whole) - cut)):
            torn = Path(tempfile.mkdtemp(dir=tmp_path))
            shutil.copy(store.path / "experiment.db", torn)
            (torn / log.name).write_bytes(whole[:cut] + filling)
            assert scores(torn) == [[1], []]
    assert scores(store.path) == [[1, 2], []]


def test_a_checkpoint_that_was_cut_short_is_not_mixed_into_the_next_and_does_not_stay(store):
    receiver, top = Receiver(TrialFiles(store.path)), Piece(0, ".", 0, None)
    assert receiver.receive([top, Piece(0, "weights", 0o644, b"half")]) == []
    report = Reported(0, 1, 0, "{}", None, "there")
    (report,) = receiver.receive([top, Piece(0, "weights", 0o644, b"whole"), report, top])
    receiver.discard_partial()
    assert [path.read_bytes() for path in store.path.rglob("weights")] == [b"whole"]
    assert list((store.path / "incoming").iterdir()) == [store.path / report.checkpoint]


def test_a_store_that_has_lost_its_last_commits_is_refused_and_no_checkpoint_is_removed(sweep, tmp_path):
    slot = sweep.grant().start().report(1, saves=True)
    log = sweep.path / "experiment.db-wal"
    earlier = log.read_bytes()
    slot.report(2, saves=True)
    killed = shutil.copytree(
        sweep.path, tmp_path / "killed", ignore=shutil.ignore_patterns("*-shm", "checkpoint_000001")
    )
    (killed / log.name).write_bytes(earlier)

    with pytest.raises(ty.InvalidRequestError, match=r"older than the checkpoints.*checkpoint_000002"):
        Store(killed)
    assert kept(killed) == ["2"]


def test_what_a_killed_driver_left_half_received_or_not_committed_is_removed(sweep):
    sweep.grant().start().report(1, saves=True)
    sweep.store.close()
    for name in ("incoming/partial", "trial-00000/checkpoint_000002"):
        (sweep.path / name).mkdir(parents=True)
        (sweep.path / name / "m").write_text("2")
    with closing(Store(sweep.path)):
        assert (kept(sweep.path), (sweep.path / "incoming").exists()) == (["1"], False)


def test_a_driver_that_was_replaced_cannot_write(sweep):
    slot = sweep.grant().start()
    (sweep.path / "lock").unlink()
    with closing(Store(sweep.path)):
        with pytest.raises(ty.TrialyardError, match="Another driver has taken over"):
            slot.report(1, saves=True)
        sweep.store.close()
        assert (sweep.path / "incoming").exists()
    assert (scores(sweep.path), kept(sweep.path)) == ([[], []], [])


def test_an_experiment_has_one_writer(store):
    with pytest.raises(ty.InvalidRequestError, match="Another driver is running"):
        Store(store.path)


@pytest.mark.parametrize("content", [b"", b"not a database, but long enough to be taken for one" * 9])
def test_a_file_that_is_no_store_is_named_in_the_error(tmp_path, content):
    (tmp_path / "experiment.db").write_bytes(content)
    with pytest.raises(ty.InvalidRequestError, match=r"experiment\.db cannot be"):
        ty.load(tmp_path)


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+2", "@SUM(A1)", "\t=1", "\r=1", "\n=1", " =1", '=",\n=2'])
def test_text_stays_text_in_the_csv_and_numbers_stay_numbers(tmp_path, text):
    path = stored(tmp_path, [({"name": text, "lr": -0.5}, [{text: text, "score": -3}], text)])
    file = io.StringIO(newline="")

    exports.write_csv(ty.load(path), file)

    (record,) = csv.DictReader(io.StringIO(file.getvalue(), newline=""))
    assert [record[name] for name in ("config/name", f"'{text}", "error")] == [f"'{text}"] * 3
    assert (record["config/lr"], record["score"]) == ("-0.5", "-3")


def test_the_json_is_strict_and_has_attempts_and_report_times(tmp_path):
    path = stored(tmp_path, [({}, [{"score": float("nan"), "more": [float("inf")]}])])
    exports.write_json(ty.load(path), file := io.StringIO())
    (trial,) = json.loads(file.getvalue())
    assert trial["metrics"] == {"score": None, "more": [None]}
    attempt = {"number": 1, "node_name": "a", "started": 1.5, "ended": 2.5, "outcome": "completed"}
    attempt |= dict.fromkeys(["peak_memory_bytes", "cpu_seconds", "gpu_percent", "peak_gpu_memory_bytes"])
    assert (trial["attempts"], trial["report_times"]) == ([attempt], [2.0])
