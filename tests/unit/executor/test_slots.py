"""What becomes of slots, and of their trials when nodes fail: the controller with no cluster."""

import pytest

import trialyard as ty
from trialyard.client.job_protocol import JobProtocol
from trialyard.executor import actions as act
from trialyard.executor import events
from trialyard.executor.events import Breakage
from trialyard.executor.slots import NODE_LOSS_WAIT_SECONDS, RECOVERY_SECONDS
from trialyard.model import messages as m
from trialyard.model.job_updates import LeaseEnded, LeaseOrdered, Overrun
from trialyard.model.messages import Outcome
from trialyard.model.slots import Ending, Order
from trialyard.model.specs import JobSpec
from trialyard.rpc import manager_pb2 as pb


def outcomes(trial):
    return [each.outcome for each in trial.attempts]


def test_short_trials_are_sent_ahead_and_taken_back_from_behind_a_long_one(drive):
    sweep = drive(num_samples=50)
    slot = sweep.grant()
    slot.start().end(seconds=0.02)
    assert [task.trial for task in slot.tasks] == [1, 2, 3, 4, 5]
    slot.start()
    sweep.handle(after=1)
    assert slot.commands == [m.Withdraw()]
    slot.say(*(m.Ended(*task[:2], 0, Outcome.WITHDRAWN) for task in slot.tasks[1:]))
    assert (sweep.grant().tasks[0][:2], sweep.trials[2].attempts) == ((2, 1), [])


def test_max_concurrent_trials_holds_across_shapes(drive):
    space = {"cpu": ty.grid_search([0.5, 1])}
    sweep = drive(param_space=space, resources=dict, num_samples=4, max_concurrent_trials=2)
    slots = [sweep.grant(), sweep.grant(shape=1), sweep.grant(ready=False)]
    assert sweep.wanted == {0: 1, 1: 1}
    assert [(len(slot.tasks), slot.is_closed) for slot in slots] == [(1, False), (1, False), (0, True)]


def test_a_lease_is_released_only_once_ray_has_nothing_left_in_it(drive):
    sweep = drive(num_samples=2)
    slot = sweep.grant().start()
    sweep.handle(LeaseOrdered(slot.lease, Order.RETURN))
    slot.end()
    assert (slot.is_closed, sweep.released) == (True, [])
    sweep.handle(events.SlotRemoved(slot.lease))
    assert sweep.released == [slot.lease]


def test_a_trial_that_calls_ray_moves_the_sweep_to_actors_without_a_retry(drive):
    sweep = drive(num_samples=3)
    first, second = sweep.grant().start(), sweep.grant().start()
    first.end(Outcome.NEEDS_ACTOR)
    second.end()
    assert [(slot.opened.generation, slot.opened.forked) for slot in (first, second)] == [(1, False)] * 2
    first.ready()
    first.start().end()
    assert (outcomes(sweep.trials[0]), sweep.trials[0].failures) == (["restarted", "completed"], 0)


def test_a_node_that_is_lost_in_an_update_that_lists_all_leases_restarts_its_trial(drive):
    sweep, protocol = drive(), JobProtocol(JobSpec("key", "name"))
    granted = pb.Lease(id=1, places=[pb.Place(node="a", ray_id="ray-a")])
    sweep.handle(*protocol.receive(pb.JobNews(leases=[granted], complete=True)))
    sweep.slots[1].ready()
    sweep.slots[1].start()
    lost = pb.Lease(id=1, order=pb.ORDER_ENDED, ending=Ending.NODE_LOST)
    repeats = [pb.JobNews(leases=[lost], complete=True), pb.JobNews(complete=True)]
    sweep.handle(*(update for news in repeats for update in protocol.receive(news)))
    (trial,) = sweep.trials
    assert (trial.status, trial.failures, outcomes(trial), sweep.wanted) == ("pending", 0, ["lost"], {0: 1})


@pytest.mark.parametrize(("node_is_lost", "expected"), [(True, "lost"), (False, "failed")])
def test_a_failure_across_nodes_waits_in_case_one_of_them_was_lost(drive, node_is_lost, expected):
    sweep = drive(resources=ty.Replicas(2))
    slot = sweep.grant("a", "b").start()
    slot.end(Outcome.FAILED, "Connection closed by peer")
    sweep.handle(*[LeaseEnded(slot.lease, Ending.NODE_LOST)] * node_is_lost, after=1)
    sweep.handle(after=NODE_LOSS_WAIT_SECONDS)
    assert outcomes(sweep.trials[0]) == [expected]


