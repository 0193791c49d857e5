from itertools import pairwise
from types import SimpleNamespace

from support.core import FakeCluster, node
from trialyard.manager.dashboard import history
from trialyard.manager.dashboard.metrics import Metrics
from trialyard.manager.dashboard.view import cluster_view
from trialyard.scheduler import events


class WatchedCluster(FakeCluster):
    def __init__(self, *nodes):
        super().__init__()
        self.source = SimpleNamespace(core=self.core, now=0.0, agents={})
        self.history = history.History(self.source, Metrics(self.source), lambda: self.now)
        for spec in nodes:
            self.send(events.NodeJoined(spec))

    def tick(self):
        decisions = super().tick()
        self.history.note_tick(decisions, 0)
        return decisions

    def view(self):
        return cluster_view(self.source, self.history)


def test_a_series_stays_bounded_and_keeps_its_start_and_its_recent_past():
    series = history.Series()
    for second in range(10_000):
        series.add(second, second % 7)
    times = [at for at, _ in series.points()]
    assert len(times) <= history.POINTS
    assert times[0] == 0 and times[-100:] == list(range(9900, 10_000))
    assert all(a < b for a, b in pairwise(times))


def test_a_burst_becomes_one_point_with_its_last_value():
    series = history.Series()
    for at, value in [(0, 1), (5, 2), (5.01, 3), (5.02, 4), (9, 4)]:
        series.add(at, value)
    assert series.points() == [(0, 1), (5, 4)]


def test_a_job_is_forgotten_when_the_core_forgets_it():
    cluster = WatchedCluster(node("a"))
    for number in range(1, 251):
        cluster.submit(f"sweep {number}")
        cluster.send(events.JobEnded(number, "finished"))
        cluster.clean()
    assert set(cluster.history.jobs) == set(cluster.ledger.jobs.values())
    assert len(cluster.history.jobs) < 250


def test_a_lease_that_is_lost_with_its_node_counts_once(monkeypatch):
    monkeypatch.setattr(history, "INTERRUPTIONS", 3)
    cluster = WatchedCluster(node("a", cpu=5))
    cluster.run("sweep", trials=5)
    cluster.send(events.NodeAbsent("ray-a"))
    state = cluster.view()
    assert [each["ending"] for each in state["interruptions"]] == ["node lost"] * 3
    assert state["jobs"][0]["leases"][-1][1] == 0
    assert (state["nodes"][0]["state"], state["totals"]) == ("dead", [])


def test_what_plain_ray_jobs_hold_is_shown_as_theirs():
    cluster = WatchedCluster(node("a", cpu=4, gpu=2))
    cluster.run("sweep", {"gpu": 1})
    cluster.send(events.OutsideUse({"ray-a": {"CPU": 20_000, "GPU": 10_000}}))
    state = cluster.view()
    assert state["nodes"][0]["CPU"]["holders"] == [(1, 1), (0, 2)]
    assert [gpu["holders"] for gpu in state["nodes"][0]["gpus"]] == [[(1, 1)], [(0, 1)]]
    assert state["names"][0] == "plain Ray jobs"


def test_what_a_trials_ray_data_work_holds_outside_its_lease_is_shown_as_its_jobs():
    cluster = WatchedCluster(node("a", cpu=4, gpu=2))
    cluster.run("sweep", {"gpu": 1})
    (lease,) = cluster.core.ledger.leases
    share = ("ray-a", lease, {"CPU": 10_000, "GPU": 10_000})
    cluster.send(events.OutsideUse({"ray-a": {"CPU": 30_000, "GPU": 10_000}}, [share]))
    (shown,) = cluster.view()["nodes"]
    assert shown["CPU"]["holders"] == [(1, 2), (0, 2)]
    assert [gpu["holders"] for gpu in shown["gpus"]] == [[(1, 1)], [(1, 1)]]
