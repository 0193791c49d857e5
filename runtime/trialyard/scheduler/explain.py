"""Works out why a job waits. The answer is made of the records in `waits.py`."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property

from trialyard.model.labels import mismatch
from trialyard.model.quantities import GPU, GPU_MEMORY, Bundle, total_of
from trialyard.model.request import STRICT_PACK, STRICT_SPREAD
from trialyard.model.slots import Order
from trialyard.scheduler import waits
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.placement import place
from trialyard.scheduler.projection import Reservation
from trialyard.scheduler.quota import Excess, Quota, exceeded
from trialyard.scheduler.rights import Basis, PreemptionRight
from trialyard.scheduler.state import Ask, Job, Lease, Node, NodeState
from trialyard.scheduler.validation import missing_nodes
from trialyard.scheduler.waits import HolderStatus

_SHAPES_EXPLAINED = 6
_DEAD_NODES_NAMED = 6
_HOLDERS_NAMED = _USERS_NAMED = 3


class Explainer:
    """Valid until the ledger next changes."""

    def __init__(self, ledger: Ledger, reservations: dict[str, list[Reservation]]) -> None:
        self._ledger, self._reservations = ledger, reservations

    @cached_property
    def _positions(self) -> dict[Job, int]:
        in_order = sorted(self._ledger.pending.waiting(), key=self._ledger.pending.rank)
        return {job: position for position, job in enumerate(dict.fromkeys(ask.job for ask in in_order), 1)}

    @cached_property
    def _driver_positions(self) -> dict[Job, int]:
        return {job: position for position, job in enumerate(self._ledger.in_line_for_drivers(), 1)}

    def explain(self, job: Job, detailed: bool = True) -> waits.Wait | None:
        """None if nothing of the job waits. `detailed` adds the causes, which cost a walk over the nodes."""
        if job.outcome:
            return None
        if job.suspended:
            return waits.Suspended()
        if job.controls.paused:
            return waits.Paused(job.id)
        if job.needs_driver and not self._ledger.has_room_for_driver(job):
            position = self._positions.get(job) or self._driver_positions.get(job, 1)
            return waits.NoDriver(position, self._ledger.max_drivers if self._ledger.head else 0)
        asks = [ask for ask in job.asks.values() if ask.unmet]
        if not asks:
            return waits.OwnSlots(job.pending) if job.pending else None
        shapes = [
            waits.ShapeWait(
                ask.request, _Diagnosis(self._ledger, self._reservations, ask).causes() if detailed else {}
            )
            for ask in asks[:_SHAPES_EXPLAINED]
        ]
        trials = max(job.pending, sum(ask.unmet for ask in asks))
        shares = self._shares(job) if detailed else ()
        needs_half_life = not self._ledger.half_life and self._would_only_swap(shares, asks[0])
        return waits.InQueue(trials, self._positions[job], tuple(shapes), shares, needs_half_life)

    def _would_only_swap(self, shares: tuple[waits.UserShare, ...], ask: Ask) -> bool:
        """Whether its user holds less than another, but with one more lease would hold as much as they do."""
        if not shares:
            return False
        own, most = shares[0].held, max(each.held for each in shares[1:])
        return own < most <= own + self._ledger.pending.share_of(ask.amounts)

    def _shares(self, job: Job) -> tuple[waits.UserShare, ...]:
        """Users who wait are named before those who only hold, and the one who goes first before the rest."""
        pending, queue = self._ledger.pending, job.queue
        waiting = {each.user for each in pending.classes if each.queue is queue}
        others = sorted(
            (waiting | queue.charged.by_user.keys()) - {job.user},
            key=lambda user: (user not in waiting, pending.user_share(queue, user), user),
        )
        return tuple(
            waits.UserShare(user, pending.share_of(queue.charged.of(user)), pending.past_share(queue, user))
            for user in ([job.user, *others[:_USERS_NAMED]] if others else [])
        )


class _Diagnosis:
    """Finds what keeps one ask from getting another lease."""

    def __init__(self, ledger: Ledger, reservations: dict[str, list[Reservation]], ask: Ask) -> None:
        self._ledger, self._reservations, self._ask = ledger, reservations, ask
        self._right = PreemptionRight(ledger.pending, ask.job, ask.amounts)
        self._known_holders: dict[tuple[Ask, Order, bool], waits.Holder] = {}
        """A job looks the same on most of its nodes, so its record is made once."""

    def causes(self) -> Mapping[waits.Cause, int]:
        ledger, ask, job = self._ledger, self._ask, self._ask.job
        if refusal := missing_nodes(ledger, job.queue, ask.request, job.spec.adaptive):
            dead = [node.spec.name for node in ledger.nodes.values() if node.state == NodeState.DEAD]
            return {waits.MissingNodes(refusal, tuple(dead[:_DEAD_NODES_NAMED])): 0}
        least = ask.variants[-1].amounts
        for is_user_limit, limits in ((False, job.queue.config.limit), (True, job.queue.config.user_limit)):
            if name := min(exceeded(least, limits), default=None):
                return {waits.AboveLimit(job.queue.name, is_user_limit, name, limits[name]): 0}
        if over := ledger.excess(job.queue, job.user, job.spec.adaptive, least):
            return {self._over_quota(over): 0}
        if (over := ledger.excess(job.queue, job.user, job.spec.adaptive, ask.amounts)) and place(
            ledger.pool, ask.to_place
        ):
            # Only devices are free of which the request would take more than the quota has room for.
            return {self._over_quota(over): 0}
        bundle = self._scarcest_bundle()
        living = (node for node in ledger.nodes.values() if node.state != NodeState.DEAD)
        return Counter(self._at_node(node, bundle) for node in living)

    def _over_quota(self, over: Excess) -> waits.ClusterCause:
        queue, name = self._ask.job.queue, over.resource
        leases = [lease for lease in self._ledger.leases.values() if name in lease.ask.amounts]
        if over.quota == Quota.USER_LIMIT:
            user = self._ask.job.user
            holders = self._holders([x for x in leases if x.job.queue is queue and x.job.user == user])
            return waits.UserLimit(queue.name, user, name, queue.config.user_limit[name], holders)
        if over.quota == Quota.LIMIT:
            holders = self._holders([lease for lease in leases if lease.job.queue is queue])
            return waits.QueueLimit(queue.name, name, queue.config.limit[name], holders)
        others = (other for other in self._ledger.queues.values() if other is not queue)
        guaranteed = any(name in other.config.guarantee for other in others)
        if guaranteed:
            leases = [lease for lease in leases if not lease.job.spec.adaptive]
        return waits.MayNotBorrow(name, guaranteed, self._holders(leases))

    def _scarcest_bundle(self) -> Bundle:
        """Of the things that the request needs on one node, the one that has the fewest places to go."""
        request = self._ask.request
        if request.strategy == STRICT_PACK:
            return tuple(self._ask.amounts.items())
        needs = Counter(
            request.bundles[: -request.gang] if request.colocate and request.gang else request.bundles
        )
        if request.colocate and request.gang:
            needs[tuple(total_of(request.bundles[-request.gang :]).items())] += 1
        groups = list(self._ledger.pool.groups(request.selector))
        return min(
            needs, key=lambda each: sum(g.free.copies(each) * len(g.nodes) for g in groups) / needs[each]
        )

    def _at_node(self, node: Node, bundle: Bundle) -> waits.NodeCause:
        ask, here = self._ask, node.spec.name
        if failed := mismatch(ask.request.selector, node.spec.labels):
            return waits.WrongLabel(*failed)
        if name := (empty := self._ledger.empty.free_by_node[here]).short(bundle):
            return waits.TooSmall(name, empty.amount(name))
        if node.state == NodeState.DRAINING:
            return waits.Draining()
        if node.problem:
            return waits.HasProblem(node.problem)
        free = node.offered()
        if problem := self._gpu_problem(node, bundle):
            return waits.HasProblem(problem)
        lacking = free.short(bundle)
        name = GPU if lacking == GPU_MEMORY else lacking
        if name is None:
            if ahead := [
                reservation.ask.job
                for reservation in self._reservations.get(here, ())
                if reservation.ask is not ask
            ]:
                return waits.Reserved(ahead[0].id, ahead[0].spec.name)
            if ask.request.strategy != STRICT_SPREAD:
                in_use = (key for key in ask.amounts if free.amount(key) < node.spec.total.get(key, 0))
                name = min(in_use, key=lambda key: free.amount(key) / ask.amounts[key], default=None)
            if name is None:
                return waits.NoFit()
        leases = [
            lease
            for lease in node.leases.values()
            if any(piece.node == here and name in dict(piece.bundle) for piece in lease.pieces)
        ]
        split = lacking == GPU and free.amount(GPU) >= dict(bundle)[GPU]
        data = {job: held[name] for job, held in node.outside_by_job.items() if name in held}
        names = tuple([job.spec.name for job in sorted(data, key=lambda job: job.number)[:_HOLDERS_NAMED]])
        is_held_by_plain_ray = node.outside.get(name, 0) > sum(data.values()) or (
            name == GPU and sum(node.outside_gpus.values()) > sum(data.values())
        )
        return waits.Held(name, self._holders(leases), is_held_by_plain_ray, split, names)

    def _gpu_problem(self, node: Node, bundle: Bundle) -> str:
        """Empty unless more of the bundle would fit if the node's GPUs were all well."""
        if not node.gpu_problems or node.unused().copies(bundle) == node.offered().copies(bundle):
            return ""
        return "; ".join(f"GPU {node.spec.gpu_id(index)} {text}" for index, text in node.gpu_problems.items())

    def _holders(self, leases: list[Lease]) -> waits.Holders:
        by_job: dict[Job, list[Lease]] = {}
        for lease in leases:
            by_job.setdefault(lease.job, []).append(lease)
        named = sorted(by_job, key=lambda job: job.number)[:_HOLDERS_NAMED]
        return waits.Holders(tuple([self._holder(by_job[job]) for job in named]), len(by_job) - len(named))

    def _holder(self, leases: list[Lease]) -> waits.Holder:
        """The leases are all of one job."""
        key = leases[0].ask, max([lease.order for lease in leases]), any(each.is_warned for each in leases)
        if (holder := self._known_holders.get(key)) is None:
            job = leases[0].job
            queue = "" if job.queue is self._ask.job.queue else job.queue.name
            user, limit = "" if job.user == self._ask.job.user else job.user, leases[0].time_limit
            holder = self._known_holders[key] = waits.Holder(
                job.id, job.spec.name, self._status(*key), queue, job.priority, job.spec.adaptive, user, limit
            )
        return holder

    def _status(self, held: Ask, order: Order, is_warned: bool) -> HolderStatus:
        job, right = held.job, self._right
        if job is right.job:
            return HolderStatus.ITSELF
        if is_warned and order != Order.ENDED:
            return HolderStatus.WARNED
        if job.spec.pinned:
            return HolderStatus.EXEC if job.spec.is_exec else HolderStatus.PINNED
        if order == Order.ENDED:
            return HolderStatus.ENDING
        if order == Order.EVICT:
            return HolderStatus.EVICTING
        if job.suspended:
            return HolderStatus.SUSPENDED
        if order or right.basis(job, held.amounts) != Basis.NONE:
            return HolderStatus.GIVES_WAY
        if right.protected(job.queue, held.amounts, job.queue.charged.total):
            return HolderStatus.GUARANTEED
        return HolderStatus.STAYS
