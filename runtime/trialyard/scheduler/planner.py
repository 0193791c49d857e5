"""One scheduling pass: recall the leases that must go, serve the pending queue, then grow elastic leases.

A request that fits is granted. One that does not may be nominated: the pass finds the leases that must give
way to it, orders them to, and reserves what they will leave. A later pass makes the grant, once they are
gone. A nomination is slow if it waits for a running trial to end by itself, which may take days.

Nominations and orders are worked out anew in every pass, so an order that is no longer needed is withdrawn.
"""

import math
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import islice

from trialyard.model.request import Request
from trialyard.model.slots import Order
from trialyard.scheduler.free_resources import FreeResources
from trialyard.scheduler.growth import Growth
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.line import Line, Source, Turn
from trialyard.scheduler.pauses import Pauses
from trialyard.scheduler.pending import SchedulingClass, class_of
from trialyard.scheduler.placement import Placement, place
from trialyard.scheduler.preemption import Plan, PreemptionSearch, commit
from trialyard.scheduler.projection import PlannedOrder, ProjectedState, Reservation
from trialyard.scheduler.quota import within_guarantee
from trialyard.scheduler.recalls import Recalls
from trialyard.scheduler.rights import MIN_LEASE_SECONDS, Cost, PreemptionRight, Victim
from trialyard.scheduler.sampler import VictimSampler
from trialyard.scheduler.state import Ask, Job, Lease, Queue

# Bounds on the work of one pass. Later passes take up the rest, as earlier nominations are granted.
_NOMINATIONS = 256
_SLOW_NOMINATIONS_PER_ASK = 16
_SAMPLED_SLOW_NOMINATIONS = 4
_STARVING_TRIES = 8
_NODES_TO_WAIT_ON = 32
_IDLE_GPU_VICTIMS = 256
_NEXT_BATCH_SECONDS = 0.05
_REPLAN_SECONDS = 0.25


@dataclass
class Carryover:
    """What one pass leaves for the next. Losing it costs a little fairness and nothing else."""

    nominations: dict[tuple[Ask, bool], int] = field(default_factory=dict)
    """How many leases each ask was nominated for at others' cost, by whether the nomination is slow. The next
    pass serves these first, so that what is freed goes to the ask that it was freed for.
    """
    waits_on: dict[Ask, list[str]] = field(default_factory=dict)
    """The nodes that a starving ask has picked. It keeps to them, or they would never come free for it."""
    reservations: dict[str, list[Reservation]] = field(default_factory=dict)
    sampler: VictimSampler | None = None
    pauses: Pauses = field(default_factory=Pauses)
    ordered: list[Lease] = field(default_factory=list)
    """The leases that the pass gave an order, which the next withdraws unless it gives that again."""
    wake_at: float = math.inf


