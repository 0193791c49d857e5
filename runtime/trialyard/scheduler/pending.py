"""The pending queue: jobs' shares, and the order in which waiting requests are served."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from trialyard.model.quantities import Amounts, add_into
from trialyard.model.request import Request
from trialyard.scheduler.quota import add_use, within_guarantee
from trialyard.scheduler.state import Ask, Job, Queue


class SchedulingClass(NamedTuple):
    """Asks that differ only in their job's share and age. If the first cannot be served, none can, so a pass
    tries each class once however many jobs are in it.
    """

    queue: Queue
    priority: int
    adaptive: bool
    request: Request
    needs_driver: bool
    user: str
    """It comes last, so that the other fields can be compared between users."""


class _HolderGroup(NamedTuple):
    queue: Queue
    user: str
    priority: int
    adaptive: bool


class Rank(NamedTuple):
    """An ask's place in the pending queue. The lowest goes first."""

    beyond_guarantee: bool
    minus_priority: int
    queue_share: float
    user_share: float
    job_share: float
    job_number: int
    shape: int


class PendingQueue:
    """Keeps asks and lease holders sorted as shares move, so that a tick never walks the whole queue."""

    def __init__(self) -> None:
        self.capacity: dict[str, int] = {}
        self.classes: dict[SchedulingClass, list[tuple[float, int, int, Ask]]] = {}
        self._holders: dict[_HolderGroup, list[tuple[float, int, Job]]] = {}
        self._listed: dict[Job, list[tuple[SchedulingClass, int]]] = {}
        self._holding: dict[Job, _HolderGroup] = {}
        # A pass reads these two for every class, and they change only with what is held.
        self._user_shares: dict[tuple[Queue, str], float] = {}
        self._groups_in_order: list[_HolderGroup] | None = None

    @property
    def has_holders(self) -> bool:
        return bool(self._holders)

    def share_of(self, amounts: Mapping[str, float]) -> float:
        """The dominant share, rounded so that equal shares compare equal."""
        capacity, largest = self.capacity, 0.0
        for name, units in amounts.items():
            if name in capacity and (share := units / capacity[name]) > largest:
                largest = share
        return largest and round(largest, 12)

    def queue_share(self, queue: Queue, amounts: Amounts | None = None) -> float:
        return round(
            self.share_of(queue.charged.total if amounts is None else amounts) / queue.config.weight, 9
        )

    def past_share(self, queue: Queue, user: str) -> float:
        return self.share_of(past) if (past := queue.past_use.get(user)) else 0.0

    def user_share(self, queue: Queue, user: str, amounts: Amounts | None = None) -> float:
        """What the user holds in the queue, or else `amounts`, with the user's past use there."""
        if amounts is not None:
            return self.share_of(amounts) + self.past_share(queue, user)
        if (share := self._user_shares.get((queue, user))) is None:
            share = self._user_shares[queue, user] = self.user_share(queue, user, queue.charged.of(user))
        return share

    def forget_user_shares(self) -> None:
        """Call it after a change of past use."""
        self._user_shares, self._groups_in_order = {}, None

    def rank(self, ask: Ask, amounts: Amounts | None = None) -> Rank:
        job = ask.job
        beyond = not within_guarantee(job.queue, amounts or ask.amounts)
        shares = self.queue_share(job.queue), self.user_share(job.queue, job.user), job.share
        return Rank(beyond, -job.priority, *shares, job.number, ask.shape)

    def first(self, sched_class: SchedulingClass) -> Ask | None:
        entries = self.classes.get(sched_class)
        return entries[0][-1] if entries else None

    def waiting(self) -> Iterator[Ask]:
        return (entry[-1] for entries in self.classes.values() for entry in entries)

    def is_outranked_from_outside(self, job: Job) -> bool:
        """Whether a job of another queue, which waits or holds leases, has a higher priority."""
        return any(
            each.priority > job.priority and each.queue is not job.queue
            for groups in (self.classes, self._holders)
            for each in groups
        )

    def has_adaptive_holder_below(self, priority: int) -> bool:
        return any(group.adaptive and group.priority < priority for group in self._holders)

    def holders(self) -> Iterator[tuple[Job, Iterator[Job]]]:
        """The jobs whose leases could be asked back, grouped by queue, user, priority and being adaptive.

        Groups come lowest priority first, and then the user with the largest share. Each is given as its job
        with the largest share, and an iterator over all its jobs from the largest share down. The queue may
        change while this is being read.
        """
        if self._groups_in_order is None:
            self._groups_in_order = sorted(
                self._holders, key=lambda each: (each.priority, -self.user_share(each.queue, each.user))
            )
        for group in self._groups_in_order:
            if entries := self._holders.get(group):
                yield entries[-1][-1], self._members(group)

    def largest_share_beside(self, job: Job) -> float:
        """Among the jobs of its user that hold leases in its queue at its priority, itself included."""
        groups = (_HolderGroup(job.queue, job.user, job.priority, adaptive) for adaptive in (False, True))
        return max((entries[-1][0] for entries in map(self._holders.get, groups) if entries), default=0.0)

    def _members(self, group: _HolderGroup) -> Iterator[Job]:
        for entry in self._holders.get(group, [])[::-1]:
            yield entry[-1]

    def charge(self, job: Job, amounts: Amounts, sign: int) -> None:
        add_into(job.charged, amounts, sign)
        add_use(job.queue.charged, job, amounts, sign)
        self._user_shares.pop((job.queue, job.user), None)
        self._groups_in_order = None
        self.update(job)

    def rescale(self) -> None:
        """Works out every share anew, after the cluster's capacity changed."""
        self.forget_user_shares()
        for job in list(self._holding):
            self.update(job)

    def update(self, job: Job) -> None:
        """Moves the job to its new place in the sorted lists, after its share or its demand changed."""
        for sched_class, shape in self._listed.pop(job, ()):
            entries = self.classes[sched_class]
            del entries[bisect_left(entries, (job.share, job.number, shape))]
            if not entries:
                del self.classes[sched_class]
        if group := self._holding.pop(job, None):
            holders = self._holders[group]
            del holders[bisect_left(holders, (job.share, job.number))]
            if not holders:
                del self._holders[group]

        job.share = self.share_of(job.charged)
        for ask in job.asks.values():
            if ask.unmet:
                sched_class = class_of(ask)
                insort(self.classes.setdefault(sched_class, []), (job.share, job.number, ask.shape, ask))
                self._listed.setdefault(job, []).append((sched_class, ask.shape))
        if job.charged and not job.spec.pinned:
            group = self._holding[job] = _HolderGroup(job.queue, job.user, job.priority, job.spec.adaptive)
            insort(self._holders.setdefault(group, []), (job.share, job.number, job))


def class_of(ask: Ask) -> SchedulingClass:
    job = ask.job
    return SchedulingClass(
        job.queue, job.priority, job.spec.adaptive, ask.request, job.needs_driver, job.user
    )
