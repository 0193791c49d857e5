"""Counts what leases hold, as spans for `usage_table.py`, so that a crash neither loses nor invents time.

A lease is counted when it ends, and once a minute until then. Each commit stores up to when all leases have
been counted, in the same transaction as the spans, so no time is counted twice. It also stores the present
time, as the last at which the leases were known to be held.

A lease is known to be held while its driver, its nodes and the head's node are in touch. If they come back,
as after a restart of the manager, the gap counts. If the lease is given up, it ends where the gap began.
"""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from itertools import chain

from trialyard.manager.usage_table import Span
from trialyard.model.quantities import CPU, GPU, STEP
from trialyard.model.slots import Ending
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler.ledger import Decisions, Ledger
from trialyard.scheduler.records import Record, Row
from trialyard.scheduler.state import Job, Lease, Node, amounts_of

RECORD = "meter"
_STORE_SECONDS = 0.5
"""The most that a lease loses if the head is killed."""
_COUNT_SECONDS = 60
_LAG_SECONDS = 15
"""A node may have been silent for nearly this long before it is given up, so open leases are counted only
up to this far back."""
_LONGEST_SAMPLE_SECONDS = 5
"""One reading of a GPU says nothing about a longer time."""


@dataclass(slots=True)
class _Interval:
    """The part of a lease's time that has not been counted yet."""

    start: float
    charged_unix: float
    queue: str
    peers: tuple[str, ...]
    """The id of its job, the `ray_id` of the head, and those of its nodes."""


