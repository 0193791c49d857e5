"""What each user has held lately, which counts towards fair share if the cluster has a half-life.

Past use is a moving average of the CPUs and GPUs that a user holds in a queue, in which a moment that lies
one half-life back weighs half as much as the present. So it is an amount, and adds to what is held now.

It is not stored. The manager works it out from its usage history whenever it takes its configuration.
"""

from collections.abc import Mapping

from trialyard.model.quantities import CPU, GPU
from trialyard.scheduler.ledger import Ledger

Averages = Mapping[tuple[str, str], Mapping[str, float]]
"""By queue and user."""

_STEP_SECONDS = 0.5
_NEGLIGIBLE_UNITS = 1e-6


class PastUse:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._advanced_at = ledger, 0.0

    def replace(self, averages: Averages, now: float) -> None:
        queues, self._advanced_at = self._ledger.queues, now
        for queue in queues.values():
            queue.past_use = {}
        for (name, user), amounts in averages.items():
            if self._ledger.half_life and name in queues:
                queues[name].past_use[user] = dict(amounts)
        self._ledger.pending.forget_user_shares()

    def advance(self, now: float) -> bool:
        """Returns whether that may have changed the order of some queue's users."""
        half_life, seconds = self._ledger.half_life, now - self._advanced_at
        if not half_life or seconds < _STEP_SECONDS:
            return False
        self._advanced_at, kept = now, 0.5 ** (seconds / half_life)
        for queue in self._ledger.queues.values():
            past, held = queue.past_use, queue.charged.by_user
            for user in {**past, **held}:
                old, new = past.pop(user, {}), held.get(user, {})
                average = {
                    name: kept * old.get(name, 0) + (1 - kept) * new.get(name, 0) for name in (CPU, GPU)
                }
                if max(average.values()) > _NEGLIGIBLE_UNITS:
                    past[user] = average
        self._ledger.pending.forget_user_shares()
        return any(
            user != waiting.user
            for waiting in self._ledger.pending.classes
            for user in waiting.queue.charged.by_user
        )
