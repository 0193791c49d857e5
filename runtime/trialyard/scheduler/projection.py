"""Free resources and queue shares as they will be once this pass's preemptions have finished."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from trialyard.model.quantities import Amounts
from trialyard.model.request import Request
from trialyard.model.slots import Order
from trialyard.scheduler.free_resources import FreeResources, Piece
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.quota import add_use, excess, plus
from trialyard.scheduler.state import Ask, Job, Lease, Queue, Use


class PlannedOrder(NamedTuple):
    order: Order
    timed: bool = False
    """The lease is killed if it is not handed back within its job's grace period."""
    keep: tuple[int, ...] = ()
    is_warned: bool = False
    preempted_by: str = ""


class Reservation(NamedTuple):
    """Resources on a node that are kept for a waiting ask. Not to be confused with `ty.reserve`, whose jobs
    the scheduler calls pinned.
    """

    ask: Ask
    guaranteed: bool
    slow: bool
    """The ask waits for trials to end by themselves."""


class ProjectedState:
    """The cluster at two times in the future, for the length of one pass.

    "Soon" is once the leases that are ending or being evicted are gone. "Later" is once recalled slots have
    finished their trials too. That may take days, so a plan for soon never relies on what they will leave.

    Until `close`, the pool offers only what is free both now and soon, so that no grant delays a nomination.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._soon: dict[str, FreeResources] = {}
        self._later: dict[str, FreeResources] = {}
        self._deferred: dict[Queue, Use] = {}
        """What each queue will still use soon, but no longer later."""
        self._charges: list[tuple[Job, Amounts, int]] = []
        self._nominated: list[Ask] = []
        self.later_differs_from_soon = False
        """It may, once some plan has recalled a slot whose trial is still running."""
        self.reservations: dict[str, list[Reservation]] = {}
        self.taken: dict[Lease, set[int]] = {}
        """By lease, the indexes of the pieces that this pass's plans have taken."""
        self.orders: dict[Lease, PlannedOrder] = {}
        self._counted_ending = False

    @property
    def future_differs_from_now(self) -> bool:
        return bool(self._later or self._ledger.ending)

    def will_free_enough_for(self, request: Request, later: bool) -> bool:
        """Whether some bundle of the request would fit on a node whose future differs from its present."""
        self._count_ending_leases()
        futures = (*self._soon.values(), *self._later.values()) if later else self._soon.values()
        return any(not free.short(bundle) for bundle in set(request.bundles) for free in futures)

    def soon_without(self, leases: Iterable[Lease]) -> list[FreeResources]:
        """What would be free soon if these leases left too, on each node where that may be more than now."""
        free_by_node = dict(self.free_by_node(later=False))
        for name, bundle, devices in (piece for lease in leases for piece in lease.pieces):
            free = free_by_node.get(name) or self._ledger.nodes[name].offered()
            free_by_node[name] = free.give(bundle, devices)
        return list(free_by_node.values())

    def lendable(self, queue: Queue, priority: int, guaranteed: bool) -> dict[str, FreeResources]:
        """By node, what is free but reserved for slow nominations, and may be lent to such adaptive work.

        That delays nobody, provided that each job that it is reserved for could evict this work again.
        """

        def could_evict(reservation: Reservation) -> bool:
            holder = reservation.ask.job
            if holder.queue is queue:
                return holder.priority > priority
            return not guaranteed and (reservation.guaranteed or holder.priority > priority)

        return {
            name: self._ledger.nodes[name].offered()
            for name, reservations in self.reservations.items()
            if all(reservation.slow and could_evict(reservation) for reservation in reservations)
        }

    def uses(self, later: bool) -> dict[Queue, Use]:
        """A copy of what every queue will use."""
        uses = {}
        for queue in self._ledger.queues.values():
            more = Use() if later else self._deferred.get(queue, Use())
            now = queue.charged
            # Only a limit for each user needs their parts, and there may be many.
            users = {**now.by_user, **more.by_user} if queue.config.user_limit else ()
            uses[queue] = Use(
                plus(now.total, more.total),
                plus(now.non_adaptive, more.non_adaptive),
                {user: plus(now.of(user), more.of(user)) for user in users},
            )
        return uses

    def allows(self, job: Job, amounts: Amounts) -> bool:
        """Whether the quotas would hold now, soon and later, if the job were granted these amounts."""
        if not self._ledger.has_quotas:
            return True
        ledger, queue, adaptive = self._ledger, job.queue, job.spec.adaptive
        if ledger.excess(queue, job.user, adaptive, amounts):
            return False
        return not (
            self.later_differs_from_soon
            and excess(queue, job.user, adaptive, amounts, self.uses(False), ledger.pending.capacity)
        )

    def move(self, pieces: Iterable[Piece], sign: int) -> None:
        """Frees (1) or takes (-1) the pieces' resources, both soon and later."""
        self._count_ending_leases()
        for name, bundle, devices in pieces:
            if self._track(name):
                for free_by_node in (self._soon, self._later):
                    free_by_node[name] = free_by_node[name].moved(bundle, devices, sign)
                self._offer(name)

    def follow_ledger(self, pieces: Iterable[Piece], sign: int) -> None:
        """Repeats in the projection a change that was just made to the ledger."""
        if self._counted_ending:
            self.move([piece for piece in pieces if piece.node in self._later], sign)

    def exchange_later(self, leaving: Sequence[Piece], placement: Sequence[Piece], sure: bool) -> None:
        """Records a slow plan: later, `placement` takes the place of `leaving`.

        What it needs beyond `leaving` is reserved from now on. What it leaves over counts as free later only
        if the plan is `sure`, that is, if all its victims are really being asked back.
        """
        self._count_ending_leases()
        names = [name for name in dict.fromkeys(p.node for p in (*leaving, *placement)) if self._track(name)]
        before = {name: (self._soon[name], self._later[name]) for name in names}
        self.move(leaving, 1)
        self.move(placement, -1)
        for name, (soon, later) in before.items():
            if not sure:
                self._later[name] = later.meet(self._later[name])
            self._soon[name] = soon.meet(self._later[name])
            self._offer(name)
        self.later_differs_from_soon |= sure

    def deferred(self, queue: Queue) -> Amounts | None:
        return use.total if (use := self._deferred.get(queue)) else None

    def defer(self, job: Job, amounts: Amounts, sign: int) -> None:
        """Notes that the job's queue gives up (1) or gains (-1) these amounts only later."""
        use = self._deferred.setdefault(job.queue, Use())
        add_use(use, job, amounts, sign)
        use.total, use.non_adaptive, use.by_user[job.user] = (
            {k: v for k, v in each.items() if v > 0}
            for each in (use.total, use.non_adaptive, use.of(job.user))
        )

    def charge(self, job: Job, amounts: Amounts, sign: int) -> None:
        self._charges.append((job, amounts, sign))
        self._ledger.pending.charge(job, amounts, sign)

    def nominate(self, ask: Ask, amounts: Amounts) -> None:
        ask.nominated += 1
        self._nominated.append(ask)
        self.charge(ask.job, amounts, 1)

    def plan_order(self, lease: Lease, planned: PlannedOrder) -> None:
        """Of several orders for one lease, the strongest stands."""
        if lease not in self.orders or planned[:2] >= self.orders[lease][:2]:
            self.orders[lease] = planned

    def free_by_node(self, later: bool) -> dict[str, FreeResources]:
        """What will be free, on the nodes whose future differs from their present."""
        self._count_ending_leases()
        return self._later if later else self._soon

    @contextmanager
    def pool_showing(self, free_by_node: dict[str, FreeResources]) -> Iterator[set[str]]:
        """Makes the pool offer these resources for the length of the block.

        Yields the set of nodes that are reset afterwards. The caller adds any others that it changes.
        """
        altered = set(free_by_node)
        for name, free in free_by_node.items():
            self._ledger.pool.set(name, free)
        yield altered
        for name in sorted(altered):
            self._offer(name)

    def close(self) -> None:
        """Undoes all that the projection did to the ledger's shares and pool."""
        for ask in self._nominated:
            ask.nominated = 0
        for job, amounts, sign in reversed(self._charges):
            self._ledger.pending.charge(job, amounts, -sign)
        for name in self._later:
            self._ledger.offer(self._ledger.nodes[name])

    def _count_ending_leases(self) -> None:
        """Counts the resources of ending leases as free, soon and later.

        This is put off until first needed, because a pass in which everything fits never needs it.
        """
        if self._counted_ending:
            return
        self._counted_ending = True
        for lease in self._ledger.ending:
            for index, (name, bundle, devices) in enumerate(lease.pieces):
                if index not in lease.keep and name not in lease.lost and self._track(name):
                    self._soon[name] = self._later[name] = self._soon[name].give(bundle, devices)

    def _track(self, name: str) -> bool:
        """Starts to project the node, if need be. Returns False for a node that takes no work."""
        node = self._ledger.nodes[name]
        if name not in self._later and node.takes_work:
            self._soon[name] = self._later[name] = node.offered()
        return name in self._later

    def _offer(self, name: str) -> None:
        now = self._ledger.nodes[name].offered()
        self._ledger.pool.set(name, now.meet(self._soon[name]) if name in self._soon else now)
