"""What the controller does with the controls that users have changed."""

import pytest

import trialyard as ty
from trialyard.executor import actions as act
from trialyard.executor.display import Display
from trialyard.model import limits
from trialyard.model import messages as m
from trialyard.model.job_updates import LeaseEnded, LeaseOrdered, Steered
from trialyard.model.messages import Outcome
from trialyard.model.slots import Ending, Order

SPACE = {"a": ty.grid_search([1, 2]), "x": ty.uniform(0, 1)}


def statuses(sweep):
    return [each.status for each in sweep.trials]


def sending_ahead(sweep):
    slot = sweep.grant()
    slot.start().end(seconds=0.01)
    assert len(slot.tasks) > 1
    return slot.start()


def give_back_unstarted(slot):
    assert m.Withdraw() in slot.commands
    slot.say(*[m.Ended(*task[:2], 0, Outcome.WITHDRAWN) for task in slot.tasks[1:]])
    del slot.tasks[1:]


def test_lowering_concurrency_lets_trials_finish_and_gives_slots_back_and_lifting_it_asks_for_more(drive):
    sweep = drive(num_samples=100, max_concurrent_trials=3)
    slots = [sweep.grant().start(), sweep.grant().start(), sending_ahead(sweep)]
    sweep.steer(max_concurrent_trials=1)
    for slot in slots:
        give_back_unstarted(slot)
    assert (sweep.job.applied, sweep.job.running, sweep.wanted) == (1, 3, {0: 3})
    for slot in slots:
        slot.end()
    assert [slot.is_closed for slot in slots] == [True, True, False]
    assert (sweep.wanted, bool(slots[2].tasks)) == ({0: 1}, True)
    sweep.steer(max_concurrent_trials=0)
    assert sweep.wanted == {0: 9}
    assert sweep.store.meta("settings")["max_concurrent_trials"] is None


def test_added_samples_are_the_trials_of_a_sweep_that_had_them_from_the_start(drive, tmp_path_factory):
    sweep = drive(param_space=SPACE, num_samples=1)
    sweep.steer(num_samples=3)
    sweep.steer(num_samples=2)
    whole = type(sweep)(tmp_path_factory.mktemp("whole"), SPACE, num_samples=3)
    assert [each.config for each in sweep.trials] == [each.config for each in whole.trials]
    assert (sweep.job.progress.total, sweep.job.pending, sweep.store.meta("settings")["num_samples"]) == (
        6,
        6,
        3,
    )
    whole.store.close()


def test_samples_beyond_the_limit_of_trials_are_refused_aloud(drive):
    sweep = drive(param_space=SPACE)
    sweep.steer(num_samples=limits.TRIALS)
    assert (sweep.job.applied, sweep.job.progress.total) == (1, 2)
    assert "num_samples stays 1" in sweep.shown(act.ShowWarning)[0].text


def test_changed_options_are_stored_except_the_wait_for_nodes(drive):
    sweep = drive()
    sweep.steer({"priority": 5, "queue": "q", "node_wait_timeout": 60})
    stored = sweep.store.meta("settings")["options"]
    assert (stored["priority"], stored["queue"], stored["node_wait_timeout"]) == (5, "q", 0)


def test_a_running_trial_is_stopped_at_once_and_keeps_what_it_had_and_its_slot_goes_on(drive):
    sweep = drive(num_samples=2, max_failures=1)
    slot = sweep.grant().start().report(1.0, saves=True)
    sweep.steer(stopped=(0,))
    assert slot.commands == [m.Stop(0, 1)]
    assert (sweep.job.applied, sweep.job.running, sweep.job.pending, sweep.job.progress.done) == (1, 0, 1, 1)
    slot.report(2.0, saves=True).end(Outcome.FAILED, "its cleanup raised")
    trial = sweep.trials[0]
    assert (trial.status, trial.failures, trial.history, trial.error) == ("stopped", 0, [{"m": 1.0}], None)
    assert ((trial.checkpoint / "m").read_text(), trial.attempts[0].outcome) == ("1.0", "stopped")
    slot.start().end()
    assert (statuses(sweep), sweep.exit) == (["stopped", "completed"], act.Exit())


