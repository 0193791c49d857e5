import pytest

from support.core import FakeCluster, node
from trialyard.model.resources import Replicas
from trialyard.model.slots import Ending, Order, SlotActivity
from trialyard.scheduler.events import SlotReport

KEEP, PAUSE, RETURN, EVICT = Order.KEEP, Order.PAUSE, Order.RETURN, Order.EVICT


def one_second_apart(cluster, names, resources=None, **settings):
    sweeps = []
    for name in names:
        sweeps.append(cluster.run(name, resources, **settings))
        cluster.wait(1)
    return sweeps


def test_an_urgent_job_evicts_only_the_newest_trials_that_it_needs():
    cluster = FakeCluster(node("a", 4))
    long = cluster.run("long", trials=9, adaptive=True)
    cluster.wait(1)
    long.finish(long.leases[0])
    urgent = cluster.submit("urgent", {"cpu": 2}, priority=10)
    assert long.orders == [EVICT, KEEP, KEEP, EVICT]
    cluster.settle()
    assert (urgent.held, long.held, long.endings) == (1, 2, [Ending.PREEMPTED] * 2)
    urgent.finish()
    assert long.held == 4


def test_the_lowest_priority_is_evicted_before_the_newest():
    cluster = FakeCluster(node("a", 2))
    low = cluster.run("low", adaptive=True, priority=-1)
    cluster.wait(1)
    middle = cluster.run("middle", adaptive=True)
    cluster.submit("urgent", priority=10)
    assert (low.orders, middle.orders) == ([EVICT], [KEEP])


def test_a_victim_on_a_node_that_could_not_hold_the_job_is_put_back():
    cluster = FakeCluster(node("small", 1), node("big", 2))
    on_big, on_small = (
        cluster.run("x", {"cpu": 2}, adaptive=True),
        cluster.run("y", adaptive=True, priority=-1),
    )
    cluster.submit("urgent", {"cpu": 2}, priority=10)
    assert (on_big.orders, on_small.orders) == ([EVICT], [KEEP])


def test_nobody_is_evicted_where_no_node_could_be_cleared():
    cluster = FakeCluster(*(node(name, 16, 8) for name in "abcd"))
    high = cluster.run("high", {"gpu": 6}, trials=4, adaptive=True, priority=10)
    low = cluster.run("low", {"gpu": 2}, trials=4, adaptive=True)
    whole = cluster.run("whole", {"gpu": 8}, priority=10)
    assert (low.orders, low.endings, high.endings, whole.held) == ([KEEP] * 4, [], [], 0)


def test_an_idle_slot_goes_before_any_trial_is_evicted():
    cluster = FakeCluster(node("a", 2))
    idle, busy = cluster.run("idle", priority=1), cluster.run("busy", adaptive=True)
    idle.update([SlotReport(idle.leases[0].id, SlotActivity.IDLE, 1)])
    cluster.submit("urgent", priority=10)
    assert (idle.orders, busy.orders) == ([RETURN], [KEEP])


def test_adaptive_work_is_evicted_rather_than_waiting_for_other_work_to_end():
    cluster = FakeCluster(node("a", 2))
    non_adaptive, adaptive = cluster.run("firm", priority=-5), cluster.run("adaptive", adaptive=True)
    cluster.submit("urgent", priority=10)
    assert (non_adaptive.orders, adaptive.orders) == ([KEEP], [EVICT])


def test_non_adaptive_work_is_not_interrupted_and_gives_the_first_slot_that_frees():
    cluster = FakeCluster(node("a", 3))
    long = cluster.run("long", trials=50)
    urgent = cluster.run("urgent", priority=10)
    cluster.pass_time(60)
    assert (long.orders, urgent.held) == ([PAUSE] * 3, 0)
    long.finish(long.leases[1])
    assert (long.orders, long.endings, urgent.held) == ([KEEP] * 2, [Ending.RECALLED], 1)


def test_an_adaptive_trial_runs_on_while_the_plan_also_depends_on_a_slow_one():
    cluster = FakeCluster(node("a", 2))
    non_adaptive, adaptive = cluster.run("firm"), cluster.run("adaptive", adaptive=True)
    urgent = cluster.run("urgent", {"cpu": 2}, priority=10)
    assert (adaptive.orders, adaptive.endings) == ([KEEP], [])
    non_adaptive.finish()
    assert (urgent.held, adaptive.endings) == (1, [Ending.PREEMPTED])


def test_resources_stay_reserved_while_the_victims_leave_one_by_one():
    cluster = FakeCluster(node("a", 2))
    long = cluster.run("long", trials=9, adaptive=True)
    urgent = cluster.submit("urgent", {"cpu": 2}, priority=10)
    long.update(returned=[long.leases[0].id])
    cluster.clean()
    assert (long.orders, cluster.free("a")) == ([EVICT], {"CPU": 1})
    cluster.settle()
    assert urgent.held == 1


def test_a_victim_is_killed_past_its_own_grace_period_even_if_its_driver_is_frozen():
    cluster = FakeCluster(node("a", 1))
    frozen = cluster.run("frozen", adaptive=True, grace_period=5)
    frozen.frozen = True
    urgent = cluster.run("urgent", priority=10, grace_period=99)
    cluster.wait(3)
    cluster.run("bystander")
    cluster.wait(1.9)
    assert frozen.orders == [EVICT]
    cluster.wait(0.1)
    cluster.clean()
    assert (frozen.endings, urgent.held) == ([Ending.KILLED], 1)


