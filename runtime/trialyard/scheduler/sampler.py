"""Chooses the leases that a search for victims weighs, so that a pass does not grow with the cluster."""

import math
from collections import deque
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from trialyard.model.labels import mismatch
from trialyard.model.slots import SlotActivity
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.pending import SchedulingClass, class_of
from trialyard.scheduler.rights import PreemptionRight
from trialyard.scheduler.state import Ask, Lease

SAMPLING_THRESHOLD = 256
"""With more leases than this in the cluster, a search weighs a sample of them."""
_WEIGHED_PER_PASS = 2000
"""Once a pass has weighed this many leases, its further searches are sampled on any cluster."""
_SAMPLE, _SAMPLE_PER_BUNDLE = 16, 8
_WIDER, _WIDEST = 4, 256
_WASTED_PER_PASS = 100
"""Sampled leases that a pass may weigh without finding a plan. Further classes wait for a later pass."""
_DEFER_SECONDS = 0.25
_SECONDS_PER_LEASE = 0.001
_RESCAN_SECONDS = 2.0
"""How long a class waits before it scans again, after a whole scan found nothing."""


@dataclass
class _Scan:
    """One scheduling class's walk over the leases that it may take. It goes on from pass to pass."""

    nodes: Iterator[list[Lease]]
    width: int
    sample: list[Lease] = field(default_factory=list)
    retry_at: float = 0.0
    exhausted: bool = False


class VictimSampler:
    """Each pass has its own, which continues the last one's scans. Losing it only costs some searching."""

    def __init__(
        self, ledger: Ledger, last: "VictimSampler | None", now: float, sampling_threshold: int
    ) -> None:
        self._ledger, self._now, self._threshold = ledger, now, sampling_threshold
        self.wake_at = math.inf
        self._chosen: dict[Ask, deque[list[Lease]]] = {}
        self._scans: dict[tuple[SchedulingClass, bool], _Scan] = {}
        self._last_chosen = last._chosen if last else {}
        self._last_scans = {key: x for key, x in last._scans.items() if not x.sample} if last else {}
        self._weighed = self._wasted = 0

    @property
    def weighs_all(self) -> bool:
        return len(self._ledger.leases) <= self._threshold and self._weighed < _WEIGHED_PER_PASS

    def everything(self, right: PreemptionRight) -> list[Lease]:
        leases = list(right.preemptible_leases())
        self._weighed += len(leases)
        return leases

    def first_candidates(self, ask: Ask, taken: Container[Lease]) -> list[Lease]:
        """The ask's victims from the last pass, and some idle slots.

        Without the former, each pass could pick other victims, and orders would hop from lease to lease.
        """
        chosen = self._last_chosen.get(ask)
        idle = (lease for lease in self._ledger.idle if lease not in taken)
        return [*(chosen.popleft() if chosen else ()), *islice(idle, _first_width(ask))]

    def takeable_without_scan(self, priority: int, taken: Container[Lease]) -> list[Lease] | None:
        """For asks up to this priority that can neither evict a trial nor wait for one: all that their
        searches could take, which is the slots among `first_candidates` that run no trial. None if they might
        be given a sample too, since some elastic lease has spare pieces or a scan is under way.
        """
        scans = (*self._scans, *self._last_scans)
        if any(self._grown()) or any(not slow and each.priority <= priority for each, slow in scans):
            return None
        chosen = (lease for plans in self._last_chosen.values() for victims in plans for lease in victims)
        leases = dict.fromkeys((*self._ledger.idle, *chosen))
        return [x for x in leases if x.slot != SlotActivity.RUNNING and not x.ending and x not in taken]

    def sample(self, ask: Ask, right: PreemptionRight, slow: bool, taken: Container[Lease]) -> list[Lease]:
        """The scan's next leases; empty while it is backing off.

        Unless `slow`, only from nodes with a lease that could be interrupted.
        """
        key = class_of(ask), slow
        scan = self._scans.get(key) or self._last_scans.get(key)
        if scan and scan.retry_at > self._now:
            self._scans[key] = scan
            self.wake_at = min(self.wake_at, scan.retry_at)
            return []
        if not scan or scan.exhausted:
            candidates = right.preemptible_leases() if slow else self._interruptible(right)
            if not (first := next(candidates, None)):
                return []
            scan = _Scan(self._by_node(ask, chain([first], candidates)), _first_width(ask))
        self._scans[key] = scan
        if self._wasted > _WASTED_PER_PASS:
            self.wake_at = min(self.wake_at, self._now + _DEFER_SECONDS)
            return []
        sample = [lease for lease in scan.sample if _has_more(lease, taken)]
        while len(sample) < scan.width and (here := next(scan.nodes, None)) is not None:
            sample += [lease for lease in here if _has_more(lease, taken)]
        scan.sample, scan.exhausted = sample, len(sample) < scan.width
        return sample

    def found(self, ask: Ask, victims: Iterable[Lease]) -> None:
        self._chosen.setdefault(ask, deque()).append(list(victims))

    def failed(self, ask: Ask, slow: bool) -> None:
        """After a sample that gave no plan, widens the next one and backs off.

        The pause grows with the sample's size and with the number of scans before it in this pass.
        """
        scan = self._scans[class_of(ask), slow]
        self._wasted += len(scan.sample)
        pause = len(scan.sample) * _SECONDS_PER_LEASE * len(self._scans)
        scan.retry_at = self._now + pause + _RESCAN_SECONDS * scan.exhausted
        scan.sample, scan.width = [], min(scan.width * _WIDER, _WIDEST + _WIDER * _first_width(ask))
        self.wake_at = min(self.wake_at, scan.retry_at)

    def _grown(self) -> Iterator[Lease]:
        return (lease for lease in list(self._ledger.elastic) if lease.is_grown)

    def _interruptible(self, right: PreemptionRight) -> Iterator[Lease]:
        shrinkable = (lease for lease in self._grown() if right.applies_to(lease.job))
        return chain(shrinkable, right.preemptible_leases(evictable=True))

    def _by_node(self, ask: Ask, candidates: Iterable[Lease]) -> Iterator[list[Lease]]:
        """The leases on the candidates' nodes, by node: a large bundle needs several on one node."""
        ledger, request, seen = self._ledger, ask.request, set()
        bundles = set(request.bundles)
        # If a quota is in the way, a victim helps wherever it is. Otherwise its node must suit the request.
        anywhere = ledger.excess(ask.job.queue, ask.job.user, ask.job.spec.adaptive, ask.amounts)
        for name in (piece.node for candidate in candidates for piece in candidate.pieces):
            if name not in seen and (free := ledger.empty.free_by_node.get(name)):
                seen.add(name)
                if anywhere or not (mismatch(request.selector, free.labels) or all(map(free.short, bundles))):
                    yield list(ledger.nodes[name].leases.values())


def _has_more(lease: Lease, taken: Container[Lease]) -> bool:
    """An elastic lease that has given up some pieces may have more to give."""
    return not lease.ending and (lease not in taken or bool(lease.ask.request.spare))


def _first_width(ask: Ask) -> int:
    return _SAMPLE + _SAMPLE_PER_BUNDLE * len(ask.request.bundles)
