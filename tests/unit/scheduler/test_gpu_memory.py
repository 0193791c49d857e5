"""Requests by GPU memory, and gangs whose members each have a part of a GPU."""

import pytest

import trialyard as ty
from support.core import FakeCluster, gpu_node, node
from trialyard.scheduler import events

TEN = {"gpu_memory": "10GiB"}


def gpus_of(sweep):
    return [lease.gpus for lease in sweep.leases]


@pytest.mark.parametrize(("gibs", "trials"), [((40,), 4), ((80,), 8), ((40, 80, 8), 12), ((30,), 3)])
def test_the_same_request_takes_its_share_of_each_device(gibs, trials):
    cluster = FakeCluster(gpu_node("a", *gibs))
    assert cluster.validate(TEN).max_concurrent == trials
    sweep = cluster.run("s", TEN, trials=50)
    assert sweep.held == trials
    assert sweep.amounts["GPU"] == pytest.approx(sum(size >= 10 for size in gibs), abs=0.001)


def test_a_restarted_manager_books_the_same_shares():
    cluster = FakeCluster(gpu_node("a", 40), gpu_node("b", 80))
    sweep = cluster.run("s", TEN, trials=13)
    before = [lease.pieces for lease in sweep.leases]
    cluster.restart()
    assert [lease.pieces for lease in sweep.leases] == before
    sweep.finish()
    assert sweep.held == 12


def test_it_is_packed_beside_fractions_and_leaves_whole_devices_whole():
    cluster = FakeCluster(gpu_node("a", 40, 40))
    half, quarters = cluster.run("half", {"gpu": 0.5}), cluster.run("quarters", TEN, trials=2)
    assert gpus_of(half) + gpus_of(quarters) == [[("a", 0)]] * 3
    assert cluster.run("whole", {"gpu": 1}).held == 1


@pytest.mark.parametrize(("limit", "most"), [(0.5, 4), (0.125, 1), (1.5, 10)])
@pytest.mark.parametrize("setting", ["limit", "user_limit"])
def test_a_quota_counts_the_share_that_is_really_taken(setting, limit, most):
    cluster = FakeCluster(gpu_node("a", 40), gpu_node("b", 80), queues={"default": {setting: {"GPU": limit}}})
    assert cluster.validate(TEN).max_concurrent == most
    sweep = cluster.run("s", TEN, trials=50)
    assert sweep.amounts["GPU"] == limit
    assert f"{setting} of" in sweep.why()


@pytest.mark.parametrize(
    ("nodes", "said"),
    [
        ([gpu_node("a", 8, 8)], r"needs 10 GiB GPU memory on one device, but the largest has 8 GiB"),
        ([node("a", 4, 2)], "no node has a GPU whose memory is known"),
        ([node("a", 4)], "no node has a GPU whose memory is known"),
    ],
)
def test_what_no_device_can_hold_is_refused_with_the_cause(nodes, said):
    assert said in FakeCluster(*nodes).validate(TEN).missing


def test_a_request_whose_smallest_share_is_above_the_limit_is_refused():
    cluster = FakeCluster(gpu_node("a", 40), queues={"default": {"limit": {"GPU": 0.2}}})
    with pytest.raises(ty.InfeasibleError, match=r"needs 0.25 GPU, but queue 'default' is limited to 0.2"):
        cluster.validate(TEN)


def test_it_waits_for_a_larger_device_to_join_even_under_a_limit_below_one_gpu():
    cluster = FakeCluster(gpu_node("a", 8), queues={"default": {"limit": {"GPU": 0.2}}})
    sweep = cluster.run("s", TEN, node_wait_timeout=60)
    assert "waiting for nodes to join" in sweep.why()
    cluster.send(events.NodeJoined(gpu_node("b", 80)))
    assert sweep.nodes == [["b"]]


