import pytest

from support.core import FakeCluster, node
from trialyard.model.resources import Replicas
from trialyard.model.slots import Ending, Order
from trialyard.scheduler.events import JobResumed, JobSuspended, SlotsUnattended


def suspend(sweep):
    sweep.frozen = True
    sweep.cluster.send(JobSuspended(sweep.number))
    sweep.cluster.settle()


def test_a_suspended_job_keeps_only_its_running_trials_and_gets_the_rest_back_without_asking():
    cluster = FakeCluster(node("a", cpu=3))
    sweep = cluster.run("sweep")
    sweep.trials = 3
    sweep.update()
    suspend(sweep)
    assert (sweep.held, sweep.endings) == (1, [Ending.UNATTENDED] * 2)
    assert "sweep: its driver is suspended" in sweep.why()
    cluster.send(JobResumed(sweep.number))
    assert sweep.held == 3


@pytest.mark.parametrize("listed_first", [True, False])
def test_a_running_slot_goes_to_whoever_waits_once_the_head_finds_it_unattended(listed_first):
    cluster = FakeCluster(node("a", cpu=2))
    sweep = cluster.run("sweep", trials=9, priority=9)
    waiter = cluster.run("waiter", trials=2)
    listed = SlotsUnattended((sweep.leases[0].id, 999))
    if listed_first:
        cluster.send(listed)
    else:
        suspend(sweep)
    assert (sweep.held, waiter.held) == (2, 0)
    cluster.send(listed)
    suspend(sweep)
    assert (sweep.held, sweep.endings, waiter.held) == (1, [Ending.UNATTENDED], 1)


def test_a_slot_that_has_left_the_heads_list_is_kept():
    cluster = FakeCluster(node("a"))
    sweep = cluster.run("sweep")
    cluster.send(SlotsUnattended((sweep.leases[0].id,)))
    cluster.send(SlotsUnattended(()))
    suspend(sweep)
    assert sweep.held == 1


def test_nobody_gives_way_to_a_suspended_job():
    cluster = FakeCluster(node("a"))
    holder = cluster.run("holder", adaptive=True)
    urgent = cluster.submit("urgent", priority=9)
    assert holder.orders == [Order.EVICT]
    suspend(urgent)
    assert (holder.orders, holder.endings) == ([Order.KEEP], [])


def test_a_suspended_jobs_elastic_trial_does_not_grow():
    cluster = FakeCluster(node("a"))
    elastic = cluster.run("elastic", Replicas((1, 4)), adaptive=True)
    suspend(elastic)
    cluster.join(node("b", cpu=3))
    cluster.pass_time(20)
    assert elastic.orders == [Order.KEEP]


def test_a_reservation_outlasts_a_suspension():
    cluster = FakeCluster(node("a"))
    pinned = cluster.submit("pinned", pinned=True)
    cluster.send(SlotsUnattended((pinned.leases[0].id,)))
    suspend(pinned)
    assert pinned.held == 1


def test_a_suspended_job_can_be_cancelled():
    cluster = FakeCluster(node("a"))
    sweep = cluster.run("sweep", trials=2)
    suspend(sweep)
    sweep.cancel()
    cluster.settle()
    assert sweep.why() is None and cluster.all_free()
