import pytest

from support.core import Yard, node
from trialyard.model.resources import Replicas
from trialyard.model.slots import Order, SlotState
from trialyard.scheduler.events import SlotReport
from trialyard.scheduler.state import Ending

KEEP, PAUSE, RETURN, EVICT = Order.KEEP, Order.PAUSE, Order.RETURN, Order.EVICT


def one_second_apart(yard, names, resources=None, **settings):
    sweeps = []
    for name in names:
        sweeps.append(yard.run(name, resources, **settings))
        yard.wait(1)
    return sweeps


def test_an_urgent_job_evicts_only_the_newest_trials_that_it_needs():
    yard = Yard(node("a", 4))
    long = yard.run("long", trials=9, adaptive=True)
    yard.wait(1)
    long.finish(long.leases[0])
    urgent = yard.submit("urgent", {"cpu": 2}, priority=10)
    assert long.orders == [EVICT, KEEP, KEEP, EVICT]
    yard.settle()
    assert (urgent.held, long.held, long.endings) == (1, 2, [Ending.PREEMPTED] * 2)
    urgent.finish()
    assert long.held == 4


def test_the_lowest_priority_is_evicted_before_the_newest():
    yard = Yard(node("a", 2))
    low = yard.run("low", adaptive=True, priority=-1)
    yard.wait(1)
    middle = yard.run("middle", adaptive=True)
    yard.submit("urgent", priority=10)
    assert (low.orders, middle.orders) == ([EVICT], [KEEP])


def test_a_victim_on_a_node_that_could_not_hold_the_job_is_put_back():
    yard = Yard(node("small", 1), node("big", 2))
    on_big, on_small = yard.run("x", {"cpu": 2}, adaptive=True), yard.run("y", adaptive=True, priority=-1)
    yard.submit("urgent", {"cpu": 2}, priority=10)
    assert (on_big.orders, on_small.orders) == ([EVICT], [KEEP])


def test_nobody_is_evicted_where_no_node_could_be_cleared():
    yard = Yard(*(node(name, 16, 8) for name in "abcd"))
    high = yard.run("high", {"gpu": 6}, trials=4, adaptive=True, priority=10)
    low = yard.run("low", {"gpu": 2}, trials=4, adaptive=True)
    whole = yard.run("whole", {"gpu": 8}, priority=10)
    assert (low.orders, low.endings, high.endings, whole.held) == ([KEEP] * 4, [], [], 0)


def test_an_idle_slot_goes_before_any_trial_is_evicted():
    yard = Yard(node("a", 2))
    idle, busy = yard.run("idle", priority=1), yard.run("busy", adaptive=True)
    idle.update([SlotReport(idle.leases[0].id, SlotState.IDLE, 1)])
    yard.submit("urgent", priority=10)
    assert (idle.orders, busy.orders) == ([RETURN], [KEEP])


def test_adaptive_work_is_evicted_rather_than_waiting_for_other_work_to_end():
    yard = Yard(node("a", 2))
    firm, adaptive = yard.run("firm", priority=-5), yard.run("adaptive", adaptive=True)
    yard.submit("urgent", priority=10)
    assert (firm.orders, adaptive.orders) == ([KEEP], [EVICT])


def test_non_adaptive_work_is_not_interrupted_and_gives_the_first_slot_that_frees():
    yard = Yard(node("a", 3))
    long = yard.run("long", trials=50)
    urgent = yard.run("urgent", priority=10)
    yard.pass_time(60)
    assert (long.orders, urgent.held) == ([PAUSE] * 3, 0)
    long.finish(long.leases[1])
    assert (long.orders, long.endings, urgent.held) == ([KEEP] * 2, [Ending.RECALLED], 1)


def test_an_adaptive_trial_runs_on_while_the_room_also_depends_on_a_slow_one():
    yard = Yard(node("a", 2))
    firm, adaptive = yard.run("firm"), yard.run("adaptive", adaptive=True)
    urgent = yard.run("urgent", {"cpu": 2}, priority=10)
    assert (adaptive.orders, adaptive.endings) == ([KEEP], [])
    firm.finish()
    assert (urgent.held, adaptive.endings) == (1, [Ending.PREEMPTED])


def test_room_is_kept_while_the_victims_leave_one_by_one():
    yard = Yard(node("a", 2))
    long = yard.run("long", trials=9, adaptive=True)
    urgent = yard.submit("urgent", {"cpu": 2}, priority=10)
    long.update(returned=[long.leases[0].id])
    yard.clean()
    assert (long.orders, yard.free("a")) == ([EVICT], {"CPU": 1})
    yard.settle()
    assert urgent.held == 1


