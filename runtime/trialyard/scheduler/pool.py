"""The rooms on offer, indexed so that finding the best one costs what changed since the last time."""

import heapq
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from trialyard.model.labels import Selector, mismatch
from trialyard.model.quantities import GPU, Bundle
from trialyard.scheduler.policy import Policy
from trialyard.scheduler.room import Room

_RANKINGS_KEPT = 1024
_NUMBER_BITS = 48
_NUMBER_MASK = 2**_NUMBER_BITS - 1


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
    heap: list[int] = field(default_factory=list)
    """A score and a kind's number in each integer, which is quicker to compare than a pair and no work to collect."""


class Pool:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.rooms: dict[str, Room] = {}
        self._kinds: dict[Hashable, Kind] = {}
        self._by_number: dict[int, Kind] = {}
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
                del self._kinds[old.key], self._by_number[kind.number]
        if room:
            kind = self._kinds.setdefault(room.key, Kind(self._next_number, room))
            if not kind.nodes:
                self._by_number[kind.number] = kind
                self._next_number += 1
            kind.nodes[node] = None

    def kinds(self, selector: Selector) -> Iterator[Kind]:
        """The kinds whose labels match, the most recently made first."""
        return (kind for kind in reversed(self._kinds.values()) if not mismatch(selector, kind.room.labels))

    def best(self, bundle: Bundle, selector: Selector) -> str | None:
        """The node that the policy prefers among those with room for the bundle."""
        heap = self._ranking(bundle, selector).heap
        while heap:
            if kind := self._by_number.get(heap[0] & _NUMBER_MASK):
                return next(iter(kind.nodes))
            heapq.heappop(heap)
        return None

    def _ranking(self, bundle: Bundle, selector: Selector) -> _Ranking:
        ranking = self._rankings.pop((bundle, selector), None)
        if not ranking or ranking.epoch != self.policy.epoch or len(ranking.heap) > 64 + 4 * len(self._kinds):
            ranking = _Ranking(self.policy.epoch)
        self._rankings[bundle, selector] = ranking
        if len(self._rankings) > _RANKINGS_KEPT:
            del self._rankings[next(iter(self._rankings))]
        if ranking.seen < self._next_number:
            self._catch_up(ranking, bundle, selector)
        return ranking

    def _catch_up(self, ranking: _Ranking, bundle: Bundle, selector: Selector) -> None:
        seen, gpu, new = ranking.seen, dict(bundle).get(GPU, 0), []
        for kind in reversed(self._by_number.values()):
            if kind.number < seen:
                break
            room = kind.room
            # The first test only saves time: in a busy cluster it turns most kinds away without a call.
            if (
                room.largest_gpu >= gpu
                and not (selector and mismatch(selector, room.labels))
                and not room.short(bundle)
            ):
                new.append(kind)
        ranking.seen = self._next_number
        if new:
            for kind, score in zip(new, self.policy.scores([kind.room for kind in new], bundle), strict=True):
                heapq.heappush(ranking.heap, score << _NUMBER_BITS | kind.number)
