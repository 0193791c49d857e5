"""What a driver reads in place of the text."""

from support.core import FakeCluster, node
from trialyard.model.quantities import STEP
from trialyard.model.resources import Bundles
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.waits import wait_causes
from trialyard.scheduler.events import JobUpdated, NodeAbsent, NodeDrained, OutsideUse


def causes(sweep):
    return [
        (
            pb.WaitCause.Kind.Name(each.kind).removeprefix("KIND_"),
            each.nodes,
            list(each.holders),
            each.outside,
        )
        for each in wait_causes(sweep.wait_reason())
    ]


def test_each_node_is_counted_under_one_cause():
    east = {"zone": "east"}
    cluster = FakeCluster(
        *(node(name, cpu=2, labels=east) for name in "abcd"), node("e", labels=east), node("f", cpu=2)
    )
    cluster.send(NodeDrained("c"))
    cluster.send(OutsideUse({"ray-d": {"CPU": STEP}}))
    sweep = cluster.run("sweep", {"cpu": 2, "label_selector": east}, trials=3)
    assert causes(sweep) == [
        ("HELD", 2, ["job-1"], False),
        ("DRAINING", 1, [], False),
        ("HELD", 1, [], True),
        ("TOO_SMALL", 1, [], False),
        ("LABEL", 1, [], False),
    ]
    for name in "abcd":
        cluster.send(NodeAbsent(f"ray-{name}"))
    assert causes(sweep) == [("MISSING_NODES", 0, [], False)]


def test_a_quota_names_its_holders():
    cluster = FakeCluster(node("a", cpu=4), queues={"default": {"limit": {"CPU": 2}}})
    cluster.run("other")
    assert causes(cluster.run("sweep", trials=2)) == [("QUOTA", 0, ["job-1", "job-2"], False)]


def test_what_is_kept_names_the_job_that_it_is_kept_for():
    cluster = FakeCluster(node("a", cpu=2))
    cluster.run("small")
    cluster.run("gang", Bundles([{"CPU": 1}] * 2), priority=5)
    assert causes(cluster.run("late")) == [("RESERVED", 1, ["job-2"], False)]


def test_a_job_that_holds_all_it_asked_for_has_a_cause_for_programs_and_no_message():
    cluster = FakeCluster(node("a"))
    sweep = cluster.run("sweep")
    assert causes(sweep) == []
    cluster.send(JobUpdated(sweep.number, 99, pending=3))
    assert causes(sweep) == [("OWN_SLOTS", 0, [], False)]
    assert sweep.why() is None


def test_rare_causes_are_merged_and_none_is_lost():
    cluster = FakeCluster(*(node(f"node-{number}") for number in range(20)))
    for _ in range(20):
        cluster.run("namesake", pinned=True)
    late = cluster.run("late")
    assert causes(late)[6:] == [("HELD", 14, ["job-7", "job-8", "job-9"], False)]
    assert late.why().splitlines()[1:] == [
        "  20 of 20 nodes: CPUs held by namesake (a reservation, held until its block ends)"
    ]
