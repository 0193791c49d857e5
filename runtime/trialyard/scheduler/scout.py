"""Which leases a search for victims weighs, and how often, so that a pass does not grow with the cluster."""

import math
from collections.abc import Container, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from trialyard.model.labels import mismatch
from trialyard.scheduler.claims import Claim
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.line import Lane, lane_of
from trialyard.scheduler.state import Ask, Lease

CROWD = 256
"""While the cluster has no more leases than this, a search weighs all that are in reach."""
_SAMPLE, _SAMPLE_PER_BUNDLE = 16, 8
_WIDER, _WIDEST = 8, 16_384
_IN_VAIN = 200
"""Leases that a pass may weigh to no effect. Further lanes are left to a later pass."""
_LATER = 0.25
_SECONDS_PER_LEASE = 0.002


class _Failure(NamedTuple):
    retry_at: float
    width: int
    """How many leases the next search weighs."""


class Scout:
    """Serves one pass, and is read by the next. Losing it costs some searching and nothing else."""

    def __init__(self, ledger: Ledger, last: "Scout | None", now: float) -> None:
        self._ledger, self._now = ledger, now
        self.crowded = len(ledger.leases) > CROWD
        self.wake_at = math.inf
        self._chosen: dict[Ask, list[Lease]] = {}
        self._failures: dict[Lane, _Failure] = {}
        self._last_chosen = last._chosen if last else {}
        self._last_failures = last._failures if last else {}
        self._in_vain = 0

    def leases(self, ask: Ask, claim: Claim, owed: bool, taken: Container[Lease]) -> list[Lease] | None:
        """None if this is not the time to search. An ask that is owed room always searches."""
        lane = lane_of(ask)
        failure = self._last_failures.get(lane, _Failure(self._now, 0))
        if not owed and (failure.retry_at > self._now or self._in_vain > _IN_VAIN):
            self._put_off(lane, failure)
            return None
        if not self.crowded:
            return list(claim.leases_in_reach())
        # Those that are already giving way come first, or orders would hop from one lease to another.
        chosen = [lease for lease in self._last_chosen.get(ask, ()) if lease not in taken]
        width = _first_width(ask)
        width = max(width, len(chosen) // ask.unmet if owed else failure.width)
        sample = dict.fromkeys(chosen[:width])
        for neighbours in self._by_node(ask, chain(chosen, claim.leases_in_reach()), taken):
            sample.update(dict.fromkeys(neighbours))
            if len(sample) >= width:
                break
        return list(sample)

    def found(self, ask: Ask, victims: Iterable[Lease]) -> None:
        self._chosen.setdefault(ask, []).extend(victims)

    def failed(self, ask: Ask, weighed: int) -> None:
        """The next search is wider. It waits the longer, the more this one cost and the later its lane is."""
        self._in_vain += weighed
        if weighed and (self.crowded or self._in_vain > _IN_VAIN):
            pause = weighed * _SECONDS_PER_LEASE * (1 + len(self._failures))
            self._put_off(lane_of(ask), _Failure(self._now + pause, min(_WIDEST, weighed * _WIDER)))

    def _put_off(self, lane: Lane, failure: _Failure) -> None:
        self._failures[lane] = failure
        due = failure.retry_at if failure.retry_at > self._now else self._now + _LATER
        self.wake_at = min(self.wake_at, due)

    def _by_node(self, ask: Ask, leads: Iterable[Lease], taken: Container[Lease]) -> Iterator[list[Lease]]:
        """A node's leases go together, since a large bundle needs several victims on one node."""
        request, seen = ask.request, set()
        bundles = set(request.bundles)
        # A queue at its limit gains from a victim wherever that sits.
        anywhere = self._ledger.excess(ask.job.queue, ask.job.spec.adaptive, ask.amounts)
        for lead in leads:
            if lead.ending:
                continue
            for name, _, _ in lead.pieces:
                if name in seen:
                    continue
                seen.add(name)
                room = self._ledger.empty.rooms[name]
                if anywhere or not (mismatch(request.selector, room.labels) or all(map(room.short, bundles))):
                    here = self._ledger.nodes[name].leases.values()
                    # An elastic lease that has given up some pieces may have more to give.
                    yield [x for x in here if not x.ending and (x not in taken or x.ask.request.spare)]


def _first_width(ask: Ask) -> int:
    return _SAMPLE + _SAMPLE_PER_BUNDLE * len(ask.request.bundles)
