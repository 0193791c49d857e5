from dataclasses import replace

from support.core import FakeCluster, node
from trialyard.model.resources import Bundles, Replicas
from trialyard.model.slots import Ending, Order
from trialyard.scheduler.events import NodeAbsent, NodeFault, NodeJoined, NodeProblem
from trialyard.scheduler.health import FAULT_MEMORY_SECONDS, PROBLEM_LENGTH

FULL, WELL = NodeProblem("ray-a", "its disk is full"), NodeProblem("ray-a", "")
FAULT = NodeFault("ray-a", "a slot could not start")


def test_a_request_that_needs_a_node_with_a_problem_waits_says_why_and_starts_once_it_is_well():
    cluster = FakeCluster(node("a", cpu=2), node("b"))
    cluster.send(FULL)
    sweep = cluster.run("sweep", {"cpu": 2})
    cluster.pass_time(30)
    assert (sweep.held, sweep.refusal, cluster.ledger.nodes["a"].state) == (0, "", "alive")
    assert "1 of 2 nodes: has a problem: its disk is full" in sweep.why()
    assert cluster.validate({"cpu": 2}).missing == ""
    cluster.send(WELL)
    assert sweep.nodes == [["a"]]


def test_its_slots_are_asked_back_but_no_trial_is_interrupted_and_a_reservation_stays():
    cluster = FakeCluster(node("a", cpu=2))
    pinned, sweep = cluster.run("pinned", pinned=True), cluster.run("sweep", trials=2, adaptive=True)
    cluster.send(FULL)
    cluster.pass_time(60)
    assert (pinned.orders, sweep.orders) == ([Order.KEEP], [Order.RETURN])
    sweep.finish()
    cluster.join(node("b"))
    assert (sweep.endings, sweep.nodes) == ([Ending.RECALLED], [["b"]])


def test_the_order_is_lifted_if_the_problem_clears_first():
    cluster = FakeCluster(node("a"))
    sweep = cluster.run("sweep")
    cluster.send(FULL)
    cluster.send(WELL)
    assert sweep.orders == [Order.KEEP]


def test_nobody_is_evicted_from_it_and_nothing_on_it_is_kept_for_a_waiting_job():
    cluster = FakeCluster(node("a", cpu=2))
    sweep = cluster.run("sweep", adaptive=True)
    cluster.send(FULL)
    gang = cluster.run("gang", Bundles([{"CPU": 1}] * 2), priority=9)
    cluster.pass_time(10)
    assert (sweep.orders, gang.held) == ([Order.RETURN], 0)
    assert not cluster.core._carryover.reservations


def test_an_elastic_trial_does_not_grow_onto_it():
    cluster = FakeCluster(node("a", cpu=2), node("b", cpu=2))
    cluster.send(FULL)
    elastic = cluster.run("elastic", Replicas((1, 4)), adaptive=True)
    cluster.pass_time(20)
    assert (elastic.nodes, elastic.endings) == ([["b", "b"]], [])


def test_a_resize_gets_no_successor_on_it():
    cluster = FakeCluster(node("a", cpu=4))
    elastic = cluster.run("elastic", Replicas((1, 4)), adaptive=True)
    cluster.submit("urgent", priority=9)
    elastic.obey()
    cluster.send(FULL)
    cluster.settle()
    assert elastic.endings == [Ending.RESIZED] and cluster.all_free()


def seconds_of_problem(cluster):
    started = cluster.now
    while cluster.ledger.nodes["a"].problem:
        cluster.wait(1)
    return cluster.now - started


def test_faults_keep_work_away_for_longer_each_time_until_the_node_has_been_quiet():
    cluster, periods = FakeCluster(node("a")), []
    for quiet in [0, 1, 1, 1, 1, 1, FAULT_MEMORY_SECONDS, 1]:
        cluster.wait(quiet)
        cluster.send(FAULT)
        periods.append(seconds_of_problem(cluster))
    assert periods == [5, 10, 20, 40, 60, 60, 5, 10]


def test_faults_during_a_period_neither_lengthen_it_nor_double_the_next():
    cluster = FakeCluster(node("a"))
    for _ in range(4):
        cluster.send(FAULT)
        cluster.wait(1)
    assert seconds_of_problem(cluster) == 1
    cluster.send(FAULT)
    assert seconds_of_problem(cluster) == 10


def test_an_agents_problem_and_a_fault_do_not_end_each_other():
    cluster = FakeCluster(node("a"))
    cluster.send(FAULT)
    cluster.send(WELL)
    assert cluster.ledger.nodes["a"].problem == FAULT.problem
    cluster.send(FULL)
    cluster.wait(10)
    assert cluster.ledger.nodes["a"].problem == FULL.problem


def test_a_problem_is_one_short_line_and_a_fault_needs_no_text():
    cluster = FakeCluster(node("a"), node("b"))
    cluster.send(NodeProblem("ray-a", "Traceback:\n" + "x" * 10_000))
    cluster.send(NodeFault("ray-b", ""))
    long, silent = (each.problem for each in cluster.ledger.nodes.values())
    assert long.startswith("Traceback: x") and len(long) == PROBLEM_LENGTH and silent


def test_a_problem_dies_with_its_node():
    cluster = FakeCluster(node("a"))
    for event in (FULL, FAULT, NodeAbsent("ray-a"), FULL, FAULT):
        cluster.send(event)
    assert cluster.ledger.nodes["a"].problem == ""
    cluster.send(NodeJoined(replace(node("a"), ray_id="ray-a-again")))
    assert cluster.run("sweep").held == 1


def test_a_problem_is_not_hidden_among_many_busy_nodes():
    cluster = FakeCluster(*(node(name) for name in "bcdefgha"))
    cluster.send(FULL)
    for number in range(7):
        cluster.run(f"holder-{number}", pinned=True)
    assert cluster.run("late").why().splitlines()[-2:] == [
        "  1 of 8 nodes: has a problem: its disk is full",
        "  1 of 8 nodes: held by other jobs",
    ]