def test_an_eviction_is_withdrawn_when_its_cause_goes():
    cluster = FakeCluster(node("a", 1))
    long = cluster.run("long", adaptive=True, grace_period=5)
    cluster.submit("urgent", priority=10).cancel()
    cluster.wait(10)
    assert (long.orders, long.leases[0].deadline) == ([KEEP], None)


def test_the_newest_of_equals_gives_way_and_resumes_before_one_that_never_started():
    cluster = FakeCluster(node("a", 2))
    first, second, third = one_second_apart(cluster, ["first", "second", "third"], adaptive=True)
    urgent = cluster.run("urgent", priority=10)
    assert [each.held for each in (first, second, third, urgent)] == [1, 0, 0, 1]
    urgent.cancel()
    cluster.settle()
    assert [each.held for each in (first, second, third)] == [1, 1, 0]


@pytest.mark.parametrize("adaptive", [False, True])
def test_equal_jobs_are_served_in_the_order_of_submission(adaptive):
    cluster = FakeCluster(node("a", 4, 1))
    sweeps = one_second_apart(cluster, "xyz", {"gpu": 1}, adaptive=adaptive)
    for sweep in sweeps:
        assert [each for each in sweeps if each.held] == [sweep]
        sweep.finish()


def test_a_reservation_is_never_asked_back():
    cluster = FakeCluster(node("a", 1))
    reservation = cluster.submit("reserved", pinned=True)
    urgent = cluster.submit("urgent", priority=10)
    cluster.wait(100)
    assert (reservation.orders, urgent.held) == ([KEEP], 0)


def test_a_lease_granted_to_a_silent_driver_is_still_taken_by_a_job_with_a_right_to_it():
    cluster = FakeCluster(node("a", 1))
    long = cluster.run("long", adaptive=True)
    silent = cluster.submit("silent", adaptive=True, priority=5)
    cluster.submit("urgent", priority=10)
    long.obey()
    cluster.clean()
    cluster.wait(0.25)
    assert silent.orders == [EVICT]


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_gang_gets_the_whole_node_from_a_stream_of_small_trials(adaptive):
    cluster = FakeCluster(node("a", 4))
    stream = cluster.run("stream", trials=1000, adaptive=adaptive)
    gang = cluster.run("gang", Replicas(4))
    for _ in range(8):
        cluster.pass_time(1)
        if stream.running:
            stream.finish()
    assert gang.held == 1
    assert Ending.PREEMPTED not in stream.endings


def test_a_gang_gets_the_whole_node_from_a_stream_of_short_jobs_and_keeps_it_for_a_trial():
    cluster = FakeCluster(node("a", 4))
    small = [cluster.run(f"early-{i}") for i in range(4)]
    gang = cluster.run("gang", Replicas(4))
    later = []
    for sweep in small[:3]:
        later.append(cluster.run("later"))
        sweep.finish()
    gang.frozen = True
    small[3].finish()
    cluster.run("last")
    assert (gang.orders, [each.held for each in later]) == ([KEEP], [0, 0, 0])


def test_work_that_a_waiting_gang_could_evict_uses_its_reservation_meanwhile():
    cluster = FakeCluster(node("a", 3))
    holder = cluster.run("holder", priority=5)
    gang = cluster.run("gang", Replicas(3), priority=5)
    non_adaptive, filler = cluster.run("firm"), cluster.run("filler", trials=9, adaptive=True)
    assert (non_adaptive.held, filler.held) == (0, 2)
    holder.finish()
    assert (gang.held, filler.held) == (1, 0)


def test_small_work_runs_on_nodes_that_a_blocked_gang_does_not_wait_for():
    cluster = FakeCluster(node("big", 4), node("small", 1))
    cluster.run("holder", {"cpu": 3}, priority=5)
    cluster.run("gang", {"cpu": 4})
    assert cluster.run("small", trials=5).nodes == [["small"]]


def test_guaranteed_work_that_its_own_queue_evicts_does_not_take_that_room_back():
    """It has a victim of its own, which is slower to leave."""
    cluster = FakeCluster(node("a", 4, 1), queues={"owner": {"guarantee": {"GPU": 1}}})
    other = cluster.run("other", trials=2, adaptive=True, priority=5)
    guaranteed = cluster.run("guaranteed", {"cpu": 2, "gpu": 1}, adaptive=True, queue="owner")
    other.frozen = True
    urgent = cluster.run("urgent", {"cpu": 2}, adaptive=True, queue="owner", priority=5)
    assert (urgent.held, len(guaranteed.endings)) == (1, 1)


def test_guaranteed_work_gets_what_it_recalls_while_a_higher_priority_of_its_queue_waits_elsewhere():
    cluster = FakeCluster(node("a", 4), node("b", 2, 3), queues={"owner": {"guarantee": {"GPU": 1}}})
    other = cluster.run("other", {"cpu": 1, "gpu": 1}, trials=100, priority=5)
    cluster.run("holder", {"cpu": 4})
    cluster.run("urgent", {"cpu": 4}, queue="owner", priority=1)
    guaranteed = cluster.run("guaranteed", {"cpu": 2, "gpu": 1}, queue="owner")
    for _ in range(2):
        cluster.pass_time(10)
        other.finish()
    assert guaranteed.held == 1
