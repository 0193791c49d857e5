"""The mix of requests, learned as they arrive."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from trialyard.model.labels import Selector
from trialyard.model.quantities import CPU, GPU, MEMORY, STEP, Bundle

SHAPES = 48
"""How many of the commonest shapes a forecast holds."""
_SHAPES_COUNTED = 1024
_SAME_WITHIN = 1.3
"""Amounts are grouped in steps of this factor, so that 11.3 and 11.4 CPUs make one shape."""
_HALVE_AT = 4096
_DRIFT = 0.15
"""The share of requests that a forecast may have wrong. A new one has every node scored again."""
_PRIOR = 4
"""A whole GPU counts as asked for this often, so that a short history does not get devices broken up."""


class Shape(NamedTuple):
    amounts: dict[str, int]
    selector: Selector
    weight: float


class Forecast(NamedTuple):
    shapes: list[Shape]
    """GPU requests to expect. The weights sum to 1."""
    per_gpu: dict[str, float]
    """The CPU and memory asked for with each unit of GPU, counting work that wants no GPU."""


@dataclass(slots=True)
class _Group:
    selector: Selector
    count: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)


class Mix:
    """Counts bundles by shape. Old counts fade, so that it follows a team whose work changes."""

    def __init__(self) -> None:
        self._groups: dict[Hashable, _Group] = {}
        self._total = 0.0
        self._until_review = 0
        self._forecast_shares: dict[Hashable, float] = {}

    def add(self, bundle: Bundle, selector: Selector) -> Forecast | None:
        """Returns a new forecast if the last one has gone out of date."""
        key = _sizes(bundle), selector
        group = self._groups.get(key) or self._groups.setdefault(key, _Group(selector))
        group.count += 1
        for name, units in bundle:
            group.sums[name] = group.sums.get(name, 0.0) + units
        self._total += 1
        if self._total >= _HALVE_AT or len(self._groups) > _SHAPES_COUNTED:
            self._fade()
        self._until_review -= 1
        first_gpu = not self._forecast_shares and GPU in group.sums
        return self._review() if first_gpu or (self._forecast_shares and self._until_review <= 0) else None

    def _fade(self) -> None:
        kept = sorted(self._groups.items(), key=lambda item: -item[1].count)[: _SHAPES_COUNTED // 2]
        self._groups = {
            key: _Group(group.selector, group.count / 2, {k: v / 2 for k, v in group.sums.items()})
            for key, group in kept
            if group.count > 0.1
        }
        self._total = sum(group.count for group in self._groups.values())

    def _review(self) -> Forecast | None:
        self._until_review = int(self._total // 8)
        shares = {key: group.count / self._total for key, group in self._groups.items()}
        if (
            sum(max(0.0, share - self._forecast_shares.get(key, 0.0)) for key, share in shares.items())
            <= _DRIFT
        ):
            return None
        self._forecast_shares = shares
        return self._forecast()

    def _forecast(self) -> Forecast:
        prior = _Group((), _PRIOR, {CPU: _PRIOR * STEP, GPU: _PRIOR * STEP})
        wanting = sorted((each for each in self._groups.values() if GPU in each.sums), key=lambda g: -g.count)
        groups = [prior, *wanting[: SHAPES - 1]]
        # The root gives rare shapes, which tend to be the large ones, more say than their count.
        whole = sum(math.sqrt(group.count) for group in groups)
        shapes = [
            Shape({k: round(v / g.count) for k, v in g.sums.items()}, g.selector, math.sqrt(g.count) / whole)
            for g in groups
        ]
        asked: Counter[str] = Counter()
        for group in self._groups.values():
            asked.update(group.sums)
        per_gpu = {name: asked[name] / asked[GPU] for name in (CPU, MEMORY) if asked[name] and asked[GPU]}
        return Forecast(shapes, per_gpu)


@lru_cache(maxsize=_SHAPES_COUNTED)
def _sizes(bundle: Bundle) -> Hashable:
    return tuple([(k, v if k == GPU else round(math.log(v, _SAME_WITHIN))) for k, v in bundle])
