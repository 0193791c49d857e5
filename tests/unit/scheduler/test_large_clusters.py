"""Clusters with so many leases that a pass weighs only a sample of them."""

import pytest

from support.core import FakeCluster, node
from trialyard.model.slots import Order
from trialyard.scheduler.rights import PreemptionRight
from trialyard.scheduler.sampler import SAMPLING_THRESHOLD

NODES = 2 * SAMPLING_THRESHOLD // 8


def full_cluster(nodes=NODES):
    cluster = FakeCluster()
    cluster.join(*(node(f"n{number}", cpu=8) for number in range(nodes)))
    return cluster


def test_the_urgent_job_gets_the_next_slot_that_frees_wherever_that_is():
    cluster = full_cluster()
    long = cluster.run("long", trials=10_000)
    urgent = cluster.run("urgent", priority=10)
    cluster.pass_time(3)
    assert set(long.orders) == {Order.PAUSE}
    long.finish(long.running[SAMPLING_THRESHOLD])
    assert urgent.held == 1
    cluster.pass_time(3)
    assert set(long.orders) == {Order.KEEP} and len(long.running) == 8 * NODES - 1


def test_a_paused_slot_that_would_not_do_goes_on_with_its_next_trial():
    cluster = full_cluster()
    cluster.join(node("licensed", cpu=8, license=1))
    long = cluster.run("long", trials=10_000)
    urgent = cluster.run("urgent", {"license": 1}, priority=10)
    cluster.pass_time(3)
    elsewhere = next(x for x in long.running if x.nodes != ["licensed"] and x.order == Order.PAUSE)
    long.finish(elsewhere)
    assert elsewhere in long.running and not urgent.held


def test_the_lowest_priority_is_evicted_and_no_more_of_it_than_is_needed():
    cluster = full_cluster()
    non_adaptive = cluster.run("firm", trials=4 * NODES)
    least = cluster.run("least", trials=2 * NODES, adaptive=True, priority=-5)
    middle = cluster.run("middle", trials=2 * NODES, adaptive=True, priority=-1)
    urgent = cluster.run("urgent", trials=100, priority=10)
    cluster.pass_time(2)
    assert [each.held for each in (non_adaptive, least, middle, urgent)] == [
        4 * NODES,
        2 * NODES - 100,
        2 * NODES,
        100,
    ]
    assert len(least.endings) == 100


def test_the_one_node_that_could_be_cleared_is_found_among_many_that_could_not():
    cluster = full_cluster()
    cluster.run("blockers", {"cpu": 5}, trials=NODES - 1, pinned=True)
    clearable = cluster.run("clearable", trials=3 * (NODES - 1) + 8, adaptive=True)
    cluster.join(*(node(f"small{number}", cpu=4) for number in range(NODES // 2)))
    cluster.run("filler", trials=2 * NODES, adaptive=True, priority=-1)
    whole = cluster.run("whole", {"cpu": 8}, priority=10)
    cluster.pass_time(3)
    assert whole.held == 1 and len(clearable.endings) == 8


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_pass_weighs_no_more_leases_on_four_times_the_nodes(adaptive, monkeypatch):
    weighed, weigh = [], PreemptionRight._victim
    monkeypatch.setattr(PreemptionRight, "_victim", lambda *given: weighed.append(1) or weigh(*given))

    def cost(nodes):
        cluster = full_cluster(nodes)
        cluster.run("long", trials=10_000, adaptive=adaptive)
        weighed.clear()
        cluster.submit("urgent", trials=3, priority=10)
        return len(weighed)

    assert 0 < cost(4 * NODES) <= cost(NODES) < 2 * SAMPLING_THRESHOLD
