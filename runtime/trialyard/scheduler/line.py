"""Shares, and the order in which waiting requests are served."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

from trialyard.model.quantities import Amounts, add_into
from trialyard.model.request import Request
from trialyard.scheduler.quota import add_use, within_guarantee
from trialyard.scheduler.state import Ask, Job, Queue


class Lane(NamedTuple):
    """Asks that differ only in share and age. If the first cannot be served, none can."""

    queue: Queue
    priority: int
    adaptive: bool
    request: Request


class Rank(NamedTuple):
    """The lowest goes first."""

    beyond_guarantee: bool
    minus_priority: int
    queue_share: float
    job_share: float
    job_number: int
    shape: int


class Line:
    """Keeps asks and lease holders sorted as shares move, so that a tick never walks the whole queue."""

    def __init__(self) -> None:
        self.capacity: dict[str, int] = {}
        self.lanes: dict[Lane, list[tuple[float, int, int, Ask]]] = {}
        self._holders: dict[tuple[Queue, int, bool], list[tuple[float, int, Job]]] = {}
        self._listed: dict[Job, list[tuple[Lane, int]]] = {}
        self._holding: set[Job] = set()

    def share_of(self, amounts: Amounts) -> float:
        """The dominant share, rounded so that equal shares compare equal."""
        capacity = self.capacity
        return round(max((v / capacity[k] for k, v in amounts.items() if k in capacity), default=0.0), 12)

    def queue_share(self, queue: Queue, amounts: Amounts | None = None) -> float:
        return round(
            self.share_of(queue.claimed.total if amounts is None else amounts) / queue.config.weight, 9
        )

    def rank(self, ask: Ask, amounts: Amounts | None = None) -> Rank:
        job = ask.job
        beyond = not within_guarantee(job.queue, amounts or ask.amounts)
        return Rank(beyond, -job.priority, self.queue_share(job.queue), job.share, job.number, ask.shape)

    def first(self, lane: Lane) -> Ask | None:
        entries = self.lanes.get(lane)
        return entries[0][-1] if entries else None

    def waiting(self) -> Iterator[Ask]:
        return (entry[-1] for entries in self.lanes.values() for entry in entries)

    def holders(self) -> Iterator[tuple[Job, Iterator[Job]]]:
        """The jobs whose leases could be asked back, grouped by queue, priority and being adaptive.

        The lowest priority comes first, and in a group the largest share, which also comes by itself. It may
        be read while the line changes.
        """
        for group in sorted(self._holders, key=itemgetter(1)):
            if entries := self._holders.get(group):
                yield entries[-1][-1], self._members(group)

    def _members(self, group: tuple[Queue, int, bool]) -> Iterator[Job]:
        for entry in self._holders.get(group, [])[::-1]:
            yield entry[-1]

    def charge(self, job: Job, amounts: Amounts, sign: int) -> None:
        add_into(job.claimed, amounts, sign)
        add_use(job.queue.claimed, job, amounts, sign)
        self.update(job)

    def rescale(self) -> None:
        """After the capacity changed."""
        for job in list(self._holding):
            self.update(job)

    def update(self, job: Job) -> None:
        """Files the job anew, after its share or its demand changed."""
        group = (job.queue, job.priority, job.spec.adaptive)
        for lane, shape in self._listed.pop(job, ()):
            entries = self.lanes[lane]
            del entries[bisect_left(entries, (job.share, job.number, shape))]
            if not entries:
                del self.lanes[lane]
        if job in self._holding:
            self._holding.remove(job)
            holders = self._holders[group]
            del holders[bisect_left(holders, (job.share, job.number))]
            if not holders:
                del self._holders[group]

        job.share = self.share_of(job.claimed)
        for ask in job.asks.values():
            if ask.unmet:
                lane = lane_of(ask)
                insort(self.lanes.setdefault(lane, []), (job.share, job.number, ask.shape, ask))
                self._listed.setdefault(job, []).append((lane, ask.shape))
        if job.claimed and not job.spec.pinned:
            self._holding.add(job)
            insort(self._holders.setdefault(group, []), (job.share, job.number, job))


def lane_of(ask: Ask) -> Lane:
    return Lane(ask.job.queue, ask.job.priority, ask.job.spec.adaptive, ask.request)
