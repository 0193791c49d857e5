"""A queue's `max_trial_time`."""

import pytest

from support.core import FakeCluster, node
from trialyard.model.slots import Ending, Order
from trialyard.scheduler import events


def limit(time):
    return {"default": {"max_trial_time": time}}


@pytest.fixture
def cluster():
    return FakeCluster(node("a", 1), queues=limit("100s"))


def is_timed_out_after(cluster, sweep, seconds):
    """And not a second sooner."""
    (lease,) = sweep.running
    cluster.wait(seconds - 1)
    assert not lease.ending
    cluster.wait(1)
    return lease.ending == Ending.TIMED_OUT


def test_time_counts_for_each_attempt_and_not_for_its_lease_or_the_start_of_its_slot(cluster):
    sweep = cluster.submit("sweep", trials=5)
    cluster.wait(500)
    cluster.settle()
    for _ in range(2):
        cluster.wait(99)
        sweep.finish()
    assert is_timed_out_after(cluster, sweep, 100)


def test_an_adaptive_trial_is_asked_to_checkpoint_and_goes_back_in_line(cluster):
    sweep, other = cluster.run("sweep", adaptive=True), cluster.run("other", priority=-1)
    cluster.wait(100)
    assert sweep.orders == [Order.EVICT]
    cluster.settle()
    assert (sweep.endings, sweep.held, other.held) == ([Ending.PREEMPTED], 1, 0)


def test_an_adaptive_trial_times_out_once_its_grace_period_has_run_out(cluster):
    sweep = cluster.run("sweep", adaptive=True, grace_period=30)
    cluster.wait(100)
    assert is_timed_out_after(cluster, sweep, 30)


def test_a_trial_that_starts_just_as_the_grace_period_of_the_last_runs_out_is_not_blamed(cluster):
    sweep = cluster.run("sweep", trials=2, adaptive=True, grace_period=30)
    cluster.wait(100)
    cluster.wait(29.9)
    (lease,) = sweep.leases
    sweep.update([events.SlotReport(lease.id, lease.slot, lease.runs + 1)])
    cluster.wait(0.2)
    assert (lease.ending, lease.order) == (None, Order.KEEP)


def test_a_pinned_job_is_ended_with_the_name_of_the_setting(cluster):
    shell = cluster.run("shell", pinned=True)
    cluster.wait(100)
    cluster.clean()
    assert shell.job.outcome == "failed" and "max_trial_time of its queue, 100s" in shell.job.outcome_reason
    assert cluster.all_free()


@pytest.mark.parametrize("pinned", [False, True])
def test_a_first_trial_keeps_its_time_across_a_restart_however_long_its_slot_took_to_start(cluster, pinned):
    sweep = cluster.submit("sweep", pinned=pinned)
    cluster.wait(80)
    cluster.settle()
    cluster.wait(10)
    cluster.send(events.NodeJoined(node("b", 1)))  # The store's clock moves only when something is stored.
    cluster.restart()
    (lease,) = sweep.leases
    cluster.wait(89)
    assert not lease.ending
    cluster.wait(1)
    assert lease.ending


def test_a_later_trial_is_not_charged_the_time_of_the_first_after_a_restart(cluster):
    sweep = cluster.run("sweep", trials=2)
    cluster.wait(99)
    sweep.finish()
    cluster.restart(reconnect=False)
    cluster.wait(5)
    sweep.reconnect()
    cluster.send(events.NodeJoined(node("a", 1)))
    assert is_timed_out_after(cluster, sweep, 100)


def test_a_restarted_manager_still_knows_which_trial_has_timed_out(cluster):
    sweep = cluster.run("sweep", trials=3)
    sweep.finish()
    cluster.wait(100)
    cluster.restart(reconnect=False)
    (lease,) = cluster.ledger.leases.values()
    assert (lease.ending, lease.runs, lease.time_limit) == (Ending.TIMED_OUT, 2, 100)


def test_the_limit_that_a_trial_has_passed_is_still_named_once_a_reload_has_lifted_it(cluster):
    (lease,) = cluster.run("sweep").leases
    cluster.wait(100)
    cluster.configure()
    assert lease.time_limit == 100


@pytest.mark.parametrize("restarts", [False, True])
def test_a_new_limit_spares_the_running_attempt_and_binds_the_next(restarts):
    cluster = FakeCluster(node("a", 1))
    sweep = cluster.run("sweep", trials=5)
    sweep.finish()
    cluster.configure(limit("10s"))
    if restarts:
        cluster.restart()
    cluster.wait(1000)
    sweep.finish()
    sweep.finish()
    if restarts:
        cluster.restart()
    assert is_timed_out_after(cluster, sweep, 10)


@pytest.mark.parametrize(("limits", "seconds"), [(["10s"], 100), (["200s"], 200), (["200s", "10s"], 200)])
def test_a_running_attempt_has_the_longest_limit_that_held_since_it_began(cluster, limits, seconds):
    sweep = cluster.run("sweep")
    for each in limits:
        cluster.configure(limit(each))
    cluster.restart()
    assert is_timed_out_after(cluster, sweep, seconds)


def test_a_limit_that_is_lifted_and_set_again_spares_the_running_attempt(cluster):
    sweep = cluster.run("sweep")
    cluster.configure()
    cluster.wait(500)
    cluster.configure(limit("100s"))
    cluster.wait(500)
    assert sweep.held == 1


def test_raising_the_limit_saves_a_trial_in_the_last_moment_of_its_grace_period(cluster):
    sweep = cluster.run("sweep", adaptive=True, grace_period=30)
    cluster.wait(100)
    cluster.wait(29.9)
    cluster.configure(limit("1h"))
    cluster.wait(0.2)
    assert sweep.orders == [Order.KEEP]
