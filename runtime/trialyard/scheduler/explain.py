"""Why a job waits, in words."""

from collections import Counter
from functools import cached_property

from trialyard.model.labels import mismatch
from trialyard.model.quantities import GPU, MEMORY, Bundle, describe, total_of
from trialyard.model.request import STRICT_PACK, STRICT_SPREAD
from trialyard.model.slots import Order
from trialyard.scheduler.claims import Claim, Ground
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.outlook import Hold
from trialyard.scheduler.quota import Excess
from trialyard.scheduler.state import Ask, Job, Lease, Node, NodeState
from trialyard.scheduler.validation import missing_nodes

_LINES = 6
_HOLDERS = 3


class Explainer:
    """Good until the ledger next changes."""

    def __init__(self, ledger: Ledger, holds: dict[str, list[Hold]]) -> None:
        self._ledger, self._holds = ledger, holds

    @cached_property
    def _places(self) -> dict[Job, int]:
        in_order = sorted(self._ledger.line.waiting(), key=self._ledger.line.rank)
        return {job: place for place, job in enumerate(dict.fromkeys(ask.job for ask in in_order), 1)}

    def explain(self, job: Job, detailed: bool = True) -> str | None:
        """None if nothing of the job waits. The lines after the first cost a walk over the nodes."""
        asks = [ask for ask in job.asks.values() if ask.unmet]
        if job.outcome or not (asks or job.pending):
            return None
        waiting = max(job.pending, sum(ask.unmet for ask in asks))
        what = "1 reservation" if job.spec.pinned else f"{waiting} trial{'s' * (waiting != 1)}"
        if not asks:
            return (
                f"{job.spec.name}: {what} waiting for its own slots. "
                "It holds all that it asked for, which max_concurrent_trials may cap."
            )
        lines = [f"{job.spec.name}: {what} waiting, {_ordinal(self._places[job])} in line."]
        for ask in asks[:_LINES]:
            if len(asks) == 1:
                lines[0] += f" Each needs {ask.request}."
            else:
                lines.append(f"Some need {ask.request}.")
            if detailed:
                lines += [f"  {cause}" for cause in self._causes(ask)]
        return "\n".join(lines)

    def _causes(self, ask: Ask) -> list[str]:
        ledger, job = self._ledger, ask.job
        if missing := missing_nodes(ledger, job.queue, ask.request, job.spec.adaptive):
            dead = [node.spec.name for node in ledger.nodes.values() if node.state == NodeState.DEAD]
            lost = f" Dead: {', '.join(dead[:_LINES])}." if dead else ""
            return [f"waiting for nodes to join: {missing.splitlines()[0]}{lost}"]
        if over := ledger.excess(job.queue, job.spec.adaptive, ask.amounts):
            return [self._over_quota(ask, over)]
        claim, bundle = Claim(ledger.line, job, ask.amounts), self._scarcest(ask)
        nodes = [node for node in ledger.nodes.values() if node.state != NodeState.DEAD]
        counts = Counter(self._at_node(node, ask, claim, bundle) for node in nodes).most_common()
        lines = [f"{count} of {len(nodes)} nodes: {cause}" for cause, count in counts[:_LINES]]
        if rest := sum(count for _, count in counts[_LINES:]):
            lines.append(f"{rest} of {len(nodes)} nodes: held by other jobs")
        return lines

    def _over_quota(self, ask: Ask, over: Excess) -> str:
        queue, name = ask.job.queue, over.resource
        leases = [lease for lease in self._ledger.leases.values() if name in lease.ask.amounts]
        claim = Claim(self._ledger.line, ask.job, ask.amounts)
        if over.borrowing:
            queues = self._ledger.queues.values()
            if not any(name in other.config.guarantee for other in queues if other is not queue):
                return f"all the {_plural(name)} are held by {self._holders(leases, claim)}"
            holders = self._holders([lease for lease in leases if not lease.job.spec.adaptive], claim)
            return (
                f"the rest of the {_plural(name)} is guaranteed to other queues, and only adaptive work may "
                f"borrow it; what non-adaptive work may use is held by {holders}"
            )
        holders = self._holders([lease for lease in leases if lease.job.queue is queue], claim)
        limit = describe({name: queue.config.limit[name]})
        return f"queue {queue.name} is at its limit of {limit}, held by {holders}"

    def _scarcest(self, ask: Ask) -> Bundle:
        """What the request needs on one node and has the fewest places for."""
        request = ask.request
        if request.strategy == STRICT_PACK:
            return tuple(ask.amounts.items())
        needs = Counter(
            request.bundles[: -request.gang] if request.colocate and request.gang else request.bundles
        )
        if request.colocate and request.gang:
            needs[tuple(total_of(request.bundles[-request.gang :]).items())] += 1
        kinds = list(self._ledger.pool.kinds(request.selector))
        return min(
            needs, key=lambda each: sum(k.room.copies(each) * len(k.nodes) for k in kinds) / needs[each]
        )

    def _at_node(self, node: Node, ask: Ask, claim: Claim, bundle: Bundle) -> str:
        if failed := mismatch(ask.request.selector, node.spec.labels):
            return f"label {failed[0]}={failed[1]} does not match"
        if name := self._ledger.empty.rooms[node.spec.name].short(bundle):
            return f"too small, with {describe({name: node.spec.total.get(name, 0)})} in all"
        if node.state == NodeState.DRAINING:
            return "draining"
        room = node.offered()
        name = room.short(bundle)
        if name is None:
            keepers = [hold.ask.job for hold in self._holds.get(node.spec.name, ()) if hold.ask is not ask]
            if keepers:
                return f"free room is kept for {keepers[0].spec.name}, which is ahead in line"
            if ask.request.strategy != STRICT_SPREAD:
                in_use = (key for key in ask.amounts if room.amount(key) < node.spec.total.get(key, 0))
                name = min(in_use, key=lambda key: room.amount(key) / ask.amounts[key], default=None)
            if name is None:
                return "free, but the rest of the request has no room elsewhere"
        here = node.spec.name
        leases = [
            lease
            for lease in node.leases.values()
            if any(piece.node == here and name in dict(piece.bundle) for piece in lease.pieces)
        ]
        holders = [self._holders(leases, claim)] if leases else []
        if node.outside.get(name):
            holders.append("Ray jobs outside trialyard")
        split = name == GPU and room.short(bundle) == GPU and room.amount(GPU) >= dict(bundle)[GPU]
        note = "; what is free is split over devices" if split else ""
        return f"{_plural(name)} held by {' and '.join(holders)}{note}"

    def _holders(self, leases: list[Lease], claim: Claim) -> str:
        by_job: dict[Job, list[Lease]] = {}
        for lease in leases:
            by_job.setdefault(lease.job, []).append(lease)
        jobs = sorted(by_job, key=lambda job: job.number)
        named = [f"{job.spec.name} ({_standing(job, by_job[job], claim)})" for job in jobs[:_HOLDERS]]
        more = [f"{len(jobs) - _HOLDERS} more"] if len(jobs) > _HOLDERS else []
        return ", ".join(named + more) or "nobody"


def _standing(job: Job, leases: list[Lease], claim: Claim) -> str:
    if job is claim.job:
        return "this job"
    if job.spec.pinned:
        return "a reservation, held until its block ends"
    queue = f"queue {job.queue.name}, " if job.queue is not claim.job.queue else ""
    facts = f"{queue}priority {job.priority}, {'adaptive' if job.spec.adaptive else 'not adaptive'}"
    order = max(lease.order for lease in leases)
    amounts = leases[0].ask.amounts
    if order == Order.ENDED:
        return f"{facts}; its processes are being ended"
    if order == Order.EVICT:
        return f"{facts}; it has been asked to checkpoint"
    if order or claim.ground(job, amounts, job.claimed, job.queue.claimed.total) != Ground.NONE:
        return f"{facts}; it gives way as its trials end"
    if claim.shielded(job.queue, amounts, job.queue.claimed.total):
        return f"{facts}; within its queue's guarantee"
    return facts


def _plural(name: str) -> str:
    return f"{name}s" if name in ("CPU", GPU) else name if name == MEMORY else f"resource {name}"


def _ordinal(number: int) -> str:
    suffix = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{suffix}"
