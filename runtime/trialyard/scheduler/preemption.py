"""Planning a preemption: victims are removed until the request fits, then put back if not needed."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from trialyard.model.quantities import add_into
from trialyard.model.slots import Order
from trialyard.scheduler.free_resources import Piece
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.placement import Placement
from trialyard.scheduler.projection import PlannedOrder, ProjectedState, Reservation
from trialyard.scheduler.quota import add_use, excess
from trialyard.scheduler.rights import Basis, Cost, Holdings, PreemptionRight, Victim, holdings_of
from trialyard.scheduler.state import Ask, Job, Queue, Use, amounts_of

_OTHER_ORDERS = 8


class Plan(NamedTuple):
    """A placement, proven to exist once the victims are gone."""

    placement: Placement
    victims: list[Victim]
    later: bool = False
    """It relies on resources that come free only when slots recalled for other jobs finish their trials."""
    is_free: bool = False
    """The placement is free already. Otherwise even a plan without victims waits for some lease to go."""

    @property
    def slow(self) -> bool:
        """Whether it waits for some trial to end by itself."""
        return self.later or self.cost >= Cost.RECALL

    @property
    def cost(self) -> Cost:
        return max((victim.cost for victim in self.victims), default=Cost.LEAVING)


class PreemptionSearch:
    """Searches the projected state for a plan within one right. `locate` places the request in the pool."""

    def __init__(
        self,
        ledger: Ledger,
        projected: ProjectedState,
        right: PreemptionRight,
        locate: Callable[[], Placement | None],
    ) -> None:
        self._ledger, self._projected, self._right, self._locate = ledger, projected, right, locate
        self._uses: dict[Queue, Use] = {}
        self._job_uses: dict[Job, dict[str, int]] = {}
        self._user_uses: dict[tuple[Queue, str], dict[str, int]] = {}
        self._queue_uses: dict[Queue, dict[str, int]] = {}
        self._altered: set[str] = set()
        self._passed_over = False

    def find(self, candidates: list[Victim]) -> Plan | None:
        if not self._projected.later_differs_from_soon:
            return self._search(candidates, later=False)
        if plan := self._search([victim for victim in candidates if victim.cost < Cost.RECALL], later=False):
            return plan
        plan = self._search(candidates, later=True)
        return plan._replace(later=True) if plan else None

    def _search(self, candidates: list[Victim], later: bool) -> Plan | None:
        with self._pool_showing(later):
            plan = self._try(candidates)
            if plan is None and self._passed_over:
                # Victims on useless nodes may have used up all that their job can be asked for, so try again
                # with the victims of one node at a time first.
                plan = next(filter(None, map(self._try, _node_by_node(candidates))), None)
            return plan

    def alternatives(self, candidates: list[Victim]) -> list[Victim]:
        """The running slots of which any one alone would be enough, so the first to finish can be taken."""
        enough = []
        with self._pool_showing(later=True):
            for victim in candidates:
                if victim.cost == Cost.RECALL and self._allowed(victim):
                    self._move(victim, 1)
                    enough += [victim] if self._fit() else []
                    self._move(victim, -1)
        return enough

    @contextmanager
    def _pool_showing(self, later: bool) -> Iterator[None]:
        self._uses = self._projected.uses(later)
        with self._projected.pool_showing(self._projected.free_by_node(later)) as self._altered:
            yield

    def _try(self, candidates: list[Victim]) -> Plan | None:
        removed: list[Victim] = []
        placement = self._fit()
        for victim in candidates:
            if placement:
                break
            if self._allowed(victim):
                self._move(victim, 1)
                removed.append(victim)
                placement = self._fit()
            else:
                self._passed_over = True
        if placement:
            placement, removed = self._put_back(placement, removed)
        for victim in removed:
            self._move(victim, -1)
        return Plan(placement, removed) if placement else None

    def _put_back(self, placement: Placement, removed: list[Victim]) -> tuple[Placement, list[Victim]]:
        needed: list[Victim] = []
        for victim in reversed(removed):
            if not any(other.lease is victim.lease and other.whole for other in needed):
                self._move(victim, -1)
                if still := self._fit():
                    placement = still
                    continue
                self._move(victim, 1)
            needed.append(victim)
        return placement, needed

    def _allowed(self, victim: Victim) -> bool:
        """Whether the victim may still be taken, counting what the plan already takes from its job."""
        holder, amounts = victim.lease.job, amounts_of(victim.pieces)
        held = Holdings(*self._left_to(holder))
        if victim.basis in (Basis.IDLE_GPUS, Basis.GAIN):
            return True
        if victim.basis == Basis.STARVING:
            return not self._right.protected(holder.queue, amounts, held.queue)
        return self._right.basis(holder, amounts, held) >= victim.basis

    def _left_to(self, holder: Job) -> tuple[dict[str, int], dict[str, int], dict[str, int]]:
        """As `Holdings`, less what the plan takes so far. `_move` changes them in place."""
        queue, user = holder.queue, (holder.queue, holder.user)
        if holder not in self._job_uses:
            now = holdings_of(holder)
            self._job_uses[holder] = dict(now.job)
            self._user_uses.setdefault(user, dict(now.user))
            self._queue_uses.setdefault(queue, dict(now.queue))
        return self._job_uses[holder], self._user_uses[user], self._queue_uses[queue]

    def _fit(self) -> Placement | None:
        job, capacity = self._right.job, self._ledger.pending.capacity
        if excess(job.queue, job.user, job.spec.adaptive, self._right.amounts, self._uses, capacity):
            return None
        return self._locate()

    def _move(self, victim: Victim, sign: int) -> None:
        pool, holder, amounts = self._ledger.pool, victim.lease.job, amounts_of(victim.pieces)
        for name, bundle, devices in victim.pieces:
            if free := pool.free_by_node.get(name):
                pool.set(name, free.moved(bundle, devices, sign))
                self._altered.add(name)
        for held in self._left_to(holder):
            add_into(held, amounts, -sign)
        add_use(self._uses[holder.queue], holder, amounts, -sign)


def _node_by_node(candidates: list[Victim]) -> Iterator[list[Victim]]:
    by_node = defaultdict(list)
    for victim in candidates:
        by_node[victim.pieces[0].node].append(victim)
    groups = sorted(by_node.values(), key=len, reverse=True)
    for start in range(min(len(groups), _OTHER_ORDERS)):
        yield [victim for group in groups[start:] + groups[:start] for victim in group]


def commit(projected: ProjectedState, ask: Ask, right: PreemptionRight, plan: Plan) -> None:
    """Reserves the plan's placement for the ask, and plans the orders for its victims."""
    for name in dict.fromkeys(piece.node for piece in plan.placement):
        projected.reservations.setdefault(name, []).append(Reservation(ask, right.guaranteed, plan.slow))
    leaving = [(victim.lease.job, _take(projected, victim)) for victim in plan.victims]
    pieces = [piece for _, each in leaving for piece in each]
    if plan.cost == Cost.WAIT:
        # The plan depends on a lease that may run for days, so it only reserves: nobody gets an order.
        projected.exchange_later(pieces, plan.placement, sure=False)
        return
    for holder, given in leaving:
        projected.charge(holder, amounts_of(given), -1)
    if plan.slow:
        projected.exchange_later(pieces, plan.placement, sure=True)
        for holder, given in leaving:
            projected.defer(holder, amounts_of(given), 1)
        projected.defer(right.job, right.amounts, -1)
    else:
        projected.move(pieces, 1)
        projected.move(plan.placement, -1)
    whole = {victim.lease for victim in plan.victims if victim.whole}
    for victim in plan.victims:
        planned = _order_for(victim, projected)
        # If the plan also waits for some trial to end, evicting now would only leave resources idle.
        premature = plan.slow and planned.timed and victim.cost != Cost.LEAVING
        if not premature and (victim.whole or victim.lease not in whole):
            preempted_by = planned.preempted_by or (ask.job.title if planned.timed or planned.keep else "")
            projected.plan_order(victim.lease, planned._replace(preempted_by=preempted_by))


