"""Nodes, drivers and the manager itself come and go."""

import pytest

from support.core import Yard, node
from trialyard.model.errors import InvalidRequestError
from trialyard.model.slots import Order
from trialyard.scheduler.core import NODE_PATIENCE, StaleNodeError
from trialyard.scheduler.docket import DRIVER_PATIENCE, HISTORY
from trialyard.scheduler.events import JobAbsent, JobUpdated, NodeAbsent, NodeDrained, NodeJoined
from trialyard.scheduler.state import Ending


def test_a_drain_moves_adaptive_trials_and_lets_the_others_finish():
    yard = Yard(node("a", cpu=2))
    mover, stayer = yard.run("mover", adaptive=True), yard.run("stayer", trials=2)
    yard.join(node("b"))
    yard.settle()
    yard.send(NodeDrained("a"))
    yard.settle()
    assert mover.endings == [Ending.PREEMPTED] and stayer.orders[0] == Order.RETURN
    stayer.finish()
    assert not yard.ledger.nodes["a"].leases


@pytest.mark.parametrize("how", ["stopped", "driver killed"])
def test_a_job_that_ends_while_its_slots_are_starting_leaves_all_free(how):
    yard = Yard(node("a", cpu=2))
    sweep = yard.submit("sweep", trials=2)
    if how == "stopped":
        sweep.cancel()
    else:
        yard.send(JobAbsent(sweep.number))
        yard.wait(DRIVER_PATIENCE)
    yard.clean()
    assert sweep.endings == [Ending.JOB_ENDED] * 2 and yard.all_free()


def test_a_lease_on_a_node_that_dies_just_after_the_grant_is_placed_again():
    yard = Yard(node("a"), node("b"))
    sweep = yard.submit("sweep")
    yard.send(NodeAbsent("ray-a"))
    assert sweep.endings == [Ending.NODE_LOST] and sweep.nodes == [["b"]]
    with pytest.raises(StaleNodeError):
        yard.send(NodeJoined(node("a")))


def test_a_restart_keeps_leases_and_the_order_of_the_line_and_reuses_no_number():
    yard = Yard(node("a"))
    first, second, third = (yard.run(name) for name in ("first", "second", "third"))
    (before,) = first.leases
    yard.restart()
    assert [lease.id for lease in first.leases] == [before.id]
    first.finish()
    assert second.leases[0].id > before.id and not third.held


def test_after_a_restart_nodes_get_time_to_come_back():
    yard = Yard(node("a"))
    yard.restart(reconnect=False)
    yard.wait(NODE_PATIENCE - 1)
    assert yard.ledger.nodes["a"].state == "alive"
    yard.wait(1)
    assert yard.ledger.nodes["a"].state == "dead"


def test_a_late_report_changes_nothing():
    yard = Yard(node("a"))
    sweep = yard.run("sweep")
    assert not yard.send(JobUpdated(sweep.number, revision=1, returned=(sweep.leases[0].id,)))
    assert sweep.held == 1


def test_a_name_finds_the_active_job_and_is_refused_where_it_is_ambiguous():
    yard = Yard(node("a"))
    first, second = yard.run("twin"), yard.run("twin")
    with pytest.raises(InvalidRequestError, match="Give an id: job-1, job-2"):
        yard.core.find_job("twin")
    second.cancel()
    assert yard.core.find_job("twin") is first.job and yard.core.find_job("job-2") is second.job
    with pytest.raises(InvalidRequestError, match="Did you mean 'twin'"):
        yard.core.find_job("twine")


def test_only_the_latest_ended_jobs_are_remembered():
    yard = Yard(node("a"))
    for number in range(HISTORY + 5):
        yard.submit(f"sweep-{number}", trials=0).cancel()
    assert len(yard.ledger.jobs) == sum(kind == "job" for kind, _ in yard.store) == HISTORY
