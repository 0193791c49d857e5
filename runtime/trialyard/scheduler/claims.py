"""Who may take what from whom, and at what harm."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from trialyard.model.quantities import Amounts
from trialyard.model.slots import Order, SlotState
from trialyard.scheduler.line import Line
from trialyard.scheduler.quota import covered, plus
from trialyard.scheduler.room import Piece
from trialyard.scheduler.state import Job, Lease, Queue, amounts_of

TENURE = 3.0
"""Seconds that a slot is left alone before a starving gang of equal priority may ask for it."""


class Harm(IntEnum):
    """Least first."""

    LEAVING = 0
    IDLE = 1
    SHRINK = 2
    EVICT = 3
    RECALL = 4
    """Waits for the running trial, and takes the slot before the next."""
    WAIT = 5
    """Waits for the lease to end by itself."""


class Ground(IntEnum):
    NONE = 0
    STARVING = 1
    FAIR_SHARE = 2
    PRECEDENCE = 3
    """Priority or a guarantee: the only ground that interrupts a trial."""


class Victim(NamedTuple):
    lease: Lease
    indexes: tuple[int, ...]
    """One spare piece of an elastic lease, or all of the pieces that a lease cannot do without."""
    harm: Harm
    ground: Ground

    @property
    def whole(self) -> bool:
        return self.indexes[0] == 0

    @property
    def pieces(self) -> tuple[Piece, ...]:
        return tuple(self.lease.pieces[index] for index in self.indexes)


class Claim:
    """The right of one job to some amounts more, judged against what others hold."""

    def __init__(self, line: Line, job: Job, amounts: Amounts, lingering: Amounts | None = None) -> None:
        """`lingering` is what its queue gives up only as trials end, and so cannot claim anew yet."""
        self._line = line
        self.job, self.amounts = job, amounts
        use = plus(job.queue.claimed.total, amounts)
        self.guaranteed = covered(job.queue, amounts, plus(use, lingering) if lingering else use)
        self._job_share = line.share_of(plus(job.claimed, amounts))
        self._queue_share = line.queue_share(job.queue, use)

    def ground(self, giver: Job, taken: Amounts, job_use: Amounts, queue_use: Amounts) -> Ground:
        """On what ground it may take these amounts from a job that holds `job_use`, they included."""
        if giver is self.job or giver.spec.pinned or self.shielded(giver.queue, taken, queue_use):
            return Ground.NONE
        return self._ground(giver.queue, giver.priority, job_use, queue_use)

    def shielded(self, queue: Queue, taken: Amounts, queue_use: Amounts) -> bool:
        return queue is not self.job.queue and covered(queue, taken, queue_use)

    def _ground(self, queue: Queue, priority: int, job_use: Amounts, queue_use: Amounts) -> Ground:
        foreign = queue is not self.job.queue
        if (foreign and self.guaranteed) or self.job.priority > priority:
            return Ground.PRECEDENCE
        if self.job.priority < priority:
            return Ground.NONE
        if foreign:
            fairer = self._queue_share < self._line.queue_share(queue, queue_use)
        else:
            fairer = self._job_share < self._line.share_of(job_use)
        return Ground.FAIR_SHARE if fairer else Ground.NONE

    def reaches(self, job: Job, least: Ground = Ground.FAIR_SHARE) -> bool:
        return self._ground(job.queue, job.priority, job.claimed, job.queue.claimed.total) >= least

    def leases_in_reach(self, evictable: bool = False) -> Iterator[Lease]:
        """The leases of every job that it has some ground against, found without looking at the others.

        It may be read over several passes.
        """
        least = Ground.PRECEDENCE if evictable else Ground.FAIR_SHARE
        for largest, jobs in self._line.holders():
            if (largest.spec.adaptive or not evictable) and self.reaches(largest, least):
                for job in jobs:
                    if job is not self.job and job.claimed:
                        if not self.reaches(job, least):
                            break
                        yield from list(job.leases.values())[::-1]

    def victims(
        self, leases: Iterable[Lease], taken: dict[Lease, set[int]], starving_at: float | None = None
    ) -> list[Victim]:
        """What it could have of these leases, least harm first.

        With `starving_at`, the time, it is first in line and holds nothing: it may then recall the smaller
        slots of equals, and wait for any other lease that will end.
        """
        victims = []
        for lease in leases:
            gone = taken.get(lease, ())
            if lease.ending or 0 in gone or lease.job.spec.pinned:
                continue
            least = len(lease.ask.request.bundles)
            parts = [(index,) for index in reversed(range(least, len(lease.pieces))) if index not in gone]
            for indexes in (*parts, tuple(range(least))):
                if victim := self._victim(lease, indexes, starving_at):
                    victims.append(victim)
        return sorted(victims, key=self._least_harm)

    def _victim(self, lease: Lease, indexes: tuple[int, ...], starving_at: float | None) -> Victim | None:
        job = lease.job
        amounts = amounts_of(tuple(lease.pieces[index] for index in indexes))
        ground = self.ground(job, amounts, job.claimed, job.queue.claimed.total)
        if ground == Ground.FAIR_SHARE and lease.owed and lease.slot == SlotState.STARTING:
            ground = Ground.NONE
        if starving_at is not None and ground != Ground.PRECEDENCE:
            if self._crowded_out_by(lease, amounts, starving_at):
                ground = Ground.STARVING
            elif not ground:
                return Victim(lease, indexes, Harm.WAIT, ground)
        return Victim(lease, indexes, _harm(lease, indexes, ground), ground) if ground else None

    def _crowded_out_by(self, lease: Lease, amounts: Amounts, now: float) -> bool:
        job = lease.job
        return (
            job is not self.job
            and job.priority == self.job.priority
            and now >= lease.granted_at + TENURE
            and lease.slot != SlotState.STARTING
            and self._line.share_of(lease.ask.amounts) < self._line.share_of(self.amounts)
            and not self.shielded(job.queue, amounts, job.queue.claimed.total)
        )

    def _least_harm(self, victim: Victim) -> tuple[float, ...]:
        lease, job = victim.lease, victim.lease.job
        # Between equals the largest share gives; a wait goes to the trial that has run longest.
        share = 0.0 if victim.ground == Ground.PRECEDENCE else job.share
        newest = -1 if victim.harm < Harm.RECALL else 1
        return victim.harm, job.priority, -share, newest * lease.since, newest * lease.id, -victim.indexes[0]


def _harm(lease: Lease, indexes: tuple[int, ...], ground: Ground) -> Harm:
    spare = indexes[0] > 0
    interrupts = spare or (ground == Ground.PRECEDENCE and lease.job.spec.adaptive)
    if (
        interrupts
        and lease.order == Order.EVICT
        and lease.deadline is not None
        and indexes[0] not in lease.keep
    ):
        return Harm.LEAVING
    if lease.slot != SlotState.RUNNING:
        return Harm.IDLE
    return Harm.SHRINK if spare else Harm.EVICT if interrupts else Harm.RECALL