class UsageMeter:
    """Its clock is the ledger's `unix_time`."""

    def __init__(self, ledger: Ledger, stored: Record | None) -> None:
        now = ledger.unix_time
        stored = stored or {"known_at": now, "counted_until": now, "absent": {}}
        self._ledger, self._stored_at = ledger, now
        self._counted_until: float = min(stored["counted_until"], now)
        self._count_at = now + _COUNT_SECONDS
        self._spans: list[Span] = []
        self._open = {lease: self._interval(lease) for lease in ledger.leases.values() if not lease.ending}
        # If the clock was set back, a lease may have begun after the last commit. An absence from before a
        # lease is ignored, so that lease would then count all the time for which the manager was down.
        known_at = max([stored["known_at"], *(each.charged_unix for each in self._open.values())])
        self._absent: dict[str, float] = {
            peer: stored["absent"].get(peer, known_at)
            for interval in self._open.values()
            for peer in interval.peers
        }
        """Since when each peer that is out of touch has been so."""

    @property
    def is_due(self) -> bool:
        """Whether it should be stored even though nothing else has changed."""
        is_recent = 0 <= self._ledger.unix_time - self._stored_at < _STORE_SECONDS
        return bool(self._open or self._spans) and not is_recent

    def note_absent(self, peer: str, for_seconds: float = 0) -> None:
        if self._open:
            self._absent.setdefault(peer, self._ledger.unix_time - for_seconds)

    def note_present(self, peer: str) -> None:
        self._absent.pop(peer, None)

    def note_gpus(self, node: Node, gpus: Iterable[pb.GpuUsage], seconds: float) -> None:
        """A device's use since its last reading goes to the leases on it, in proportion to their parts."""
        ids, holders = node.spec.gpu_ids, dict[str, list[tuple[Lease, int]]]()
        for lease in (each for each in node.leases.values() if not each.ending):
            for name, bundle, devices in lease.pieces:
                for device in (each for each in devices if name == node.spec.name and each < len(ids)):
                    holders.setdefault(ids[device], []).append((lease, min(STEP, dict(bundle)[GPU])))
        if not holders:
            return
        now = self._ledger.unix_time
        for gpu in (each for each in gpus if each.id in holders and each.HasField("percent")):
            busy_per_unit = gpu.percent / 100 / sum(units for _, units in holders[gpu.id])
            for lease, units in holders[gpu.id]:
                start = min(now, max(now - min(seconds, _LONGEST_SAMPLE_SECONDS), lease.charged_unix))
                used = (now - start) * busy_per_unit * units
                self._spans.append(_span(lease.job, lease.job.queue.name, start, now, 0, 0, used))

    def note_tick(self, decisions: Decisions, with_drivers: Container[Job]) -> None:
        now = self._ledger.unix_time
        for lease in chain(decisions.leases, decisions.freed):
            interval = self._open.get(lease)
            if interval and (lease.ending or lease.charged_unix != interval.charged_unix):
                # After a restart, a driver may end a lease before the agents of its nodes are back. If it and
                # the head's Ray have lived on, then so has the lease, unless that has lost a node.
                is_sure = lease.ending != Ending.NODE_LOST and self._absent.keys().isdisjoint(
                    interval.peers[:2]
                )
                self._count(lease, now if is_sure or not lease.ending else self._known_until(lease))
                del self._open[lease]
            if not lease.ending and lease not in self._open:
                self._open[lease] = self._interval(lease)
                if not (lease.job in with_drivers or lease.job.hosting):
                    self._absent.setdefault(lease.job.id, lease.charged_unix)
        for job in decisions.jobs:
            if job.outcome or job.needs_driver:
                self.note_present(job.id)
        if now >= self._count_at:
            self._count_at = now + _COUNT_SECONDS
            self._count_open_leases(now)

    def unstored(self) -> tuple[Row, list[Span]]:
        """To be stored in one transaction. Call `note_stored` if that succeeds."""
        now = self._stored_at = self._ledger.unix_time
        record = {"known_at": now, "counted_until": self._counted_until, "absent": self._absent}
        return (RECORD, "", record), self._spans

    def note_stored(self) -> None:
        self._spans = []

    def spans_so_far(self) -> list[Span]:
        """All that the store does not have yet."""
        ongoing = (self._span_of(lease, self._known_until(lease)) for lease in self._open)
        return [*self._spans, *(span for span in ongoing if span.end > span.start)]

    def _interval(self, lease: Lease) -> _Interval:
        ledger, job = self._ledger, lease.job
        nodes = [ledger.nodes[piece.node].spec.ray_id for piece in lease.pieces]
        peers = job.id, ledger.head.ray_id if ledger.head else job.id, *nodes
        return _Interval(
            max(lease.charged_unix, self._counted_until), lease.charged_unix, job.queue.name, peers
        )

    def _known_until(self, lease: Lease) -> float:
        """The last moment at which the lease is known to have been held.

        An absence that began before the lease is ignored: a submitted job, say, has had a new driver since.
        But an attached job has only one driver, which knows nothing of the lease until it comes back.
        """
        interval, job = self._open[lease], lease.job
        if not job.hosting and self._absent.get(job.id, math.inf) < interval.charged_unix:
            return interval.charged_unix
        gaps = (self._absent[peer] for peer in interval.peers if peer in self._absent)
        return min((at for at in gaps if at >= interval.charged_unix), default=self._ledger.unix_time)

    def _count_open_leases(self, now: float) -> None:
        until = min([now - _LAG_SECONDS, *map(self._known_until, self._open)])
        for lease in self._open:
            self._count(lease, until)
        self._counted_until = max(self._counted_until, until)
        peers = {peer for interval in self._open.values() for peer in interval.peers}
        self._absent = {peer: at for peer, at in self._absent.items() if peer in peers}

    def _count(self, lease: Lease, until: float) -> None:
        if until > self._open[lease].start:
            self._spans.append(self._span_of(lease, until))
            self._open[lease].start = until

    def _span_of(self, lease: Lease, until: float) -> Span:
        interval, amounts = self._open[lease], amounts_of(lease.pieces)
        seconds = (until - interval.start) / STEP
        cpu, gpu = amounts.get(CPU, 0) * seconds, amounts.get(GPU, 0) * seconds
        return _span(lease.job, interval.queue, interval.start, until, cpu, gpu, None)


def _span(job: Job, queue: str, start: float, end: float, cpu: float, gpu: float, used: float | None) -> Span:
    return Span(job.number, job.user, queue, job.spec.name, start, end, cpu, gpu, used)
