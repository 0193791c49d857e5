"""Finding a node for every bundle of a request, or none at all."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import islice

from trialyard.model.labels import Selector
from trialyard.model.quantities import GPU, GPU_MEMORY, STEP, Bundle, make_bundle, total_of
from trialyard.model.request import PACK, SPREAD, STRICT_PACK, STRICT_SPREAD, Request
from trialyard.scheduler.free_resources import SEPARATE_GPU, SMALLEST_GPU, FreeResources, Piece
from trialyard.scheduler.pool import NodeGroup, Pool

Placement = tuple[Piece, ...]

_DEAD_ENDS = 2000
"""Packing unlike bundles is NP-hard, so the search gives up after this many."""
_SHORTLIST = 16


def place(pool: Pool, request: Request) -> Placement | None:
    """Where the request would go. Allocates nothing."""
    bundles = request.bundles
    if len(bundles) == 1:
        node = pool.best(bundles[0], request.selector)
        return None if node is None else (pool.free_by_node[node].piece(node, bundles[0]),)
    if any(pool.best(bundle, request.selector) is None for bundle in set(bundles)):
        return None
    if request.strategy in (PACK, STRICT_PACK):
        for group in pool.ranked(_as_one(bundles), request.selector):
            if whole := pieces_on(pool.free_by_node, bundles, [next(iter(group.nodes))] * len(bundles)):
                return whole
    return None if request.strategy == STRICT_PACK else _Search(pool, request).run()


def can_place(pool: Pool, request: Request) -> bool:
    if len(request.bundles) == 1:  # This is most requests, and their devices need not be chosen.
        return pool.best(request.bundles[0], request.selector) is not None
    return place(pool, request) is not None


def pieces_on(
    free_by_node: Mapping[str, FreeResources], bundles: Sequence[Bundle], nodes: Sequence[str]
) -> Placement | None:
    """The bundles on these nodes with their devices, if they fit."""
    left: dict[str, FreeResources] = {}
    pieces = []
    for bundle, node in zip(bundles, nodes, strict=True):
        free = left.get(node) or free_by_node.get(node)
        if free is None or free.short(bundle):
            return None
        pieces.append(free.piece(node, bundle))
        if len(pieces) < len(bundles):
            left[node] = free.take(bundle, pieces[-1].devices)
    return tuple(pieces)


def _as_one(bundles: Sequence[Bundle]) -> Bundle:
    """A bundle that fits wherever these all do. Fractions of a GPU cannot be added, as they may split up."""
    gpus, total = [dict(bundle).get(GPU, 0) for bundle in bundles], total_of(bundles)
    for name in total.keys() & {GPU_MEMORY, SMALLEST_GPU}:
        total[name] = max(dict(bundle).get(name, 0) for bundle in bundles)
    return make_bundle(
        total | {GPU: sum(each for each in gpus if each >= STEP) or max(gpus), SEPARATE_GPU: 0}
    )


def _holding(pool: Pool, bundle: Bundle, copies: int, selector: Selector) -> Iterator[NodeGroup]:
    ranked = pool.ranked(_as_one([bundle] * copies), selector)
    return (group for group in ranked if group.free.copies(bundle) >= copies)


def _shortlist(pool: Pool, request: Request) -> list[NodeGroup]:
    """The node groups worth searching, so that a search does not grow with the cluster.

    Each bundle adds all the groups that fit it, or at least as many as the request has bundles, so a request
    that can be placed at all can be placed on these. Bundles that are alike also add groups whose nodes take
    several of them.
    """
    selector, groups = request.selector, {}
    for bundle, count in Counter(request.bundles).items():
        amounts = {1}
        if request.strategy == PACK and count > 1:
            most = 1 + bisect_left(
                range(2, count + 1), True, key=lambda n: not any(_holding(pool, bundle, n, selector))
            )
            amounts |= {most, count % most or most, *(2**power for power in range(most.bit_length()))}
        for copies in sorted(amounts):
            for group in islice(_holding(pool, bundle, copies, selector), _SHORTLIST + len(request.bundles)):
                groups[group.number] = group
    return list(groups.values())


class _Search:
    """Depth first over several nodes: the gang, then the bundles with the fewest places to go."""

    def __init__(self, pool: Pool, request: Request) -> None:
        self._pool, self._request = pool, request
        self._groups = _shortlist(pool, request)
        self._orders: dict[tuple[Bundle, int], list[NodeGroup]] = {}
        self._first_rank = request.first_rank
        self._places = {bundle: self._count_places(bundle) for bundle in set(request.bundles)}

    def run(self) -> Placement | None:
        if any(self._places[bundle] < count for bundle, count in Counter(self._request.bundles).items()):
            return None
        steps = self._steps()
        chosen: list[str] = []
        stack = [self._choices(steps, 0, {}, chosen)]
        visited: set[Hashable] = set()
        dead_ends = 0
        while stack and dead_ends < _DEAD_ENDS:
            del chosen[len(stack) - 1 :]
            choice = next(stack[-1], None)
            if choice is None:
                stack.pop()
                dead_ends += 1
                continue
            node, used = choice
            chosen.append(node)
            if len(chosen) == len(steps):
                if placement := self._finish(steps, chosen):
                    return placement
                dead_ends += 1
            elif (state := (len(chosen), frozenset((n, r.key) for n, r in used.items()))) not in visited:
                visited.add(state)
                stack.append(self._choices(steps, len(chosen), used, list(chosen)))
        return None

    def _count_places(self, bundle: Bundle) -> int:
        most = 1 if self._request.strategy == STRICT_SPREAD else len(self._request.bundles)
        return sum(min(most, group.free.copies(bundle)) * len(group.nodes) for group in self._groups)

    def _steps(self) -> list[list[int]]:
        """Each step puts these bundles, which are alike, on one node."""
        bundles = self._request.bundles
        ranks = list(range(self._first_rank, len(bundles)))
        gang = [ranks] if self._request.colocate and ranks else [[index] for index in ranks]
        rest = sorted(range(self._first_rank), key=lambda i: (self._places[bundles[i]], bundles[i]))
        return gang + [[index] for index in rest]

    def _choices(
        self, steps: list[list[int]], depth: int, used: dict[str, FreeResources], chosen: list[str]
    ) -> Iterator[tuple[str, dict[str, FreeResources]]]:
        """Each node that could take this step, best first, with what would be left on the nodes used."""
        bundles, step = self._request.bundles, steps[depth]
        for node in self._preferred(steps, depth, used, chosen):
            if after := (used.get(node) or self._pool.free_by_node[node]).take_all(bundles[i] for i in step):
                yield node, used | {node: after}

    def _preferred(
        self, steps: list[list[int]], depth: int, used: dict[str, FreeResources], chosen: list[str]
    ) -> Iterator[str]:
        bundles, strategy = self._request.bundles, self._request.strategy
        bundle = bundles[steps[depth][0]]
        if strategy == PACK:
            yield from used
        if steps[depth][0] >= self._first_rank:
            together = self._request.gang - depth
        else:
            together = sum(bundles[step[0]] == bundle for step in steps[depth:]) if strategy == PACK else 1
        for group in self._in_order(bundle, together):
            yield from islice((name for name in group.nodes if name not in used), 1)
        if strategy == SPREAD:
            yield from sorted(used, key=chosen.count)

    def _in_order(self, bundle: Bundle, together: int) -> list[NodeGroup]:
        """The groups that take the most of `together` copies first, and then in the policy's order."""
        if (bundle, together) not in self._orders:
            entries = []
            for group in self._groups:
                if copies := min(together, group.free.copies(bundle)):
                    entries.append((copies, group))
            scores: dict[NodeGroup, int] = {}
            for copies in {copies for copies, _ in entries}:
                groups = [group for each, group in entries if each == copies]
                free_by_node, as_one = [group.free for group in groups], _as_one([bundle] * copies)
                scores.update(zip(groups, self._pool.scores(free_by_node, as_one), strict=True))
            entries.sort(key=lambda entry: (-entry[0], scores[entry[1]], entry[1].number))
            self._orders[bundle, together] = [group for _, group in entries]
        return self._orders[bundle, together]

    def _finish(self, steps: list[list[int]], chosen: list[str]) -> Placement | None:
        by_index = {index: node for step, node in zip(steps, chosen, strict=True) for index in step}
        nodes = [by_index[index] for index in range(len(by_index))]
        nodes[self._first_rank :] = Counter(nodes[self._first_rank :]).elements()
        return pieces_on(self._pool.free_by_node, self._request.bundles, nodes)
