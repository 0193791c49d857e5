"""Growing elastic leases into the room that no waiting request could use."""

import heapq
import math

from trialyard.model.request import Request
from trialyard.model.slots import Order, SlotState
from trialyard.scheduler.claims import Claim
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.line import Rank
from trialyard.scheduler.outlook import Mark, Outlook
from trialyard.scheduler.placement import Placement, pieces_on, place
from trialyard.scheduler.preemption import RoomMaker, commit
from trialyard.scheduler.state import Ask, Lease, amounts_of

COOLDOWN = 5.0
"""Seconds from a grant until its lease may be restarted to grow."""
PATIENCE = 2.0
"""Seconds that room must stay free before a running trial is restarted for it."""


class Growth:
    """Hands out one bundle at a time, the best claim first, so that elastic jobs end up with fair shares."""

    def __init__(self, ledger: Ledger, outlook: Outlook, fresh: set[Lease], now: float) -> None:
        self._ledger, self._outlook, self._now = ledger, outlook, now
        self._fresh = fresh
        """Granted in this tick, so they grow at no cost."""
        self._gained: dict[Lease, int] = {}
        self._not_yet_free: set[Lease] = set()
        self._stuck: set[Ask] = set()
        """No room was found for one of its leases, so there is none for the others."""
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
            # Its queue's share moves with what others gain.
            if (entry := self._entry(lease)) > drawn:
                heapq.heappush(heap, entry)
                continue
            size = len(lease.pieces) + self._gained.get(lease, 0)
            step = self._enlarge if lease in self._fresh else self._find_room
            if size < lease.ask.request.largest and lease not in self._outlook.taken and step(lease):
                heapq.heappush(heap, self._entry(lease))
        for lease in leases:
            self._restart_if_due(lease)

    def _entry(self, lease: Lease) -> tuple[Rank, int, int, Lease]:
        rank = self._ledger.line.rank(lease.ask, dict(lease.pieces[-1].bundle))
        return rank, len(lease.pieces) + self._gained.get(lease, 0), lease.id, lease

    def _may_grow(self, lease: Lease) -> bool:
        if lease in self._outlook.marks or len(lease.pieces) == lease.ask.request.largest:
            return False
        return lease in self._fresh or (
            lease.slot == SlotState.RUNNING and self._is_due(lease.granted_at + COOLDOWN)
        )

    def _is_due(self, time: float) -> bool:
        if time > self._now:
            self.wake_at = min(self.wake_at, time)
        return time <= self._now

    def _enlarge(self, lease: Lease) -> bool:
        """Places it anew as a whole, so that it still sits on the fewest nodes."""
        ledger, old = self._ledger, lease.pieces
        if not self._outlook.allows(lease.job, dict(old[-1].bundle)):
            return False
        with ledger.lifted(lease):
            self._outlook.booked(old, 1)
            lease.pieces = place(ledger.pool, lease.ask.request.sized(len(old) + 1)) or old
        self._outlook.booked(lease.pieces, -1)
        return lease.pieces is not old

    def _find_room(self, lease: Lease) -> bool:
        """Keeps room for one more bundle: free room, or a spare piece of a job with a lesser claim."""
        ledger, outlook, request = self._ledger, self._outlook, lease.ask.request
        last = lease.pieces[-1]
        one_more = Request((last.bundle,), selector=request.selector)

        def locate() -> Placement | None:
            if request.colocate:
                return pieces_on(ledger.pool.rooms, one_more.bundles, [last.node])
            return place(ledger.pool, one_more)

        claim = Claim(ledger.line, lease.job, amounts_of((last,)), outlook.lingering(lease.job.queue))
        if outlook.allows(lease.job, claim.amounts) and (free := locate()):
            outlook.move(free, -1)
        else:
            others = (x for x in self._grown if x not in self._gained and x.job is not lease.job)
            spare = [victim for victim in claim.victims(others, outlook.taken) if not victim.whole]
            way = RoomMaker(ledger, outlook, claim, locate).find(spare) if spare or outlook.differs else None
            if way is None or way.slow:
                if not request.colocate:
                    self._stuck.add(lease.ask)
                return False
            commit(outlook, lease.ask, claim, way)
            self._not_yet_free.add(lease)
        outlook.charge(lease.job, claim.amounts, 1)
        self._gained[lease] = self._gained.get(lease, 0) + 1
        return True

    def _restart_if_due(self, lease: Lease) -> None:
        if lease not in self._gained or lease in self._not_yet_free or lease in self._outlook.marks:
            lease.growable_since = None
            return
        if lease.growable_since is None:
            lease.growable_since = self._now
        if self._is_due(lease.growable_since + PATIENCE):
            # Untimed: growing is never worth losing work for.
            self._outlook.mark(lease, Mark(Order.EVICT, False, tuple(range(len(lease.pieces)))))