def test_replicas_that_have_not_started_are_asked_to_give_way_and_never_withdrawn(drive):
    sweep = drive(resources=ty.Replicas(2), adaptive=True)
    slot = sweep.grant("a", "b")
    sweep.handle(LeaseOrdered(slot.lease, Order.EVICT))
    assert [(type(each), *each) for each in slot.commands] == [(m.GiveWay, 0, 1)]


def test_a_node_whose_disk_fills_is_reported_and_its_trial_moves_without_a_retry(drive):
    sweep = drive()
    slot = sweep.grant("a").start()
    slot.end(Outcome.NODE_FAULT, "no space")
    assert slot.is_closed and sweep.faults == [("ray-a", "no space")]
    sweep.grant("b").start().end()
    assert (outcomes(sweep.trials[0]), sweep.trials[0].failures) == (["lost", "completed"], 0)


@pytest.mark.parametrize(("nodes", "count"), [("aba", 3), ("a" * 10, 10)])
def test_a_trial_that_sickens_node_after_node_is_given_up_and_one_bad_node_gets_longer(drive, nodes, count):
    sweep = drive()
    for node in nodes:
        assert sweep.trials[0].status == "pending"
        sweep.grant(node).start().end(Outcome.NODE_FAULT, "no space")
    assert f"given up: it was lost {count} times" in sweep.trials[0].error
    assert "no space" in sweep.trials[0].error


@pytest.mark.parametrize("breakage", [Breakage.DIED, Breakage.SCRATCH, Breakage.ENVIRONMENT])
def test_a_node_that_cannot_start_slots_is_reported_and_never_ends_a_sweep_that_runs_elsewhere(
    drive, breakage
):
    sweep = drive(num_samples=2)
    sweep.grant("good").start()
    for _ in range(5):
        sweep.grant("bad", ready=False).broke(breakage, "Traceback (most recent call last):\nthe cause")
        sweep.handle(after=NODE_LOSS_WAIT_SECONDS)
    assert (sweep.exit, sweep.faults) == (None, [("ray-bad", "a slot could not start: the cause")] * 5)


def test_an_environment_that_starts_nowhere_ends_the_sweep_and_blames_one_node_at_most(drive):
    sweep = drive(num_samples=9)
    for _ in range(3):
        assert not sweep.exit
        for slot in [sweep.grant(node, ready=False) for node in "abc"]:
            slot.broke(Breakage.ENVIRONMENT, "no such package")
        sweep.handle(after=NODE_LOSS_WAIT_SECONDS)
    assert str(sweep.exit.error) == "Trials cannot be started on a: no such package"
    assert [node for node, _ in sweep.faults] == ["ray-a"]


def test_a_sweep_whose_slots_stop_starting_on_every_node_ends(drive):
    sweep = drive(num_samples=9)
    sweep.handle(LeaseEnded(sweep.grant().lease, Ending.RECALLED))
    for node in "aaaabc":
        assert not sweep.exit
        sweep.grant(node, ready=False).broke(Breakage.DIED, "it crashed")
        sweep.handle(after=NODE_LOSS_WAIT_SECONDS)
    assert "cannot be started" in str(sweep.exit.error)


def test_a_sweep_whose_slots_stop_starting_on_the_few_nodes_that_it_can_use_ends_too(drive):
    sweep = drive(num_samples=9)
    sweep.handle(LeaseEnded(sweep.grant().lease, Ending.RECALLED))
    for node in "ab" * 5:
        assert not sweep.exit
        sweep.grant(node, ready=False).broke(Breakage.ENVIRONMENT, "no such package")
        sweep.handle(after=NODE_LOSS_WAIT_SECONDS)
    assert "cannot be started" in str(sweep.exit.error)


