import pytest

from support.core import FakeCluster, node
from trialyard.model.errors import InfeasibleError, InvalidRequestError
from trialyard.model.options import Options
from trialyard.model.resources import Bundles, Learners, Replicas, Resources
from trialyard.scheduler.events import NodeAbsent, NodeJoined
from trialyard.scheduler.validation import dry_run

TWO_SMALL = [node("a", 1), node("b", 1)]
TWO_GPU = [node("a", 2, 1), node("b", 2, 1)]
QUEUES = {"research": {"guarantee": {"CPU": 3}}, "small": {"limit": {"CPU": 3}, "max_priority": 50}}


def drop_and_ask_again(sweep):
    for trials in (0, 1):
        sweep.trials = trials
        sweep.update()


def test_a_bundle_larger_than_any_node_is_refused_at_once_naming_the_largest():
    assert FakeCluster(*TWO_SMALL).submit("s", {"cpu": 2}).refusal == (
        "each trial needs 2 CPU on one node, but the largest node (a) has 1 CPU.\n"
        "Ask for less, split it with ty.Bundles, or set node_wait_timeout if a larger node is on its way."
    )


@pytest.mark.parametrize(
    ("nodes", "resources", "says"),
    [
        pytest.param([], None, "no living node", id="an empty cluster"),
        pytest.param([node("a", a100=1)], {"a1OO": 1}, "Did you mean 'a100'?", id="a misspelt resource"),
        pytest.param(TWO_GPU, {"extra-gpu": 1}, "Did you mean 'extra_gpu'?", id="a misspelt argument"),
        pytest.param(TWO_SMALL, {"gpu": 1}, "no node has any 'GPU'.\n", id="no GPU anywhere"),
        pytest.param(
            [node("a", 1), node("b", 3)], {"cpu": 4}, "(b) has 3 CPU", id="the largest is not first"
        ),
        pytest.param([node("a", memory="1GiB")], {"memory": "2GiB"}, "1 GiB memory", id="too much memory"),
        pytest.param(
            [node("a", labels={"zone": "east"})],
            {"label_selector": {"zone": "west"}},
            "labels zone=west, but none matches. The labels here are: zone=east",
            id="no node with the label",
        ),
        pytest.param(TWO_SMALL, Replicas(3), "3 CPU in all, but the nodes have 2 CPU", id="too much in all"),
        pytest.param(TWO_SMALL, Bundles([{"CPU": 1}] * 2, "STRICT_PACK"), "use the PACK", id="STRICT_PACK"),
        pytest.param(
            TWO_GPU, Bundles([{"CPU": 1}] * 3, "STRICT_SPREAD"), "the 2 node(s)", id="STRICT_SPREAD"
        ),
        pytest.param(TWO_GPU, Learners(2, gpus_per_learner=1, colocate=True), "2 GPU on one", id="colocate"),
        pytest.param(TWO_GPU, Replicas(3, gpu=0.6), "the nodes can hold 2", id="fractions that do not pack"),
    ],
)
def test_the_dry_run_and_a_submit_refuse_with_the_same_cause(nodes, resources, says):
    cluster = FakeCluster(*nodes)
    missing = cluster.validate(resources).missing
    assert says in missing
    assert cluster.submit("s", resources).refusal == missing


@pytest.mark.parametrize(
    ("resources", "options", "error", "says"),
    [
        (None, {"queue": "reserch"}, InvalidRequestError, "Did you mean 'research'?"),
        (None, {"queue": "small", "priority": 51}, InvalidRequestError, "which is 50"),
        ({"cpu": 4}, {"queue": "small"}, InfeasibleError, "queue 'small' is limited to 3 CPU"),
        (Learners((1, 2)), {}, InvalidRequestError, "needs adaptive=True"),
    ],
)
def test_what_no_new_node_could_cure_raises(resources, options, error, says):
    with pytest.raises(error) as caught:
        FakeCluster(node("a", 8), queues=QUEUES).validate(resources, node_wait_timeout=60, **options)
    assert says in str(caught.value)


def test_a_job_for_an_unknown_queue_leaves_no_trace():
    cluster = FakeCluster(node("a"))
    with pytest.raises(InvalidRequestError, match="There is no queue 'x'"):
        cluster.submit("s", queue="x")
    assert not cluster.ledger.jobs
    assert not cluster.tick()


