import pytest

from support.core import FakeCluster, node
from trialyard.model.resources import Replicas
from trialyard.model.slots import Ending, Order


def finish_rounds(rounds, *sweeps):
    for _ in range(rounds):
        for sweep in sweeps:
            for lease in sweep.running:
                sweep.finish(lease)


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize(("cpus", "shares"), [(8, (4, 4)), (5, (3, 2))])
def test_two_equal_sweeps_converge_on_half_each_between_trials_and_stay_there(adaptive, cpus, shares):
    cluster = FakeCluster(node("a", cpus))
    early, late = (cluster.run(name, trials=500, adaptive=adaptive) for name in ("early", "late"))
    assert late.held == 0
    finish_rounds(4, early, late)
    assert (early.held, late.held) == shares
    assert (early.endings, late.endings) == ([Ending.RECALLED] * shares[1], [])


@pytest.mark.parametrize("order", [("heavy", "light"), ("light", "heavy")])
def test_queues_with_weights_two_and_one_converge_on_two_thirds_and_one_third(order):
    cluster = FakeCluster(node("a", 3), node("b", 3), queues={"heavy": {"weight": 2}, "light": {}})
    sweeps = {name: cluster.run(name, trials=500, queue=name) for name in order}
    finish_rounds(3, *sweeps.values())
    assert (sweeps["heavy"].held, sweeps["light"].held) == (4, 2)


def test_a_queue_gains_nothing_by_splitting_its_work_into_jobs():
    cluster = FakeCluster(node("a", 6), queues={"x": {}, "y": {}})
    many = [cluster.run(f"x{i}", trials=500, queue="x") for i in range(3)]
    single = cluster.run("y", trials=500, queue="y")
    finish_rounds(4, *many, single)
    assert ([each.held for each in many], single.held) == ([1, 1, 1], 3)


def test_shares_are_by_each_jobs_dominant_resource():
    cluster = FakeCluster(node("a", 9, memory=18))
    by_memory = cluster.run("memory", {"cpu": 1, "memory": 4}, trials=500)
    by_cpu = cluster.run("cpu", {"cpu": 3, "memory": 1}, trials=500)
    finish_rounds(4, by_memory, by_cpu)
    assert (by_memory.held, by_cpu.held) == (3, 2)


def test_a_limit_is_exact_in_fractions():
    cluster = FakeCluster(node("a", 8, 1), queues={"q": {"limit": {"GPU": 0.3}}})
    held = [cluster.run("s", {"gpu": gpu}, queue="q").held for gpu in (0.1, 0.2, 0.0001)]
    assert held == [1, 1, 0]


def test_a_limit_covers_custom_resources_and_does_not_hold_up_other_queues():
    cluster = FakeCluster(node("a", 8, license=4), queues={"q": {"limit": {"license": 1}}})
    assert cluster.run("limited", {"license": 1}, trials=4, queue="q", priority=5).held == 1
    assert cluster.run("other", {"license": 1}, trials=4).held == 3


def test_a_higher_priority_preempts_under_its_queues_limit():
    cluster = FakeCluster(node("a", 8), queues={"q": {"limit": {"CPU": 2}}})
    bystander = cluster.run("bystander", trials=2, adaptive=True, priority=-1)
    low = cluster.run("low", trials=5, adaptive=True, queue="q")
    high = cluster.run("high", priority=5, queue="q")
    assert (low.held, high.held, bystander.endings) == (1, 1, [])


def test_a_job_over_the_limit_is_refused_and_the_next_reclaims_once_and_runs():
    cluster = FakeCluster(node("a", 4), queues={"q": {"guarantee": {"CPU": 3}, "limit": {"CPU": 3}}})
    borrower = cluster.run("borrower", trials=9, adaptive=True)
    assert "limited to 3 CPU" in cluster.run("large", {"cpu": 4}, queue="q").refusal
    assert borrower.endings == []
    fitting = cluster.run("fitting", {"cpu": 3}, queue="q")
    cluster.pass_time(30)
    assert (fitting.held, borrower.endings) == (1, [Ending.PREEMPTED] * 3)


