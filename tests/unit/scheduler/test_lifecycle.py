"""Nodes, drivers and the manager itself come and go."""

from dataclasses import replace

import pytest

from support.core import FakeCluster, node
from trialyard.model.resources import Bundles
from trialyard.model.slots import Ending, Order
from trialyard.scheduler.events import JobAbsent, JobUpdated, NodeAbsent, NodeDrained, NodeJoined, NodeLeft
from trialyard.scheduler.job_table import DRIVER_RECONNECT_SECONDS, HISTORY
from trialyard.scheduler.node_table import NODE_RECONNECT_SECONDS, StaleNodeError


def test_a_drain_moves_adaptive_trials_and_lets_the_others_finish():
    cluster = FakeCluster(node("a", cpu=2))
    mover, stayer = cluster.run("mover", adaptive=True), cluster.run("stayer", trials=2)
    cluster.join(node("b"))
    cluster.settle()
    cluster.send(NodeDrained("a"))
    cluster.settle()
    assert mover.endings == [Ending.PREEMPTED] and stayer.orders[0] == Order.RETURN
    stayer.finish()
    assert not cluster.ledger.nodes["a"].leases


@pytest.mark.parametrize("how", ["stopped", "driver killed"])
def test_a_job_that_ends_while_its_slots_are_starting_leaves_all_free(how):
    cluster = FakeCluster(node("a", cpu=2))
    sweep = cluster.submit("sweep", trials=2)
    if how == "stopped":
        sweep.cancel()
    else:
        cluster.send(JobAbsent(sweep.number))
        cluster.wait(DRIVER_RECONNECT_SECONDS)
    cluster.clean()
    assert sweep.endings == [Ending.JOB_ENDED] * 2 and cluster.all_free()


def test_a_lease_on_a_node_that_dies_just_after_the_grant_is_placed_again():
    cluster = FakeCluster(node("a"), node("b"))
    sweep = cluster.submit("sweep")
    cluster.send(NodeAbsent("ray-a"))
    assert sweep.endings == [Ending.NODE_LOST] and sweep.nodes == [["b"]]
    with pytest.raises(StaleNodeError):
        cluster.send(NodeJoined(node("a")))


def test_a_restart_keeps_leases_and_the_order_of_the_queue_and_reuses_no_number():
    cluster = FakeCluster(node("a"))
    first, second, third = (cluster.run(name) for name in ("first", "second", "third"))
    (before,) = first.leases
    cluster.restart()
    assert [lease.id for lease in first.leases] == [before.id]
    first.finish()
    assert second.leases[0].id > before.id and not third.held


def test_after_a_restart_nodes_get_time_to_come_back():
    cluster = FakeCluster(node("a"))
    cluster.restart(reconnect=False)
    cluster.wait(NODE_RECONNECT_SECONDS - 1)
    assert cluster.ledger.nodes["a"].state == "alive"
    cluster.wait(1)
    assert cluster.ledger.nodes["a"].state == "dead"


def test_a_late_report_changes_nothing():
    cluster = FakeCluster(node("a"))
    sweep = cluster.run("sweep")
    assert not cluster.send(JobUpdated(sweep.number, revision=1, returned=(sweep.leases[0].id,)))
    assert sweep.held == 1


def test_only_the_latest_ended_jobs_are_remembered():
    cluster = FakeCluster(node("a"))
    for number in range(HISTORY + 5):
        cluster.submit(f"sweep-{number}", trials=0).cancel()
    assert len(cluster.ledger.jobs) == sum(kind == "job" for kind, _ in cluster.store) == HISTORY


def test_a_node_that_leaves_is_off_the_list_while_a_lease_that_spanned_it_still_ends():
    cluster = FakeCluster(node("a"), node("b"))
    sweep = cluster.run("gang", Bundles([{"CPU": 1}] * 2))
    cluster.send(NodeLeft("b", 0))
    for _ in range(2):
        assert (list(cluster.ledger.nodes), len(cluster.ledger.ending)) == (["a"], 1)
        assert "Dead" not in sweep.why()
        cluster.restart()
    cluster.send(NodeJoined(replace(node("b"), ray_id="ray-b2")))
    cluster.settle()
    assert (sweep.endings, sorted(*sweep.nodes)) == ([Ending.NODE_LOST], ["a", "b"])


def test_a_dead_node_can_leave_but_not_one_that_has_taken_the_name_of_the_one_that_left():
    cluster = FakeCluster(node("a"), replace(node("b"), agent_pid=2))
    cluster.send(NodeAbsent("ray-a"))
    for event in (NodeLeft("a", 0), NodeLeft("a", 0), NodeLeft("b", 1)):
        cluster.send(event)
    assert list(cluster.ledger.nodes) == ["b"]


def test_a_late_greeting_does_not_bring_back_a_node_that_has_left():
    cluster = FakeCluster(node("a"))
    cluster.send(NodeLeft("a", 0))
    with pytest.raises(StaleNodeError):
        cluster.send(NodeJoined(node("a")))
