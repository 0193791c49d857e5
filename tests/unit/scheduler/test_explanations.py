import pytest

from support.core import FakeCluster, node
from trialyard.model.quantities import STEP
from trialyard.model.resources import Bundles
from trialyard.scheduler.events import NodeAbsent, NodeDrained, OutsideUse


def test_a_wait_says_what_is_short_on_how_many_nodes_who_holds_it_and_the_place_in_the_queue():
    east = [node(name, cpu=4, gpu=1, labels={"zone": "east"}) for name in "abc"]
    cluster = FakeCluster(*east, node("d", cpu=4, gpu=1, labels={"zone": "west"}))
    shape = {"cpu": 0, "gpu": 1, "label_selector": {"zone": "east"}}
    cluster.run("sweep-a", shape, trials=5, priority=10)
    assert cluster.run("sweep-b", shape, trials=12).why().splitlines() == [
        "sweep-b: 12 trials waiting, 2nd in line. Each needs 1 GPU.",
        "  3 of 4 nodes: GPUs held by sweep-a (priority 10, not adaptive)",
        "  1 of 4 nodes: label zone=east does not match",
    ]


def test_a_job_that_has_all_it_wants_waits_for_nothing():
    assert FakeCluster(node("a")).run("content").why() is None


def test_a_wait_names_plain_ray_jobs():
    cluster = FakeCluster(node("a", cpu=4, gpu=2))
    cluster.send(OutsideUse({"ray-a": {"GPU": 2 * STEP}}))
    assert "1 of 1 nodes: GPUs held by Ray jobs outside trialyard" in cluster.run("late", {"gpu": 1}).why()


@pytest.mark.parametrize(
    ("holder", "says"),
    [
        ({}, "(priority 0, not adaptive; it gives way as its trials end)"),
        ({"adaptive": True}, "(priority 0, adaptive; it has been asked to checkpoint)"),
        ({"pinned": True}, "(a reservation, held until its block ends)"),
        (
            {"adaptive": True, "queue": "owner"},
            "(queue owner, priority 0, adaptive; within its queue's guarantee)",
        ),
    ],
)
def test_a_wait_says_whether_the_holder_will_give_way(holder, says):
    cluster = FakeCluster(
        node("a"), queues={"owner": {"guarantee": {"CPU": 1}}} if "queue" in holder else None
    )
    cluster.run("holder", **holder)
    assert f"CPUs held by holder {says}" in cluster.submit("urgent", adaptive=True, priority=9).why()


@pytest.mark.parametrize(
    ("queues", "says"),
    [
        ({"default": {"limit": {"CPU": 1}}}, "queue default is at its limit of 1 CPU, held by sweep"),
        (
            {"owner": {"guarantee": {"CPU": 3}}},
            "guaranteed to other queues, and only adaptive work may borrow",
        ),
    ],
)
def test_a_wait_beside_free_resources_names_the_quota(queues, says):
    assert says in FakeCluster(node("a", cpu=4), queues=queues).run("sweep", trials=2).why()


def test_a_wait_beside_free_resources_names_the_job_that_it_is_kept_for():
    cluster = FakeCluster(node("a", cpu=2))
    cluster.run("small")
    cluster.run("gang", Bundles([{"CPU": 1}] * 2), priority=5)
    assert "free room is kept for gang, which is ahead in line" in cluster.run("late").why()


def test_a_wait_for_a_fraction_says_that_the_free_gpu_is_in_pieces():
    cluster = FakeCluster(node("a", cpu=4, gpu=2))
    cluster.run("holder", {"gpu": 0.6}, trials=2, pinned=True)
    assert "what is free is split over devices" in cluster.run("late", {"gpu": 0.75}).why()


def test_a_wait_names_draining_and_dead_nodes():
    cluster = FakeCluster(node("small"), node("large", cpu=2))
    cluster.send(NodeDrained("large"))
    sweep = cluster.run("sweep", {"cpu": 2})
    assert "1 of 2 nodes: draining" in sweep.why() and "too small, with 1 CPU in all" in sweep.why()
    cluster.send(NodeAbsent("ray-large"))
    assert "waiting for nodes to join" in sweep.why() and "Dead: large." in sweep.why()


