"""The last step of a pass: elastic leases grow into what no waiting request could use.

Those of a job that names a `progress_metric` do so as far as they gain, and give back what they cannot use.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trialyard.model.quantities import GPU, GPU_MEMORY, Amounts, total_of
from trialyard.model.request import Request
from trialyard.model.slots import Order, SlotActivity
from trialyard.scheduler.free_resources import SEPARATE_GPU
from trialyard.scheduler.gain import Equals, Step, equals_of
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.pending import Rank
from trialyard.scheduler.placement import Placement, pieces_on, place
from trialyard.scheduler.pool import Pool
from trialyard.scheduler.preemption import Plan, PreemptionSearch, commit
from trialyard.scheduler.projection import PlannedOrder, ProjectedState
from trialyard.scheduler.rights import PreemptionRight, Victim
from trialyard.scheduler.speedup import curve_of, size_to_keep
from trialyard.scheduler.state import Ask, Lease, amounts_of

COOLDOWN_SECONDS = 5.0
"""Seconds from a grant until its lease may be restarted to grow."""
STABLE_SECONDS = 2.0
"""Seconds that resources must stay free before a running trial is restarted to use them."""


class _FreePlan(Plan):
    """Its placement is free already."""


class Growth:
    """Hands out one bundle at a time, in the pending queue's order, so that elastic jobs get fair shares.

    Of equals that are sized by gain, only the one that gains most is in line. It may take several bundles in
    its turn, since a single one is seldom worth a restart.
    """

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
        self._equals = equals_of(ledger, projected, fresh)
        self.wake_at = math.inf

    def run(self) -> None:
        leases = list(self._ledger.elastic)
        heap = [self._entry(lease) for lease in self._first_in_line(leases)]
        heapq.heapify(heap)
        while heap:
            drawn = heapq.heappop(heap)
            lease = drawn[-1]
            if lease.ask in self._stuck and lease not in self._fresh:
                continue
            # The entry may be out of date, since its queue's share rises when another lease there grows.
            if (entry := self._entry(lease)) > drawn:
                heapq.heappush(heap, entry)
            elif equals := self._equals.get(lease):
                self._grow_by_gain(equals.take_best(), equals)
                if following := equals.best():
                    heapq.heappush(heap, self._entry(following.lease))
            elif self._grow_by_one(lease):
                heapq.heappush(heap, self._entry(lease))
        for lease in leases:
            self._restart_if_due(lease)
        for lease in self._equals:
            if lease not in self._gained and lease not in self._fresh:
                self._give_back(lease)

    def _first_in_line(self, leases: list[Lease]) -> Iterator[Lease]:
        for lease in leases:
            if len(lease.pieces) == lease.ask.request.largest or not self._may_resize(lease):
                continue
            if equals := self._equals.get(lease):
                equals.enter(lease, lease.size)
            else:
                yield lease
        yield from (step.lease for each in dict.fromkeys(self._equals.values()) if (step := each.best()))

    def _grow_by_one(self, lease: Lease) -> bool:
        if len(self._pieces(lease)) == lease.ask.request.largest or lease in self._projected.taken:
            return False
        if lease in self._fresh:
            return self._enlarge(lease, 1)
        right = self._right(lease, 1)
        if plan := self._find(lease, 1, right, lambda: self._spare_pieces(self._grown, right)):
            self._reserve(lease, right, plan)
        elif not (lease.ask.request.colocate or SEPARATE_GPU in dict(self._larger(lease, 1).bundles[-1])):
            self._stuck.add(lease.ask)
        return plan is not None

    def _grow_by_gain(self, step: Step, equals: Equals) -> None:
        """Between equals, gain decides who gives way. Against other jobs, the usual rights do."""
        lease, count = step.lease, step.added
        if lease in self._projected.taken:
            return
        if lease in self._fresh:
            if self._enlarge(lease, count):
                return equals.enter(lease, step.size)
            return equals.note_no_room(step, min(count - 1, self._most_room(lease, [])))
        right = self._right(lease, count)
        victims = right.gain_victims(equals.pieces_worth_less(step))
        if not equals.is_outdone(step):
            others = [x for x in self._grown if self._equals.get(x) is not equals]
            victims = self._spare_pieces(others, right) + victims
        room = self._most_room(lease, victims)
        plan = self._find(lease, count, right, lambda: victims) if room >= count else None
        if plan and equals.is_worth(step, plan.victims):
            self._reserve(lease, right, plan)
            equals.enter(lease, step.size)
        else:
            equals.note_no_room(step, min(count - 1, room))

    def _entry(self, lease: Lease) -> tuple[Rank, int, bool, int, Lease]:
        """Of equals, a fresh lease goes first. Otherwise a trial that has restarted in order to grow would
        lose the room to an older one, which would then restart in its turn, without end.
        """
        rank = self._ledger.pending.rank(lease.ask, dict(lease.pieces[-1].bundle))
        return rank, len(self._pieces(lease)), lease not in self._fresh, lease.id, lease

    def _pieces(self, lease: Lease) -> Placement:
        return lease.pieces + self._gained.get(lease, ())

    def _larger(self, lease: Lease, count: int) -> Request:
        """Replicas never grow into sharing a device, which would break a trial that works. Learners, which
        follow a main bundle and need not use NCCL, do if the cluster has too few devices for that size.
        """
        ask, pieces = lease.ask, self._pieces(lease)
        larger, first = ask.to_place.sized(len(pieces) + count), ask.request.first_rank
        if first and SEPARATE_GPU in dict(larger.bundles[-1]):
            devices = [(piece.node, piece.devices) for piece in pieces[first:]]
            if len(set(devices)) < len(devices) or not place(self._ledger.empty, larger):
                return ask.request.sized(len(pieces) + count)
        return larger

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

    def _enlarge(self, lease: Lease, count: int) -> bool:
        """Adds bundles to a fresh lease. It is placed anew as a whole, to stay on the fewest nodes."""
        ledger, old = self._ledger, lease.pieces
        if not self._projected.allows(lease.job, _most_for_more(lease, count)):
            return False
        with ledger.taken_out(lease):
            self._projected.follow_ledger(old, 1)
            lease.pieces = place(ledger.pool, self._larger(lease, count)) or old
        self._projected.follow_ledger(lease.pieces, -1)
        return lease.pieces is not old

    def _right(self, lease: Lease, count: int) -> PreemptionRight:
        job = lease.job
        return PreemptionRight(
            self._ledger.pending, job, _most_for_more(lease, count), self._projected.deferred(job.queue)
        )

    def _spare_pieces(self, grown: list[Lease], right: PreemptionRight) -> list[Victim]:
        others = (x for x in grown if x not in self._gained and x.job is not right.job)
        return [victim for victim in right.victims(others, self._projected.taken) if not victim.whole]

    def _most_room(self, lease: Lease, victims: list[Victim]) -> int:
        """A bound on the bundles that the lease could add, by one resource. It saves most searches."""
        pool, bundle = self._ledger.pool, dict(lease.pieces[-1].bundle)
        name = GPU if GPU in bundle else next(iter(bundle))
        units = sum(
            max(0, each.free.amount(name)) * len(each.nodes)
            for each in pool.groups(lease.ask.request.selector)
        )
        for node, soon in self._projected.free_by_node(later=False).items():
            units += max(0, soon.amount(name) - pool.free_by_node[node].amount(name))
        return (units + sum(amounts_of(each.pieces).get(name, 0) for each in victims)) // bundle[name]

    def _find(
        self, lease: Lease, count: int, right: PreemptionRight, victims: Callable[[], list[Victim]]
    ) -> Plan | None:
        """More bundles for a running lease, from what is free or by shrinking other trials."""
        ledger, projected, request = self._ledger, self._projected, self._larger(lease, count)
        added = Request(request.bundles[-count:], selector=request.selector)
        gang = self._pieces(lease)[request.first_rank :] if SEPARATE_GPU in dict(request.bundles[-1]) else ()

        def locate() -> Placement | None:
            with _without_devices_of(gang, ledger.pool):
                if request.colocate:
                    return pieces_on(ledger.pool.free_by_node, added.bundles, [lease.pieces[-1].node] * count)
                return place(ledger.pool, added)

        if projected.allows(lease.job, right.amounts) and (free := locate()):
            return _FreePlan(free, [])
        if not ((spare := victims()) or projected.differs):
            return None
        plan = PreemptionSearch(ledger, projected, right, locate).find(spare)
        return plan if plan and not plan.slow else None

    def _reserve(self, lease: Lease, right: PreemptionRight, plan: Plan) -> None:
        if isinstance(plan, _FreePlan):
            self._projected.move(plan.placement, -1)
        else:
            commit(self._projected, lease.ask, right, plan)
            self._not_yet_free.add(lease)
        self._projected.charge(lease.job, right.amounts, 1)
        self._gained[lease] = self._gained.get(lease, ()) + plan.placement

    def _give_back(self, lease: Lease) -> None:
        """Also rounds off a shrink for another trial, since that restarts the lease anyway."""
        first, planned = lease.ask.request.first_rank, self._projected.orders.get(lease)
        if planned and planned.keep:
            size = curve_of(lease).best_up_to(len(planned.keep) - first)
        elif (
            (size := size_to_keep(lease)) < lease.size
            and lease not in self._projected.taken
            and self._may_resize(lease)
        ):
            planned = PlannedOrder(
                Order.EVICT, False, tuple(range(len(lease.pieces))), preempted_by="a smaller size"
            )
        else:
            return
        self._projected.plan_order(lease, planned._replace(keep=planned.keep[: first + size]))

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


def _most_for_more(lease: Lease, count: int) -> Amounts:
    """By GPU memory, a lease that is placed anew may have all its bundles on the smallest devices."""
    ask, amounts = lease.ask, total_of([lease.pieces[-1].bundle] * count)
    if GPU_MEMORY in dict(ask.request.bundles[-1]):
        each = -(-ask.amounts[GPU] // len(ask.request.bundles))
        amounts[GPU] = max(1, each * (len(lease.pieces) + count) - amounts_of(lease.pieces)[GPU])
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
