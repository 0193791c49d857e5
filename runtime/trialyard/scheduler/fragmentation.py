"""How much of a node's free GPU the expected requests could use, and how much a bundle would spoil."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from trialyard.model.labels import mismatch
from trialyard.model.quantities import GPU, STEP, Amounts, Bundle
from trialyard.scheduler.free_resources import FreeResources
from trialyard.scheduler.mix import Forecast

ShapeSet = int
"""Some of the forecast's shapes, one bit for each."""


class _Thresholds(NamedTuple):
    """Which of the forecast's shapes an amount of one resource, other than GPU, is enough for."""

    name: str
    needs: list[int]
    """Ascending."""
    enough: list[ShapeSet]
    """`enough[n]` is for an amount that reaches the first n needs."""
    per_gpu: float
    """Zero if the forecast has no rate for it."""


class _Prices(dict[int, float]):
    """What a stretch of free GPU is worth to some shapes, by its units. Filled in on demand."""

    def __init__(self, weight_by_gpu: dict[int, float]) -> None:
        self._weights = weight_by_gpu

    def __missing__(self, free: int) -> float:
        self[free] = sum([w * (2 * free - free % gpu) for gpu, w in self._weights.items() if gpu <= free])
        return self[free]


class FragmentationModel:
    """A node's worth is the sum of three estimates of the GPU units that it will yet give out.

    1. For each shape that fits, the free GPU less the slivers too small for it (Weng et al., ATC 2023).
    2. For each shape that fits, the GPU that copies of it would take. This sees slivers before they are made.
    3. The GPU that its CPU and memory could feed at the rate of the whole mix. This sees stranded devices.

    The first two depend on other resources only through which shapes fit, so they are looked up by device.
    """

    def __init__(self, forecast: Forecast) -> None:
        self._shapes = forecast.shapes
        names = {*forecast.per_gpu, *(name for shape in self._shapes for name in shape.amounts)} - {GPU}
        self._thresholds = [
            self._thresholds_for(name, forecast.per_gpu.get(name, 0.0)) for name in sorted(names)
        ]
        self._prices = lru_cache(maxsize=2048)(self._make_prices)
        self._allowed = lru_cache(maxsize=256)(self._find_allowed)
        self._summary = lru_cache(maxsize=16_384)(self._summarize)

    def losses(self, candidates: Sequence[FreeResources], bundle: Bundle) -> list[int]:
        """The worth that each candidate node would lose to the bundle, which fits on all of them.

        Rounded to GPU units, so that noise in the last digit never settles a tie.
        """
        asked = dict(bundle)
        gpu = asked.get(GPU, 0)
        losses = []
        for free in candidates:
            if not free.gpu:
                losses.append(0)
                continue
            parts, unused, allowed, before = self._summary(free)
            if gpu and (gpu >= STEP or not parts or parts[-1] < gpu):
                unused -= max(gpu, STEP)
                if gpu < STEP:
                    parts += (STEP - gpu,)
            elif gpu:
                tightest = bisect_left(parts, gpu)
                parts = (*parts[:tightest], parts[tightest] - gpu, *parts[tightest + 1 :])
            losses.append(round(before - self._worth(free, asked, free.gpu - gpu, parts, unused, allowed)))
        return losses

    def _worth(
        self,
        free: FreeResources,
        asked: Amounts,
        fed: float,
        parts: tuple[int, ...],
        unused: int,
        fitting: ShapeSet,
    ) -> float:
        """The node's worth after `asked` is taken from it.

        `fed`, `parts` and `unused` are the GPU units that it then has free: in all, on each partly used
        device, and on unused devices. `fitting` is the shapes that its labels allow.
        """
        if not fed:
            return 0.0
        non_gpu = free.non_gpu
        for name, needs, enough, per_gpu in self._thresholds:
            left = non_gpu.get(name, 0) - asked.get(name, 0)
            fitting &= enough[bisect_right(needs, left)]
            if per_gpu and left < fed * per_gpu:
                fed = left / per_gpu if left > 0 else 0
        fractions, wholes = self._prices(fitting)
        worth = fed + wholes[unused] + unused // STEP * fractions[STEP]
        for part in parts:
            worth += fractions[part]
        return worth

    def _summarize(self, free: FreeResources) -> tuple[tuple[int, ...], int, ShapeSet, float]:
        """Free units on partly used GPUs, ascending, and on unused ones; the shapes allowed; its worth."""
        parts = tuple(sorted([units for units in free.devices if 0 < units < STEP]))
        unused = free.devices.count(STEP) * STEP
        allowed = self._allowed(tuple(free.labels.items()))
        return parts, unused, allowed, self._worth(free, {}, free.gpu, parts, unused, allowed)

    def _find_allowed(self, label_pairs: tuple[tuple[str, str], ...]) -> ShapeSet:
        labels = dict(label_pairs)
        return sum(1 << bit for bit, shape in enumerate(self._shapes) if not mismatch(shape.selector, labels))

    def _make_prices(self, fitting: ShapeSet) -> tuple[_Prices, _Prices]:
        """For fractions, which see one device at a time, and for whole GPUs, which see all unused ones."""
        fractions: dict[int, float] = defaultdict(float)
        wholes: dict[int, float] = defaultdict(float)
        for bit, shape in enumerate(self._shapes):
            if fitting >> bit & 1:
                gpu = shape.amounts[GPU]
                (fractions if gpu < STEP else wholes)[gpu] += shape.weight
        return _Prices(fractions), _Prices(wholes)

    def _thresholds_for(self, name: str, per_gpu: float) -> _Thresholds:
        by_shape = [shape.amounts.get(name, 0) for shape in self._shapes]
        needs = sorted(set(by_shape) - {0})
        enough = [sum(1 << bit for bit, need in enumerate(by_shape) if need <= has) for has in (0, *needs)]
        return _Thresholds(name, needs, enough, per_gpu)
