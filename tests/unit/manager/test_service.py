import math

from support.cluster import wait_until
from support.manager import LiveManager
from trialyard.manager import peers, views
from trialyard.model.errors import InvalidRequestError
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import SupersededError
from trialyard.rpc.records import node_record


def seen(live):
    nodes = map(node_record, live.client.snapshot().nodes)
    return {node["name"]: (node["state"], node["available"]["CPU"]) for node in nodes}


def test_a_snapshot_follows_each_change_of_a_node_and_is_not_sent_twice(live):
    live.node("a", cpu=2, labels={"zone": "x"})
    b = live.node("b", cpu=3)
    assert seen(live) == {"a": ("alive", 2), "b": ("alive", 3)}
    driver = live.job("sweep", {"cpu": 3})
    wait_until(lambda: driver.leases, "a lease")
    assert seen(live) == {"a": ("alive", 2), "b": ("alive", 0)}
    live.client.drain("a")
    assert seen(live) == {"a": ("draining", 2), "b": ("alive", 0)}
    b.stream.close()
    wait_until(lambda: seen(live)["b"] == ("dead", 0), "b to be dead")
    live.client.cancel("sweep")

    snapshot = live.client.snapshot()
    assert [queue.name for queue in snapshot.queues] == ["default"]
    assert live.client.snapshot(snapshot.version) == pb.Snapshot(version=snapshot.version)


def test_a_burst_of_reports_is_applied_in_order_and_its_end_is_stored(tmp_path):
    with LiveManager(tmp_path) as live:
        live.node("a")
        driver = live.job("sweep", {"cpu": 2}, node_wait_timeout=600)
        for trials in range(1, 1001):
            driver.want(trials)
        wait_until(lambda: live.client.job("sweep").pending == 1000, "the last report")
    with LiveManager(tmp_path) as again:
        assert again.client.job("sweep").pending == 1000


def test_a_stream_runs_ahead_of_the_ticks_by_few_messages_and_few_bytes():
    peer = peers.Peer()
    assert [peer.may_run_ahead(10) for _ in range(128)] == ([True] * 63 + [False]) * 2
    assert [peer.may_run_ahead(2**20) for _ in range(3)] == [False] * 3


def test_a_bad_report_ends_its_own_stream_and_no_other(live):
    agent, good, bad = live.node("a", cpu=2), live.job("good"), live.job("bad")
    bad.send(outcome="vanished")
    assert isinstance(wait_until(lambda: bad.error, "the refusal"), InvalidRequestError)
    live.client.cancel("bad")
    good.want(2)
    wait_until(lambda: len(good.leases) == 2, "the other job to get the room")
    assert agent.error is None


def test_a_driver_that_connects_again_takes_over_its_job_and_its_leases(live):
    live.node("a")
    first = live.job("sweep")
    leases = set(wait_until(lambda: first.leases, "a lease"))
    assert set(live.job("sweep").leases) == leases
    assert isinstance(wait_until(lambda: first.error, "the old stream to end"), SupersededError)


def test_a_reason_is_repeated_only_while_explaining_is_over_its_budget(live, monkeypatch):
    live.node("a")
    live.job("holder")
    waiter = live.job("waiter")

    def reason_with(trials):
        waiter.want(trials)
        return wait_until(
            lambda: (job := live.client.job("waiter")).pending == trials and job, "it"
        ).waiting_reason

    assert "2 trials waiting" in reason_with(2)
    monkeypatch.setattr(views, "_CREDIT_SECONDS", -math.inf)
    assert "2 trials waiting" in reason_with(3)
    assert reason_with(0) == ""
    monkeypatch.setattr(views, "_FIRST_CREDIT_SECONDS", -math.inf)
    assert reason_with(4) == "waiter: 4 trials waiting, 1st in line. Each needs 1 CPU."


def test_a_repeated_reason_keeps_its_causes_and_a_list_of_jobs_has_none(live, monkeypatch):
    live.node("a")
    live.job("holder")
    live.job("waiter")
    causes = wait_until(lambda: list(live.client.job("waiter").wait_causes), "the causes")
    assert causes == [pb.WaitCause(kind=pb.WaitCause.KIND_HELD, nodes=1, holders=["job-1"])]
    monkeypatch.setattr(views, "_CREDIT_SECONDS", -math.inf)
    live.client.drain("a")
    assert list(live.client.job("waiter").wait_causes) == causes
    assert not any(job.wait_causes for job in live.client.status().jobs)
