"""The last step of a pass: elastic leases grow into what no waiting request could use.

Those of a job that names a `progress_metric` do so as far as they gain, and give back what they cannot use.
"""

import heapq
import math

from trialyard.model.slots import Order, SlotActivity
from trialyard.scheduler.enlarger import Enlarger
from trialyard.scheduler.gain import Equals, Step, equals_of
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.pending import Rank
from trialyard.scheduler.projection import PlannedOrder, ProjectedState
from trialyard.scheduler.rights import Basis, Victim
from trialyard.scheduler.speedup import size_to_keep
from trialyard.scheduler.state import Ask, Lease

COOLDOWN_SECONDS = 5.0
"""Seconds from a grant until its lease may be restarted to grow."""
STABLE_SECONDS = 2.0
"""Seconds that resources must stay free before a running trial is restarted to use them."""

_Entry = tuple[Rank, int, bool, int, Lease, bool]
"""A place in line. The last says that it is that of the lease's equals together, and not its own."""


class Growth:
    """Hands out one bundle at a time, in the pending queue's order, so that elastic jobs get fair shares.

    Leases that are sized by gain take several bundles at a time, since one is seldom worth a restart. They
    and their equals have one place in line, in which the one that gains most is served. That place is the
    last of their queue and priority. So where other elastic jobs stand there too, each also has a turn by its
    share, in which it takes nothing from an equal.
    """

    def __init__(self, ledger: Ledger, projected: ProjectedState, fresh: set[Lease], now: float) -> None:
        self._ledger, self._projected, self._now = ledger, projected, now
        self._fresh = fresh
        """Leases granted in this tick. They have not started, so they can grow without a restart."""
        self._enlarger = Enlarger(ledger, projected)
        self._stuck: set[Ask] = set()
        """Nothing was found for one lease of each of these asks, so there is nothing for its others either.
        """
        self._grown = [x for x in ledger.elastic if x.size > x.ask.request.gang and x not in fresh]
        self._equals = equals_of(ledger, projected, self._enlarger, fresh)
        self.wake_at = math.inf

    def run(self) -> None:
        leases = list(self._ledger.elastic)
        heap = self._line(
            [x for x in leases if len(x.pieces) < x.ask.request.largest and self._may_resize(x)]
        )
        heapq.heapify(heap)
        while heap:
            drawn = heapq.heappop(heap)
            lease, is_for_equals = drawn[-2:]
            if lease.ask in self._stuck and lease not in self._fresh:
                continue
            # The entry may be out of date, since its queue's share rises when another lease there grows.
            if (entry := self._entry(lease, is_for_equals)) > drawn:
                heapq.heappush(heap, entry)
            elif self._serve(lease, is_for_equals):
                heapq.heappush(heap, self._entry(lease, is_for_equals))
        for lease in leases:
            self._restart_if_due(lease)
        for lease in self._equals:
            self._give_back(lease)

    def _line(self, leases: list[Lease]) -> list[_Entry]:
        entries = []
        for lease in leases:
            if not (equals := self._equals.get(lease)):
                entries.append(self._entry(lease))
            elif equals.may_grow(lease):
                entries += [self._entry(lease, is_for_equals=True)] * (not equals.waiting)
                equals.waiting[lease] = None
                entries += [self._entry(lease)] if equals.has_own_turn(lease) else []
        return entries

    def _entry(self, lease: Lease, is_for_equals: bool = False) -> _Entry:
        """With the same rank and size, a fresh lease goes first. Otherwise a trial that has restarted in
        order to grow would lose the room to an older one, which would then restart in its turn, without end.
        """
        rank = self._ledger.pending.rank(lease.ask, dict(lease.pieces[-1].bundle))
        rank = rank._replace(user_share=math.inf) if is_for_equals else rank
        return rank, self._enlarger.size_of(lease), lease not in self._fresh, lease.id, lease, is_for_equals

    def _serve(self, lease: Lease, is_for_equals: bool) -> bool:
        """Returns whether the entry is to be in line again."""
        if not (equals := self._equals.get(lease)):
            return self._grow_by_one(lease)
        if is_for_equals:
            if step := equals.take_best_step():
                equals.enter(equals.step_for(step.lease, self._take(step, equals, is_for_equals)))
            return step is not None
        step = equals.step_for(lease) if lease in equals.waiting else None
        while step and (room := self._take(step, equals, is_for_equals)) is not None:
            step = equals.step_for(lease, room)
        return step is not None

    def _grow_by_one(self, lease: Lease) -> bool:
        enlarger, request = self._enlarger, lease.ask.request
        if enlarger.size_of(lease) == request.gang + request.spare or lease in self._projected.taken:
            return False
        if lease in self._fresh:
            return enlarger.enlarge(lease, 1)
        right = enlarger.right(lease, 1)
        if plan := enlarger.find(lease, 1, right, lambda: enlarger.spare_pieces(self._grown, right)):
            enlarger.reserve(lease, right, plan)
        elif not enlarger.is_particular(lease):
            self._stuck.add(lease.ask)
        return plan is not None

    def _take(self, step: Step, equals: Equals, is_for_equals: bool) -> int | None:
        """Returns None if the lease has got the step's bundles, and otherwise how many it may yet try for."""
        enlarger, lease, count = self._enlarger, step.lease, step.added
        if lease in self._projected.taken:
            return 0
        if lease in self._fresh:
            return None if enlarger.enlarge(lease, count) else min(count - 1, enlarger.upper_bound(lease, []))
        right = enlarger.right(lease, count)
        victims = enlarger.spare_pieces([x for x in self._grown if self._equals.get(x) is not equals], right)
        if is_for_equals:
            victims = [each for each in victims if not _is_fair_share_in_queue(each, lease)]
            victims += right.gain_victims(equals.pieces_worth_less(step))
        most = enlarger.upper_bound(lease, victims)
        plan = enlarger.find(lease, count, right, lambda: victims) if most >= count else None
        if not (plan and equals.is_worth(step, plan.victims)):
            return min(count - 1, most)
        enlarger.reserve(lease, right, plan)
        for victim in (each for each in plan.victims if each.basis == Basis.GAIN):
            victim.lease.gave_way_to |= {(lease.job, lease.trial)}
        return None

    def _may_resize(self, lease: Lease) -> bool:
        if lease in self._projected.orders or lease.job.suspended:
            return False
        return lease in self._fresh or (
            lease.slot == SlotActivity.RUNNING and self._is_due(lease.granted_at + COOLDOWN_SECONDS)
        )

    def _is_due(self, time: float) -> bool:
        if time > self._now:
            self.wake_at = min(self.wake_at, time)
        return time <= self._now

    def _give_back(self, lease: Lease) -> None:
        if lease in self._enlarger.gained or lease in self._fresh or lease in self._projected.taken:
            return
        if (unused := lease.size - size_to_keep(lease)) and self._may_resize(lease):
            kept = tuple(range(len(lease.pieces) - unused))
            self._projected.plan_order(
                lease, PlannedOrder(Order.EVICT, False, kept, preempted_by="a smaller size")
            )

    def _restart_if_due(self, lease: Lease) -> None:
        if (
            lease not in self._enlarger.gained
            or lease in self._enlarger.not_yet_free
            or lease in self._projected.orders
        ):
            lease.growable_since = None
            return
        if lease.growable_since is None:
            lease.growable_since = self._now
        if self._is_due(lease.growable_since + STABLE_SECONDS):
            # No deadline: the restart waits for the trial's next checkpoint, as growing is never worth losing
            # work for.
            self._projected.plan_order(
                lease,
                PlannedOrder(
                    Order.EVICT, False, tuple(range(len(lease.pieces))), preempted_by="its own growth"
                ),
            )


def _is_fair_share_in_queue(victim: Victim, taker: Lease) -> bool:
    """Such a piece comes free for whoever has the smallest share, so only a turn by share can claim it."""
    return victim.basis == Basis.FAIR_SHARE and victim.lease.job.queue is taker.job.queue
