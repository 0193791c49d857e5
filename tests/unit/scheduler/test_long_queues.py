"""A pass drops the waiting requests that cannot fit, all at once. That must change nothing but its speed."""

from dataclasses import replace
from random import Random

import pytest

from simulation.scenario import USERS, draw_machines, draw_queues, draw_request
from support.core import FakeCluster, node
from trialyard.scheduler import planner
from trialyard.scheduler.events import GpusQuiet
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
