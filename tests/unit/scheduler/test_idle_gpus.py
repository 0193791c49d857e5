"""A queue's `idle_gpu_timeout`."""

import pytest

from support.core import FakeCluster, node
from trialyard.model.slots import Ending, Order
from trialyard.scheduler.events import GpusQuiet, NodeAbsent

GPU = {"gpu": 1}


def cluster_with(gpus=1, **settings):
    return FakeCluster(node("a", 8, gpus), queues={"lab": {"idle_gpu_timeout": "1m", **settings}})


def quiet(cluster, *indexes):
    cluster.send(GpusQuiet("ray-a", [f"GPU-{index}" for index in indexes]))


def warned(sweep):
    return [lease.is_warned for lease in sweep.leases]


@pytest.mark.parametrize("kind", [{}, {"adaptive": True}, {"pinned": True}], ids=str)
def test_an_idle_lease_is_warned_and_after_its_grace_period_goes_to_the_job_that_waits(kind):
    cluster = cluster_with(guarantee={"GPU": 1})
    idle = cluster.run("idle", GPU, queue="lab", priority=9, grace_period=10, **kind)
    idle.frozen, waiting = True, cluster.run("waiting", GPU, adaptive=True)
    quiet(cluster, 0)
    cluster.pass_time(59)
    assert warned(idle) == [False]
    cluster.pass_time(10)
    assert (warned(idle), idle.orders) == ([True], [Order.EVICT if "adaptive" in kind else Order.RETURN])
    assert "its GPUs are idle" in waiting.why()
    cluster.pass_time(2)
    assert (idle.held, waiting.held) == (0, 1)
    assert (
        "idle_gpu_timeout" in idle.job.outcome_reason if "pinned" in kind else idle.endings == [Ending.IDLE]
    )


@pytest.mark.parametrize("adaptive", [False, True])
def test_it_cannot_take_the_gpu_straight_back_but_has_its_priority_again_later(adaptive):
    cluster = cluster_with()
    idle = cluster.run("idle", GPU, queue="lab", priority=9, grace_period=1, adaptive=adaptive)
    waiting = cluster.run("waiting", GPU, adaptive=True)
    quiet(cluster, 0)
    cluster.pass_time(110)
    assert (idle.held, waiting.held, waiting.endings) == (0, 1, [])
    cluster.pass_time(20)
    assert (idle.held, waiting.held) == (1, 0)


def test_two_jobs_that_are_both_idle_do_not_kill_each_other_for_ever():
    cluster = cluster_with()
    first, second = (cluster.run(name, GPU, queue="lab", grace_period=1) for name in "ab")
    quiet(cluster, 0)
    cluster.pass_time(600)
    assert (first.endings, second.endings, second.held) == ([Ending.IDLE], [], 1)


@pytest.mark.parametrize("change", ["used", "unmeasured", "nobody waits", "reloaded", "restarted"])
def test_the_warning_is_withdrawn(change):
    cluster = cluster_with()
    idle, waiting = cluster.run("idle", GPU, queue="lab", grace_period=2), cluster.run("waiting", GPU)
    quiet(cluster, 0)
    cluster.pass_time(61.5)
    assert warned(idle) == [True]
    {
        "used": lambda: quiet(cluster),
        "unmeasured": lambda: cluster.send(NodeAbsent("ray-a", 1000)),
        "nobody waits": waiting.cancel,
        "reloaded": lambda: cluster.configure({"lab": {}}),
        "restarted": cluster.restart,
    }[change]()
    cluster.pass_time(30)
    assert (warned(idle), idle.orders, idle.endings) == ([False], [Order.KEEP], [])


@pytest.mark.parametrize(
    ("queue", "held", "wanted"),
    [
        ("default", GPU, {"gpu": 2}),
        ("lab", {"gpu": 2}, GPU),
        ("lab", {"cpu": 8, "gpu": 1}, {"cpu": 1}),
        ("lab", GPU, {"gpu": 2, "license": 1}),
    ],
    ids=["its queue has no timeout", "one of its GPUs is busy", "no GPU is wanted", "it would not help"],
)
def test_a_lease_is_left_alone(queue, held, wanted):
    cluster = cluster_with(gpus=2)
    idle, waiting = (
        cluster.run("idle", held, queue=queue),
        cluster.run("other", wanted, node_wait_timeout=999),
    )
    quiet(cluster, 0)
    cluster.pass_time(200)
    assert (idle.endings, warned(idle), waiting.held) == ([], [False], 0)


def test_a_jobs_own_waiting_trials_take_nothing_and_others_only_what_they_need():
    cluster = cluster_with(gpus=3)
    idle = cluster.run("idle", GPU, trials=9, queue="lab", priority=1)
    quiet(cluster, 0, 1, 2)
    cluster.pass_time(100)
    assert warned(idle) == [False] * 3
    waiting = cluster.run("waiting", GPU)
    cluster.pass_time(100)
    assert (idle.endings, waiting.held) == ([Ending.IDLE], 1)


def test_time_before_the_grant_does_not_count():
    cluster = cluster_with()
    quiet(cluster, 0)
    cluster.pass_time(100)
    idle = cluster.run("idle", GPU, queue="lab")
    cluster.run("waiting", GPU)
    cluster.pass_time(59)
    assert warned(idle) == [False]
