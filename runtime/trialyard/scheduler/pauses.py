"""Recalls on a cluster so large that no pass can mark every slot that would do."""

from collections.abc import Hashable, Iterator
from itertools import islice

from trialyard.scheduler.claims import Claim, Harm
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.state import Lease

_BATCH = 128


class Pauses:
    """Slots that are to stop after their trial, so that the first of them to end can be taken.

    Each pass adds a batch, and they stay from pass to pass. Whether a slot would really do is judged once it
    is idle, and if not it is let go at once, so a needless pause costs one round trip.
    """

    def __init__(self) -> None:
        self.leases: dict[Lease, None] = {}
        self.behind = False
        """Another pass should follow soon, even if nothing happens."""
        self._walk: Iterator[Lease] = iter(())
        self._standing: Hashable = None

    def advance(self, ledger: Ledger, claim: Claim | None) -> list[Lease]:
        """Works for the best claim that waits on a recall. Returns the leases that it took or let go."""
        changed = self._spread(claim) if claim else self._withdraw()
        for lease in ledger.idle:
            if lease in self.leases:
                del self.leases[lease]
                changed.append(lease)
        return changed

    def _spread(self, claim: Claim) -> list[Lease]:
        standing = claim.job.queue, claim.job.priority, claim.guaranteed
        if standing != self._standing:
            self._standing, self._walk, self.behind = standing, claim.leases_in_reach(), True
        batch = list(islice(self._walk, _BATCH))
        if len(batch) < _BATCH:
            self._walk, self.behind = claim.leases_in_reach(), False
            self.leases = {lease: None for lease in self.leases if not lease.ending}
        victims = claim.victims((lease for lease in batch if lease not in self.leases), {})
        added = [victim.lease for victim in victims if victim.harm == Harm.RECALL]
        self.leases.update(dict.fromkeys(added))
        return added

    def _withdraw(self) -> list[Lease]:
        released = [self.leases.popitem()[0] for _ in range(min(_BATCH, len(self.leases)))]
        self._standing, self._walk, self.behind = None, iter(()), bool(self.leases)
        return released