def test_a_wait_names_the_holders_and_the_devices_that_are_too_small():
    cluster = FakeCluster(gpu_node("a", 40), gpu_node("b", 16), node("c", 4, 1))
    cluster.run("first", {"gpu_memory": "30GiB"})
    why = cluster.run("second", {"gpu_memory": "20GiB"}).why()
    assert "Each needs 1 CPU + 20 GiB GPU memory" in why and "GPUs held by first" in why
    assert "too small, with 16 GiB GPU memory on its largest" in why and "memory is known" in why


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ({"gpu_memory": 10}, "with its unit, such as '10GiB'"),
        ({"accelerator_type:A100": 0.01}, "label_selector={'ray.io/accelerator-type': 'A100'}"),
    ],
)
def test_what_becomes_a_custom_resource_by_mistake_is_refused_with_the_right_form(asked, said):
    assert said in FakeCluster(gpu_node("a", 40)).validate(asked).missing


def test_it_preempts_on_a_larger_device_if_its_quota_has_room_only_for_a_share_of_that():
    cluster = FakeCluster(gpu_node("a", 40, 80), queues={"lab": {"limit": {"GPU": 0.3}}})
    cluster.run("low", {"gpu": 1}, trials=1000, adaptive=True)
    urgent = cluster.run("urgent", {"gpu_memory": "20GiB"}, queue="lab", priority=9, trials=1000)
    cluster.finish_trials(3, 10)
    assert urgent.finished and urgent.amounts["GPU"] == 0.25


def test_it_preempts_only_as_much_as_it_needs():
    cluster = FakeCluster(gpu_node("a", 40))
    low = cluster.run("low", TEN, trials=4, adaptive=True)
    urgent = cluster.run("urgent", {"gpu_memory": "20GiB"}, priority=9)
    assert (low.held, urgent.held) == (2, 1)


@pytest.mark.parametrize(
    "gang",
    [ty.Replicas(2, gpu=0.5), ty.Replicas(2, gpu_memory="10GiB"), ty.Learners(2, gpus_per_learner=0.5)],
)
@pytest.mark.parametrize("nodes", [[gpu_node("a", 40, 40)], [gpu_node("a", 40), gpu_node("b", 40)]])
def test_ranks_get_a_device_each_which_other_trials_may_share(gang, nodes):
    first, second = gpus_of(FakeCluster(*nodes).run("s", gang, trials=2))
    assert len(set(first)) == 2 and set(first) == set(second)


def test_ranks_wait_for_separate_devices_if_the_cluster_has_them():
    cluster = FakeCluster(gpu_node("a", 40, 40))
    whole, gang = cluster.run("whole", {"gpu": 1}), cluster.run("gang", ty.Replicas(2, gpu=0.5))
    assert gang.held == 0 and "GPUs held by whole" in gang.why()
    whole.finish()
    assert gpus_of(gang) == [[("a", 0), ("a", 1)]]


def test_ranks_share_devices_only_where_there_is_no_other_way():
    assert gpus_of(FakeCluster(gpu_node("a", 40)).run("s", ty.Replicas(2, gpu=0.5))) == [[("a", 0)] * 2]


def test_elastic_learners_grow_beyond_one_for_each_device_and_shrink_again():
    cluster = FakeCluster(gpu_node("a", 40), gpu_node("b", 40))
    learners = cluster.run("learners", ty.Learners((2, 4), gpus_per_learner=0.5), adaptive=True)
    assert len(*gpus_of(learners)) == 4
    urgent = cluster.run("urgent", {"gpu": 0.5}, trials=2, priority=9)
    cluster.pass_time(20)
    assert (len(*gpus_of(learners)), urgent.held) == (2, 2)
    urgent.cancel()
    cluster.pass_time(40)
    assert len(*gpus_of(learners)) == 4


def test_an_elastic_gang_grows_onto_further_devices_and_then_rests():
    cluster = FakeCluster(gpu_node("a", 40, 40, 40))
    whole = cluster.run("whole", {"gpu": 1})
    gang = cluster.run("gang", ty.Replicas((1, 6), gpu=0.25), adaptive=True)
    cluster.pass_time(20)
    assert (gpus_of(gang), gang.endings) == ([[("a", 1), ("a", 2)]], [])
    whole.finish()
    cluster.pass_time(40)
    assert (sorted(*gpus_of(gang)), len(gang.endings)) == ([("a", 0), ("a", 1), ("a", 2)], 1)
