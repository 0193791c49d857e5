from itertools import pairwise
from types import SimpleNamespace

from support.core import Yard, node
from trialyard.dashboard import history
from trialyard.dashboard.metrics import Metrics
from trialyard.dashboard.view import cluster_view
from trialyard.scheduler import events


class WatchedYard(Yard):
    def __init__(self, *nodes):
        super().__init__()
        self.source = SimpleNamespace(core=self.core, now=0.0, progress={}, agents={})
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
    yard = WatchedYard(node("a"))
    for number in range(1, 251):
        yard.submit(f"sweep {number}")
        yard.send(events.JobEnded(number, "finished"))
        yard.clean()
    assert set(yard.history.stories) == set(yard.ledger.jobs.values())
    assert len(yard.history.stories) < 250


def test_a_lease_that_is_lost_with_its_node_counts_once(monkeypatch):
    monkeypatch.setattr(history, "INTERRUPTIONS", 3)
    yard = WatchedYard(node("a", cpu=5))
    yard.run("sweep", trials=5)
    yard.send(events.NodeAbsent("ray-a"))
    state = yard.view()
    assert [each["ending"] for each in state["interruptions"]] == ["node lost"] * 3
    assert state["jobs"][0]["leases"][-1][1] == 0
    assert (state["nodes"][0]["state"], state["totals"]) == ("dead", [])


def test_what_plain_ray_jobs_hold_is_shown_as_theirs():
    yard = WatchedYard(node("a", cpu=4, gpu=2))
    yard.run("sweep", {"gpu": 1})
    yard.send(events.OutsideUse({"ray-a": {"CPU": 20_000, "GPU": 10_000}}))
    state = yard.view()
    assert state["nodes"][0]["CPU"]["holders"] == [(1, 1), (0, 2)]
    assert [gpu["holders"] for gpu in state["nodes"][0]["gpus"]] == [[(1, 1)], [(0, 1)]]
    assert state["names"][0] == "plain Ray jobs"
