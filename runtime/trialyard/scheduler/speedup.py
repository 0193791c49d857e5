"""An elastic trial's speed at any size, from the sizes that it was measured at, and what each is worth."""

import math
from bisect import bisect_left
from functools import lru_cache

from trialyard.model.job_updates import Speed
from trialyard.scheduler.state import Lease

_SERIAL_FRACTION = 0.04
"""A trial is taken to scale by Amdahl's law with this fraction until it is measured, and never better."""
_LARGEST_STEP = 4
"""A trial grows to at most this many times the largest size that it has been measured at."""
_LEAST_EXPONENT = 0.15
"""Growing pays only while speed rises faster than size to this power: by 11% for twice the size."""
_LEAST_GAIN = 0.03
"""What a resize must gain beyond its cost, so that noise in the rates does not cause one."""
_PAYBACK_SECONDS = 180
_PAYBACK_PART = 0.2
"""A resize must make up for its restart within those seconds, plus this part of the time since the last one.
By then the cluster has often changed again."""
_FAR_APART = 1.4
"""Two sizes that differ by a smaller factor would give a slope that is mostly noise."""
_RESTARTS_BEFORE_TRYING_LESS = 20
"""Trying a smaller size may cost two restarts, so a trial first trains for as long as this many take."""

_Rates = tuple[tuple[int, float], ...]


class Curve:
    """Amdahl's law, fitted anew between each two measured sizes. One fit for all would miss the step where a
    trial first spans two nodes. Sizes count replicas or learners.
    """

    def __init__(self, rates: _Rates, least: int, most: int) -> None:
        self._points = rates or ((least, 1.0),)
        self._measured = [size for size, _ in self._points]
        top = min(most, max(least, _LARGEST_STEP * self._measured[-1])) if rates else most
        sizes = {least, top, *self._measured, *_round_sizes(top)}
        self.values = {size: self.value(size) for size in sorted(sizes) if least <= size <= top}
        """For the sizes that are worth considering."""

    def rate(self, size: int) -> float:
        points, above = self._points, bisect_left(self._measured, size)
        if 0 < above < len(points):
            (small, slow), (large, fast) = points[above - 1 : above + 1]
            part = (1 / small - 1 / size) / (1 / small - 1 / large)
            return 1 / ((1 - part) / slow + part / fast)
        nearest, *others = points[::-1] if above else points
        serial = _SERIAL_FRACTION
        if others:
            far = (each for each in others if not 1 / _FAR_APART < each[0] / nearest[0] < _FAR_APART)
            serial = max(serial, _serial_fraction(nearest, next(far, others[-1])))
        return nearest[1] * _amdahl(size, serial) / _amdahl(nearest[0], serial)

    def value(self, size: int) -> float:
        """A logarithm, so only ratios of a trial's own rates count, and never the unit of its metric."""
        return math.log(self.rate(size)) - _LEAST_EXPONENT * math.log(size)


_curve = lru_cache(maxsize=4096)(Curve)


def curve_of(lease: Lease, more_rates: _Rates = ()) -> Curve:
    request, rates = lease.ask.request, lease.speed.rates
    rates = tuple(sorted((dict(more_rates) | dict(rates)).items())) if more_rates else rates
    return _curve(rates, request.gang, request.gang + request.spare)


def would_gain(lease: Lease, more_rates: _Rates = ()) -> bool:
    """Whether some larger size would be worth a resize."""
    curve = curve_of(lease, more_rates)
    worth = curve.value(lease.size) + resize_cost(lease.speed)
    return any(value > worth for size, value in curve.values.items() if size > lease.size)


def size_to_keep(lease: Lease) -> int:
    """Its own, unless it is about as fast with less, or may be."""
    speed, curve = lease.speed, curve_of(lease)
    if lease.size not in dict(speed.rates):
        return lease.size
    best = max((each for each in curve.values if each <= lease.size), key=curve.values.__getitem__)
    if curve.value(best) > curve.value(lease.size) + resize_cost(speed):
        return best
    has_run_long = speed.attempt_seconds > _RESTARTS_BEFORE_TRYING_LESS * max(1, speed.restart_seconds)
    return _size_to_try(lease) if has_run_long else lease.size


def _size_to_try(lease: Lease) -> int:
    """A smaller size that the curve may underrate, or else its own."""
    rates, size = dict(lease.speed.rates), lease.size
    if not (below := max((each for each in rates if each < size), default=0)):
        # It has begun in a slot that had grown for an earlier trial, so nothing shows how it scales.
        return lease.ask.request.gang
    # If it scales poorly, or more does not help, it may scale perfectly up to some size and then not at all.
    enough = math.ceil(below * rates[size] / rates[below] / (1 + _LEAST_GAIN))
    larger = [rate for each, rate in rates.items() if each > size]
    has_levelled = bool(larger) and max(larger) < rates[size] * (1 + 2 * _LEAST_GAIN)
    most = size / (_FAR_APART if has_levelled else 2)
    return enough if max(below, lease.ask.request.gang - 1) < enough <= most else size


def resize_cost(speed: Speed) -> float:
    """In the unit of `Curve.value`."""
    payback_seconds = _PAYBACK_SECONDS + _PAYBACK_PART * speed.attempt_seconds
    return _LEAST_GAIN + math.log1p(speed.restart_seconds / payback_seconds)


def _amdahl(size: int, serial: float) -> float:
    return 1 / (serial + (1 - serial) / size)


def _serial_fraction(one: tuple[int, float], other: tuple[int, float]) -> float:
    """Of the curve through both points. It is 1 if the larger size is no faster."""
    parallel = (1 / one[1] - 1 / other[1]) / (1 / one[0] - 1 / other[0])
    serial = 1 / one[1] - parallel / one[0]
    return serial / (serial + parallel) if parallel > 0 else 1.0


def _round_sizes(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, 16 and so on. These tend to fill whole nodes, and are few enough to weigh."""
    return [first << shift for first in (1, 3) for shift in range(most.bit_length())]