def test_a_trial_is_stopped_while_paused_in_backoff_or_pending_and_an_ended_one_is_named(drive):
    sweep = drive(num_samples=5, max_failures=5)
    first, second = sweep.grant(), sweep.grant()
    first.start().end()
    for _ in range(2):
        first.start().end(Outcome.FAILED, "error")
    sweep.handle(LeaseOrdered(second.lease, Order.EVICT))
    second.start().end(Outcome.PAUSED)
    states = [each.state for each in sweep.controller.trials.unfinished.values()]
    assert states == ["paused", "backoff", "assigned", "pending"]
    sweep.steer(stopped=(0, 1, 2, 4))
    assert sweep.job.ended_unstopped == (0,)
    sweep.handle(after=5)
    first.start().end()
    assert statuses(sweep) == ["completed", "stopped", "stopped", "completed", "stopped"]
    assert sweep.exit == act.Exit()


def test_a_trial_that_was_sent_ahead_is_stopped_even_if_it_has_just_started(drive):
    sweep = drive(num_samples=4)
    slot = sending_ahead(sweep)
    sweep.steer(stopped=(2,))
    assert m.Stop(2, 1) in slot.commands
    while slot.tasks:
        slot.report(1.0).end()
        if slot.tasks:
            slot.start()
    assert statuses(sweep) == ["completed", "completed", "stopped", "completed"]


def test_an_undrawn_trial_is_stopped_when_a_later_driver_draws_it_and_teaches_the_sampler_nothing(drive):
    given = {"param_space": {"x": ty.uniform(0, 1)}, "num_samples": 3, "search": "tpe"}
    sweep = drive(**given)
    sweep.grant().start().report(0.5)
    sweep.steer(stopped=(0, 1))
    controls, sweep = sweep.controls, drive(**given)
    sweep.grant().start().report(1.0).end()
    sweep.handle(Steered(controls, sweep.settings.options))
    assert (statuses(sweep), sweep.job.ended_unstopped) == (["stopped", "stopped", "completed"], ())
    assert [each.state.name for each in sweep._calls._policy._study.trials] == ["FAIL", "FAIL", "COMPLETE"]
    assert not sweep.shown(act.ShowSteered)


def test_a_paused_job_starts_nothing_but_states_its_demand(drive):
    sweep = drive(num_samples=50)
    slot = sending_ahead(sweep)
    sweep.steer(paused=True)
    give_back_unstarted(slot)
    slot.end()
    late = sweep.grant()
    assert (slot.tasks, late.tasks, sweep.job.running, sweep.wanted) == ([], [], 0, {0: 9})
    sweep.steer(paused=False)
    assert slot.tasks and late.tasks


@pytest.mark.parametrize("is_killed", [False, True])
def test_giving_way_for_a_pause_is_no_preemption_even_if_the_pause_is_over_by_then(drive, is_killed):
    sweep = drive(num_samples=2, adaptive=True)
    slots = [sweep.grant().start() for _ in range(2)]
    sweep.handle(LeaseOrdered(slots[1].lease, Order.EVICT))
    sweep.steer(paused=True)
    sweep.handle(LeaseOrdered(slots[0].lease, Order.EVICT))
    sweep.steer(paused=False)
    for slot in slots:
        sweep.handle(LeaseEnded(slot.lease, Ending.KILLED)) if is_killed else slot.end(Outcome.PAUSED)
    found = [(each.preemptions, each.attempts[0].outcome) for each in sweep.trials]
    assert found == [(0, "interrupted"), (1, "preempted")]


def test_the_display_says_once_what_was_changed(drive, capsys):
    sweep = drive(num_samples=2)
    sweep.steer({"priority": 3}, paused=True, num_samples=4, stopped=(1,))
    sweep.steer({"priority": 3}, paused=False)
    display = Display(sweep.settings, sweep.path)
    display.show(sweep.actions)
    display.close(sweep.controller.trials)
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "s: paused; no trial starts until the job is resumed",
        "s: priority is now 3, num_samples is now 4, trial-00001 is stopped",
        "s: carries on",
    ]
