"""The rooms on offer, indexed so that finding the best one costs what changed since the last time."""

import heapq
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from trialyard.model.labels import Selector, mismatch
from trialyard.model.quantities import Bundle
from trialyard.scheduler.policy import Policy
from trialyard.scheduler.room import Room

_RANKINGS_KEPT = 1024


@dataclass(eq=False, slots=True)
class Kind:
    """Nodes whose rooms are interchangeable, filtered and scored once. Once empty it is never refilled."""

    number: int
    room: Room
    nodes: dict[str, None] = field(default_factory=dict)


@dataclass(slots=True)
class _Ranking:
    epoch: int
    seen: int = 0
    """Kinds with a lower number have been scored."""
    heap: list[tuple[float, int, Kind]] = field(default_factory=list)


class Pool:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.rooms: dict[str, Room] = {}
        self._kinds: dict[Hashable, Kind] = {}
        self._next_number = 0
        self._rankings: dict[tuple[Bundle, Selector], _Ranking] = {}

    def set(self, node: str, room: Room | None) -> None:
        """Offers this room on the node, or with None, withdraws the node."""
        old = self.rooms.get(node)
        if room is None:
            self.rooms.pop(node, None)
        else:
            self.rooms[node] = room
        if old and room and old.key == room.key:
            return
        if old:
            kind = self._kinds[old.key]
            del kind.nodes[node]
            if not kind.nodes:
                del self._kinds[old.key]
        if room:
            if room.key not in self._kinds:
                self._kinds[room.key] = Kind(self._next_number, room)
                self._next_number += 1
            self._kinds[room.key].nodes[node] = None

    def kinds(self, selector: Selector) -> Iterator[Kind]:
        """The kinds whose labels match, the most recently made first."""
        return (kind for kind in reversed(self._kinds.values()) if not mismatch(selector, kind.room.labels))

    def best(self, bundle: Bundle, selector: Selector) -> str | None:
        """The node that the policy prefers among those with room for the bundle."""
        heap = self._ranking(bundle, selector).heap
        while heap and not heap[0][2].nodes:
            heapq.heappop(heap)
        return next(iter(heap[0][2].nodes)) if heap else None

    def _ranking(self, bundle: Bundle, selector: Selector) -> _Ranking:
        ranking = self._rankings.pop((bundle, selector), None)
        if not ranking or ranking.epoch != self.policy.epoch or len(ranking.heap) > 64 + 4 * len(self._kinds):
            ranking = _Ranking(self.policy.epoch)
        self._rankings[bundle, selector] = ranking
        if len(self._rankings) > _RANKINGS_KEPT:
            del self._rankings[next(iter(self._rankings))]

        new = []
        for kind in reversed(self._kinds.values()):
            if kind.number < ranking.seen:
                break
            if not kind.room.short(bundle) and not mismatch(selector, kind.room.labels):
                new.append(kind)
        ranking.seen = self._next_number
        if new:
            for kind, score in zip(new, self.policy.scores([kind.room for kind in new], bundle), strict=True):
                heapq.heappush(ranking.heap, (score, kind.number, kind))
        return ranking
