"""Where the points, lines and ticks of a plot go. The template draws them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from trialyard.text import brief

LEFT, RIGHT, TOP, BOTTOM = 56, 384, 10, 206
"""The plotted area, in a picture of 400 by 240."""
_MARGIN = 8
_LARGEST = 1e150
"""Beyond this, either way, an axis's own arithmetic would leave the range of a float."""
_LABEL_CHARACTERS = 50


class Tick(NamedTuple):
    at: float
    label: str


def plottable(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _LARGEST


class NumberAxis:
    """Logarithmic if the values are positive, span a factor of 20, and crowd at the low end."""

    def __init__(self, values: Sequence[float], start: float, end: float, may_be_log: bool = True) -> None:
        low, high = min(values), max(values)
        self.is_log = (
            may_be_log and low > 1 / _LARGEST and high >= 20 * low and statistics.median(values) < high / 4
        )
        self._whole = all(isinstance(value, int) for value in values)
        self._low, self._high = self._scaled(low), self._scaled(high)
        self._is_flat = self._high - self._low <= max(abs(self._high) * 1e-9, 1 / _LARGEST)
        inward = math.copysign(_MARGIN, end - start)
        self._start, self._end = start + inward, end - inward
        self.ticks = [Tick(self.at(value), label) for value, label in self._marks(low, high)]

    def at(self, value: float) -> float:
        part = 0.5 if self._is_flat else (self._scaled(value) - self._low) / (self._high - self._low)
        return round(self._start + part * (self._end - self._start), 1)

    def _scaled(self, value: float) -> float:
        return math.log10(value) if self.is_log else value

    def _marks(self, low: float, high: float) -> list[tuple[float, str]]:
        if self._is_flat:
            return [(low, brief(float(low)))]
        if self.is_log:
            factors = (1, 3) if self._high - self._low < 3.2 else (1,)
            powers = range(math.floor(self._low), math.ceil(self._high) + 1)
            values = [v for power in powers for each in factors if low <= (v := each * 10.0**power) <= high]
            return [(value, f"{value:g}") for value in values[:: math.ceil(len(values) / 7)]]
        rough = max((high - low) / 6, self._whole)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(each * unit for each in (1, 2, 5, 10, 20) if each * unit >= rough)
        multiples = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
        digits = max(5, math.ceil(math.log10(max(abs(low), abs(high)) / step)) + 1)
        return [(each * step, f"{each * step:.{digits}g}") for each in multiples]


class CategoryAxis:
    is_log = False

    def __init__(self, values: Sequence[object], start: float, end: float) -> None:
        names = list(dict.fromkeys(map(repr, values)))
        shown = {repr(value): value for value in values}
        if all(map(plottable, values)):
            names.sort(key=float)
        else:
            names.sort()
        width = (end - start) / len(names)
        self._places = {name: round(start + (index + 0.5) * width, 1) for index, name in enumerate(names)}
        self._spread, self._random = min(abs(width) / 4, 20), Random(0)
        labelled = names[:: math.ceil(len(names) / 8)]
        length = _LABEL_CHARACTERS // len(labelled)
        self.ticks = [Tick(self._places[name], brief(shown[name], length)) for name in labelled]

    def at(self, value: object) -> float:
        """A little to one side, so that trials with the same score do not hide each other."""
        return round(self._places[repr(value)] + self._random.uniform(-self._spread, self._spread), 1)


@dataclass(frozen=True)
class Mark:
    """One trial in one plot."""

    trial: str
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Plot:
    title: str
    x_name: str
    x: NumberAxis | CategoryAxis
    y: NumberAxis
    marks: list[Mark]


def curves(metric: str, by_trial: dict[str, list[tuple[int, float]]]) -> Plot:
    points = [point for curve in by_trial.values() for point in curve]
    x = NumberAxis([step for step, _ in points], LEFT, RIGHT, may_be_log=False)
    y = NumberAxis([value for _, value in points], BOTTOM, TOP)
    marks = [Mark(trial, [(x.at(a), y.at(b)) for a, b in curve]) for trial, curve in by_trial.items()]
    return Plot(metric, "report", x, y, marks)


def scatter(parameter: str, metric: str, by_trial: dict[str, tuple[Any, float]]) -> Plot:
    values = [value for value, _ in by_trial.values()]
    is_range = all(map(plottable, values)) and len(set(values)) > 6
    x = NumberAxis(values, LEFT, RIGHT) if is_range else CategoryAxis(values, LEFT, RIGHT)
    y = NumberAxis([score for _, score in by_trial.values()], BOTTOM, TOP)
    marks = [Mark(trial, [(x.at(value), y.at(score))]) for trial, (value, score) in by_trial.items()]
    return Plot(f"{metric} by {parameter}", parameter, x, y, marks)
