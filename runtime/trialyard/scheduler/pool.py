"""What is free on each node, indexed so that finding the best node costs only what has changed."""

import heapq
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from trialyard.model.labels import Selector, mismatch
from trialyard.model.quantities import GPU, Bundle
from trialyard.scheduler.free_resources import BY_DEVICE, FreeResources
from trialyard.scheduler.policy import Policy

_RANKINGS_KEPT = 1024
_NUMBER_BITS = 48
_NUMBER_MASK = 2**_NUMBER_BITS - 1
_SCORE_SHIFT = 2 * _NUMBER_BITS


@dataclass(eq=False, slots=True)
class NodeGroup:
    """Nodes with the same free resources and labels, which are filtered and scored once for all of them.

    A group that becomes empty is dropped for good, so its number in a heap is known to be out of date.
    """

    number: int
    free: FreeResources
    nodes: dict[str, int]
    """Each with its place in the order of joining."""
    tie: int = 0
    """Among equal scores, the node that joined first wins, whatever its group."""

    def update_tie(self) -> None:
        """Call it whenever the group's first node may have changed."""
        self.tie = next(iter(self.nodes.values())) << _NUMBER_BITS | self.number


class _Ranking:
    """The groups that fit one bundle and selector, in the policy's order."""

    def __init__(self, bundle: Bundle, selector: Selector) -> None:
        self.bundle, self.selector = bundle, selector
        asked = dict(bundle)
        self.is_by_device = not BY_DEVICE.isdisjoint(asked)
        self.gpu = asked.pop(GPU, 0)
        self.non_gpu = () if self.is_by_device else tuple(asked.items())
        self.epoch = 0
        self.seen = 0
        """Groups with a lower number have been scored."""
        self.heap: list[int] = []
        """Each integer packs a score and a group's `tie`, which is quicker to compare than a pair."""


class Pool:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.free_by_node: dict[str, FreeResources] = {}
        self._groups: dict[Hashable, NodeGroup] = {}
        self._by_number: dict[int, NodeGroup] = {}
        self._next_number = self._joined = 0
        self._ranking = lru_cache(maxsize=_RANKINGS_KEPT)(_Ranking)

    def set(self, node: str, free: FreeResources | None) -> None:
        """Offers these resources on the node, or with None, withdraws the node."""
        old = self.free_by_node.get(node)
        if free is None:
            self.free_by_node.pop(node, None)
        else:
            self.free_by_node[node] = free
        if old and free and old.key == free.key:
            return
        if not old:
            place = self._joined = self._joined + 1
        else:
            left = self._groups[old.key]
            place = left.nodes.pop(node)
            if left.nodes:
                left.update_tie()
            else:
                del self._groups[old.key], self._by_number[left.number]
        if free:
            if group := self._groups.get(free.key):
                group.nodes[node] = place
            else:
                group = NodeGroup(self._next_number, free, {node: place})
                group.update_tie()
                self._groups[free.key] = self._by_number[group.number] = group
                self._next_number += 1

    def groups(self, selector: Selector) -> Iterator[NodeGroup]:
        """The groups whose labels match, the most recently made first."""
        return (
            group for group in reversed(self._groups.values()) if not mismatch(selector, group.free.labels)
        )

    def best(self, bundle: Bundle, selector: Selector) -> str | None:
        """The node that the policy prefers among those that fit the bundle."""
        heap = self._heap(bundle, selector)
        return next(iter(self._by_number[heap[0] & _NUMBER_MASK].nodes)) if heap else None

    def ranked(self, bundle: Bundle, selector: Selector) -> Iterator[NodeGroup]:
        """The groups that fit the bundle, the policy's favourite first. Valid until the pool changes."""
        heap = self._heap(bundle, selector)
        frontier = [(heap[0], 0)] if heap else []
        while frontier:
            entry, index = heapq.heappop(frontier)
            if group := self._by_number.get(entry & _NUMBER_MASK):
                yield group
            for child in range(2 * index + 1, min(2 * index + 3, len(heap))):
                heapq.heappush(frontier, (heap[child], child))

    def scores(self, candidates: Sequence[FreeResources], bundle: Bundle) -> Sequence[int]:
        """The policy's, which knows only of bundles as they are booked."""
        if BY_DEVICE.isdisjoint(dict(bundle)):
            return self.policy.scores(candidates, bundle)
        return [self.policy.scores([free], free.piece("", bundle).bundle)[0] for free in candidates]

    def _heap(self, bundle: Bundle, selector: Selector) -> list[int]:
        """The bundle's ranking, brought up to date, and with a group that still exists on top."""
        ranking, living = self._ranking(bundle, selector), self._by_number
        if ranking.epoch != self.policy.epoch:
            ranking.epoch, ranking.seen, ranking.heap = self.policy.epoch, 0, []
        elif len(ranking.heap) > 64 + 2 * len(living):
            ranking.heap = sorted([entry for entry in ranking.heap if entry & _NUMBER_MASK in living])
        if ranking.seen < self._next_number:
            self._catch_up(ranking)
        heap = ranking.heap
        while heap:
            if not (group := living.get(heap[0] & _NUMBER_MASK)):
                heapq.heappop(heap)
            elif (entry := heap[0] >> _SCORE_SHIFT << _SCORE_SHIFT | group.tie) != heap[0]:
                heapq.heapreplace(heap, entry)
            else:
                break
        return heap

    def _catch_up(self, ranking: _Ranking) -> None:
        """Scores the groups that have been made since the ranking was last read."""
        bundle, selector, seen = ranking.bundle, ranking.selector, ranking.seen
        gpu, others, new = ranking.gpu, ranking.non_gpu, []
        for group in reversed(self._by_number.values()):
            if group.number < seen:
                break
            free = group.free
            # `FreeResources.short`, spelled out: this loop is the hottest in the core.
            if free.largest_gpu >= gpu:
                non_gpu = free.non_gpu
                for name, units in others:
                    if non_gpu.get(name, 0) < units:
                        break
                else:
                    if not (selector and mismatch(selector, free.labels)):
                        new.append(group)
        ranking.seen = self._next_number
        if ranking.is_by_device:
            new = [group for group in new if not group.free.short(bundle)]
        if new:
            for group, score in zip(new, self.scores([group.free for group in new], bundle), strict=True):
                heapq.heappush(ranking.heap, score << _SCORE_SHIFT | group.tie)