def test_a_wait_names_the_job_whose_ray_data_work_is_in_the_way_and_plain_ray_jobs_only_for_the_rest():
    cluster = FakeCluster(node("a", cpu=1, labels={"zone": "a"}), node("b", cpu=2))
    cluster.run("reader", {"label_selector": {"zone": "a"}})
    (lease,) = cluster.core.ledger.leases.values()
    used = {"ray-b": {"CPU": 2 * STEP}}
    cluster.send(OutsideUse(used, [("ray-b", lease.id, {"CPU": STEP})] * 2))
    late, data = cluster.run("late", {"cpu": 2}), "held by the Ray Data tasks of reader (outside any lease)"
    assert late.why().count(data) == 1 and "Ray jobs outside" not in late.why()
    assert lease.job.outside == {"CPU": 2 * STEP}

    unknown = [("ray-b", lease.id + 100, {"CPU": STEP}), ("ray-gone", lease.id, {"CPU": STEP})]
    cluster.send(OutsideUse(used, [("ray-b", lease.id, {"CPU": STEP}), *unknown]))
    assert f"{data} and Ray jobs outside trialyard" in late.why()
    assert lease.job.outside == {"CPU": STEP}

    cluster.send(OutsideUse(used))
    assert data not in late.why() and not lease.job.outside


def test_it_names_the_user_limit_and_the_users_own_jobs_that_fill_it():
    cluster = FakeCluster(node("a", 4), queues={"default": {"user_limit": {"CPU": 1}}})
    cluster.run("other", user="ben")
    cluster.run("first", user="ada")
    assert cluster.run("second", user="ada").why().splitlines()[1] == (
        "  user ada is at the user_limit of queue default, 1 CPU, held by first (priority 0, not adaptive)"
    )


@pytest.mark.parametrize("setting", ["limit", "user_limit"])
def test_it_says_that_a_request_is_above_a_lowered_limit_whoever_holds_what(setting):
    cluster = FakeCluster(node("a", 2))
    first, large = cluster.run("first"), cluster.run("large", {"cpu": 2})
    cluster.configure({"default": {setting: {"CPU": 1}}})
    line = (
        f"  that is above the {setting} of queue default, which has been lowered to 1 CPU; "
        "it waits until that is raised, or until the job is moved to another queue"
    )
    assert large.why().splitlines()[1] == line
    first.finish()
    assert large.why().splitlines()[1] == line


def test_it_gives_the_shares_of_users_their_past_use_and_the_time_limit():
    cluster = FakeCluster(node("a", 2))
    cluster.configure({"default": {"max_trial_time": "48h"}}, half_life=1000, past_use={"ada": 2})
    cluster.run("light", trials=2, user="ben")
    assert cluster.run("heavy", user="ada").why().splitlines()[1:] == [
        "  1 of 1 nodes: CPUs held by light (user ben, priority 0, not adaptive; max_trial_time is 2d)",
        "  shares in queue default, of which the smallest goes first: "
        "ada holds 0% + 100% for past use, ben holds 100%",
    ]


@pytest.mark.parametrize(("cpus", "half_life", "is_said"), [(1, 0, True), (1, 1000, False), (2, 0, False)])
def test_it_says_when_only_past_use_would_move_a_slot_between_users(cpus, half_life, is_said):
    cluster = FakeCluster(node("a", cpus))
    cluster.configure({}, half_life=half_life)
    cluster.run("first", trials=5, user="ben")
    assert ("fair_share_half_life" in cluster.run("second", user="ada").why()) == is_said


def test_someone_who_is_alone_reads_nothing_of_users():
    cluster = FakeCluster(node("a"))
    cluster.run("first", user="ada")
    assert "user" not in cluster.run("second", user="ada").why()