class Pass:
    def __init__(
        self, ledger: Ledger, last: Carryover, fresh: set[Lease], now: float, sampling_threshold: int
    ) -> None:
        self._ledger, self._last, self._fresh, self._now = ledger, last, fresh, now
        self._projected = ProjectedState(ledger)
        self._sampler = VictimSampler(ledger, last.sampler, now, sampling_threshold)
        self._next = Carryover(sampler=self._sampler, pauses=last.pauses)
        self._nominees = {ask for ask, _ in last.nominations}
        """The asks for which other leases give way, by a plan of the last pass or of this one."""
        self._nominated_beyond_guarantee = {
            ask.job.queue: ask.job.priority
            for ask in sorted(self._nominees, key=lambda ask: ask.job.priority)
            if ask.unmet and not within_guarantee(ask.job.queue, ask.amounts)
        }
        """By queue, the highest priority among the last pass's nominees that its guarantee does not cover."""
        self._nominations_made = 0
        self._slow_nominations: dict[Ask, int] = {}
        self._starving_tries = 0
        self._in_vain: set[tuple[object, ...]] = set()
        """The classes, less their user, for which nothing was found although their quotas allowed it."""
        self._has_paused_slots: set[Ask] = set()
        """The asks for which every slot that would do has been ordered to pause after its trial."""
        self._pausing_for: PreemptionRight | None = None
        """Where victims are sampled, `Pauses` does that instead, for the first such ask alone."""
        self._promised_drivers: dict[Job, None] = {}
        """The submitted jobs without a driver that this pass has granted, or nominated for, a lease."""

    def run(self) -> Carryover:
        Recalls(self._ledger, self._projected).run()
        self._serve_pending()
        if self._ledger.elastic:
            growth = Growth(self._ledger, self._projected, self._fresh, self._now)
            growth.run()
            self._wake_at(growth.wake_at)
        self._projected.close()
        self._give_orders()
        self._next.reservations = self._projected.reservations
        self._wake_at(self._sampler.wake_at)
        return self._next

    def _serve_pending(self) -> None:
        """Serves asks in order, one lease at a time, until none can be granted or nominated."""
        line = Line(
            self._ledger.pending, [*self._last.nominations, *self._ledger.pending.classes], self._turn
        )
        may_drop = True
        while found := line.pop(self._is_in_vain):
            source, ask = found
            if not isinstance(source, SchedulingClass):
                if self._serve(ask, is_nominee=True):
                    self._last.nominations[source] -= 1
                    line.put_back(source)
            elif self._serve(ask, is_nominee=False):
                line.put_back(source)
            elif may_drop and self._can_no_longer_interrupt(ask):
                self._drop_what_cannot_fit(line, ask.job.priority)
                may_drop = False

    def _turn(self, source: Source) -> tuple[Turn, Ask] | None:
        """The source's place in the order, and its ask; None if it wants nothing more.

        An ask that the last pass nominated for resources which are about to be free goes before all others.
        One whose nomination is slow goes only before asks of its own priority.
        """
        if isinstance(source, SchedulingClass):
            ask, is_nominee, slow = self._ledger.pending.first(source), False, True
        else:
            ask, is_nominee, slow = source[0] if self._last.nominations[source] else None, True, source[1]
        if ask is None or not ask.unmet:
            return None
        job, priority = ask.job, ask.job.priority
        # While slots are being recalled for a job of this queue, its lower-priority work does not count as
        # guaranteed. Otherwise that work would be granted each recalled slot again, without end. Work with a
        # slow nomination of its own is the exception: the queue that it recalls from would go before it, and
        # be granted those slots again.
        recalled_for = self._nominated_beyond_guarantee.get(job.queue, -math.inf)
        recalled_for_other = (
            (priority < recalled_for and not slow) if is_nominee else priority <= recalled_for
        )
        beyond = recalled_for_other or not within_guarantee(job.queue, ask.amounts)
        return ((slow, beyond, -priority, not is_nominee), (job.share, job.number, ask.shape)), ask

    def _serve(self, ask: Ask, is_nominee: bool) -> bool:
        """Grants one lease, or nominates the ask for one. Returns whether it is worth asking for another."""
        ledger, job = self._ledger, ask.job
        if job.needs_driver and not ledger.has_room_for_driver(job, self._promised_drivers):
            return False
        (request, amounts), allowed = ask.variants[0], False
        for variant in ask.variants:
            if allowed := self._projected.allows(job, variant.amounts):
                request, amounts = variant
                break
        if allowed and (placement := place(ledger.pool, request) or self._borrow(ask, request)):
            lease = ledger.grant(ask, placement, self._now)
            lease.is_spared_while_starting = is_nominee or ask.held == 1
            self._projected.follow_ledger(placement, -1)
            self._fresh.add(lease)
            self._promise_driver(job)
            return True
        if (
            self._nominations_made >= _NOMINATIONS
            or self._slow_nominations.get(ask, 0) >= _SLOW_NOMINATIONS_PER_ASK
        ):
            return False
        right = PreemptionRight(ledger.pending, job, amounts, self._projected.deferred(job.queue))
        if self._preempt(ask, right, allowed) or self._stop_starving(ask, right, allowed):
            return True
        if allowed and not is_nominee:
            self._in_vain.add(class_of(ask)[:-1])
        return False

    def _can_no_longer_interrupt(self, ask: Ask) -> bool:
        """Whether the pass has spent all that it may on waiting for trials to end, and neither this ask nor
        those behind it has the priority to evict one.
        """
        if self._starving_tries < _STARVING_TRIES or self._may_wait_for_trials:
            return False
        job, pending = ask.job, self._ledger.pending
        return not (
            within_guarantee(job.queue, ask.amounts) or pending.has_adaptive_holder_below(job.priority)
        )

    def _drop_what_cannot_fit(self, line: Line, priority: int) -> None:
        """Takes out of the line the asks that would each fail in their turn. In a long queue that is nearly
        all, and to search for each would be most of the pass. None in the line is above `priority`.

        If no running trial can be touched, the rest of the pass can only hand out what is free, what is about
        to be, and slots that run no trial. So a bundle that fits in none of that now never will in this pass.
        """
        ledger, projected = self._ledger, self._projected
        takeable = self._sampler.takeable_without_scan(priority, projected.taken)
        if takeable is None or ledger.with_idle_gpus:
            return
        # A guarantee gives the right to evict, and a queue that loses a slot may come to be within its own.
        shrinking = {lease.job.queue for lease in takeable if lease.job.queue.config.guarantee}
        if ledger.has_quotas and any(
            ask.job.queue in shrinking or within_guarantee(ask.job.queue, ask.variants[-1].amounts)
            for ask in line.asks()
        ):
            return
        soon = projected.soon_without(takeable)

        @cache
        def soon_or_lent(queue: Queue, priority: int) -> list[FreeResources]:
            return [*soon, *projected.lendable(queue, priority, guaranteed=False).values()]

        def may_fit(ask: Ask) -> bool:
            """Any one bundle that fits nowhere rules a request out. The last is its gang's, if it has one."""
            job, request = ask.job, ask.request
            bundle = request.bundles[-1]
            for free in soon_or_lent(job.queue, job.priority) if job.spec.adaptive else soon:
                if not free.short(bundle):
                    return True
            return ledger.pool.best(bundle, request.selector) is not None

        line.keep_only(may_fit)

    def _may_be_starving(self, ask: Ask) -> bool:
        return self._starving_tries < _STARVING_TRIES and not (ask.held or ask.nominated)

    def _is_in_vain(self, source: Source, ask: Ask) -> bool:
        """Whether to skip a class because a user who is ahead has found nothing for the same request.

        Its right to other users' leases is no stronger, so only its own user's could make a difference.
        Without this, a pass would grow with the number of users times the number of requests.
        """
        if not isinstance(source, SchedulingClass) or source[:-1] not in self._in_vain:
            return False
        if self._may_be_starving(ask):
            return False
        job = ask.job
        if not (job.user in self._with_quick_victims or self._may_wait_for_trials):
            return True
        return self._ledger.pending.largest_share_beside(job) <= job.share

    @property
    def _may_wait_for_trials(self) -> bool:
        return self._sampler.weighs_all or sum(self._slow_nominations.values()) < _SAMPLED_SLOW_NOMINATIONS

    @cached_property
    def _with_quick_victims(self) -> set[str]:
        """The users from whom fair share could take something without waiting for a trial to end."""
        return {lease.job.user for lease in (*self._ledger.idle, *self._ledger.elastic)}

    def _promise_driver(self, job: Job) -> None:
        if job.needs_driver:
            self._promised_drivers[job] = None

    def _borrow(self, ask: Ask, request: Request) -> Placement | None:
        """Places adaptive work on resources that are reserved for slow nominations."""
        job = ask.job
        if not job.spec.adaptive or not self._projected.reservations:
            return None
        lent = self._projected.lendable(job.queue, job.priority, within_guarantee(job.queue, ask.amounts))
        if not lent:
            return None
        with self._projected.pool_showing(lent):
            return place(self._ledger.pool, request)

    def _preempt(self, ask: Ask, right: PreemptionRight, allowed: bool) -> bool:
        if not self._sampler.weighs_all:
            plan = self._find_in_samples(ask, right, allowed)
            if plan and plan.cost == Cost.RECALL and len(plan.victims) == 1:
                self._pausing_for = self._pausing_for or right
        else:
            candidates = self._victims(right, self._sampler.everything(right))
            plan = self._find(ask, right, allowed, candidates, slow=True)
            if (
                plan
                and plan.cost == Cost.RECALL
                and len(plan.victims) == 1
                and ask not in self._has_paused_slots
            ):
                self._has_paused_slots.add(ask)
                for victim in self._search(ask, right).alternatives(candidates):
                    self._projected.plan_order(victim.lease, PlannedOrder(Order.PAUSE))
        if plan:
            self._nominate(ask, right, plan)
        return plan is not None

    def _find_in_samples(self, ask: Ask, right: PreemptionRight, allowed: bool) -> Plan | None:
        """Plans from samples of the leases, preferring a plan that need not wait for a trial to end."""
        sampler, taken = self._sampler, self._projected.taken
        first_candidates = sampler.first_candidates(ask, taken)

        def find(sample: list[Lease], slow: bool) -> Plan | None:
            victims = self._victims(right, list(dict.fromkeys(first_candidates + sample)))
            plan = self._find(ask, right, allowed, [v for v in victims if slow or v.cost < Cost.RECALL], slow)
            return plan if plan and (slow or not plan.slow) else None

        for slow in (False, True) if self._may_wait_for_trials else (False,):
            if plan := find([], slow):
                return plan
            if sample := sampler.sample(ask, right, slow, taken):
                if plan := find(sample, slow):
                    return plan
                sampler.failed(ask, slow)
        return None

    def _find(
        self, ask: Ask, right: PreemptionRight, allowed: bool, candidates: list[Victim], slow: bool
    ) -> Plan | None:
        projected = self._projected
        if candidates or (
            projected.will_free_enough_for(ask.request, slow)
            if allowed
            else projected.future_differs_from_now
        ):
            return self._search(ask, right).find(candidates)
        return None

    def _stop_starving(self, ask: Ask, right: PreemptionRight, allowed: bool) -> bool:
        """Keeps a stream of small trials from starving a large request.

        The first blocked request that holds nothing picks some nodes, and whatever comes free on them is
        reserved for it. Returns whether it was nominated.
        """
        if not (self._may_be_starving(ask) and self._ledger.pending.has_holders):
            return False
        self._starving_tries += 1
        plan = self._wait_on(self._last.waits_on.get(ask, []), ask, right, allowed)
        plan = plan or self._wait_on(self._nodes_to_wait_on(ask), ask, right, allowed)
        if plan is None:
            return False
        self._starving_tries = _STARVING_TRIES
        pieces = (*plan.placement, *(victim.pieces[0] for victim in plan.victims))
        self._next.waits_on[ask] = list(dict.fromkeys(piece.node for piece in pieces))
        self._nominate(ask, right, plan)
        return plan.cost != Cost.WAIT

    def _wait_on(self, nodes: list[str], ask: Ask, right: PreemptionRight, allowed: bool) -> Plan | None:
        living = (self._ledger.nodes[name] for name in nodes if name in self._ledger.pool.free_by_node)
        leases = list({lease: None for node in living for lease in node.leases.values()})
        for lease in leases:
            self._wake_at(lease.granted_at + MIN_LEASE_SECONDS)
        # A request that its quota forbids gets no plan of merely waiting, which would keep nodes idle for it
        # in vain.
        candidates = [v for v in self._victims(right, leases, self._now) if allowed or v.cost != Cost.WAIT]
        return self._search(ask, right).find(candidates) if candidates else None

    def _nodes_to_wait_on(self, ask: Ask) -> list[str]:
        """A bounded sample of the nodes that could hold a part of the request, the latest to change first."""
        empty, bundles = self._ledger.empty.free_by_node, set(ask.request.bundles)
        names = (name for group in self._ledger.pool.groups(ask.request.selector) for name in group.nodes)
        able = (name for name in names if not all(empty[name].short(bundle) for bundle in bundles))
        return list(islice(able, _NODES_TO_WAIT_ON + len(ask.request.bundles)))

    def _victims(
        self, right: PreemptionRight, leases: list[Lease], starving_at: float | None = None
    ) -> list[Victim]:
        older = [lease for lease in leases if lease not in self._fresh]
        if len(older) < len(leases):
            # A lease is not asked back in the tick that grants it. Plan again soon, because its driver may
            # never send the report that would cause another pass.
            self._wake_at(self._now + _REPLAN_SECONDS)
        taken = self._projected.taken
        if not (idle := right.idle_victims(self._ledger.with_idle_gpus, taken)[:_IDLE_GPU_VICTIMS]):
            return right.victims(older, taken, starving_at)
        known = {victim.lease for victim in idle}
        others = right.victims((lease for lease in older if lease not in known), taken, starving_at)
        return sorted(idle + others, key=lambda victim: victim.cost)

    def _search(self, ask: Ask, right: PreemptionRight) -> PreemptionSearch:
        fits = partial(place, self._ledger.pool, ask.to_place_within(right.amounts))
        return PreemptionSearch(self._ledger, self._projected, right, fits)

    def _nominate(self, ask: Ask, right: PreemptionRight, plan: Plan) -> None:
        commit(self._projected, ask, right, plan)
        if plan.cost == Cost.WAIT:
            return
        self._projected.nominate(ask, right.amounts)
        self._promise_driver(ask.job)
        self._sampler.found(ask, (victim.lease for victim in plan.victims))
        self._nominations_made += 1
        if plan.slow:
            self._slow_nominations[ask] = self._slow_nominations.get(ask, 0) + 1
        if plan.victims or ask in self._nominees:
            self._nominees.add(ask)
            carried = self._next.nominations
            carried[ask, plan.slow] = carried.get((ask, plan.slow), 0) + 1

    def _give_orders(self) -> None:
        orders, pauses = self._projected.orders, self._next.pauses
        changed = pauses.advance(self._ledger, self._pausing_for)
        if pauses.behind:
            self._wake_at(self._now + _NEXT_BATCH_SECONDS)
        for lease in dict.fromkeys((*self._last.ordered, *orders, *changed)):
            if lease.ending:
                continue
            order, timed, keep, is_warned, by = orders.get(lease) or PlannedOrder(
                Order.PAUSE if lease in pauses.leases else Order.KEEP
            )
            deadline = lease.deadline if timed else None
            if timed and deadline is None:
                deadline = self._now + lease.job.spec.options.grace_period
            planned = order, deadline, keep, is_warned, by
            if planned != (lease.order, lease.deadline, lease.keep, lease.is_warned, lease.preempted_by):
                lease.order, lease.deadline, lease.keep, lease.is_warned, lease.preempted_by = planned
                self._ledger.decisions.leases[lease] = None
        self._next.ordered = list(orders)

    def _wake_at(self, time: float) -> None:
        if time > self._now:
            self._next.wake_at = min(self._next.wake_at, time)
