"""Preemption rights: which leases a waiting job may take from others, and what each would cost."""

from collections.abc import Collection, Iterable, Iterator
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from trialyard.model.quantities import GPU, Amounts
from trialyard.model.slots import Order, SlotActivity
from trialyard.scheduler.free_resources import Piece
from trialyard.scheduler.pending import PendingQueue
from trialyard.scheduler.quota import covered, plus
from trialyard.scheduler.state import Job, Lease, Queue, amounts_of

MIN_LEASE_SECONDS = 3.0
"""A younger lease is left alone by a starving request of equal priority."""
_PAST_USE_MARGIN = 0.1
"""To take a slot on the strength of past use alone, a user's must be lower by this part of itself. Two users
whose past use is about equal would otherwise pass an odd slot back and forth after every trial."""


class Cost(IntEnum):
    """What it costs to take a lease, or a piece of one. The cheapest comes first."""

    LEAVING = 0
    """It is being evicted already."""
    IDLE = 1
    IDLE_GPUS = 2
    """It runs something, but has left its GPUs idle for its queue's `idle_gpu_timeout`."""
    SHRINK = 3
    EVICT = 4
    RECALL = 5
    """Waits for the running trial, and takes the slot before the next."""
    WAIT = 6
    """Waits for the lease to end by itself."""


class Basis(IntEnum):
    """Why a job may take from another, weakest first."""

    NONE = 0
    STARVING = 1
    """The job holds nothing, and smaller slots of equal priority keep taking what it needs."""
    FAIR_SHARE = 2
    PRECEDENCE = 3
    """A higher priority, or a queue's guarantee. Only this lets a trial be evicted that uses its GPUs."""
    IDLE_GPUS = 4
    """No priority or guarantee protects such a lease."""
    GAIN = 5
    """An elastic trial gains more from a spare piece than its equal that holds it. See `gain.py`."""


class Victim(NamedTuple):
    lease: Lease
    indexes: tuple[int, ...]
    """One spare piece of an elastic lease, or all of the pieces that a lease cannot do without."""
    cost: Cost
    basis: Basis

    @property
    def whole(self) -> bool:
        return self.indexes[0] == 0

    @property
    def pieces(self) -> tuple[Piece, ...]:
        return tuple([self.lease.pieces[index] for index in self.indexes])


class Holdings(NamedTuple):
    """What a job holds, what its user holds in its queue, and what that queue holds."""

    job: Amounts
    user: Amounts
    queue: Amounts


def holdings_of(job: Job) -> Holdings:
    return Holdings(job.charged, job.queue.charged.of(job.user), job.queue.charged.total)


