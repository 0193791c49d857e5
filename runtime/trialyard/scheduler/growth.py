"""The last step of a pass: elastic leases grow into what no waiting request could use.

Those of a job that names a `progress_metric` do so as far as they gain, and give back what they cannot use.
"""

import heapq
import math
from collections.abc import Iterator
from typing import NamedTuple

from trialyard.model.slots import Order, SlotActivity
from trialyard.scheduler.enlarger import Enlarger
from trialyard.scheduler.gain import Equals, Step, equals_of
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.pending import Rank
from trialyard.scheduler.projection import PlannedOrder, ProjectedState
from trialyard.scheduler.speedup import size_to_keep
from trialyard.scheduler.state import Ask, Lease

COOLDOWN_SECONDS = 5.0
"""Seconds from a grant until its lease may be restarted to grow."""
STABLE_SECONDS = 2.0
"""Seconds that resources must stay free before a running trial is restarted to use them."""
_WAIT_FOR_EQUALS_SECONDS = 60.0
"""An equal shrinks only at its next checkpoint, which may be hours away. A trial that has waited this long
for one first grows into what is free, although that costs it one more restart."""


class _Turn(NamedTuple):
    """A place in line. The lowest goes first."""

    rank: Rank
    size: int
    is_running: bool
    """A fresh lease goes before a running one. Otherwise a trial that has restarted in order to grow would
    lose the room to an older one of its size, which would then restart in its turn, without end.
    """
    lease_id: int
    is_for_equals: bool
    """It is the one place of the lease and all its equals, in which the one that gains most is served."""
    lease: Lease


