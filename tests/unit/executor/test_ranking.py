"""Which value ranks a trial, in the driver, for samplers, and in all that shows stored results."""

import csv
import io
import json
import math
import pickle
import shutil
import sqlite3
from argparse import Namespace
from contextlib import closing
from pathlib import Path

import optuna
import pytest

import trialyard as ty
from support.driving import settings_of
from support.stored import stored
from trialyard.executor.display import Display
from trialyard.model.messages import Outcome
from trialyard.model.param_space import ParamSpace
from trialyard.storage import exports
from trialyard.storage.results import read_results
from trialyard.storage.store import Reader
from trialyard.summary.report import report_data

NAN = math.nan
FIXTURES = Path(__file__).parents[2] / "fixtures"


def play(sweep, *curves):
    """A None in a curve is a report without the metric."""
    slot = sweep.grant()
    for curve in curves:
        slot.start()
        for score in curve:
            slot.report(score)
        slot.end()
    return ty.load(sweep.path)


def csv_rows(results):
    exports.write_csv(results, file := io.StringIO())
    return list(csv.DictReader(io.StringIO(file.getvalue())))


@pytest.mark.parametrize(
    ("rank_by", "scores", "best"), [("last", [5, 3, None, None, 4], 1), ("best", [2, 3, 1, None, 4], 2)]
)
def test_the_driver_the_sampler_and_the_results_agree_on_each_score(drive, rank_by, scores, best):
    class Listens(optuna.samplers.RandomSampler):
        def after_trial(self, study, trial, state, values):
            learnt.append(values and values[0])

    learnt, arguments = [], {"num_samples": 5, "rank_by": rank_by, "search": Listens()}
    sweep = drive(**arguments)
    results = play(sweep, [2, 5], [3, None], [1, NAN, None], [None], [NAN, 4, None, None])
    assert [trial.score for trial in results] == learnt == scores
    assert results.best is results.trials[best] and sweep.controller.trials.best.number == best
    assert sweep.job.progress.best == scores[best]

    learnt.clear()
    assert drive(**arguments).controller.trials.best.number == best and learnt == scores


@pytest.mark.parametrize("resumes", [False, True], ids=["retry", "resume"])
@pytest.mark.parametrize(
    ("rank_by", "before", "score"), [("last", [3, 4], 4), ("best", [3, 4], 3), ("last", [3, NAN], None)]
)
def test_reports_that_are_rewound_no_longer_count(drive, rank_by, before, score, resumes):
    sweep = drive(rank_by=rank_by, max_failures=1)
    slot = sweep.grant().start().report(before[0]).report(before[1]).report(None, saves=True).report(1)
    if resumes:
        slot = (sweep := drive(rank_by=rank_by)).grant()
    else:
        slot.end(Outcome.FAILED, "boom")
    slot.start().report(None).end()
    assert sweep.trials[0].score == score


@pytest.mark.parametrize("rank_by", ["last", "best"])
def test_the_best_checkpoint_goes_by_the_value_that_was_reported_with_it(drive, rank_by):
    sweep = drive(rank_by=rank_by)
    slot = sweep.grant().start().report(1).report(None, saves=True).report(5, saves=True)
    slot.report(4, saves=True).report(6, saves=True).end()
    assert (sweep.trials[0].best_checkpoint / "m").read_text() == "4"


def test_of_equal_trials_the_first_is_best_whichever_ends_first(drive):
    sweep = drive(num_samples=2)
    for slot in reversed([sweep.grant(), sweep.grant()]):
        slot.start().report(1).end()
    assert (sweep.controller.trials.best.number, ty.load(sweep.path).best.id) == (0, "trial-00000")


def test_every_table_shows_the_score_of_a_trial_whose_last_report_lacks_the_metric(drive):
    results = play(drive(num_samples=2, param_space={"x": ty.uniform(5, 6)}), [0.75], [0.125, None])
    exports.write_json(results, file := io.StringIO())
    assert [each["score"] for each in json.loads(file.getvalue())] == [0.75, 0.125]
    assert [list(row.items())[-1] for row in csv_rows(results)] == [("score", "0.75"), ("score", "0.125")]
    assert list(results.to_dataframe().iloc[:, -1]) == [0.75, 0.125]
    assert exports.summary(results).splitlines()[3].split()[:4] == ["trial-00001", "completed", "2", "0.125"]
    assert "<td>trial-00001</td><td>completed</td><td>0.125</td>" in results._repr_html_()
    assert [each["score"] for each in report_data(results.path, False)["sweep"]["trials"]] == [0.75, 0.125]


