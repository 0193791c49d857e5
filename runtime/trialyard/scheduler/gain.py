"""Shares resources by gain, among the elastic trials of jobs that name a `progress_metric`.

Each trial's size has a value (`speedup.py`) and the trial has a weight. The aim is the largest weighted sum.
Trials grow in the order of what they gain for each share of the cluster, and take pieces from one another
only if that raises the sum, restarts included. So sizes stop changing when rates do.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from trialyard.model.quantities import GPU, Amounts
from trialyard.scheduler.enlarger import Enlarger
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.projection import ProjectedState
from trialyard.scheduler.rights import Basis, PreemptionRight, Victim
from trialyard.scheduler.speedup import curve_of, resize_cost, would_gain
from trialyard.scheduler.state import Job, Lease

_YOUNG_SECONDS = 3600
_AGE_EXPONENT = 1 / 3
"""A trial that has had 7 hours of one replica weighs half as much as a new one. Most jobs are short, and the
mean time to finish falls if those go faster."""


class Step(NamedTuple):
    """A lease's best way to grow."""

    lease: Lease
    added: int
    """Bundles."""
    gain: float
    gain_per_share: float


def equals_of(
    ledger: Ledger, projected: ProjectedState, enlarger: Enlarger, fresh: Collection[Lease]
) -> dict[Lease, "Equals"]:
    """Equals have the same queue and priority, and either all grow by GPUs or none does."""
    groups = defaultdict(list)
    for lease in (each for each in ledger.elastic if each.is_sized_by_gain):
        groups[lease.job.queue, lease.job.priority, GPU in lease.grows_by].append(lease)
    all_equals = [(leases, Equals(leases, ledger, projected, enlarger, fresh)) for leases in groups.values()]
    return {lease: equals for leases, equals in all_equals for lease in leases}