def test_a_victim_is_killed_past_its_own_grace_period_even_if_its_driver_is_frozen():
    yard = Yard(node("a", 1))
    frozen = yard.run("frozen", adaptive=True, grace_period=5)
    frozen.frozen = True
    urgent = yard.run("urgent", priority=10, grace_period=99)
    yard.wait(3)
    yard.run("bystander")
    yard.wait(1.9)
    assert frozen.orders == [EVICT]
    yard.wait(0.1)
    yard.clean()
    assert (frozen.endings, urgent.held) == ([Ending.KILLED], 1)


def test_an_eviction_is_withdrawn_when_its_cause_goes():
    yard = Yard(node("a", 1))
    long = yard.run("long", adaptive=True, grace_period=5)
    yard.submit("urgent", priority=10).cancel()
    yard.wait(10)
    assert (long.orders, long.leases[0].deadline) == ([KEEP], None)


def test_the_newest_of_equals_gives_way_and_resumes_before_one_that_never_started():
    yard = Yard(node("a", 2))
    first, second, third = one_second_apart(yard, ["first", "second", "third"], adaptive=True)
    urgent = yard.run("urgent", priority=10)
    assert [each.held for each in (first, second, third, urgent)] == [1, 0, 0, 1]
    urgent.cancel()
    yard.settle()
    assert [each.held for each in (first, second, third)] == [1, 1, 0]


@pytest.mark.parametrize("adaptive", [False, True])
def test_equal_jobs_are_served_in_the_order_of_submission(adaptive):
    yard = Yard(node("a", 4, 1))
    sweeps = one_second_apart(yard, "xyz", {"gpu": 1}, adaptive=adaptive)
    for sweep in sweeps:
        assert [each for each in sweeps if each.held] == [sweep]
        sweep.finish()


def test_a_reservation_is_never_asked_back():
    yard = Yard(node("a", 1))
    reservation = yard.submit("reserved", pinned=True)
    urgent = yard.submit("urgent", priority=10)
    yard.wait(100)
    assert (reservation.orders, urgent.held) == ([KEEP], 0)


def test_a_lease_granted_to_a_silent_driver_is_still_taken_by_a_better_claim():
    yard = Yard(node("a", 1))
    long = yard.run("long", adaptive=True)
    silent = yard.submit("silent", adaptive=True, priority=5)
    yard.submit("urgent", priority=10)
    long.obey()
    yard.clean()
    yard.wait(0.25)
    assert silent.orders == [EVICT]


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_gang_gets_the_whole_node_from_a_stream_of_small_trials(adaptive):
    yard = Yard(node("a", 4))
    stream = yard.run("stream", trials=1000, adaptive=adaptive)
    gang = yard.run("gang", Replicas(4))
    for _ in range(8):
        yard.pass_time(1)
        if stream.running:
            stream.finish()
    assert gang.held == 1
    assert Ending.PREEMPTED not in stream.endings


def test_a_gang_gets_the_whole_node_from_a_stream_of_short_jobs_and_keeps_it_for_a_trial():
    yard = Yard(node("a", 4))
    small = [yard.run(f"early-{i}") for i in range(4)]
    gang = yard.run("gang", Replicas(4))
    later = []
    for sweep in small[:3]:
        later.append(yard.run("later"))
        sweep.finish()
    gang.frozen = True
    small[3].finish()
    yard.run("last")
    assert (gang.orders, [each.held for each in later]) == ([KEEP], [0, 0, 0])


def test_work_that_a_waiting_gang_could_evict_uses_its_room_meanwhile():
    yard = Yard(node("a", 3))
    holder = yard.run("holder", priority=5)
    gang = yard.run("gang", Replicas(3), priority=5)
    firm, filler = yard.run("firm"), yard.run("filler", trials=9, adaptive=True)
    assert (firm.held, filler.held) == (0, 2)
    holder.finish()
    assert (gang.held, filler.held) == (1, 0)


def test_small_work_runs_on_nodes_that_a_blocked_gang_does_not_wait_for():
    yard = Yard(node("big", 4), node("small", 1))
    yard.run("holder", {"cpu": 3}, priority=5)
    yard.run("gang", {"cpu": 4})
    assert yard.run("small", trials=5).nodes == [["small"]]