class PreemptionRight:
    """The right of one job to get these amounts at others' cost, judged against what they hold."""

    def __init__(
        self, pending: PendingQueue, job: Job, amounts: Amounts, deferred: Amounts | None = None
    ) -> None:
        """`deferred` is what the job's own queue gives up only as trials end, and so still counts against its
        guarantee.
        """
        self._pending = pending
        self.job, self.amounts = job, amounts
        use = plus(job.queue.charged.total, amounts)
        self.guaranteed = covered(job.queue, amounts, plus(use, deferred) if deferred else use)
        self._job_share = pending.share_of(plus(job.charged, amounts))
        self._queue_share = pending.queue_share(job.queue, use)
        self._user_share = pending.user_share(
            job.queue, job.user, plus(job.queue.charged.of(job.user), amounts)
        )
        if past := pending.past_share(job.queue, job.user):
            self._user_share += min(past * _PAST_USE_MARGIN, self._request_share / 2)

    @cached_property
    def _request_share(self) -> float:
        return self._pending.share_of(self.amounts)

    def basis(self, holder: Job, taken: Amounts, held: Holdings | None = None) -> Basis:
        """On what basis it may take `taken` from the holder. `held` includes `taken`."""
        queue_use = held.queue if held else holder.queue.charged.total
        if (
            holder is self.job
            or holder.spec.pinned
            or self.job.just_lost_idle_gpus
            or self.protected(holder.queue, taken, queue_use)
        ):
            return Basis.NONE
        return self._basis(holder, held)

    def protected(self, queue: Queue, taken: Amounts, queue_use: Amounts) -> bool:
        """Work within its queue's guarantee is never taken by another queue, and not always by its own."""
        if queue is self.job.queue and not (queue.config.guarantee and self._must_spare_own_guarantee):
            return False
        return covered(queue, taken, queue_use)

    @cached_property
    def _must_spare_own_guarantee(self) -> bool:
        """Whether the job must leave alone even the guaranteed work of its own queue, to avoid a circle.

        That work, once evicted, would use the guarantee to evict a job of another queue. If that job has a
        higher priority than this one, it would evict this one, which would evict the guaranteed work again,
        and so on for ever. The circle cannot close if this job is not adaptive, or is itself guaranteed.
        """
        job = self.job
        if not job.spec.adaptive or covered(job.queue, self.amounts, plus(job.charged, self.amounts)):
            return False
        return self._pending.is_outranked_from_outside(job)

    def _basis(self, holder: Job, held: Holdings | None = None) -> Basis:
        """By default it goes by all that is held now, for which the shares are known already."""
        pending, queue, priority = self._pending, holder.queue, holder.priority
        foreign = queue is not self.job.queue
        if (foreign and self.guaranteed) or self.job.priority > priority:
            return Basis.PRECEDENCE
        if self.job.priority < priority:
            return Basis.NONE
        if foreign:
            fairer = self._queue_share < pending.queue_share(queue, held.queue if held else None)
        elif holder.user != self.job.user:
            fairer = self._user_share < pending.user_share(queue, holder.user, held.user if held else None)
        else:
            fairer = self._job_share < (pending.share_of(held.job) if held else holder.share)
        return Basis.FAIR_SHARE if fairer else Basis.NONE

    def applies_to(self, job: Job, least: Basis = Basis.FAIR_SHARE) -> bool:
        return self._basis(job) >= least

    def preemptible_leases(self, evictable: bool = False) -> Iterator[Lease]:
        """The leases of every job that the right applies to, found without looking at the other jobs.

        With `evictable`, only those whose trials it could interrupt. The iterator may be read over several
        passes.
        """
        least = Basis.PRECEDENCE if evictable else Basis.FAIR_SHARE
        for largest, jobs in self._pending.holders():
            # Priorities only rise from here, and nothing but a guarantee reaches above its own.
            if largest.priority + evictable > self.job.priority and not self.guaranteed:
                return
            if (largest.spec.adaptive or not evictable) and self.applies_to(largest, least):
                for job in jobs:
                    if job is not self.job and job.charged:
                        if not self.applies_to(job, least):
                            break
                        yield from list(job.leases.values())[::-1]

    def victims(
        self, leases: Iterable[Lease], taken: dict[Lease, set[int]], starving_at: float | None = None
    ) -> list[Victim]:
        """What it could take of these leases, cheapest first.

        `starving_at` is the time now, and is given only for the first blocked request that holds nothing.
        That request may also recall smaller slots of equal priority, and wait for any other lease to end.
        """
        victims = []
        for lease in leases:
            gone = taken.get(lease, ())
            if lease.ending or 0 in gone or lease.job.spec.pinned:
                continue
            least = len(lease.ask.request.bundles)
            for index in reversed(range(least, len(lease.pieces))):
                if index not in gone and (victim := self._victim(lease, (index,), starving_at)):
                    victims.append(victim)
            if victim := self._victim(lease, tuple(range(least)), starving_at):
                victims.append(victim)
        return sorted(victims, key=self._cheapest_first)

    def idle_victims(self, leases: Collection[Lease], taken: dict[Lease, set[int]]) -> list[Victim]:
        """What it could take of these leases, whose GPUs are idle. Those that have been warned come first."""
        if not leases or GPU not in self.amounts or self.job.ever_lost_idle_gpus:
            return []
        victims = [
            Victim(
                x,
                tuple(range(len(x.pieces))),
                Cost.LEAVING if x.is_warned else Cost.IDLE_GPUS,
                Basis.IDLE_GPUS,
            )
            for x in leases
            if x.job is not self.job and not x.ending and x not in taken
        ]
        return sorted(victims, key=self._cheapest_first)

    def gain_victims(self, pieces: Iterable[tuple[Lease, int]]) -> list[Victim]:
        """What it may take of these spare pieces of its equals, each given by its index."""
        if self.job.just_lost_idle_gpus:
            return []
        return [
            Victim(lease, (index,), Cost.SHRINK, Basis.GAIN)
            for lease, index in pieces
            if not self.protected(
                lease.job.queue, dict(lease.pieces[index].bundle), lease.job.queue.charged.total
            )
        ]

    def _victim(self, lease: Lease, indexes: tuple[int, ...], starving_at: float | None) -> Victim | None:
        job = lease.job
        amounts = amounts_of([lease.pieces[index] for index in indexes])
        basis = self.basis(job, amounts)
        if (
            basis == Basis.FAIR_SHARE
            and lease.is_spared_while_starting
            and lease.slot == SlotActivity.STARTING
        ):
            basis = Basis.NONE
        if starving_at is not None and basis != Basis.PRECEDENCE:
            if self._crowded_out_by(lease, amounts, starving_at):
                basis = Basis.STARVING
            elif not basis:
                return Victim(lease, indexes, Cost.WAIT, basis)
        return Victim(lease, indexes, _cost(lease, indexes, basis), basis) if basis else None

    def _crowded_out_by(self, lease: Lease, amounts: Amounts, now: float) -> bool:
        job = lease.job
        return (
            job is not self.job
            and not self.job.just_lost_idle_gpus
            and job.priority == self.job.priority
            and now >= lease.granted_at + MIN_LEASE_SECONDS
            and lease.slot != SlotActivity.STARTING
            and self._pending.share_of(lease.ask.amounts) < self._request_share
            and not self.protected(job.queue, amounts, job.queue.charged.total)
            and not self._user_has_had_its_turn(job)
        )

    def _user_has_had_its_turn(self, holder: Job) -> bool:
        """A user does not starve for having one more job that holds nothing, nor for yielding after much use.

        Past use beyond the holder's counts twice, up to the size of the request. Otherwise a heavy user with
        larger requests would keep taking slots that fair share then hands back. Past use decays, so it only
        delays the request.
        """
        pending, queue, user = self._pending, self.job.queue, self.job.user
        if holder.queue is not queue or holder.user == user:
            return False
        lead = max(0.0, pending.past_share(queue, user) - pending.past_share(queue, holder.user))
        own = pending.user_share(queue, user) + min(lead, self._request_share)
        return own >= pending.user_share(queue, holder.user)

    def _cheapest_first(self, victim: Victim) -> tuple[float, ...]:
        lease, job = victim.lease, victim.lease.job
        # For fair share, the user and then the job with the largest share gives first. Among trials to
        # interrupt, the newest loses the least work; among trials to wait for, the oldest should end first.
        by_precedence = victim.basis == Basis.PRECEDENCE
        shares = (0.0, 0.0) if by_precedence else (-self._pending.user_share(job.queue, job.user), -job.share)
        newest = -1 if victim.cost < Cost.RECALL else 1
        return victim.cost, job.priority, *shares, newest * lease.since, newest * lease.id, -victim.indexes[0]


def _cost(lease: Lease, indexes: tuple[int, ...], basis: Basis) -> Cost:
    spare = indexes[0] > 0
    interrupts = spare or (basis == Basis.PRECEDENCE and lease.job.spec.adaptive)
    if (
        interrupts
        and lease.order == Order.EVICT
        and lease.deadline is not None
        and indexes[0] not in lease.keep
    ):
        return Cost.LEAVING
    if lease.slot != SlotActivity.RUNNING:
        return Cost.IDLE
    return Cost.SHRINK if spare else Cost.EVICT if interrupts else Cost.RECALL
