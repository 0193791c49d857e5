"""A pass drops the waiting requests that cannot fit, all at once. That must change nothing but its speed."""

from dataclasses import replace
from random import Random

import pytest

from simulation.scenario import USERS, draw_machines, draw_queues, draw_request
from support.core import FakeCluster, node, request
from trialyard.model.options import resolve_options
from trialyard.model.resources import Learners
from trialyard.model.slots import Order, SlotActivity
from trialyard.model.specs import JobSpec, Owner, Submission
from trialyard.scheduler import planner
from trialyard.scheduler.events import GpusQuiet, JobSubmitted, SlotReport
from trialyard.scheduler.line import Line
from trialyard.scheduler.rights import PreemptionRight
from trialyard.scheduler.sampler import SAMPLING_THRESHOLD


class RecordedCluster(FakeCluster):
    """Random jobs crowd a small cluster, whose passes sample their victims as those of a large one do."""

    def __init__(self, seed):
        self.random, self.record = (random := Random(seed)), []
        # Any search, even one that fails, may change which of two nodes that are alike in every way is taken
        # first. A label of its own tells each from the others.
        nodes = [replace(x, labels=x.labels | {"name": x.name}) for x in draw_machines(random)]
        queues = draw_queues(random) | {"default": {"idle_gpu_timeout": "1s"}}
        super().__init__(*nodes, queues=queues)
        self.core.sampling_threshold = 0
        for _ in range(40):
            random.choice([self.add_job, self.add_job, self.react, self.react, self.end_a_trial])()
            self.record.append([sweep.wait_reason() for sweep in self.active()])

    def tick(self):
        decisions = super().tick()
        self.record += [(x.id, x.job.id, x.pieces, x.order, x.deadline, x.keep) for x in decisions.leases]
        self.record.append(self.core._carryover.wake_at)
        return decisions

    def active(self):
        return [sweep for sweep in self.sweeps if not sweep.job.outcome and not sweep.refusal]

    def add_job(self):
        random = self.random
        adaptive = random.random() < 0.5
        self.submit(
            "sweep",
            draw_request(random, adaptive),
            random.randint(1, 5),
            adaptive,
            queue=random.choice(list(self.queues)),
            priority=random.choice([0, 0, 0, 0, 5]),
            user=random.choice(USERS),
        )

    def react(self):
        for sweep in self.active():
            if self.random.random() < 0.7:
                sweep.obey()
        if self.random.random() < 0.7:
            self.clean()
        if self.random.random() < 0.1:
            self.send(GpusQuiet("a", ["GPU-0"]))
        self.wait(self.random.choice([0, 0.5, 3]))

    def end_a_trial(self):
        if running := [(sweep, lease) for sweep in self.active() for lease in sweep.running]:
            sweep, lease = self.random.choice(running)
            sweep.finish(lease)


@pytest.mark.parametrize("seeds", [range(13), pytest.param(range(13, 65), marks=pytest.mark.slow)], ids=str)
def test_decisions_and_reasons_are_those_of_a_pass_that_tries_every_request(seeds, monkeypatch):
    # A pass drops nothing until it has reached these bounds, which a few jobs would seldom do.
    monkeypatch.setattr(planner, "_SAMPLED_SLOW_NOMINATIONS", 1)
    monkeypatch.setattr(planner, "_STARVING_TRIES", 1)
    keep_only, dropped = Line.keep_only, []

    def count_the_dropped(line, is_kept):
        dropped.extend(ask for ask in line.asks() if not is_kept(ask))
        keep_only(line, is_kept)

    for seed in seeds:
        monkeypatch.setattr(Line, "keep_only", count_the_dropped)
        quick = RecordedCluster(seed).record
        monkeypatch.setattr(Line, "keep_only", lambda *_: None)
        assert quick == RecordedCluster(seed).record, f"seed {seed}"
    assert len(dropped) > 10 * len(seeds)


@pytest.fixture
def dropping_cluster(monkeypatch):
    """Makes a cluster whose passes are ready to drop as soon as one request has failed."""
    monkeypatch.setattr(planner, "_SAMPLED_SLOW_NOMINATIONS", 0)
    monkeypatch.setattr(planner, "_STARVING_TRIES", 0)

    def make(*nodes, queues=None):
        cluster = FakeCluster(*nodes, queues=queues)
        cluster.core.sampling_threshold = 0
        return cluster

    return make


@pytest.mark.parametrize("ahead_by", [{"priority": 5}, {"queue": "owed"}], ids=["age", "guarantee"])
def test_a_request_behind_a_blocked_one_still_evicts_a_lower_priority(dropping_cluster, ahead_by):
    cluster = dropping_cluster(node("a"), queues={"default": {}, "owed": {"guarantee": {"cpu": 1}}})
    low = cluster.run("low", adaptive=True)
    # With no head to run its driver, this job fails without a search. A search would begin a scan, which by
    # itself keeps the pass from dropping anything.
    blocked = JobSpec("blocked", "blocked", resolve_options(ahead_by), adaptive=True)
    cluster.send(JobSubmitted(blocked, Submission("", False, request(None)), Owner("")))
    assert low.orders == [Order.KEEP]
    cluster.submit("urgent", adaptive=True, priority=5)
    assert low.orders == [Order.EVICT]


def test_a_request_behind_a_blocked_one_still_shrinks_an_elastic_trial(dropping_cluster):
    cluster = dropping_cluster(node("a", 8, 4))
    elastic = cluster.run("elastic", Learners((2, 4), gpus_per_learner=1), adaptive=True)
    cluster.run("blocked", {"gpu": 4})
    assert elastic.amounts["GPU"] == 4
    small = cluster.run("small", {"gpu": 1})
    assert (elastic.amounts["GPU"], small.held) == (3, 1)


@pytest.mark.parametrize("priority", [6, 4], ids=["before the blocked request", "after it"])
def test_a_queue_that_loses_a_slot_in_a_pass_uses_its_guarantee_in_that_pass(dropping_cluster, priority):
    nodes = node("a", 3), node("b", 1, disk=1)
    cluster = dropping_cluster(*nodes, queues={"default": {}, "owed": {"guarantee": {"cpu": 2}}})
    on_b = {"cpu": 1, "custom_resources": {"disk": 1}}
    borrower = cluster.run("borrower", on_b, adaptive=True, priority=9)
    large = cluster.run("large", {"cpu": 3}, queue="owed")
    cluster.run("blocked", on_b, adaptive=True, priority=5)
    cluster.run("waiting", on_b, adaptive=True, queue="owed")
    large.update([SlotReport(large.leases[0].id, SlotActivity.IDLE, runs=1)])
    assert borrower.orders == [Order.KEEP]
    cluster.submit("taker", {"cpu": 3}, adaptive=True, priority=priority)
    assert (large.orders, borrower.orders) == ([Order.RETURN], [Order.EVICT])


def test_a_pass_searches_no_more_often_when_four_times_as_many_distinct_requests_wait(monkeypatch):
    searches, make_right = [], PreemptionRight.__init__
    monkeypatch.setattr(PreemptionRight, "__init__", lambda *given: searches.append(1) or make_right(*given))
    cluster = FakeCluster(node("a", cpu=SAMPLING_THRESHOLD + 8))
    cluster.run("long", trials=10_000)

    def cost(hundredths):
        for more in hundredths:
            searches.clear()
            cluster.submit("waiting", {"cpu": 1 + more / 100})
        return len(searches)

    few = cost(range(15))
    assert 0 < cost(range(15, 60)) <= few
