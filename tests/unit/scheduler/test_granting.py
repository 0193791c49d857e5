import pytest

from support.core import FakeCluster, node, request
from trialyard.model.resources import Bundles, Learners, Replicas, Resources
from trialyard.scheduler.events import Demand, JobUpdated, OutsideUse


def devices(sweep):
    return [lease.pieces[0].devices for lease in sweep.leases]


def test_a_job_gets_as_many_leases_as_it_wants_and_as_fit():
    cluster = FakeCluster(node("a", 2), node("b", 3))
    assert cluster.run("few", trials=2).held == 2
    assert cluster.run("many", trials=50).held == 3


def test_ten_requests_of_most_of_a_gpu_start_on_ten_devices():
    sweep = FakeCluster(node("a", 16, 8), node("b", 16, 8)).run("s", {"gpu": 0.6}, trials=10)
    assert len({(lease.pieces[0].node, lease.pieces[0].devices) for lease in sweep.leases}) == 10


def test_three_thirds_share_one_device():
    assert devices(FakeCluster(node("a", 8, 1)).run("s", {"gpu": 1 / 3}, trials=4)) == [(0,)] * 3


def test_a_fraction_never_spans_devices():
    cluster = FakeCluster(node("a", 8, 2))
    halves = cluster.run("halves", {"gpu": 0.5}, trials=4)
    for lease in halves.leases[::2]:
        halves.finish(lease)
    assert sorted(devices(halves)) == [(0,), (1,)]
    large = cluster.run("large", {"gpu": 0.75})
    assert large.held == 0
    assert "what is free is split over devices" in large.why()


def test_trials_with_room_for_children_run_one_after_the_other():
    cluster = FakeCluster(node("a", 5))
    sweep = cluster.run("s", Resources(cpu=1, extra_cpu=3), trials=2)
    assert (sweep.held, cluster.free("a")) == (1, {"CPU": 1})
    sweep.finish()
    sweep.finish()
    assert cluster.all_free()


def test_a_request_that_fits_only_in_part_takes_nothing():
    cluster = FakeCluster(node("a", 2), node("b", 2))
    cluster.run("holder", trials=1)
    assert cluster.run("gang", Replicas(4)).held == 0
    assert cluster.free("a")["CPU"] + cluster.free("b")["CPU"] == 3


@pytest.mark.parametrize(
    ("strategy", "sizes", "nodes_used"),
    [
        pytest.param("PACK", [3, 3], 1, id="PACK takes one node when it can"),
        pytest.param("PACK", [2, 2], 2, id="PACK spills over when it must"),
        pytest.param("SPREAD", [3, 3, 3], 3, id="SPREAD takes a node each when it can"),
        pytest.param("SPREAD", [3, 3], 2, id="SPREAD shares when it must"),
        pytest.param("STRICT_PACK", [2, 3], 1, id="STRICT_PACK finds the node that holds all"),
        pytest.param("STRICT_SPREAD", [3, 1, 1], 3, id="STRICT_SPREAD takes a node each"),
    ],
)
def test_strategies(strategy, sizes, nodes_used):
    cluster = FakeCluster(*(node(f"n{i}", size) for i, size in enumerate(sizes)))
    [nodes] = cluster.run("s", Bundles([{"CPU": 1}] * 3, strategy)).nodes
    assert len(set(nodes)) == nodes_used


def test_gpu_learners_and_cpu_env_runners_each_get_a_bundle_where_they_fit():
    cluster = FakeCluster(node("head", 3), node("g1", 0, 1), node("g2", 0, 1))
    [nodes] = cluster.run("s", Learners(2, gpus_per_learner=1, num_env_runners=2)).nodes
    assert (nodes[:3], sorted(nodes[3:])) == (["head"] * 3, ["g1", "g2"])


def test_two_learners_start_on_two_nodes_unless_they_must_be_colocated():
    cluster = FakeCluster(node("a", 2, 1), node("b", 2, 1))
    assert "drop colocate=True" in cluster.run("c", Learners(2, gpus_per_learner=1, colocate=True)).refusal
    [nodes] = cluster.run("s", Learners(2, gpus_per_learner=1)).nodes
    assert sorted(nodes[1:]) == ["a", "b"]


def test_ranks_are_contiguous_on_the_fewest_nodes():
    cluster = FakeCluster(node("small", 4, 4), *(node(name, 8, 8) for name in "abcd"))
    [nodes] = cluster.run("s", Replicas(32, gpu=1)).nodes
    assert [len(set(nodes[start : start + 8])) for start in range(0, 32, 8)] == [1] * 4
    assert set(nodes) == set("abcd")


def test_a_label_selector_covers_every_bundle():
    cluster = FakeCluster(
        node("w", 4, labels={"zone": "west"}), node("e", 1, labels={"zone": "east"}), node("x", 1)
    )
    [nodes] = cluster.run("s", Replicas(2, label_selector={"zone": "!west"})).nodes
    assert sorted(nodes) == ["e", "x"]


def test_custom_resources_and_memory_bound_what_runs():
    cluster = FakeCluster(node("a", 8, license=2, memory="4GiB"))
    assert cluster.run("licensed", {"license": 1}, trials=5).held == 2
    assert cluster.run("hungry", {"memory": "1.5GiB"}, trials=5).held == 2


def test_one_job_holds_several_shapes_and_a_refusal_touches_one_alone():
    cluster = FakeCluster(node("a", 4, 1))
    job = cluster.submit("s", trials=0).job
    shapes = [request({"cpu": 2}), request({"gpu": 1}), request({"cpu": 9})]
    cluster.send(JobUpdated(job.number, 2, tuple(Demand(i, each, 1) for i, each in enumerate(shapes))))
    assert [(ask.held, bool(ask.refusal)) for ask in job.asks.values()] == [(1, False), (1, False), (0, True)]


def test_resources_are_granted_again_only_once_their_processes_are_gone():
    cluster = FakeCluster(node("a", 1))
    first, second = cluster.run("first"), cluster.run("second")
    first.cancel()
    cluster.wait(60)
    assert second.held == 0
    cluster.clean()
    assert second.held == 1


def test_outside_use_is_not_granted_until_it_ends():
    cluster = FakeCluster(node("a", 4))
    cluster.send(OutsideUse({"ray-a": {"CPU": 30_000}}))
    sweep = cluster.run("s", trials=4)
    assert sweep.held == 1
    cluster.send(OutsideUse({}))
    assert sweep.held == 4
