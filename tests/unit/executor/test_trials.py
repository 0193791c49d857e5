"""What becomes of trials: the controller against a real store, with no cluster."""

import sys

import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trialyard as ty
from support.driving import Driven
from trialyard.executor import actions as act
from trialyard.executor import events
from trialyard.executor.controller import LOOKAHEAD
from trialyard.executor.states import IllegalChangeError, TrialState
from trialyard.model import messages as m
from trialyard.model.job_updates import LeaseEnded, LeaseOrdered, ShapeRefused
from trialyard.model.messages import Outcome
from trialyard.model.slots import Ending, Order


class StopsAtOnce(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        return True


def test_each_attempt_is_stored_with_its_node_times_and_outcome(drive):
    sweep = drive(max_failures=1)
    slot = sweep.grant("a").start().report(1, saves=True)
    assert [each[:5] for each in sweep.trials[0].attempts] == [(1, "a", 1000, None, "running")]
    sweep.handle(LeaseEnded(slot.lease, Ending.NODE_LOST), after=5)
    slot = sweep.grant("b").start()
    sweep.handle(after=1)
    slot.report(2).end(Outcome.FAILED, "boom")
    sweep.handle(after=1)
    slot.start().report(3).end()

    (trial,) = sweep.trials
    assert [each[:5] for each in trial.attempts] == [
        (1, "a", 1000, 1005, "lost"), (2, "b", 1005, 1006, "failed"), (3, "b", 1007, 1007, "completed"),
    ]  # fmt: skip
    assert (trial.history, trial.report_times, trial.failures) == ([{"m": 1}, {"m": 3}], [1000, 1007], 1)
    assert sweep.exit == act.Exit()


def test_an_attempt_whose_driver_died_is_interrupted_and_the_numbers_go_on(drive):
    first = drive()
    first.grant().start()
    first.store.close()
    assert [each[3:5] for each in first.trials[0].attempts] == [(None, "interrupted")]
    second = drive()
    second.grant().start()
    assert [(each.number, each.outcome) for each in second.trials[0].attempts] == [
        (1, "interrupted"),
        (2, "running"),
    ]


def test_a_paused_trial_keeps_its_place_and_spends_no_retry(drive):
    sweep = drive(num_samples=3, adaptive=True)
    slot = sweep.grant().start()
    sweep.handle(LeaseOrdered(slot.lease, Order.EVICT))
    assert slot.commands[-1] == m.GiveWay(0, 1)
    slot.report(1, saves=True).end(Outcome.PAUSED)
    assert slot.is_closed and sweep.controller.trials.unfinished[0].state == TrialState.PAUSED

    (task,) = sweep.grant().tasks
    assert (task.trial, task.attempt, task.reports, task.checkpoint) == (
        0,
        2,
        1,
        "trial-00000/checkpoint_000001",
    )
    trial = sweep.trials[0]
    assert (trial.status, trial.preemptions, trial.failures) == ("pending", 1, 0)


def test_a_message_about_an_earlier_attempt_changes_nothing(drive):
    sweep = drive(max_failures=1)
    slot = sweep.grant().start()
    late = [slot.reported(7, saves=True), m.Ended(0, 1, 0, Outcome.COMPLETED), m.Started(0, 1, 0)]
    slot.end(Outcome.FAILED)
    slot.start().say(*late)
    sweep.handle(events.Judged(0, 1, m.Instruction.STOP))
    (trial,) = sweep.trials
    assert (trial.status, trial.history, trial.checkpoint, len(trial.attempts)) == ("running", [], None, 2)


def test_a_trial_is_given_up_after_three_losses_in_a_row(drive):
    sweep = drive()
    for made_progress in (False, False, True, False, False):
        assert sweep.trials[0].status == "pending"
        slot = sweep.grant().start().report(1, saves=True)
        sweep.handle(LeaseEnded(slot.lease, Ending.NODE_LOST), after=100 * made_progress)
    assert "given up: it was lost 3 times" in sweep.trials[0].error


def test_retries_run_out(drive):
    sweep = drive(max_failures=2)
    slot = sweep.grant()
    for _ in range(3):
        slot.start().end(Outcome.FAILED, "boom")
        sweep.handle(after=1)
    (trial,) = sweep.trials
    assert (trial.status, trial.failures, trial.error) == ("failed", 3, "boom")


def test_unlimited_retries_back_off_and_give_the_slot_back_once_the_delay_is_long(drive):
    sweep, delays, slots = drive(max_failures=-1), [], set()
    slot = sweep.grant()
    for _ in range(11):
        slots.add(slot)
        slot.start().end(Outcome.FAILED, "boom")
        failed_at = sweep.now
        while not slot.tasks:
            sweep.handle(after=0.25)
            slot = sweep.grant() if slot.is_closed and sweep.wanted else slot
        delays.append(sweep.now - failed_at)
    assert delays == [0, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 60, 60]
    assert len(slots) == 6


def test_other_trials_run_while_one_backs_off(drive):
    slot = drive(num_samples=2, max_failures=-1, max_concurrent_trials=1).grant()
    for _ in range(2):
        slot.start().end(Outcome.FAILED)
    assert slot.tasks[0].trial == 1


def test_a_trial_that_saves_between_its_failures_neither_spins_nor_waits_long(drive):
    sweep = drive(max_failures=-1)
    slot = sweep.grant()
    for step in range(9):
        slot.start().report(step, saves=True).end(Outcome.FAILED)
        assert bool(slot.tasks) == (step == 0)
        sweep.handle(after=1)
    assert slot.tasks[0].attempt == 10


def test_when_one_shape_is_refused_its_trials_fail_also_those_drawn_later_and_the_rest_finish(drive):
    space = {"cpu": ty.grid_search([1, 99])}
    sweep = drive(param_space=space, resources=dict, num_samples=LOOKAHEAD)
    slot = sweep.grant()
    while not sweep.exit:
        refused = [shape for shape, (request, _) in sweep.job.demands.items() if "99" in str(request)]
        assert refused or slot.tasks, "It hangs."
        sweep.handle(*(ShapeRefused(shape, "too large") for shape in refused))
        ends = [(m.Started(*task[:2], 1), m.Ended(*task[:2], 1, Outcome.COMPLETED)) for task in slot.tasks]
        slot.tasks.clear()
        slot.say(*(message for pair in ends for message in pair))
    assert {(each.config["cpu"], each.status, each.error) for each in sweep.trials} == {
        (1, "completed", None), (99, "failed", "too large"),
    }  # fmt: skip


def test_a_resources_function_that_raises_fails_that_trial_alone(drive):
    sweep = drive(
        param_space={"n": ty.grid_search([0, 1])}, resources=lambda config: {"cpu": 1 / config["n"]}
    )
    sweep.grant().start().end()
    assert [each.status for each in sweep.trials] == ["failed", "completed"]
    assert "ZeroDivisionError" in sweep.trials[0].error


def test_a_huge_sweep_is_drawn_a_little_at_a_time(drive):
    assert drive(num_samples=10**9).controller.trials.drawn == LOOKAHEAD


def test_a_policy_that_learns_is_asked_only_when_a_slot_is_free(drive):
    sweep = drive(param_space={"x": ty.uniform(0, 1)}, search="tpe", num_samples=5)
    assert (len(sweep.trials), sweep.wanted) == (0, {0: 5})
    sweep.grant().start().report(1).end()
    assert [each.status for each in sweep.trials] == ["completed", "pending"]


def test_a_trial_that_the_policy_stops_is_told_so_and_stored_as_stopped(drive):
    sweep = drive(early_stopping=StopsAtOnce())
    slot = sweep.grant().start().report(1, awaits_decision=True)
    assert (slot.commands, sweep.trials[0].status, sweep.exit) == (
        [m.Decision(0, 1, m.Instruction.STOP)],
        "stopped",
        None,
    )
    slot.end(Outcome.STOPPED)
    assert sweep.exit == act.Exit()


def test_an_illegal_change_names_the_trials_history(drive):
    sweep = drive()
    sweep.grant("a").start()
    trials = sweep.controller.trials
    with pytest.raises(
        IllegalChangeError, match=r"(?s)pending -> assigned.*attempt 1 on a.*running -> running"
    ):
        trials.start(trials.unfinished[0], "b", "[]", 0)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.sampled_from(["report", "report", "checkpoint", "pause", "commit", "crash"]), max_size=25))
