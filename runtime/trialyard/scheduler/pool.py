"""The rooms on offer, indexed so that finding the best one costs what changed since the last time."""

import heapq
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from trialyard.model.labels import Selector, mismatch
from trialyard.model.quantities import GPU, Bundle
from trialyard.scheduler.policy import Policy
from trialyard.scheduler.room import Room

_RANKINGS_KEPT = 1024
_NUMBER_BITS = 48
_NUMBER_MASK = 2**_NUMBER_BITS - 1
_SCORE_SHIFT = 2 * _NUMBER_BITS


@dataclass(eq=False, slots=True)
class Kind:
    """Nodes whose rooms are interchangeable, filtered and scored once. Once empty it is never refilled."""

    number: int
    room: Room
    nodes: dict[str, int]
    """Each with its place in the order of joining."""

    @property
    def tie(self) -> int:
        """Among equal scores, the node that joined first wins, whatever its kind."""
        return next(iter(self.nodes.values())) << _NUMBER_BITS | self.number


@dataclass(slots=True)
class _Ranking:
    epoch: int = 0
    seen: int = 0
    """Kinds with a lower number have been scored."""
    heap: list[int] = field(default_factory=list)
    """A score and a kind's `tie` in each integer: quicker than a pair to compare and to collect."""


class Pool:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.rooms: dict[str, Room] = {}
        self._kinds: dict[Hashable, Kind] = {}
        self._by_number: dict[int, Kind] = {}
        self._next_number = self._joined = 0
        self._ranking = lru_cache(maxsize=_RANKINGS_KEPT)(lambda bundle, selector: _Ranking())

    def set(self, node: str, room: Room | None) -> None:
        """Offers this room on the node, or with None, withdraws the node."""
        old = self.rooms.get(node)
        if room is None:
            self.rooms.pop(node, None)
        else:
            self.rooms[node] = room
        if old and room and old.key == room.key:
            return
        if not old:
            place = self._joined = self._joined + 1
        else:
            left = self._kinds[old.key]
            place = left.nodes.pop(node)
            if not left.nodes:
                del self._kinds[old.key], self._by_number[left.number]
        if room:
            if kind := self._kinds.get(room.key):
                kind.nodes[node] = place
            else:
                kind = Kind(self._next_number, room, {node: place})
                self._kinds[room.key] = self._by_number[kind.number] = kind
                self._next_number += 1

    def kinds(self, selector: Selector) -> Iterator[Kind]:
        """The kinds whose labels match, the most recently made first."""
        return (kind for kind in reversed(self._kinds.values()) if not mismatch(selector, kind.room.labels))

    def best(self, bundle: Bundle, selector: Selector) -> str | None:
        """The node that the policy prefers among those with room for the bundle."""
        heap = self._heap(bundle, selector)
        return next(iter(self._by_number[heap[0] & _NUMBER_MASK].nodes)) if heap else None

    def ranked(self, bundle: Bundle, selector: Selector) -> Iterator[Kind]:
        """The kinds with room for the bundle, the policy's favourite first. Good until the pool changes."""
        heap = self._heap(bundle, selector)
        frontier = [(heap[0], 0)] if heap else []
        while frontier:
            entry, index = heapq.heappop(frontier)
            if kind := self._by_number.get(entry & _NUMBER_MASK):
                yield kind
            for child in range(2 * index + 1, min(2 * index + 3, len(heap))):
                heapq.heappush(frontier, (heap[child], child))

    def _heap(self, bundle: Bundle, selector: Selector) -> list[int]:
        """Up to date, and with a kind that still exists on top."""
        ranking, living = self._ranking(bundle, selector), self._by_number
        if ranking.epoch != self.policy.epoch:
            ranking.epoch, ranking.seen, ranking.heap = self.policy.epoch, 0, []
        elif len(ranking.heap) > 64 + 2 * len(living):
            ranking.heap = sorted([entry for entry in ranking.heap if entry & _NUMBER_MASK in living])
        if ranking.seen < self._next_number:
            self._catch_up(ranking, bundle, selector)
        heap = ranking.heap
        while heap:
            if not (kind := living.get(heap[0] & _NUMBER_MASK)):
                heapq.heappop(heap)
            elif (entry := heap[0] >> _SCORE_SHIFT << _SCORE_SHIFT | kind.tie) != heap[0]:
                heapq.heapreplace(heap, entry)
            else:
                break
        return heap

    def _catch_up(self, ranking: _Ranking, bundle: Bundle, selector: Selector) -> None:
        asked = dict(bundle)
        seen, gpu, others, new = ranking.seen, asked.pop(GPU, 0), asked.items(), []
        for kind in reversed(self._by_number.values()):
            if kind.number < seen:
                break
            room = kind.room
            # `Room.short`, spelled out: this loop is the hottest in the core.
            if room.largest_gpu >= gpu:
                free = room.free
                for name, units in others:
                    if free.get(name, 0) < units:
                        break
                else:
                    if not (selector and mismatch(selector, room.labels)):
                        new.append(kind)
        ranking.seen = self._next_number
        if new:
            for kind, score in zip(new, self.policy.scores([kind.room for kind in new], bundle), strict=True):
                heapq.heappush(ranking.heap, score << _SCORE_SHIFT | kind.tie)
