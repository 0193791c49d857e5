import gzip
import json
import shutil
import sqlite3
import traceback
from contextlib import closing
from pathlib import Path
from random import Random

import pytest

import trialyard as ty
from support.stored import batch_of, stored
from trialyard.model.errors import TrialyardError
from trialyard.storage.records import AttemptRow, Batch, ReportRow, TrialRow
from trialyard.storage.store import FORMAT, Store
from trialyard.summary import files, queries
from trialyard.summary.errors import cause_of
from trialyard.summary.process import QueryProcess
from trialyard.summary.report import report_data
from trialyard.text import OUTPUT_FOLLOWS


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(queries, "_SHORTEST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(queries, "_POLLING_SHARE", 1e9)


def ask(path, **query):
    return json.loads(gzip.decompress(queries.answer(path, query)))


def sweep(path, since=""):
    return ask(path, kind="sweep", since=since, with_output=True)


def test_a_page_that_has_the_table_gets_only_what_has_changed(tmp_path):
    path = stored(tmp_path, [({"x": n, "same": "yes"}, [{"loss": n}]) for n in range(3)])
    with closing(Store(path)) as store:
        first = sweep(path)
        assert [each["config"] for each in first["trials"]] == [{}, {"x": 1}, {"x": 2}]
        assert sweep(path, first["version"]) == {}
        store.commit(batch_of([({"y": 1}, [{"loss": -1}])], first=3))
        changes = sweep(path, first["version"])
        assert (changes["is_whole"], changes["best"]) == (False, 3)
        assert [each["config"] for each in changes["trials"]] == [{"x": None, "same": None, "y": 1}]
        store.commit(Batch(dropped_from=3))
        assert sweep(path, changes["version"])["removed"] == [3]
    assert sweep(path, "of-another-process")["is_whole"]


def test_a_trial_whose_driver_has_died_is_not_shown_as_running(tmp_path):
    path = stored(tmp_path, [({}, [])])

    def on_its_page():
        shown = ask(path, kind="trial", trial=0, with_output=True)
        return shown["status"], shown["attempts"][-1]["outcome"]

    def in_results():
        (trial,) = ty.load(path)
        return trial.status, trial.attempts[-1].outcome

    with closing(Store(path)) as store:
        attempt = AttemptRow(0, 1, "head", 1.0, None, "running")
        store.commit(Batch(trials=[TrialRow(0, "running", attempts=1)], attempts=[attempt]))
        assert sweep(path)["counts"] == {"running": 1}
        assert on_its_page() == in_results() == ("running", "running")
    assert sweep(path)["counts"] == {"pending": 1}
    assert on_its_page() == in_results() == ("pending", "interrupted")


def test_curves_follow_new_reports_and_drop_those_that_a_new_attempt_replaces(tmp_path):
    path = stored(tmp_path, [({}, [{"loss": 3}, {"loss": 2}])])

    def values_after(attempts, step, loss):
        report = ReportRow(0, step, 0, loss, json.dumps({"loss": loss}))
        store.commit(
            Batch(
                trials=[TrialRow(0, attempts=attempts, reports=step)],
                rewinds=[(0, step - 1)],
                reports=[report],
            )
        )
        return ask(path, kind="curves", trials=[0, 99], points=200)["0"]["metrics"]["loss"]["values"]

    with closing(Store(path)) as store:
        assert values_after(1, 3, 1) == [3, 2, 1]
        assert values_after(2, 3, 9) == [3, 2, 9]


@pytest.mark.parametrize("seed", range(5))
def test_a_thinned_curve_keeps_its_ends_and_its_extremes_and_invents_nothing(tmp_path, seed):
    chance = Random(seed)
    values = [chance.gauss() for _ in range(chance.randrange(201, 5000))]
    path = stored(tmp_path, [({}, [{"loss": each} for each in values])])
    curve = report_data(path, False)["curves"][0]["metrics"]["loss"]
    assert len(curve["values"]) <= 200 and curve["count"] == len(values)
    assert {values[0], values[-1], min(values), max(values)} <= set(curve["values"])
    assert curve["values"] == [values[step - 1] for step in sorted(curve["steps"])]


def test_an_answer_that_runs_out_of_time_says_what_is_unread(tmp_path, monkeypatch):
    path = stored(tmp_path, [({}, [{"loss": 1}] * 4)] * 3)
    with monkeypatch.context() as patch:
        patch.setattr(queries, "READING_SECONDS", 0)
        partial = sweep(path)
        assert partial["unread"] == 3 and ask(path, kind="curves", trials=[1], points=200)["1"]["unread"] == 4
    assert len(sweep(path, partial["version"])["trials"]) == 3


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_an_experiment_of_any_format_has_its_pages(tmp_path, version):
    path = shutil.copytree(Path(__file__).parents[2] / f"fixtures/experiment-{version}", tmp_path / "old")
    data, loaded = report_data(path, False), ty.load(path)
    for trial, (number, shown) in zip(loaded, sorted(data["trials"].items()), strict=True):
        assert (shown["status"], json.loads(shown["config"]["JSON"])) == (trial.status, trial.config)
        assert data["curves"][number]["reports"] == len(trial.history)
    assert ("param_space" in data["sweep"]["settings"]) == (version >= 4)


def test_damage_is_an_error_and_a_process_that_has_died_is_started_again(tmp_path):
    path = stored(tmp_path, [({}, [{"loss": 1}] * 3)])
    query = {"kind": "curves", "trials": [0], "points": 200}
    with closing(QueryProcess()) as process:
        assert process.ask(path, query).result()
        process._child.process.kill()
        with closing(sqlite3.connect(path / "experiment.db")) as db, db:
            db.execute("DELETE FROM reports WHERE step = 2")
        with pytest.raises(TrialyardError, match="it is damaged"):
            process.ask(path, query).result()


def test_a_log_is_followed_without_breaking_a_character_and_a_long_one_is_read_from_its_end(tmp_path):
    (log := tmp_path / "log").write_bytes("aé".encode()[:2])
    assert files.log_end(tmp_path, "log", 0) == {"text": "a", "start": 0, "end": 1}
    log.write_bytes("aé".encode())
    assert files.log_end(tmp_path, "log", 1)["text"] == "é"
    log.write_bytes(b"x" * (files.PART_BYTES + 10))
    assert files.log_end(tmp_path, "log", 3)["start"] == 10


def raised(exception, line=1):
    frames = '  File "/a/outer.py", line 9, in main\n    run()\n'
    frames += f'  File "/tmp/x1/train.py", line {line}, in run\n    f()\n'
    return f"Traceback (most recent call last):\n{frames}{exception}"


def exited(status, output):
    return f"The command exited with status {status}.{OUTPUT_FOLLOWS}{output}"


def test_errors_are_alike_if_only_their_numbers_differ():
    groups = [
        [
            raised("ValueError: got 0.5 at 0x7f3a"),
            raised("ValueError: got -1e-05 at 0x7b21\nwith more lines"),
        ],
        [raised("ValueError: got 0.5 at 0x7f3a", line=2)],
        [raised("KeyError: 'lr'")],
        [raised(f"FileNotFoundError: '/data/{name}.csv'") for name in ("train", "test")],
        [raised("RuntimeError: in loading:\n\tMissing key")],
        [raised("RuntimeError: in loading:\n\tsize mismatch")],
        [raised('  File "/env/lib/python3.11/json/decoder.py", line 355\nValueError', line=3)],
        [raised('  File "/env/lib/python3.11/json/decoder.py", line 355\nValueError', line=4)],
        [raised("ZeroDivisionError") + "\n\nDuring handling:\n\n" + raised("OSError: full")],
        [
            raised("KeyError: 'lr'")
            + "\n\nDuring handling of the above exception:\n\n"
            + raised("OSError: full")
        ],
        [exited(1, f"step {n}\n" + raised("MemoryError") + f"\nbye {'!' * n}") for n in (1, 2)],
        [exited(1, "loading\nno such file: a1.csv"), exited(1, "no such file: a2.csv")],
        [exited(2, "no such file: a1.csv")],
    ]
    keys = [{cause_of(error).key for error in group} for group in groups]
    assert all(len(each) == 1 for each in keys) and len(set().union(*keys)) == len(groups)
    assert cause_of(groups[9][0])[1:] == ("OSError: full, after KeyError: 'lr'", "train.py, line 1")


def test_exception_groups_are_told_apart_by_what_they_hold():
    def group_of(kind):
        try:
            try:
                raise kind("x")
            except kind as error:
                raise ExceptionGroup("in a TaskGroup", [error]) from None
        except ExceptionGroup:
            return traceback.format_exc()

    assert [cause_of(group_of(kind)).heading.partition(", after")[0] for kind in (OSError, KeyError)] == [
        "OSError: x",
        "KeyError: 'x'",
    ]


def test_values_that_differ_only_where_they_are_cut_still_differ(tmp_path):
    path = stored(tmp_path, [({"prompt": f"{'a' * 300}{n}{'z' * 300}"}, []) for n in range(2)])
    assert "cut" in sweep(path)["trials"][1]["config"]["prompt"]


def test_an_older_format_is_migrated_once_for_all_queries(tmp_path, monkeypatch):
    path = shutil.copytree(Path(__file__).parents[2] / "fixtures/experiment-1", tmp_path / "old")
    assert len(sweep(path)["trials"]) == 3
    monkeypatch.setattr(queries, "Reader", None)
    assert ask(path, kind="curves", trials=[0], points=200)["0"]["reports"] == 4


def test_the_table_has_tuples_and_odd_keys_of_long_configurations_as_they_were(tmp_path):
    configs = [{"shape": (n, (2, 3)), "weights": {1: 0.5}, "note": "long " * 30} for n in range(2)]
    table = sweep(stored(tmp_path, [(each, []) for each in configs]))
    assert table["first_config"]["weights/1"] == 0.5
    assert table["trials"][1]["config"]["shape"]["text"] == "(1, (2, 3))"
