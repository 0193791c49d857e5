"""What the manager does with an agent's findings about its GPUs and leases."""

import pytest

from support.core import FakeCluster, node
from trialyard.model.quantities import STEP
from trialyard.model.slots import Ending, Order
from trialyard.scheduler.events import NodeFindings, OutsideUse

FILLED = {"GPU-0": "has its memory filled by a process outside trialyard"}


def test_a_device_with_a_problem_gets_no_work_until_it_is_well_and_a_wait_names_it():
    cluster = FakeCluster(node("a", 8, 2))
    cluster.send(NodeFindings("ray-a", FILLED))
    sweep = cluster.run("s", {"gpu": 1}, trials=2)
    assert [lease.gpus for lease in sweep.leases] == [[("a", 1)]]
    assert "has a problem: GPU GPU-0 has its memory filled by a process outside" in sweep.why()
    assert cluster.run("cpus", trials=3).held == 3
    assert not cluster.validate({"gpu": 2}).missing
    cluster.send(NodeFindings("ray-a"))
    assert sweep.held == 2


def test_only_the_slots_on_such_a_device_are_handed_back_as_their_trials_end():
    cluster = FakeCluster(node("a", 8, 2))
    sweep = cluster.run("s", {"gpu": 1}, trials=9, adaptive=True)
    cluster.send(NodeFindings("ray-a", FILLED))
    assert sweep.orders == [Order.RETURN, Order.KEEP]


def test_nobody_is_evicted_from_a_device_that_the_urgent_job_could_not_use():
    cluster = FakeCluster(node("a", 8, 2))
    low, other = cluster.run("low", {"gpu": 1}, adaptive=True), cluster.run("other", {"gpu": 1}, priority=9)
    cluster.send(NodeFindings("ray-a", FILLED))
    cluster.run("urgent", {"gpu": 1}, priority=5)
    assert (low.held, low.endings, other.orders) == (1, [], [Order.KEEP])


def test_leases_avoid_the_very_devices_of_plain_ray_jobs_and_count_them_once():
    cluster = FakeCluster(node("a", 8, 3))
    cluster.send(NodeFindings("ray-a", outside_gpus={"GPU-1": STEP}))
    cluster.send(OutsideUse({"ray-a": {"GPU": STEP}}))
    sweep = cluster.run("s", {"gpu": 1}, trials=3)
    assert [lease.gpus for lease in sweep.leases] == [[("a", 0)], [("a", 2)]]
    assert "Ray jobs outside trialyard" in sweep.why()


@pytest.mark.parametrize("ending", [Ending.OUT_OF_MEMORY, Ending.GPU_LOST, Ending.REBOOKED])
def test_a_lease_ends_with_the_agents_reason_which_outlives_a_restart(ending):
    cluster = FakeCluster(node("a", 8, 1), node("b", 8))
    (lease,) = cluster.run("s", {"gpu": 1}).leases
    cluster.send(NodeFindings("ray-b", leases_to_end=[(lease.id, ending, "not its own")]))
    assert not lease.ending
    cluster.send(NodeFindings("ray-a", leases_to_end=[(lease.id, ending, "why"), (99, ending, "")]))
    cluster.restart()
    restored = cluster.ledger.leases[lease.id]
    assert (restored.ending, restored.ending_reason) == (ending, "why")


def test_a_reservation_outlives_its_gpu_but_not_a_kill_for_memory():
    cluster = FakeCluster(node("a", 8, 1))
    held = cluster.run("held", {"gpu": 1}, pinned=True)
    cluster.send(NodeFindings("ray-a", leases_to_end=[(held.leases[0].id, Ending.GPU_LOST, "")]))
    cluster.send(NodeFindings("ray-a", leases_to_end=[(held.leases[0].id, Ending.OUT_OF_MEMORY, "it grew")]))
    assert (held.job.outcome, held.job.outcome_reason) == ("failed", "it was killed, since it grew")
