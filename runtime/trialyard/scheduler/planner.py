"""One scheduling pass: serve the line in order, make room where there is a claim, then grow elastic leases.

Orders are worked out anew in every pass, and one that is no longer needed is withdrawn.
"""

import heapq
import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice

from trialyard.model.slots import Order
from trialyard.scheduler.claims import TENURE, Claim, Harm, Victim
from trialyard.scheduler.growth import Growth
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.line import Lane, lane_of
from trialyard.scheduler.outlook import Hold, Mark, Outlook
from trialyard.scheduler.pauses import Pauses
from trialyard.scheduler.placement import Placement, place
from trialyard.scheduler.preemption import RoomMaker, Way, commit
from trialyard.scheduler.quota import within_guarantee
from trialyard.scheduler.scout import Scout
from trialyard.scheduler.state import Ask, Lease, Queue

# Bounds on one pass. What they leave out is taken up as earlier promises are kept.
_PROMISES = 256
_SLOW_PROMISES_PER_ASK = 16
_SAMPLED_SLOW_PROMISES = 4
_STARVING_TRIES = 8
_NODES_TO_WAIT_ON = 32
_NEXT_BATCH = 0.05
_SECOND_LOOK = 0.25

_Source = Lane | tuple[Ask, bool]
_Turn = tuple[tuple[int, ...], tuple[float, ...]]
"""What counts before its queue's share, and what counts after it. The lowest goes first."""


@dataclass
class Memory:
    """What one pass leaves for the next. Losing it costs a little fairness and nothing else."""

    owed: Counter[tuple[Ask, bool]] = field(default_factory=Counter)
    """Leases for which others are giving way, by ask and by whether that is slow."""
    waits_on: dict[Ask, list[str]] = field(default_factory=dict)
    holds: dict[str, list[Hold]] = field(default_factory=dict)
    scout: Scout | None = None
    pauses: Pauses = field(default_factory=Pauses)
    marked: list[Lease] = field(default_factory=list)
    wake_at: float = math.inf


