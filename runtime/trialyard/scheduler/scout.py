"""Which leases a search for victims weighs, and when, so that a pass does not grow with the cluster."""

import math
from collections import deque
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from trialyard.model.labels import mismatch
from trialyard.scheduler.claims import Claim
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.line import Lane, lane_of
from trialyard.scheduler.state import Ask, Lease

CROWD = 256
"""With more leases than this in the cluster, a search weighs a sample of them."""
_THOROUGH = 2000
"""So does any search once its pass has weighed this many."""
_SAMPLE, _SAMPLE_PER_BUNDLE = 16, 8
_WIDER, _WIDEST = 4, 256
_IN_VAIN = 100
"""Sampled leases that a pass may weigh to no effect. Further lanes are left to a later pass."""
_LATER = 0.25
_SECONDS_PER_LEASE = 0.001
_REST = 2.0
"""Seconds from a walk that found nothing to the next."""


@dataclass
class _Hunt:
    """One lane's walk over the leases in its reach, which goes on from pass to pass until it finds room."""

    nodes: Iterator[list[Lease]]
    width: int
    sample: list[Lease] = field(default_factory=list)
    retry_at: float = 0.0
    exhausted: bool = False


class Scout:
    """Serves one pass, and is read by the next. Losing it costs some searching and nothing else."""

    def __init__(self, ledger: Ledger, last: "Scout | None", now: float, crowd: int) -> None:
        self._ledger, self._now, self._crowd = ledger, now, crowd
        self.wake_at = math.inf
        self._chosen: dict[Ask, deque[list[Lease]]] = {}
        self._hunts: dict[tuple[Lane, bool], _Hunt] = {}
        self._last_chosen = last._chosen if last else {}
        self._last_hunts = {key: h for key, h in last._hunts.items() if not h.sample} if last else {}
        self._weighed = self._in_vain = 0

    @property
    def thorough(self) -> bool:
        return len(self._ledger.leases) <= self._crowd and self._weighed < _THOROUGH

    def everything(self, claim: Claim) -> list[Lease]:
        leases = list(claim.leases_in_reach())
        self._weighed += len(leases)
        return leases

    def at_hand(self, ask: Ask, taken: Container[Lease]) -> list[Lease]:
        """Idle slots, and those that are giving way to the ask, or orders would hop from lease to lease."""
        ways = self._last_chosen.get(ask)
        idle = (lease for lease in self._ledger.idle if lease not in taken)
        return [*(ways.popleft() if ways else ()), *islice(idle, _first_width(ask))]

    def sample(self, ask: Ask, claim: Claim, slow: bool, taken: Container[Lease]) -> list[Lease]:
        """The next leases to weigh, if it is time. Unless `slow`, around those that could be interrupted."""
        key = lane_of(ask), slow
        hunt = self._hunts.get(key) or self._last_hunts.get(key)
        if hunt and hunt.retry_at > self._now:
            self._hunts[key] = hunt
            self.wake_at = min(self.wake_at, hunt.retry_at)
            return []
        if not hunt or hunt.exhausted:
            leads = claim.leases_in_reach() if slow else self._interruptible(claim)
            if not (first := next(leads, None)):
                return []
            hunt = _Hunt(self._by_node(ask, chain([first], leads)), _first_width(ask))
        self._hunts[key] = hunt
        if self._in_vain > _IN_VAIN:
            self.wake_at = min(self.wake_at, self._now + _LATER)
            return []
        sample = [lease for lease in hunt.sample if _has_more(lease, taken)]
        while len(sample) < hunt.width and (here := next(hunt.nodes, None)) is not None:
            sample += [lease for lease in here if _has_more(lease, taken)]
        hunt.sample, hunt.exhausted = sample, len(sample) < hunt.width
        return sample

    def found(self, ask: Ask, victims: Iterable[Lease]) -> None:
        self._chosen.setdefault(ask, deque()).append(list(victims))

    def failed(self, ask: Ask, slow: bool) -> None:
        """The next sample is wider. It waits the longer, the more this one cost and the later its lane is."""
        hunt = self._hunts[lane_of(ask), slow]
        self._in_vain += len(hunt.sample)
        pause = len(hunt.sample) * _SECONDS_PER_LEASE * len(self._hunts)
        hunt.retry_at = self._now + pause + _REST * hunt.exhausted
        hunt.sample, hunt.width = [], min(hunt.width * _WIDER, _WIDEST + _WIDER * _first_width(ask))
        self.wake_at = min(self.wake_at, hunt.retry_at)

    def _interruptible(self, claim: Claim) -> Iterator[Lease]:
        grown = (x for x in list(self._ledger.elastic) if len(x.pieces) > len(x.ask.request.bundles))
        return chain((x for x in grown if claim.reaches(x.job)), claim.leases_in_reach(evictable=True))

    def _by_node(self, ask: Ask, leads: Iterable[Lease]) -> Iterator[list[Lease]]:
        """A node's leases go together, since a large bundle needs several victims on one node."""
        ledger, request, seen = self._ledger, ask.request, set()
        bundles = set(request.bundles)
        # A queue at its limit gains from a victim wherever that sits.
        anywhere = ledger.excess(ask.job.queue, ask.job.spec.adaptive, ask.amounts)
        for name in (piece.node for lead in leads for piece in lead.pieces):
            if name not in seen and (room := ledger.empty.rooms.get(name)):
                seen.add(name)
                if anywhere or not (mismatch(request.selector, room.labels) or all(map(room.short, bundles))):
                    yield list(ledger.nodes[name].leases.values())


def _has_more(lease: Lease, taken: Container[Lease]) -> bool:
    """An elastic lease that has given up some pieces may have more to give."""
    return not lease.ending and (lease not in taken or bool(lease.ask.request.spare))


def _first_width(ask: Ask) -> int:
    return _SAMPLE + _SAMPLE_PER_BUNDLE * len(ask.request.bundles)
