"""/metrics, in Prometheus's text format. No series is per job or per node, so their number stays small."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trialyard.manager.dashboard.source import Source, Totals
from trialyard.model.quantities import STEP
from trialyard.model.slots import Ending
from trialyard.scheduler.state import Job, NodeState

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_TICK_BUCKETS = (0.0001, 0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5)
_WAIT_BUCKETS = (0.01, 0.1, 1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 24 * 3600)

Samples = Iterable[tuple[Sequence[str], float]]


class Metrics(Collector):
    def __init__(self, source: Source) -> None:
        self._source, self._registry = source, CollectorRegistry()
        self._granted: Counter[str] = Counter()
        self._ended: Counter[tuple[str, str]] = Counter()
        self._waiting_since: dict[Job, float] = {}
        self.ticks = Histogram(
            "trialyard_tick_seconds",
            "Time that a tick took, its commit included.",
            buckets=_TICK_BUCKETS,
            registry=self._registry,
        )
        self._waits = Histogram(
            "trialyard_wait_seconds",
            "Time that a job wanted a lease and held none, once it has got one.",
            ["queue"],
            buckets=_WAIT_BUCKETS,
            registry=self._registry,
        )
        for queue in source.core.ledger.queues:
            self._waits.labels(queue)
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def note_grant(self, job: Job, is_only_lease: bool) -> None:
        self._granted[job.queue.name] += 1
        if is_only_lease:
            now = self._source.now
            self._waits.labels(job.queue.name).observe(now - self._waiting_since.pop(job, now))

    def note_ending(self, job: Job, ending: Ending) -> None:
        self._ended[job.queue.name, ending] += 1

    def note_waiting(self, job: Job, waits: bool) -> None:
        if waits:
            self._waiting_since.setdefault(job, self._source.now)
        else:
            self._waiting_since.pop(job, None)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._resources()
        yield from self._work()

    def _resources(self) -> Iterator[Metric]:
        ledger, totals = self._source.core.ledger, Totals(self._source)
        zeros = dict.fromkeys(totals.capacity, 0)
        states = Counter(node.state for node in ledger.nodes.values())
        yield _gauge("nodes", "Nodes.", ["state"], (([each], states[each]) for each in NodeState))
        yield _by_resource("capacity", "What the living nodes have.", totals.capacity)
        yield _by_resource("reserved", "What leases hold.", zeros | totals.reserved)
        yield _by_resource(
            "outside", "What is held outside leases, as by plain Ray jobs.", zeros | totals.outside
        )
        yield _by_resource("used", "What the agents measure as in use.", totals.used)
        queues = ledger.queues.values()
        yield _by_queue(
            "reserved", "What its leases hold.", {q.name: zeros | q.allocated.total for q in queues}
        )
        yield _by_queue("guarantee", "Its guarantee.", {q.name: q.config.guarantee for q in queues})
        yield _by_queue("limit", "Its limit.", {q.name: q.config.limit for q in queues})

    def _work(self) -> Iterator[Metric]:
        ledger, ended = self._source.core.ledger, self._ended
        jobs: Counter[tuple[str, str]] = Counter()
        trials: Counter[tuple[str, str]] = Counter()
        for job in ledger.jobs.values():
            jobs[job.queue.name, job.state] += 1
            trials[job.queue.name, "running"] += job.running
            trials[job.queue.name, "pending"] += job.pending
        longest = dict.fromkeys(ledger.queues, 0.0)
        for job, since in self._waiting_since.items():
            longest[job.queue.name] = max(longest[job.queue.name], self._source.now - since)

        def by(counts: Mapping[tuple[str, str], int], *kinds: str) -> Samples:
            return (((queue, kind), counts[queue, kind]) for queue in ledger.queues for kind in kinds)

        yield _gauge("jobs", "Active jobs.", ["queue", "state"], by(jobs, "running", "waiting", "paused"))
        yield _gauge("trials", "Their trials.", ["queue", "state"], by(trials, "running", "pending"))
        waits = (([queue], seconds) for queue, seconds in longest.items())
        yield _gauge("longest_wait_seconds", "Of the jobs that want a lease and hold none.", ["queue"], waits)
        granted = (([queue], self._granted[queue]) for queue in ledger.queues)
        yield _counter("leases_granted", "Leases granted.", ["queue"], granted)
        yield _counter("leases_ended", "Leases that ended, by why.", ["queue", "reason"], by(ended, *Ending))
        evicted = (([q], ended[q, Ending.PREEMPTED] + ended[q, Ending.KILLED]) for q in ledger.queues)
        yield _counter("preemptions", "Leases taken from a running trial.", ["queue"], evicted)


def _by_resource(name: str, about: str, amounts: Mapping[str, float]) -> Metric:
    return _gauge(name, about, ["resource"], (([key], units / STEP) for key, units in amounts.items()))


def _by_queue(name: str, about: str, amounts: Mapping[str, Mapping[str, int]]) -> Metric:
    samples = (([queue, key], units / STEP) for queue, each in amounts.items() for key, units in each.items())
    return _gauge(f"queue_{name}", about, ["queue", "resource"], samples)


def _gauge(name: str, about: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"trialyard_{name}", about, labels=labels), samples)


def _counter(name: str, about: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"trialyard_{name}", about, labels=labels), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples:
        family.add_metric(labels, value)
    return family