class Pass:
    def __init__(self, ledger: Ledger, last: Memory, fresh: set[Lease], now: float, crowd: int) -> None:
        self._ledger, self._last, self._fresh, self._now = ledger, last, fresh, now
        self._outlook = Outlook(ledger)
        self._scout = Scout(ledger, last.scout, now, crowd)
        self._next = Memory(scout=self._scout, pauses=last.pauses)
        self._owed_asks = {ask for ask, _ in last.owed}
        self._owed_beyond = {
            ask.job.queue: ask.job.priority
            for ask in sorted(self._owed_asks, key=lambda ask: ask.job.priority)
            if ask.unmet and ledger.line.rank(ask).beyond_guarantee
        }
        """By queue, the highest priority that is owed room which its guarantee does not cover."""
        self._promises = 0
        self._slow_promises: Counter[Ask] = Counter()
        self._starving_tries = 0
        self._recalled: set[Ask] = set()
        self._recalling: Claim | None = None

    def run(self) -> Memory:
        self._clear_draining_nodes()
        self._serve_line()
        growth = Growth(self._ledger, self._outlook, self._fresh, self._now)
        growth.run()
        self._outlook.close()
        self._give_orders()
        self._next.holds = self._outlook.holds
        self._wake_at(min(growth.wake_at, self._scout.wake_at))
        return self._next

    def _clear_draining_nodes(self) -> None:
        for node in self._ledger.draining:
            for lease in node.leases.values():
                if not lease.ending and not lease.job.spec.pinned:
                    adaptive = lease.job.spec.adaptive
                    self._outlook.mark(lease, Mark(Order.EVICT, True) if adaptive else Mark(Order.RETURN))

    def _serve_line(self) -> None:
        """A source is a lane, or an ask that is owed room. Turns move, so each is checked when drawn.

        Each queue has a heap of its own, or every grant, by moving its share, would unsettle all its lanes.
        """
        tie, line = count(), self._ledger.line
        heaps: dict[Queue, list[tuple[_Turn, int, _Source]]] = {}
        sources: list[_Source] = [*self._last.owed, *line.lanes]
        for source in sources:
            if found := self._turn(source):
                heapq.heappush(heaps.setdefault(found[1].job.queue, []), (found[0], next(tie), source))

        def first_turn(queue: Queue) -> tuple[object, ...]:
            standing, seniority = heaps[queue][0][0]
            return standing, line.queue_share(queue), seniority

        blocked: set[Lane] = set()
        while queues := [queue for queue, heap in heaps.items() if heap]:
            heap = heaps[min(queues, key=first_turn) if len(queues) > 1 else queues[0]]
            drawn, _, source = heapq.heappop(heap)
            if source in blocked or not (found := self._turn(source)):
                continue
            turn, ask = found
            if turn <= drawn:
                owed = not isinstance(source, Lane)
                if not self._serve(ask, owed):
                    if not owed:
                        blocked.add(lane_of(ask))
                    continue
                if not isinstance(source, Lane):
                    self._last.owed[source] -= 1
            heapq.heappush(heap, (turn, next(tie), source))

    def _turn(self, source: _Source) -> tuple[_Turn, Ask] | None:
        """Room that is about to be free goes to whom it was made for; slower room, only among equals."""
        if isinstance(source, Lane):
            ask, owed, slow = self._ledger.line.first(source), False, True
        else:
            ask, owed, slow = source[0] if self._last.owed[source] else None, True, source[1]
        if ask is None or not ask.unmet:
            return None
        job = ask.job
        # Or the queue's lesser work would be granted each slot that is recalled from it, over and over.
        spoken_for = not owed and job.priority <= self._owed_beyond.get(job.queue, -math.inf)
        beyond = spoken_for or not within_guarantee(job.queue, ask.amounts)
        return ((slow, beyond, -job.priority, not owed), (job.share, job.number, ask.shape)), ask

    def _serve(self, ask: Ask, owed: bool) -> bool:
        """Grants or promises one lease. Returns whether it is worth asking for another."""
        ledger, job = self._ledger, ask.job
        allowed = self._outlook.allows(job, ask.amounts)
        if allowed and (placement := place(ledger.pool, ask.request) or self._borrow(ask)):
            lease = ledger.grant(ask, placement, self._now)
            lease.owed = owed or ask.held == 1
            self._outlook.booked(placement, -1)
            self._fresh.add(lease)
            return True
        if self._promises >= _PROMISES or self._slow_promises[ask] >= _SLOW_PROMISES_PER_ASK:
            return False
        claim = Claim(ledger.line, job, ask.amounts, self._outlook.lingering(job.queue))
        return self._make_room(ask, claim, allowed) or self._stop_starving(ask, claim, allowed)

    def _borrow(self, ask: Ask) -> Placement | None:
        """Room that is kept for someone's long wait may go to work that they could evict."""
        if not ask.job.spec.adaptive or not self._outlook.holds:
            return None
        job, guaranteed = ask.job, not self._ledger.line.rank(ask).beyond_guarantee

        def could_evict(hold: Hold) -> bool:
            holder = hold.ask.job
            if holder.queue is job.queue:
                return holder.priority > job.priority
            return not guaranteed and (hold.guaranteed or holder.priority > job.priority)

        lent = {
            name: self._ledger.nodes[name].offered()
            for name, holds in self._outlook.holds.items()
            if all(hold.slow and could_evict(hold) for hold in holds)
        }
        with self._outlook.showing(lent):
            return place(self._ledger.pool, ask.request) if lent else None

    def _make_room(self, ask: Ask, claim: Claim, allowed: bool) -> bool:
        if not self._scout.thorough:
            way = self._find_in_samples(ask, claim, allowed)
            if way and way.harm == Harm.RECALL and len(way.victims) == 1:
                self._recalling = self._recalling or claim
        else:
            candidates = self._victims(claim, self._scout.everything(claim))
            way = self._find(ask, claim, allowed, candidates, slow=True)
            if way and way.harm == Harm.RECALL and len(way.victims) == 1 and ask not in self._recalled:
                self._recalled.add(ask)
                for victim in self._room_maker(ask, claim).stand_ins(candidates):
                    self._outlook.mark(victim.lease, Mark(Order.PAUSE))
        if way:
            self._promise(ask, claim, way)
        return way is not None

    def _find_in_samples(self, ask: Ask, claim: Claim, allowed: bool) -> Way | None:
        """Room that can be had now comes before room that waits for a trial to end."""
        scout, taken = self._scout, self._outlook.taken
        at_hand = scout.at_hand(ask, taken)

        def find(sample: list[Lease], slow: bool) -> Way | None:
            victims = self._victims(claim, list(dict.fromkeys(at_hand + sample)))
            way = self._find(ask, claim, allowed, [v for v in victims if slow or v.harm < Harm.RECALL], slow)
            return way if way and (slow or not way.slow) else None

        for slow in (False, True) if self._slow_promises.total() < _SAMPLED_SLOW_PROMISES else (False,):
            if way := find([], slow):
                return way
            if sample := scout.sample(ask, claim, slow, taken):
                if way := find(sample, slow):
                    return way
                scout.failed(ask, slow)
        return None

    def _find(
        self, ask: Ask, claim: Claim, allowed: bool, candidates: list[Victim], slow: bool
    ) -> Way | None:
        outlook = self._outlook
        if candidates or (outlook.frees_room_for(ask.request, slow) if allowed else outlook.differs):
            return self._room_maker(ask, claim).find(candidates)
        return None

    def _stop_starving(self, ask: Ask, claim: Claim, allowed: bool) -> bool:
        """The first blocked request that holds nothing keeps what frees up on the nodes that it waits for."""
        if ask.held or ask.promised or self._starving_tries >= _STARVING_TRIES:
            return False
        if not any(self._ledger.line.holders()):
            return False
        self._starving_tries += 1
        way = self._wait_on(self._last.waits_on.get(ask, []), ask, claim, allowed)
        way = way or self._wait_on(self._nodes_to_wait_on(ask), ask, claim, allowed)
        if way is None:
            return False
        self._starving_tries = _STARVING_TRIES
        pieces = (*way.placement, *(victim.pieces[0] for victim in way.victims))
        self._next.waits_on[ask] = list(dict.fromkeys(piece.node for piece in pieces))
        self._promise(ask, claim, way)
        return way.harm != Harm.WAIT

    def _wait_on(self, nodes: list[str], ask: Ask, claim: Claim, allowed: bool) -> Way | None:
        living = (self._ledger.nodes[name] for name in nodes if name in self._ledger.pool.rooms)
        leases = list({lease: None for node in living for lease in node.leases.values()})
        for lease in leases:
            self._wake_at(lease.granted_at + TENURE)
        # Idle nodes are not kept for a request that is waiting for its quota.
        candidates = [v for v in self._victims(claim, leases, self._now) if allowed or v.harm != Harm.WAIT]
        return self._room_maker(ask, claim).find(candidates) if candidates else None

    def _nodes_to_wait_on(self, ask: Ask) -> list[str]:
        """A bounded sample of the nodes that could hold a part of it, those that changed last first."""
        empty, bundles = self._ledger.empty.rooms, set(ask.request.bundles)
        names = (name for kind in self._ledger.pool.kinds(ask.request.selector) for name in kind.nodes)
        able = (name for name in names if not all(empty[name].short(bundle) for bundle in bundles))
        return list(islice(able, _NODES_TO_WAIT_ON + len(ask.request.bundles)))

    def _victims(self, claim: Claim, leases: list[Lease], starving_at: float | None = None) -> list[Victim]:
        older = [lease for lease in leases if lease not in self._fresh]
        if len(older) < len(leases):
            # A lease is not asked back in the tick that grants it, and its driver may never report.
            self._wake_at(self._now + _SECOND_LOOK)
        return claim.victims(older, self._outlook.taken, starving_at)

    def _room_maker(self, ask: Ask, claim: Claim) -> RoomMaker:
        return RoomMaker(self._ledger, self._outlook, claim, partial(place, self._ledger.pool, ask.request))

    def _promise(self, ask: Ask, claim: Claim, way: Way) -> None:
        commit(self._outlook, ask, claim, way)
        if way.harm == Harm.WAIT:
            return
        self._outlook.promise(ask)
        self._scout.found(ask, (victim.lease for victim in way.victims))
        self._promises += 1
        self._slow_promises[ask] += way.slow
        if way.victims or ask in self._owed_asks:
            self._owed_asks.add(ask)
            self._next.owed[ask, way.slow] += 1

    def _give_orders(self) -> None:
        marks, pauses = self._outlook.marks, self._next.pauses
        changed = pauses.advance(self._ledger, self._recalling)
        if pauses.behind:
            self._wake_at(self._now + _NEXT_BATCH)
        for lease in dict.fromkeys((*self._last.marked, *marks, *changed)):
            if lease.ending:
                continue
            order, timed, keep = marks.get(lease) or Mark(
                Order.PAUSE if lease in pauses.leases else Order.KEEP
            )
            deadline = lease.deadline if timed else None
            if timed and deadline is None:
                deadline = self._now + lease.job.spec.options.grace_period
            if (order, deadline, keep) != (lease.order, lease.deadline, lease.keep):
                lease.order, lease.deadline, lease.keep = order, deadline, keep
                self._ledger.decisions.leases[lease] = None
        self._next.marked = list(marks)

    def _wake_at(self, time: float) -> None:
        if time > self._now:
            self._next.wake_at = min(self._next.wake_at, time)
