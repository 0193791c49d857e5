"""Judges shares between users, from its own count of what they hold and have held."""

from collections import Counter, defaultdict

from simulation.invariants import require
from trialyard.model.quantities import CPU, GPU
from trialyard.model.slots import SlotActivity
from trialyard.scheduler.core import Core
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.state import Ask, Lease

_PATIENCE_SECONDS, _SAMPLED_PATIENCE_SECONDS = 1, 3
"""With sampling, a search that has found nothing is repeated only after two seconds."""
_PAST_USE_SLACK = 0.1
"""The scheduler measures past use at other moments, and leaves a margin so that slots do not swing."""

_Held = defaultdict[tuple[str, str], Counter[str]]


class Fairness:
    def __init__(self, seen: Counter[str]) -> None:
        self.past_use: dict[tuple[str, str], dict[str, float]] = {}
        """What the real manager would read from its history."""
        self._seen, self._checked_at = seen, 0.0
        self._unfair_since: float | None = None

    def restarted(self, now: float) -> None:
        """The new manager starts from `past_use` as it is, so the outage must not be added to it later."""
        self._unfair_since, self._checked_at = None, now

    def check(self, core: Core, now: float) -> None:
        """While a user is owed a slot that another holds, something must be under way."""
        ledger, held = core.ledger, defaultdict[tuple[str, str], Counter[str]](Counter)
        for lease in ledger.leases.values():
            for piece in lease.counted():
                held[lease.job.queue.name, lease.job.user].update(dict(piece.bundle))
        self._add_past_use(held, ledger.half_life, now)
        waiting, leases = list(ledger.pending.waiting()), ledger.leases.values()
        # A request that holds nothing may be keeping what comes free, which needs no order.
        starving = {ask.request for ask in waiting if not ask.held}
        pairs = ((ask, lease) for ask in waiting if starving <= {ask.request} for lease in leases)
        owed = next((ask for ask, lease in pairs if self._is_owed(ledger, held, ask, lease)), None)
        self._seen["beats with a user who is owed a slot"] += owed is not None
        if owed is None or any(lease.order for lease in leases):
            self._unfair_since = None
        elif self._unfair_since is None:
            self._unfair_since = now
        else:
            patience = _PATIENCE_SECONDS if core.sampling_threshold else _SAMPLED_PATIENCE_SECONDS
            require(now < self._unfair_since + patience, "a user stays below a fair share", owed.job)

    def _add_past_use(self, held: _Held, half_life: float, now: float) -> None:
        seconds, self._checked_at = now - self._checked_at, now
        for key in sorted(held.keys() | self.past_use.keys()) if half_life else ():
            old, kept = self.past_use.get(key, {}), 0.5 ** (seconds / half_life)
            self.past_use[key] = {n: kept * old.get(n, 0) + (1 - kept) * held[key][n] for n in (CPU, GPU)}

    def _is_owed(self, ledger: Ledger, held: _Held, ask: Ask, lease: Lease) -> bool:
        """Whether this one lease would do for the ask, and moving it would make the shares more even."""
        job, holder, queue = ask.job, lease.job, ask.job.queue
        is_rival = holder.queue is queue and holder.priority == job.priority and holder.user != job.user
        if not is_rival or holder.spec.pinned or job.needs_driver or lease.ask.request != ask.request:
            return False
        if lease.ending or lease.slot != SlotActivity.RUNNING:
            return False
        if not all(node.takes_work and not node.outside for node in map(ledger.nodes.get, lease.nodes)):
            return False
        after = held[queue.name, job.user] + Counter(ask.amounts)
        if any(after[name] > units for name, units in queue.config.user_limit.items()):
            return False
        if not job.spec.adaptive and any(each.config.guarantee for each in ledger.queues.values()):
            return False

        def share(amounts) -> float:
            capacity = ledger.pending.capacity
            return max((units / capacity[n] for n, units in amounts.items() if n in capacity), default=0)

        own, theirs = share(after) + 1e-9, share(held[queue.name, holder.user])
        if ledger.half_life:
            own += share(self.past_use.get((queue.name, job.user), {})) * 1.1 + _PAST_USE_SLACK
            theirs += share(self.past_use.get((queue.name, holder.user), {}))
        return own < theirs