def test_an_unreadable_checkpoint_fails_its_own_trial_and_not_the_one_before_it(drive):
    sweep = drive(num_samples=9)
    slot = sweep.grant()
    slot.start().end(seconds=0.01)
    slot.start().broke(Breakage.UNREADABLE_CHECKPOINT, "it is gone", trial=2)
    assert [each.status for each in sweep.trials[:4]] == ["completed", "pending", "failed", "pending"]


@pytest.mark.parametrize("ending", [Ending.UNATTENDED, None])
def test_a_trial_that_ended_while_the_driver_was_suspended_is_not_run_again(drive, ending):
    sweep = drive(num_samples=2)
    finished, silent = sweep.grant().start(), sweep.grant().start()
    sweep.handle(LeaseEnded(finished.lease, ending), LeaseEnded(silent.lease, ending), after=3600)
    finished.report(1).end()
    assert (finished.is_closed, silent.is_closed) == (True, False)
    sweep.handle(after=RECOVERY_SECONDS)
    assert [(each.status, outcomes(each)) for each in sweep.trials] == [
        ("completed", ["completed"]), ("pending", ["interrupted"]),
    ]  # fmt: skip


def test_after_an_interrupt_trials_give_way_and_no_milder_order_takes_that_back(drive):
    sweep = drive(num_samples=3)
    slot = sweep.grant().start()
    sweep.handle(events.Interrupted(), LeaseOrdered(slot.lease, Order.KEEP))
    assert (slot.commands[-1], sweep.wanted, sweep.exit) == (m.GiveWay(0, 1), {}, None)
    slot.report(1, saves=True).end(Outcome.PAUSED)
    assert isinstance(sweep.exit.error, KeyboardInterrupt)
    assert (outcomes(sweep.trials[0]), sweep.trials[0].preemptions) == (["interrupted"], 0)


@pytest.mark.parametrize(("second", "after", "ends"), [(True, 0, True), (False, 0, False), (False, 31, True)])
def test_a_second_ctrl_c_or_the_grace_period_ends_the_wait_and_a_second_hangup_does_not(
    drive, second, after, ends
):
    sweep = drive()
    sweep.grant().start()
    sweep.handle(events.Interrupted(insists=False))
    sweep.handle(events.Interrupted(insists=second), after=after)
    assert (bool(sweep.exit), len(sweep.shown(act.ShowStopping))) == (ends, 1)


def timed_out(slot, run):
    return LeaseEnded(slot.lease, Ending.TIMED_OUT, Overrun(run, 7200))


@pytest.mark.parametrize("dies_first", [False, True])
def test_a_trial_that_times_out_spends_a_retry_and_its_error_names_the_setting(drive, dies_first):
    sweep = drive(max_failures=1)
    for _ in range(2):
        slot = sweep.grant().start()
        if dies_first:
            slot.broke(Breakage.DIED)
        sweep.handle(timed_out(slot, 1))
    (trial,) = sweep.trials
    assert (trial.status, outcomes(trial)) == ("failed", ["failed", "failed"])
    assert "longer than the max_trial_time of its queue, 2h" in trial.error


@pytest.mark.parametrize("has_started", [False, True])
def test_the_trial_after_the_one_that_was_timed_is_not_blamed(drive, has_started):
    sweep = drive(num_samples=2)
    slot = sweep.grant().start()
    slot.end()
    if has_started:
        slot.start()
    sweep.handle(timed_out(slot, 1))
    assert [(each.status, each.failures) for each in sweep.trials] == [("completed", 0), ("pending", 0)]


def test_trials_that_were_sent_ahead_of_one_that_times_out_lose_nothing(drive):
    sweep = drive(num_samples=4, max_failures=0)
    slot = sweep.grant()
    slot.start().end(seconds=0.01)
    sweep.handle(timed_out(slot.start(), 2))
    assert [each.status for each in sweep.trials] == ["completed", "failed", "pending", "pending"]
    assert [each.attempts for each in sweep.trials[2:]] == [[], []]


def test_a_stopped_trial_whose_code_outlasts_the_time_limit_stays_stopped(drive):
    sweep = drive(num_samples=2)
    slot = sweep.grant().start()
    sweep.steer(stopped=(0,))
    sweep.handle(timed_out(slot, 1))
    assert [(each.status, each.failures) for each in sweep.trials] == [("stopped", 0), ("pending", 0)]
