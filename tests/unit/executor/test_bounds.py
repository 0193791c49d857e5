"""Sweeps that end by `time_budget_s` or `max_failed_trials`, and those that are reopened afterwards."""

from contextlib import closing
from datetime import timedelta

import pytest

import trialyard as ty
from support.driving import settings_of
from trialyard.executor import actions as act
from trialyard.executor.display import Display
from trialyard.model import messages as m
from trialyard.model.job_updates import LeaseEnded
from trialyard.model.messages import Outcome
from trialyard.model.slots import Ending
from trialyard.storage import exports
from trialyard.storage.store import Store


def statuses(sweep):
    return [each.status for each in sweep.trials]


def reopened(sweep, total, **asked):
    """Whether work is left afterwards."""
    sweep.store.close()
    with closing(Store(sweep.path)) as store:
        store.reopen(total, **asked)
        return store.has_work(store.meta("settings")["num_samples"])


def test_the_budget_stops_running_trials_drops_unstarted_ones_and_says_why(drive, capsys):
    sweep = drive(num_samples=5000, time_budget_s=timedelta(minutes=1), verbose=0)
    slot = sweep.grant()
    slot.start().report(2.0).end()
    slot.start().report(1.0)
    sweep.handle(after=60)
    assert (slot.commands, sweep.exit, sweep.wanted) == ([m.Withdraw(), m.Stop(1, 1)], None, {})
    slot.end(Outcome.STOPPED)
    assert (statuses(sweep), sweep.exit) == (["completed", "stopped"], act.Exit())
    display = Display(sweep.settings, sweep.path)
    display.show(sweep.actions)
    display.close(sweep.controller.trials)
    results = ty.load(sweep.path)
    for text in (capsys.readouterr().err, exports.summary(results), repr(results)):
        assert "time_budget_s=60" in text
    assert not reopened(sweep, 5000) and not reopened(sweep, 5000, retry_failed=True)


def test_the_budget_counts_only_time_with_a_slot_and_a_later_driver_goes_on_with_the_rest(drive):
    sweep = drive(num_samples=2, time_budget_s=60)
    sweep.handle(after=1000)
    slot = sweep.grant().start()
    sweep.handle(LeaseEnded(slot.lease, Ending.PREEMPTED), after=20)
    sweep.handle(after=1000)
    sweep.grant().start()
    sweep.handle(after=30)
    sweep = drive(num_samples=2, time_budget_s=60)
    sweep.grant().start()
    sweep.handle(after=9)
    assert statuses(sweep) == ["running", "pending"]
    sweep.handle(after=1)
    assert statuses(sweep) == ["stopped"]


def test_trials_that_were_sent_ahead_are_dropped_unless_they_or_later_ones_have_started(drive):
    sweep = drive(num_samples=100, time_budget_s=0.1)
    slot = sweep.grant()
    slot.start().end(seconds=0.02)
    other = sweep.grant()
    sweep.handle(after=0.2)
    overtaking = other.start().tasks[0].trial
    assert m.Stop(overtaking, 1) in other.commands and overtaking > 1
    for each in (slot, other):
        while each.tasks:
            each.end(Outcome.WITHDRAWN)
    assert (statuses(sweep), sweep.exit) == (["completed"] + ["stopped"] * overtaking, act.Exit())
    assert reopened(sweep, 100, add_samples=1)
    assert statuses(sweep) == ["completed", *["pending"] * (overtaking - 1), "stopped"]


def test_only_trials_that_failed_for_good_count_and_retrying_them_carries_the_sweep_on(drive):
    given = {
        "num_samples": 4,
        "max_failures": 1,
        "max_failed_trials": 2,
        "param_space": {"x": ty.uniform(0, 1)},
    }
    sweep = drive(**given)
    slot, configs = sweep.grant(), [each.config for each in sweep.trials]
    for _ in range(4):
        assert len(slot.tasks) == 1
        slot.start().report(1.0, saves=True).end(Outcome.FAILED, "error", seconds=0.001)
    assert (statuses(sweep), sweep.exit) == (["failed"] * 2, act.Exit())
    assert "2 trials failed (max_failed_trials=2)" in exports.summary(ty.load(sweep.path))

    assert reopened(sweep, 4, retry_failed=True)
    assert [(each.status, each.error, each.failures) for each in sweep.trials] == [("pending", None, 0)] * 2
    sweep = drive(**given)
    slot = sweep.grant()
    assert (slot.tasks[0].attempt, slot.tasks[0].reports, bool(slot.tasks[0].checkpoint)) == (3, 2, True)
    slot.start().end(Outcome.FAILED, "error")
    while slot.tasks:
        slot.start().end()
    assert (statuses(sweep), [each.config for each in sweep.trials]) == (["completed"] * 4, configs)
    assert [each.outcome for each in sweep.trials[0].attempts] == ["failed"] * 3 + ["completed"]
    assert "ended early" not in exports.summary(ty.load(sweep.path))


def test_a_bound_that_is_met_by_the_last_trial_ends_nothing_and_added_samples_get_it_afresh(drive):
    sweep = drive(max_failed_trials=1)
    sweep.grant().start().end(Outcome.FAILED, "error")
    assert (sweep.exit, sweep.shown(act.ShowBound)) == (act.Exit(), [])
    assert reopened(sweep, 1, add_samples=3)
    sweep = drive(max_failed_trials=1, num_samples=4)
    slot = sweep.grant()
    slot.start().end()
    slot.start().end(Outcome.FAILED, "error")
    assert (statuses(sweep), sweep.exit) == (["failed", "completed", "failed"], act.Exit())


def test_samples_that_are_added_to_an_interrupted_sweep_get_no_new_budget(drive):
    sweep = drive(time_budget_s=60)
    sweep.grant().start()
    sweep.handle(after=50)
    assert reopened(sweep, 1, add_samples=1)
    assert drive(time_budget_s=60, num_samples=2).store.sweep.seconds_used == 50


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"time_budget_s": 0}, "above 0"),
        ({"time_budget_s": "1h"}, "must be a number"),
        ({"max_failed_trials": 0}, "give 1 to end it at the first"),
    ],
)
def test_bad_bounds_are_refused(given, error):
    with pytest.raises(ty.InvalidRequestError, match=error):
        settings_of(**given)
