"""Shares resources by gain, among the elastic trials of jobs that name a `progress_metric`.

Each trial's size has a value (`speedup.py`) and the trial has a weight. The aim is the largest weighted sum.
Trials grow in the order of what they gain for each share of the cluster, and take pieces from one another
only if that raises the sum, restarts included. So sizes stop changing when rates do.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from trialyard.model.labels import Selector
from trialyard.model.quantities import GPU
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.projection import ProjectedState
from trialyard.scheduler.rights import Basis, Victim
from trialyard.scheduler.speedup import curve_of, resize_cost
from trialyard.scheduler.state import Lease

_YOUNG_SECONDS = 3600
_AGE_EXPONENT = 1 / 3
"""A trial that has had 7 hours of one replica weighs half as much as a new one. Most jobs are short, and the
mean time to finish falls if those go faster."""


class Step(NamedTuple):
    """A lease's best way to grow."""

    lease: Lease
    size: int
    added: int
    """Bundles."""
    gain: float
    gain_per_share: float


def equals_of(ledger: Ledger, projected: ProjectedState, fresh: Collection[Lease]) -> dict[Lease, "Equals"]:
    """Equals have the same queue and priority, and either all grow by GPUs or none does."""
    groups = defaultdict(list)
    for lease in ledger.elastic:
        if lease.is_sized_by_gain:
            groups[lease.job.queue, lease.job.priority, GPU in dict(lease.pieces[-1].bundle)].append(lease)
    all_equals = [(leases, Equals(leases, ledger, projected, fresh)) for leases in groups.values()]
    return {lease: equals for leases, equals in all_equals for lease in leases}


class Equals:
    """Valid for one pass."""

    def __init__(
        self, leases: Sequence[Lease], ledger: Ledger, projected: ProjectedState, fresh: Collection[Lease]
    ) -> None:
        self._projected, self._fresh = projected, fresh
        # Each user weighs the same however many jobs they have, and so does each of their jobs.
        leases_of_job = Counter(lease.job for lease in leases)
        jobs_of_user = Counter(job.user for job in leases_of_job)
        self._weights: dict[Lease, float] = {
            lease: (1 + lease.speed.replica_seconds / _YOUNG_SECONDS) ** -_AGE_EXPONENT
            / (jobs_of_user[lease.job.user] * leases_of_job[lease.job])
            for lease in leases
        }
        self._shares = {
            lease: ledger.pending.share_of(dict(lease.pieces[-1].bundle)) or 1 for lease in leases
        }
        """Of one more bundle."""
        self._steps: list[tuple[bool, float, int, Step]] = []
        self._growing: set[Lease] = set()
        self._unserved: dict[Selector, float] = {}
        """The largest gain per share for which there was no room."""

    def enter(self, lease: Lease, size: int, most: int | None = None) -> None:
        """Puts the lease in line to grow from `size`, if it has been measured and a larger size is worth
        more.
        """
        if not lease.speed.rates:
            return
        if size > lease.size:
            self._growing.add(lease)
        now, share = self._value(lease, size), self._shares[lease]
        sizes = [each for each in curve_of(lease).values if size < each and not (most and each >= most)]
        gains = {each: self._value(lease, each) - now for each in (*sizes, *filter(None, [most]))}
        best = max(gains, key=lambda each: gains[each] / (each - size), default=size)
        if gains.get(best, 0) > 0:
            step = Step(lease, best, best - size, gains[best], gains[best] / (best - size) / share)
            # One that has just given pieces up goes last, or it could take them straight back.
            is_last = lease.has_shrunk and lease in self._fresh
            heapq.heappush(self._steps, (is_last, -step.gain_per_share, lease.id, step))

    def best(self) -> Step | None:
        return self._steps[0][-1] if self._steps else None

    def take_best(self) -> Step:
        return heapq.heappop(self._steps)[-1]

    def note_no_room(self, step: Step, room: int) -> None:
        """The lease tries again with at most `room` bundles."""
        lease, request, size = step.lease, step.lease.ask.request, step.size - step.added
        is_like_others = not request.colocate and self._projected.allows(
            lease.job, dict(lease.pieces[-1].bundle)
        )
        if is_like_others and lease not in self._fresh:
            self._unserved.setdefault(request.selector, step.gain_per_share)
        if room:
            self.enter(lease, size, most=size + room)

    def is_outdone(self, step: Step) -> bool:
        """Whether an equal that gains more has found no room. The step may then take nothing from other jobs:
        that equal would take it next, then lose it to those jobs for their fair share, and so on for ever.
        """
        return self._unserved.get(step.lease.ask.request.selector, 0) > step.gain_per_share

    def pieces_worth_less(self, step: Step) -> Iterator[tuple[Lease, int]]:
        taken = self._projected.taken
        for _, lease, index in takewhile(lambda each: each[0] < step.gain_per_share, self._spare_pieces):
            if (
                lease is not step.lease
                and lease not in self._growing
                and not {0, index} & taken.get(lease, set())
            ):
                yield lease, index

    def is_worth(self, step: Step, victims: Sequence[Victim]) -> bool:
        loss = 0.0
        for lease, count in Counter(each.lease for each in victims if each.basis == Basis.GAIN).items():
            size = self._size_left(lease)
            loss += self._value(lease, size) - self._value(lease, size - count)
        return step.gain > loss

    @cached_property
    def _spare_pieces(self) -> list[tuple[float, Lease, int]]:
        """Each with its value per share and its index, the least first. The pieces that a lease is best off
        to lose together have the same value, so that one trial is restarted for them and not several.
        """
        found = []
        for lease in self._weights:
            size, first = self._size_left(lease), lease.ask.request.first_rank
            taken = self._projected.taken.get(lease, ())
            indexes = [index for index in range(first, len(lease.pieces)) if index not in taken]
            while size > lease.ask.request.gang and lease not in self._fresh:
                now = self._value(lease, size)
                smaller = [each for each in curve_of(lease).values if each < size]
                loss, best = min(((now - self._value(lease, each)) / (size - each), each) for each in smaller)
                found += [
                    (loss / self._shares[lease], lease, index) for index in reversed(indexes[best:size])
                ]
                size = best
        return sorted(found, key=lambda each: each[0])

    def _size_left(self, lease: Lease) -> int:
        return lease.size - len(self._projected.taken.get(lease, ()))

    def _value(self, lease: Lease, size: int) -> float:
        curve = curve_of(lease)
        value = curve.values[size] if size in curve.values else curve.value(size)
        is_restarted = size != lease.size and lease not in self._fresh
        return self._weights[lease] * (value - is_restarted * resize_cost(lease.speed))