def test_an_idle_guarantee_is_lent_to_adaptive_work_of_any_priority_and_taken_back():
    cluster = FakeCluster(node("a", 4), queues={"owner": {"guarantee": {"CPU": 3}}})
    borrower = cluster.run("borrower", trials=9, adaptive=True, priority=100)
    assert borrower.held == 4
    owner = cluster.run("owner", trials=9, queue="owner")
    cluster.pass_time(30)
    assert (owner.held, borrower.held, owner.orders) == (3, 1, [Order.KEEP] * 3)
    owner.cancel()
    cluster.settle()
    assert borrower.held == 4


def test_non_adaptive_work_holds_its_own_guarantee_and_what_nobody_is_guaranteed():
    cluster = FakeCluster(
        node("a", 8), queues={"x": {"guarantee": {"CPU": 2}}, "y": {"guarantee": {"CPU": 3}}}
    )
    assert cluster.run("x", trials=9, queue="x").held == 5
    assert cluster.run("plain", trials=9).held == 0
    assert cluster.run("y", trials=3, queue="y").held == 3


def test_no_other_queue_evicts_work_within_guarantee():
    cluster = FakeCluster(node("a", 3), queues={"owner": {"guarantee": {"CPU": 2}}})
    owner = cluster.run("owner", trials=9, adaptive=True, queue="owner")
    urgent = cluster.run("urgent", trials=9, adaptive=True, priority=100)
    assert (owner.held, urgent.held, owner.endings) == (2, 1, [Ending.PREEMPTED])


def test_priority_still_evicts_inside_a_guaranteed_queue():
    cluster = FakeCluster(node("a", 2), queues={"q": {"guarantee": {"CPU": 2}}})
    low = cluster.run("low", trials=9, adaptive=True, queue="q")
    assert (cluster.run("high", priority=5, queue="q").held, low.held) == (1, 1)


def test_a_guarantee_and_two_priorities_do_not_evict_each_other_in_a_circle():
    cluster = FakeCluster(node("a", 6, 1), queues={"lab": {"guarantee": {"GPU": 1}}})
    urgent = cluster.run("urgent", {"cpu": 2}, priority=100, adaptive=True)
    beyond = cluster.run("beyond", trials=5, queue="lab", priority=9, adaptive=True)
    within = cluster.run("within", {"gpu": 1}, queue="lab", adaptive=True)
    assert (urgent.held, beyond.held, within.held) == (1, 3, 1)


def test_a_guarantee_of_gpus_gives_no_right_to_work_without_them():
    cluster = FakeCluster(node("a", 1, 1), queues={"q": {"guarantee": {"GPU": 1}}})
    other = cluster.run("other", adaptive=True)
    assert (cluster.run("cpu-only", queue="q").held, other.endings) == (0, [])


def test_a_slot_recalled_for_a_large_job_is_not_granted_back_to_guaranteed_work_of_its_own_queue():
    cluster = FakeCluster(node("a", 3), queues={"q": {"guarantee": {"CPU": 2}}})
    low = cluster.run("low", trials=99, queue="q")
    high = cluster.run("high", Replicas(3), priority=5, queue="q")
    for _ in range(3):
        low.finish()
    assert (high.held, low.endings) == (1, [Ending.RECALLED] * 3)


def test_a_slot_that_is_only_recalled_does_not_yet_put_its_queue_back_within_guarantee():
    cluster = FakeCluster(node("a", cpu=2), queues={"red": {"guarantee": {"CPU": 2}}})
    cluster.run("firm", {"cpu": 2}, queue="red")
    cluster.join(node("b", cpu=3))
    borrower = cluster.run("borrower", trials=2, adaptive=True, queue="red")
    urgent = cluster.run("urgent", {"cpu": 3}, adaptive=True, priority=100)
    assert urgent.held == 1 and not urgent.endings and len(borrower.endings) == 2