class Equals:
    """Valid for one pass."""

    def __init__(
        self,
        leases: Sequence[Lease],
        ledger: Ledger,
        projected: ProjectedState,
        enlarger: Enlarger,
        fresh: Collection[Lease],
    ) -> None:
        self._projected, self._enlarger, self._fresh = projected, enlarger, fresh
        self._pending, self._first_job = ledger.pending, leases[0].job
        # Each user weighs the same however many jobs they have, and so does each of their jobs.
        leases_of_job = Counter(lease.job for lease in leases)
        jobs_of_user = Counter(job.user for job in leases_of_job)
        self._weights: dict[Lease, float] = {
            lease: (1 + lease.speed.replica_seconds / _YOUNG_SECONDS) ** -_AGE_EXPONENT
            / (jobs_of_user[lease.job.user] * leases_of_job[lease.job])
            for lease in leases
        }
        self._shares = {lease: ledger.pending.share_of(lease.grows_by) or 1 for lease in leases}
        """Of one more bundle."""
        names = {name for lease in leases for name in lease.grows_by}
        self.rivals = [
            x
            for x in ledger.elastic
            if x not in self._weights
            and self._has_same_queue_and_priority(x.job)
            and names & x.grows_by.keys()
        ]
        """The other elastic leases of their queue and priority that grow by some of the same resources."""
        self.waiting: dict[Lease, None] = {}
        """Those that may grow. Their steps are worked out only when the equals' turn comes, since they may
        grow in turns of their own before that. `take_best_step` then empties this.
        """
        self._steps: list[tuple[float, int, Step]] = []

    def may_grow(self, lease: Lease) -> bool:
        """A running lease may, once its present size has been measured. So may one that has just restarted in
        order to grow. One that has just shrunk may not, or it could take its pieces straight back.
        """
        rates = dict(lease.speed.rates)
        if lease in self._fresh:
            return bool(rates) and not lease.has_shrunk
        return lease.size in rates

    def step_for(self, lease: Lease, most_added: int | None = None) -> Step | None:
        """None unless some larger size is worth more."""
        size, sizes = self._enlarger.size_of(lease), list(curve_of(lease).values)
        if most_added is not None:
            sizes = [*(each for each in sizes if each < size + most_added), size + most_added]
        now = self._value(lease, size)
        gains = {each - size: self._value(lease, each) - now for each in sizes if each > size}
        added = max(gains, key=lambda each: gains[each] / each, default=0)
        if not added or gains[added] <= 0:
            return None
        return Step(lease, added, gains[added], gains[added] / added / self._shares[lease])

    def enter(self, step: Step | None) -> None:
        if step:
            heapq.heappush(self._steps, (-step.gain_per_share, step.lease.id, step))

    def take_best_step(self) -> Step | None:
        while self.waiting:
            self.enter(self.step_for(self.waiting.popitem()[0]))
        return heapq.heappop(self._steps)[-1] if self._steps else None

    def pieces_worth_less(self, step: Step) -> Iterator[tuple[Lease, int]]:
        taken = self._projected.taken
        for _, lease, index in takewhile(lambda each: each[0] < step.gain_per_share, self._spare_pieces):
            if (
                lease is not step.lease
                and lease not in self._enlarger.gained
                and index not in taken.get(lease, ())
            ):
                yield lease, index

    def allows(self, step: Step, victims: Sequence[Victim]) -> bool:
        """Whether the step may take those of the victims that are its equals."""
        losses = Counter(each.lease for each in victims if each.basis == Basis.GAIN)
        loss = 0.0
        for lease, count in losses.items():
            size = self._size_left(lease)
            loss += self._value(lease, size) - self._value(lease, size - count)
        return not losses or (step.gain > loss and not self._upsets_fair_shares(step, losses))

    def _upsets_fair_shares(self, step: Step, losses: Mapping[Lease, int]) -> bool:
        """Whether fair share would then move pieces on, from the taker to another job or from another job to
        a loser. Gain and fair share would otherwise undo each other for ever.
        """
        if not (self.rivals or self._claims):
            return False
        pending, taker = self._pending, step.lease
        moves = [(taker, step.added), *((lease, -count) for lease, count in losses.items())]
        for lease, count in moves:
            pending.charge(lease.job, lease.grows_by, count)
        claims = [(job, amounts, taker) for job, amounts in self._claims]
        grown = [x for x in self.rivals if x.is_grown]
        claims += [(loser.job, loser.grows_by, holder) for loser in losses for holder in grown]
        is_upset = any(
            amounts.keys() & holder.grows_by
            and PreemptionRight(pending, job, amounts).basis(holder.job, holder.grows_by)
            for job, amounts, holder in claims
        )
        for lease, count in moves:
            pending.charge(lease.job, lease.grows_by, -count)
        return is_upset

    @cached_property
    def _claims(self) -> list[tuple[Job, Amounts]]:
        """What the other running jobs of their queue and priority would take next."""
        growing = [x for x in self.rivals if len(x.pieces) < x.ask.request.largest and not x.job.suspended]
        claims: list[tuple[Job, Amounts]] = [
            (x.job, x.grows_by) for x in growing if not x.is_sized_by_gain or would_gain(x)
        ]
        waiting = (self._pending.first(each) for each in self._pending.classes)
        return claims + [
            (x.job, x.amounts) for x in waiting if x and x.held and self._has_same_queue_and_priority(x.job)
        ]

    def _has_same_queue_and_priority(self, job: Job) -> bool:
        return job.queue is self._first_job.queue and job.priority == self._first_job.priority

    @cached_property
    def _spare_pieces(self) -> list[tuple[float, Lease, int]]:
        """Each with its value per share and its index, the least first. The pieces that a lease is best off
        to lose together have the same value, so that one trial is restarted for them and not several.
        """
        found = []
        for lease in filter(self._may_shrink, self._weights):
            size, first = self._size_left(lease), lease.ask.request.first_rank
            taken = self._projected.taken.get(lease, ())
            indexes = [index for index in range(first, len(lease.pieces)) if index not in taken]
            while size > lease.ask.request.gang:
                now = self._value(lease, size)
                smaller = [each for each in curve_of(lease).values if each < size]
                loss, best = min(((now - self._value(lease, each)) / (size - each), each) for each in smaller)
                found += [
                    (loss / self._shares[lease], lease, index) for index in reversed(indexes[best:size])
                ]
                size = best
        return sorted(found, key=lambda each: each[0])

    def _may_shrink(self, lease: Lease) -> bool:
        """Not if the whole lease is asked back already, or if its driver could not follow an order."""
        planned = self._projected.orders.get(lease)
        is_asked_back = (planned and not planned.keep) or 0 in self._projected.taken.get(lease, ())
        return not (is_asked_back or lease in self._fresh or lease.job.suspended)

    def _size_left(self, lease: Lease) -> int:
        return lease.size - len(self._projected.taken.get(lease, ()))

    def _value(self, lease: Lease, size: int) -> float:
        curve = curve_of(lease)
        value = curve.values[size] if size in curve.values else curve.value(size)
        is_restarted = size != lease.size and lease not in self._fresh
        return self._weights[lease] * (value - is_restarted * resize_cost(lease.speed))
