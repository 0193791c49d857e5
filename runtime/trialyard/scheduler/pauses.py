"""Taking a slot back between two trials, on a cluster too large to weigh every slot in one pass."""

from collections.abc import Hashable, Iterator
from itertools import islice

from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.rights import Cost, PreemptionRight
from trialyard.scheduler.state import Lease

_BATCH = 128


class Pauses:
    """The slots that are ordered to pause after their trial, so that the first to finish can be taken.

    Each pass adds a batch, and they stay from pass to pass. Whether a slot really suits the waiting job is
    judged only once it is idle. If it does not, it is released at once, so a needless pause costs one round
    trip.
    """

    def __init__(self) -> None:
        self.leases: dict[Lease, None] = {}
        self.behind = False
        """Another pass should follow soon, even if nothing happens."""
        self._walk: Iterator[Lease] = iter(())
        self._claimant: Hashable = None

    def advance(self, ledger: Ledger, right: PreemptionRight | None) -> list[Lease]:
        """Pauses another batch for `right`, that of the first job that waits for a trial to end. With None,
        it releases a batch. Returns the leases whose pause began or ended.
        """
        changed = self._spread(right) if right else self._withdraw()
        for lease in ledger.idle:
            if lease in self.leases:
                del self.leases[lease]
                changed.append(lease)
        return changed

    def _spread(self, right: PreemptionRight) -> list[Lease]:
        claimant = right.job.queue, right.job.user, right.job.priority, right.guaranteed
        if claimant != self._claimant:
            self._claimant, self._walk, self.behind = claimant, right.preemptible_leases(), True
        batch = list(islice(self._walk, _BATCH))
        if len(batch) < _BATCH:
            self._walk, self.behind = right.preemptible_leases(), False
            self.leases = {lease: None for lease in self.leases if not lease.ending}
        victims = right.victims((lease for lease in batch if lease not in self.leases), {})
        added = [victim.lease for victim in victims if victim.cost == Cost.RECALL]
        self.leases.update(dict.fromkeys(added))
        return added

    def _withdraw(self) -> list[Lease]:
        released = [self.leases.popitem()[0] for _ in range(min(_BATCH, len(self.leases)))]
        self._claimant, self._walk, self.behind = None, iter(()), bool(self.leases)
        return released