def test_history_has_no_gap_and_no_repeat_whatever_interrupts_it(tmp_path_factory, steps):
    path = tmp_path_factory.mktemp("sweep")
    sweep = Driven(path)
    slot = sweep.grant()

    def restart():
        saved = slot.start().tasks[0].checkpoint
        return int((path / saved / "m").read_text()) if saved else 0

    done, unsent = restart(), []
    for action in steps:
        if action in ("report", "checkpoint"):
            done += 1
            unsent.append(slot.reported(done, saves=action == "checkpoint"))
            continue
        if action == "crash":
            sweep.store.close()
            sweep = Driven(path)
            slot = sweep.grant()
        else:
            slot.say(*unsent)
        if action == "pause":
            slot.end(Outcome.PAUSED)
        done, unsent = done if action == "commit" else restart(), []
    slot.say(*unsent)
    sweep.store.close()
    assert [each["m"] for each in ty.load(path).trials[0].history] == list(range(1, done + 1))
    assert len(list(path.glob("trial-*/checkpoint_*"))) <= 2


def test_a_decision_to_stop_that_came_too_late_for_one_attempt_stops_the_next(drive):
    sweep = drive(early_stopping=StopsAtOnce())
    slot = sweep.grant().start()
    report = events.SlotMessages(slot.lease, 0, 0, [slot.reported(1, awaits_decision=True)])
    sweep.handle(report, LeaseEnded(slot.lease, Ending.NODE_LOST))
    sweep.grant().start().report(1, awaits_decision=True)
    assert sweep.trials[0].status == "stopped"


def test_after_a_signal_handler_has_raised_in_a_tick_nothing_more_is_committed(drive, monkeypatch):
    sweep = drive()
    slot = sweep.grant().start().report(1)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("trialyard.storage.store.put_rows", lambda *_, **__: sys.exit())
        slot.report(2)
    sweep.handle(events.ShuttingDown())
    assert sweep.trials[0].history == [{"m": 1}]
