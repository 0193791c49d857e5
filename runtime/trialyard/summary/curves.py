"""One trial's reports as a curve for each metric. They are read a part at a time, and only once."""

import json
import math
import time
from array import array

from trialyard.model.metrics import as_number, flattened
from trialyard.storage.records import TrialRow
from trialyard.storage.store import Reader
from trialyard.summary.values import Record, cell
from trialyard.text import printable

METRICS = 500
POINTS, POINTS_ON_A_TRIALS_PAGE = 200, 2000
"""The most that are drawn of one curve."""
_POINTS_OF_ALL_METRICS = 30
"""However many metrics a trial has, together they get no more points than this many would."""
_FEWEST_POINTS = 20
_REPORTS_AT_ONCE = 2000
_LARGEST = 1e150
"""Beyond this, either way, an axis's own arithmetic would leave the range of a float."""


class _Curve:
    __slots__ = ("last", "not_drawn", "steps", "values")

    def __init__(self) -> None:
        self.steps, self.values = array("q"), array("d")
        self.last: object = None
        self.not_drawn = 0

    def add(self, step: int, value: object) -> None:
        self.last = value
        if (number := as_number(value)) is not None and abs(number) < _LARGEST:
            self.steps.append(step)
            self.values.append(number)
        else:
            self.not_drawn += 1

    def record(self, most: int) -> Record:
        kept = _extremes(self.values, most)
        return {
            "steps": [self.steps[index] for index in kept],
            "values": [self.values[index] for index in kept],
            "count": len(self.values),
            "not_drawn": self.not_drawn,
            "last": cell(self.last),
        }


class TrialCurves:
    def __init__(self) -> None:
        self._start_again(0)

    def _start_again(self, attempts: int) -> None:
        self._attempts, self._reports, self._has_more_metrics = attempts, 0, False
        self._curves: dict[str, _Curve] = {}
        self._records: dict[int, Record] = {}

    @property
    def size(self) -> int:
        """Roughly how many values it holds."""
        return sum(len(curve.values) + 50 for curve in self._curves.values())

    def read(self, reader: Reader, row: TrialRow, deadline: float) -> None:
        # A new attempt replaces the reports that came after the checkpoint.
        if row.attempts != self._attempts or row.reports < self._reports:
            self._start_again(row.attempts)
        while self._reports < row.reports and time.monotonic() < deadline:
            last = min(row.reports, self._reports + _REPORTS_AT_ONCE)
            for report in reader.reports_of(row.number, self._reports + 1, last):
                self._add(report.step, json.loads(report.metrics))
            self._reports, self._records = last, {}

    def _add(self, step: int, metrics: Record) -> None:
        for name, value in flattened(metrics).items():
            if name not in self._curves:
                if len(self._curves) >= METRICS:
                    self._has_more_metrics = True
                    continue
                self._curves[name] = _Curve()
            self._curves[name].add(step, value)

    def record(self, row: TrialRow, points: int) -> Record:
        if points not in self._records:
            share = points * _POINTS_OF_ALL_METRICS // max(len(self._curves), _POINTS_OF_ALL_METRICS)
            most = max(_FEWEST_POINTS, share)
            self._records[points] = {
                printable(name): each.record(most) for name, each in self._curves.items()
            }
        return {
            "metrics": self._records[points],
            "attempts": row.attempts,
            "reports": self._reports,
            "unread": row.reports - self._reports,
            "has_more_metrics": self._has_more_metrics,
        }


def _extremes(values: "array[float]", most: int) -> list[int]:
    """The positions of the first and the last value, and of the lowest and the highest of each stretch in
    between. Unlike every n-th value, these keep a curve's spikes and its best point.
    """
    if len(values) <= most:
        return list(range(len(values)))
    kept, length = {0, len(values) - 1}, math.ceil(len(values) / (most // 2 - 1))
    for start in range(0, len(values), length):
        stretch = values[start : start + length].tolist()
        kept |= {start + stretch.index(min(stretch)), start + stretch.index(max(stretch))}
    return sorted(kept)