def test_a_metric_that_is_called_score_keeps_its_column(tmp_path):
    (row,) = csv_rows(ty.load(stored(tmp_path, [({}, [{"loss": 1.5, "score": 7}])])))
    assert (row["score"], row["trial/score"]) == ("7", "1.5")


def test_a_value_that_was_drawn_in_an_object_has_its_own_column(drive):
    space = {"args": Namespace(depth=ty.grid_search([3]))}
    loaded = play(drive(param_space=space), [1])
    returned = read_results(loaded.path, ParamSpace(space))
    assert (loaded.best.config, returned.best.config) == (
        {"args": {"depth": 3}},
        {"args": Namespace(depth=3)},
    )
    for results in (loaded, returned):
        assert csv_rows(results)[0]["config/args/depth"] == "3"
        assert "args/depth=3" in exports.summary(results) and "config/args/depth" in results._repr_html_()


@pytest.mark.parametrize(("rank_by", "best"), [("last", "trial-00001"), ("best", "trial-00000")])
def test_a_best_trial_that_was_stopped_early_gets_a_remark(drive, capsys, rank_by, best):
    class StopsTheSecond(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return trial.number == 1

    sweep = drive(num_samples=2, early_stopping=StopsTheSecond(), rank_by=rank_by)
    slot = sweep.grant().start()
    for score in (2, 1, 9):
        slot.report(score, awaits_decision=True)
    slot.end()
    slot.start().report(3, awaits_decision=True).end(Outcome.STOPPED)
    Display(sweep.settings, sweep.path).close(sweep.controller.trials)
    results = ty.load(sweep.path)
    assert results.best.id == best
    pages = report_data(sweep.path, False)["sweep"]["remark"], results._repr_html_()
    for text in (capsys.readouterr().out, exports.summary(results), *pages):
        says = "trial-00001, was stopped early, after 1 report." in text and "rank_by=" in text
        assert says == (rank_by == "last")


def test_the_summary_counts_the_trials_that_completed_without_a_score(drive, capsys):
    sweep = drive(num_samples=2)
    slot = sweep.grant()
    slot.start().report(1).end()
    slot.start().end()
    Display(sweep.settings, sweep.path).close(sweep.controller.trials)
    assert "Not ranked: 1 that completed" in capsys.readouterr().out


@pytest.mark.parametrize(("value", "score"), [("0.5", 0.5), ("NaN", None)])
def test_format_1_gets_the_corrected_score_without_being_changed(tmp_path, value, score):
    path = shutil.copytree(FIXTURES / "experiment-1", tmp_path / "old")
    with closing(sqlite3.connect(path / "experiment.db")) as db, db:
        (settings,) = db.execute("SELECT value FROM meta WHERE key = 'settings'").fetchone()
        settings = json.dumps(json.loads(settings) | {"metric": "y", "mode": "min"})
        db.execute("UPDATE meta SET value = ? WHERE key = 'settings'", [settings])
        db.execute("UPDATE trials SET score = NULL, covered_score = NULL WHERE number = 0")
        for step, text, number in ((3, f'{{"y": {value}}}', score), (4, '{"test": 1}', None)):
            change = "UPDATE reports SET metrics = ?, score = ? WHERE trial = 0 AND step = ?"
            db.execute(change, [text, number, step])
    before = (path / "experiment.db").read_bytes()
    assert ty.load(path).trials[0].score == score
    with closing(Reader(path)) as reader:
        assert next(reader.trials()).row.covered_score == score
    assert (path / "experiment.db").read_bytes() == before


def test_results_that_format_1_pickled_have_scores_and_tables():
    results, _ = pickle.loads((FIXTURES / "results-1.pickle").read_bytes())
    assert results.best.score == 4 and "trial-00001" in results._repr_html_()


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ({"rank_by": "max"}, "'last' or 'best'"),
        ({"rank_by": "best", "metric": None, "mode": None}, "needs metric"),
    ],
)
def test_a_bad_rank_by_is_refused(given, says):
    with pytest.raises(ty.InvalidRequestError, match=says):
        settings_of(**given)