class Growth:
    """Hands out one bundle at a time, in the pending queue's order, so that elastic jobs get fair shares.

    Leases that are sized by gain take several bundles at a time, since one is seldom worth a restart. Equals
    share one place in line, the last of their queue and priority. Where they compete with other elastic jobs
    there, each also has a place of its own, by its share, in which it takes nothing from an equal.
    """

    def __init__(self, ledger: Ledger, projected: ProjectedState, fresh: set[Lease], now: float) -> None:
        self._ledger, self._projected, self._now = ledger, projected, now
        self._fresh = fresh
        """Leases granted in this tick. They have not started, so they can grow without a restart."""
        self._enlarger = Enlarger(ledger, projected)
        self._stuck: set[Ask] = set()
        """Nothing was found for one lease of each of these asks, so there is nothing for its others either.
        """
        self._grown = [x for x in ledger.elastic if x.is_grown and x not in fresh]
        self._equals = equals_of(ledger, projected, self._enlarger, fresh)
        self._own_steps: dict[Lease, Step | None] = {}
        """What each lease that is sized by gain tries next in its own place in line."""
        self.wake_at = math.inf

    def run(self) -> None:
        leases = list(self._ledger.elastic)
        heap = [turn for lease in leases for turn in self._turns_of(lease)]
        heapq.heapify(heap)
        while heap:
            drawn = heapq.heappop(heap)
            lease, is_for_equals = drawn.lease, drawn.is_for_equals
            if lease.ask in self._stuck and lease not in self._fresh:
                continue
            # The turn may be out of date, since its queue's share rises when another lease there grows.
            if (turn := self._turn(lease, is_for_equals)) > drawn:
                heapq.heappush(heap, turn)
            elif self._serve(lease, is_for_equals):
                heapq.heappush(heap, self._turn(lease, is_for_equals))
        for lease in leases:
            self._restart_if_due(lease)
        for lease in self._equals:
            self._give_back(lease)

    def _turns_of(self, lease: Lease) -> Iterator[_Turn]:
        if len(lease.pieces) == lease.ask.request.largest or not self._may_resize(lease):
            return
        if not (equals := self._equals.get(lease)):
            yield self._turn(lease)
        elif equals.may_grow(lease):
            if not equals.waiting:
                yield self._turn(lease, is_for_equals=True)
            equals.waiting[lease] = None
            if equals.rivals or self._bundles_freed_for(lease):
                self._own_steps[lease] = equals.step_for(lease, self._bundles_freed_for(lease) or None)
                yield self._turn(lease)

    def _turn(self, lease: Lease, is_for_equals: bool = False) -> _Turn:
        rank = self._ledger.pending.rank(lease.ask, lease.grows_by)
        if is_for_equals:
            rank = rank._replace(user_share=math.inf)
        elif self._bundles_freed_for(lease):
            rank = rank._replace(queue_share=-math.inf)
        return _Turn(
            rank, self._enlarger.size_of(lease), lease not in self._fresh, lease.id, is_for_equals, lease
        )

    def _bundles_freed_for(self, lease: Lease) -> int:
        """Others were shrunk for these. It goes first for them, or those others could take them back."""
        return max(0, lease.target_size - self._enlarger.size_of(lease))

    def _serve(self, lease: Lease, is_for_equals: bool) -> bool:
        """Returns whether to be in line again."""
        if not (equals := self._equals.get(lease)):
            return self._grow_by_one(lease)
        if is_for_equals:
            if step := equals.take_best_step():
                equals.enter(self._try_step(step, equals, takes_from_equals=True))
            return step is not None
        if lease not in equals.waiting or not (step := self._own_steps[lease]):
            return False
        following = self._try_step(step, equals, takes_from_equals=False)
        self._own_steps[lease] = following if equals.rivals or self._bundles_freed_for(lease) else None
        return True

    def _grow_by_one(self, lease: Lease) -> bool:
        enlarger, request = self._enlarger, lease.ask.request
        if enlarger.size_of(lease) == request.gang + request.spare or lease in self._projected.taken:
            return False
        if lease in self._fresh:
            return enlarger.enlarge(lease, 1)
        right = enlarger.right(lease, 1)
        if plan := enlarger.find(lease, 1, right, lambda: enlarger.spare_pieces(self._grown, right)):
            enlarger.reserve(lease, right, plan)
        elif not enlarger.depends_on_its_place(lease):
            self._stuck.add(lease.ask)
        return plan is not None

    def _try_step(self, step: Step, equals: Equals, takes_from_equals: bool) -> Step | None:
        """Returns the lease's next step, which is a smaller one if this one has failed."""
        enlarger, lease, count = self._enlarger, step.lease, step.added
        if lease in self._projected.taken:
            return None
        if lease in self._fresh:
            if enlarger.enlarge(lease, count):
                return equals.step_for(lease)
            return equals.step_for(lease, min(count - 1, enlarger.upper_bound(lease, [])))
        right = enlarger.right(lease, count)
        victims = enlarger.spare_pieces((x for x in self._grown if self._equals.get(x) is not equals), right)
        if takes_from_equals and not self._settles_for_free_room(lease):
            victims += right.gain_victims(equals.pieces_worth_less(step))
        most = enlarger.upper_bound(lease, victims)
        if most < count or not (plan := enlarger.find(lease, count, right, lambda: victims)):
            return equals.step_for(lease, min(count - 1, most))
        if not equals.allows(step, plan.victims):
            # Each try costs a search, so the next one is smaller by a quarter and not by one bundle.
            return equals.step_for(lease, count * 3 // 4)
        enlarger.reserve(lease, right, plan)
        return equals.step_for(lease)

    def _settles_for_free_room(self, lease: Lease) -> bool:
        """Whether it has waited too long for equals to shrink, and has some room that needs none to."""
        since, enlarger = lease.awaits_others_since, self._enlarger
        has_free_room = lease in enlarger.gained and lease not in enlarger.not_yet_free
        return has_free_room and since is not None and self._is_due(since + _WAIT_FOR_EQUALS_SECONDS)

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
                lease, PlannedOrder(Order.EVICT, False, kept, preempted_by="its own shrinking")
            )

    def _restart_if_due(self, lease: Lease) -> None:
        if lease not in self._enlarger.gained:
            lease.target_size, lease.awaits_others_since = 0, None
        elif lease in self._enlarger.not_yet_free and lease.awaits_others_since is None:
            lease.awaits_others_since = self._now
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
