"""Finds and reserves the bundles that elastic leases grow by, for the length of one pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from trialyard.model.quantities import GPU, GPU_MEMORY, Amounts, total_of
from trialyard.model.request import Request
from trialyard.scheduler.free_resources import SEPARATE_GPU
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.placement import Placement, can_place, pieces_on, place
from trialyard.scheduler.pool import Pool
from trialyard.scheduler.preemption import Plan, PreemptionSearch, commit
from trialyard.scheduler.projection import ProjectedState
from trialyard.scheduler.rights import PreemptionRight, Victim
from trialyard.scheduler.state import Lease, amounts_of


class Enlarger:
    def __init__(self, ledger: Ledger, projected: ProjectedState) -> None:
        self._ledger, self._projected = ledger, projected
        self.gained: dict[Lease, Placement] = {}
        """What is reserved for each running lease."""
        self.not_yet_free: set[Lease] = set()
        """Those for which other leases have yet to leave some of that."""

    def size_of(self, lease: Lease) -> int:
        """With what is reserved for it."""
        return lease.size + len(self.gained.get(lease, ()))

    def depends_on_its_place(self, lease: Lease) -> bool:
        """Whether the room that suits it depends on where it is, and not on its request alone."""
        return lease.ask.request.colocate or SEPARATE_GPU in dict(self._larger(lease, 1).bundles[-1])

    def enlarge(self, lease: Lease, count: int) -> bool:
        """Adds bundles to a fresh lease. It is placed anew as a whole, to stay on the fewest nodes."""
        ledger, old = self._ledger, lease.pieces
        if not self._projected.allows(lease.job, _most_for_more(lease, count)):
            return False
        with ledger.taken_out(lease):
            self._projected.follow_ledger(old, 1)
            lease.pieces = place(ledger.pool, self._larger(lease, count)) or old
        self._projected.follow_ledger(lease.pieces, -1)
        return lease.pieces is not old

    def right(self, lease: Lease, count: int) -> PreemptionRight:
        job = lease.job
        return PreemptionRight(
            self._ledger.pending, job, _most_for_more(lease, count), self._projected.deferred(job.queue)
        )

    def spare_pieces(self, grown: Iterable[Lease], right: PreemptionRight) -> list[Victim]:
        """What the right lets its job take of these leases' spare pieces."""
        # Once shares are even it applies to nobody, which can be told without a look at each lease.
        if not any(right.preemptible_leases()):
            return []
        others = (x for x in grown if x not in self.gained and right.applies_to(x.job))
        return [victim for victim in right.victims(others, self._projected.taken) if not victim.whole]

    def upper_bound(self, lease: Lease, victims: list[Victim]) -> int:
        """The most bundles that the lease could add, going by one resource. It saves most searches."""
        pool, bundle = self._ledger.pool, lease.grows_by
        name = GPU if GPU in bundle else next(iter(bundle))
        units = sum(
            max(0, each.free.amount(name)) * len(each.nodes)
            for each in pool.groups(lease.ask.request.selector)
        )
        for node, soon in self._projected.free_by_node(later=False).items():
            units += max(0, soon.amount(name) - pool.free_by_node[node].amount(name))
        return (units + sum(amounts_of(each.pieces).get(name, 0) for each in victims)) // bundle[name]

    def find(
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
            return Plan(free, [], is_free=True)
        if not ((spare := victims()) or projected.future_differs_from_now):
            return None
        plan = PreemptionSearch(ledger, projected, right, locate).find(spare)
        return plan if plan and not plan.slow else None

    def reserve(self, lease: Lease, right: PreemptionRight, plan: Plan) -> None:
        if plan.is_free:
            self._projected.move(plan.placement, -1)
        else:
            commit(self._projected, lease.ask, right, plan)
            self.not_yet_free.add(lease)
        self._projected.charge(lease.job, right.amounts, 1)
        self.gained[lease] = self.gained.get(lease, ()) + plan.placement
        if plan.victims:
            lease.target_size = self.size_of(lease)

    def _pieces(self, lease: Lease) -> Placement:
        return lease.pieces + self.gained.get(lease, ())

    def _larger(self, lease: Lease, count: int) -> Request:
        """Replicas never grow into sharing a device, which would break a trial that works. Learners, which
        follow a main bundle and need not use NCCL, do if the cluster has too few devices for that size.
        """
        ask, pieces = lease.ask, self._pieces(lease)
        larger, first = ask.to_place.sized(len(pieces) + count), ask.request.first_rank
        if first and SEPARATE_GPU in dict(larger.bundles[-1]):
            devices = [(piece.node, piece.devices) for piece in pieces[first:]]
            if len(set(devices)) < len(devices) or not can_place(self._ledger.empty, larger):
                return ask.request.sized(len(pieces) + count)
        return larger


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