def _take(projected: ProjectedState, victim: Victim) -> tuple[Piece, ...]:
    """Records the victim's pieces as taken, and returns those that no earlier plan had taken."""
    lease = victim.lease
    taken = projected.taken.setdefault(lease, set())
    indexes = [i for i in (range(len(lease.pieces)) if victim.whole else victim.indexes) if i not in taken]
    taken.update(indexes)
    return tuple(lease.pieces[index] for index in indexes)


def _order_for(victim: Victim, projected: ProjectedState) -> PlannedOrder:
    lease = victim.lease
    if not victim.whole:
        kept = tuple(index for index in range(len(lease.pieces)) if index not in projected.taken[lease])
        # Another trial's gain is never worth losing work for, so it sets no deadline. If an earlier order has
        # set one, that stands, and so does the name of the job that the lease may be killed for.
        if victim.basis == Basis.GAIN and (earlier := projected.orders.get(lease)) and earlier.timed:
            return earlier._replace(keep=kept)
        return PlannedOrder(Order.EVICT, victim.basis != Basis.GAIN, kept)
    if victim.basis == Basis.IDLE_GPUS:
        return PlannedOrder(Order.EVICT if lease.job.spec.adaptive else Order.RETURN, True, is_warned=True)
    if victim.basis == Basis.PRECEDENCE and lease.job.spec.adaptive:
        return PlannedOrder(Order.EVICT, True)
    return PlannedOrder(Order.PAUSE if victim.cost == Cost.RECALL else Order.RETURN)
