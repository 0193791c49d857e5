"""The last step of a pass: elastic leases grow into what no waiting request could use."""

import heapq
import math
from collections.abc import Iterator
from contextlib import contextmanager

from trialyard.model.quantities import GPU, GPU_MEMORY, Amounts
from trialyard.model.request import Request
from trialyard.model.slots import Order, SlotActivity
from trialyard.scheduler.free_resources import SEPARATE_GPU
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.pending import Rank
from trialyard.scheduler.placement import Placement, pieces_on, place
from trialyard.scheduler.pool import Pool
from trialyard.scheduler.preemption import PreemptionSearch, commit
from trialyard.scheduler.projection import PlannedOrder, ProjectedState
from trialyard.scheduler.rights import PreemptionRight
from trialyard.scheduler.state import Ask, Lease, amounts_of

COOLDOWN_SECONDS = 5.0
"""Seconds from a grant until its lease may be restarted to grow."""
STABLE_SECONDS = 2.0
"""Seconds that resources must stay free before a running trial is restarted to use them."""


class Growth:
    """Hands out one bundle at a time, in the pending queue's order, so that elastic jobs get fair shares."""

    def __init__(self, ledger: Ledger, projected: ProjectedState, fresh: set[Lease], now: float) -> None:
        self._ledger, self._projected, self._now = ledger, projected, now
        self._fresh = fresh
        """Leases granted in this tick. They have not started, so they can grow without a restart."""
        self._gained: dict[Lease, Placement] = {}
        self._not_yet_free: set[Lease] = set()
        self._stuck: set[Ask] = set()
        """Nothing was found for one lease of each of these asks, so there is nothing for its others either.
        """
        self._grown = [
            x for x in ledger.elastic if len(x.pieces) > len(x.ask.request.bundles) and x not in fresh
        ]
        self.wake_at = math.inf

    def run(self) -> None:
        leases = list(self._ledger.elastic)
        heap = [self._entry(lease) for lease in leases if self._may_grow(lease)]
        heapq.heapify(heap)
        while heap:
            drawn = heapq.heappop(heap)
            lease = drawn[-1]
            if lease.ask in self._stuck and lease not in self._fresh:
                continue
            # The entry may be out of date, since its queue's share rises when another lease there grows.
            if (entry := self._entry(lease)) > drawn:
                heapq.heappush(heap, entry)
                continue
            size = len(self._pieces(lease))
            step = self._enlarge if lease in self._fresh else self._reserve_one_more
            if size < lease.ask.request.largest and lease not in self._projected.taken and step(lease):
                heapq.heappush(heap, self._entry(lease))
        for lease in leases:
            self._restart_if_due(lease)

    def _entry(self, lease: Lease) -> tuple[Rank, int, bool, int, Lease]:
        """Of equals, a fresh lease goes first. Otherwise a trial that has restarted in order to grow would
        lose the room to an older one, which would then restart in its turn, without end.
        """
        rank = self._ledger.pending.rank(lease.ask, dict(lease.pieces[-1].bundle))
        return rank, len(self._pieces(lease)), lease not in self._fresh, lease.id, lease

    def _pieces(self, lease: Lease) -> Placement:
        return lease.pieces + self._gained.get(lease, ())

    def _one_larger(self, lease: Lease) -> Request:
        """Replicas never grow into sharing a device, which would break a trial that works. Learners, which
        follow a main bundle and need not use NCCL, do if the cluster has too few devices for that size.
        """
        ask, pieces = lease.ask, self._pieces(lease)
        larger, first = ask.to_place.sized(len(pieces) + 1), len(ask.request.bundles) - ask.request.gang
        if first and SEPARATE_GPU in dict(larger.bundles[-1]):
            devices = [(piece.node, piece.devices) for piece in pieces[first:]]
            if len(set(devices)) < len(devices) or not place(self._ledger.empty, larger):
                return ask.request.sized(len(pieces) + 1)
        return larger

    def _may_grow(self, lease: Lease) -> bool:
        if lease in self._projected.orders or len(lease.pieces) == lease.ask.request.largest:
            return False
        if lease.job.suspended:
            return False
        return lease in self._fresh or (
            lease.slot == SlotActivity.RUNNING and self._is_due(lease.granted_at + COOLDOWN_SECONDS)
        )

    def _is_due(self, time: float) -> bool:
        if time > self._now:
            self.wake_at = min(self.wake_at, time)
        return time <= self._now

    def _enlarge(self, lease: Lease) -> bool:
        """Adds a bundle to a fresh lease. It is placed anew as a whole, to stay on the fewest nodes."""
        ledger, old = self._ledger, lease.pieces
        if not self._projected.allows(lease.job, _most_for_one_more(lease)):
            return False
        with ledger.taken_out(lease):
            self._projected.follow_ledger(old, 1)
            lease.pieces = place(ledger.pool, self._one_larger(lease)) or old
        self._projected.follow_ledger(lease.pieces, -1)
        return lease.pieces is not old

    def _reserve_one_more(self, lease: Lease) -> bool:
        """Reserves one more bundle for a running lease, from what is free or by shrinking another job."""
        ledger, projected, request = self._ledger, self._projected, self._one_larger(lease)
        one_more = Request(request.bundles[-1:], selector=request.selector)
        is_separate = SEPARATE_GPU in dict(request.bundles[-1])
        gang = self._pieces(lease)[len(request.bundles) - request.gang :] if is_separate else ()

        def locate() -> Placement | None:
            with _without_devices_of(gang, ledger.pool):
                if request.colocate:
                    return pieces_on(ledger.pool.free_by_node, one_more.bundles, [lease.pieces[-1].node])
                return place(ledger.pool, one_more)

        right = PreemptionRight(
            ledger.pending, lease.job, _most_for_one_more(lease), projected.deferred(lease.job.queue)
        )
        if projected.allows(lease.job, right.amounts) and (more := locate()):
            projected.move(more, -1)
        else:
            others = (x for x in self._grown if x not in self._gained and x.job is not lease.job)
            spare = [victim for victim in right.victims(others, projected.taken) if not victim.whole]
            plan = (
                PreemptionSearch(ledger, projected, right, locate).find(spare)
                if spare or projected.differs
                else None
            )
            if plan is None or plan.slow:
                if not (request.colocate or is_separate):
                    self._stuck.add(lease.ask)
                return False
            commit(projected, lease.ask, right, plan)
            self._not_yet_free.add(lease)
            more = plan.placement
        projected.charge(lease.job, right.amounts, 1)
        self._gained[lease] = self._gained.get(lease, ()) + more
        return True

    def _restart_if_due(self, lease: Lease) -> None:
        if lease not in self._gained or lease in self._not_yet_free or lease in self._projected.orders:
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


def _most_for_one_more(lease: Lease) -> Amounts:
    """By GPU memory, a lease that is placed anew may have all its bundles on the smallest devices."""
    ask, amounts = lease.ask, dict(lease.pieces[-1].bundle)
    if GPU_MEMORY in dict(ask.request.bundles[-1]):
        each = -(-ask.amounts[GPU] // len(ask.request.bundles))
        amounts[GPU] = max(1, each * (len(lease.pieces) + 1) - amounts_of(lease.pieces)[GPU])
    return amounts


@contextmanager
def _without_devices_of(pieces: Placement, pool: Pool) -> Iterator[None]:
    before = {piece.node: free for piece in pieces if (free := pool.free_by_node.get(piece.node))}
    for name, free in before.items():
        pool.set(
            name, free.without_devices([n for piece in pieces if piece.node == name for n in piece.devices])
        )
    yield
    for name, free in before.items():
        pool.set(name, free)