def test_only_adaptive_work_may_ask_for_more_than_nobody_is_guaranteed():
    cluster = FakeCluster(node("a", 4), queues=QUEUES)
    assert "may hold 1 CPU" in cluster.validate({"cpu": 2}).missing
    assert cluster.validate({"cpu": 2}, adaptive=True).max_concurrent == 2
    assert cluster.validate({"cpu": 4}, queue="research").max_concurrent == 1


@pytest.mark.parametrize(
    ("nodes", "resources", "most"),
    [
        pytest.param([node("a", 3), node("b", 5)], {"cpu": 2}, 3, id="what is left on a node is lost"),
        pytest.param([node("a", 64, 8)], {"gpu": 0.6}, 8, id="fractions count per device"),
        pytest.param([node("a", 5)], Resources(extra_cpu=3), 1, id="extras count"),
        pytest.param([node("a", 3), node("b", 3)], Replicas(2), 3, id="a gang may span what is left"),
        pytest.param([node("h", 8), node("g", 1, 4)], Learners(1, gpus_per_learner=1), 4, id="unlike nodes"),
        pytest.param([node("a", 100)], Replicas(2, cpu=0.0001), 500_000, id="tiny CPU amounts"),
        pytest.param([node("a", 64, 64)], Replicas(2, cpu=0, gpu=0.0001), 320_000, id="tiny GPU amounts"),
        pytest.param(TWO_GPU, Bundles([{"CPU": 0.01}] * 2, "STRICT_SPREAD"), 200, id="tiny and spread"),
        pytest.param([node(f"n{i}", 9, 8) for i in range(60)], Replicas(2, gpu=1), 240, id="many nodes"),
    ],
)
def test_max_concurrent_is_what_the_empty_cluster_holds(nodes, resources, most):
    assert FakeCluster(*nodes).validate(resources).max_concurrent == most


def test_max_concurrent_respects_the_limit_and_other_queues_guarantees():
    cluster = FakeCluster(node("a", 8), queues=QUEUES)
    assert [cluster.validate(queue=name).max_concurrent for name in ("small", "default", "research")] == [
        3,
        5,
        8,
    ]


def test_the_dry_run_names_the_nodes_that_a_submit_then_gets_and_allocates_nothing():
    cluster = FakeCluster(node("a", 2), node("b", 1))
    nodes = cluster.validate(Replicas(3)).nodes
    assert cluster.all_free()
    assert cluster.run("s", Replicas(3)).nodes == [nodes]
    busy = cluster.validate(Replicas(3))
    assert (busy.nodes, busy.max_concurrent, busy.missing) == (None, 1, "")


def test_without_a_request_only_the_options_are_judged():
    assert dry_run(FakeCluster().ledger, None, False, Options()).missing == ""
    with pytest.raises(InvalidRequestError):
        dry_run(FakeCluster().ledger, None, False, Options(queue="x"))


def test_a_request_for_nodes_to_come_waits_says_so_and_starts_when_they_join():
    cluster = FakeCluster(*TWO_SMALL)
    sweep = cluster.run("s", {"cpu": 2}, node_wait_timeout=30)
    cluster.wait(29)
    assert "waiting for nodes to join: each trial needs 2 CPU on one node" in sweep.why()
    cluster.send(NodeJoined(node("big", 2)))
    cluster.wait(5)
    assert (sweep.nodes, sweep.refusal) == ([["big"]], "")


@pytest.mark.parametrize("restart", [False, True])
def test_it_is_refused_once_the_wait_for_nodes_is_over(restart):
    cluster = FakeCluster(*TWO_SMALL)
    sweep = cluster.run("s", {"cpu": 2}, node_wait_timeout=30)
    if restart:
        cluster.restart()
    cluster.send(NodeJoined(node("also-small")))
    assert not sweep.refusal
    cluster.wait(30)
    assert "largest node" in sweep.refusal


@pytest.mark.parametrize("pause", [False, True])
def test_a_shape_that_was_feasible_waits_when_its_nodes_leave(pause):
    cluster = FakeCluster(node("a", 1), node("big", 2))
    sweep = cluster.run("s", {"cpu": 2})
    cluster.send(NodeAbsent("ray-big"))
    if pause:
        drop_and_ask_again(sweep)
    cluster.wait(100)
    assert not sweep.refusal
    assert "Dead: big." in sweep.why()


def test_a_refused_shape_is_judged_anew_when_it_comes_back():
    cluster = FakeCluster(node("a", 1))
    sweep = cluster.run("s", {"cpu": 2})
    assert sweep.refusal
    cluster.send(NodeJoined(node("big", 2)))
    drop_and_ask_again(sweep)
    assert sweep.nodes == [["big"]]
