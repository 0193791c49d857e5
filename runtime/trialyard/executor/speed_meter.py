"""Measures an elastic trial's rate of progress at each size that it runs at."""

import json
import math
from dataclasses import dataclass

from trialyard.model.errors import did_you_mean
from trialyard.model.job_updates import Speed
from trialyard.model.messages import Reported, Warned, trial_id
from trialyard.model.metrics import ITERATION, flattened, number_at

_LEAST_SECONDS = 3.0
"""A rate is measured over at least this long."""
_MOST_SECONDS = 60.0
_REPORTS_BEFORE_WARNING = 3
_WINDOW_PART = 0.5
"""Later windows are this part of the time so far, so that the manager hears less and less often."""
_LEAST_WEIGHT = 0.5
"""Of the latest window in the mean, which so follows a rate that changes."""
_EARLY_SECONDS = 2 * 3600
_RETRY_SECONDS = 600
"""Training often scales badly at first, as while caches fill or its batch is still small. So the rate of a
larger size expires once the trial has trained twice as long as then and ten minutes more, and the size
may be tried again. A rate from after the first two hours is kept, so that these tries come to an end."""


@dataclass(slots=True)
class _Window:
    """The reports that one rate is taken from. The longest gap between two is left out, since it may hold an
    evaluation, a compilation or the saving of a checkpoint.
    """

    began: float
    time: float
    value: float
    """These two are of the latest report in which the value rose."""
    progress: float = 0.0
    gaps: int = 0
    longest: tuple[float, float] = (0.0, 0.0)
    """Its seconds, and the progress that was made in it."""

    def add(self, time: float, value: float) -> None:
        self.longest = max(self.longest, (time - self.time, value - self.value))
        self.progress += value - self.value
        self.time, self.value, self.gaps = time, value, self.gaps + 1

    @property
    def seconds(self) -> float:
        return self.time - self.began - self.longest[0]

    @property
    def rate(self) -> float:
        return (self.progress - self.longest[1]) / self.seconds


class SpeedMeter:
    """Each attempt is measured from its first report on, which leaves its restart out."""

    def __init__(self, metric: str, restart_seconds: float = 0.0) -> None:
        self.speed = Speed(restart_seconds=restart_seconds)
        self._metric, self._reports_without = metric, 0
        self._rates: dict[int, tuple[float, float]] = {}
        """By size, the rate and for how long the trial had trained when that was last measured."""
        self._trained_seconds = 0.0
        self.begin(0, None)

    def begin(self, size: int, granted_at: float | None) -> None:
        """`granted_at` is when its slot was opened. None if that has run something else since."""
        self._size, self._granted_at = size, granted_at
        self._start_seconds: float | None = None
        self._window: _Window | None = None
        self._awaits_rise = self._has_risen = False
        self.speed = self.speed._replace(attempt_seconds=0.0)

    def read(self, report: Reported, step: int, now: float) -> Warned | None:
        """Returns what the user should know, if the trial's reports cannot be measured."""
        if report.metrics is None:
            return None
        name, trial = self._metric, trial_id(report.trial)
        # An integer that is too large for a float so becomes infinite, where converting it would raise.
        metrics = json.loads(report.metrics, parse_int=float)
        value = step if name == ITERATION else number_at(metrics, name)
        if value is not None and math.isfinite(value):
            if self.note(value, report.time, now):
                return None
            return Warned(
                f"The progress_metric {name!r} of {trial} has fallen, to {value:g}. It must be a running "
                "total, such as all the samples so far, or the trial's speed is misjudged.",
                key="progress fell",
            )
        self._reports_without += 1
        if self._window or self._rates or self._reports_without != _REPORTS_BEFORE_WARNING:
            return None
        return Warned(
            f"The first reports of {trial} have no number for the progress_metric {name!r}, and it does "
            f"not grow until they do.{did_you_mean(name, flattened(metrics).keys() - {name})}",
            key="no progress",
        )

    def note(self, value: float, time: float, now: float) -> bool:
        """`time` is by the node's clock, and `now` by the driver's. Returns False if the value has fallen."""
        if self._granted_at is not None:
            self._start_seconds, self._granted_at = now - self._granted_at, None
        if not (window := self._window) or value < window.value or time < window.time:
            self._window = _Window(time, time, value)
            return not window or value >= window.value
        if value == window.value:
            # A count that rises seldom, as of epochs, may have been about to rise at the attempt's first
            # report. So the first window begins only at its first rise.
            self._awaits_rise = not self._has_risen
            return True
        window.add(time, value)
        due = min(_MOST_SECONDS, max(_LEAST_SECONDS, self.speed.attempt_seconds * _WINDOW_PART))
        if self._awaits_rise:
            self._window = _Window(time, time, value)
        elif window.seconds >= due:
            self._take_rate(window)
            self._window = _Window(time, time, value)
        self._awaits_rise, self._has_risen = False, True
        return True

    def _take_rate(self, window: _Window) -> None:
        size, speed, seconds = self._size, self.speed, window.time - window.began
        restart_seconds = speed.restart_seconds
        if self._start_seconds is not None:
            # The first report came only after some training, which is no part of the cost.
            restart_seconds = max(0.0, self._start_seconds - window.seconds / (window.gaps - 1))
            self._start_seconds = None
        self._trained_seconds += seconds
        attempt_seconds = speed.attempt_seconds + seconds
        before = self._rates[size][0] if size in self._rates else window.rate
        weight = max(_LEAST_WEIGHT, seconds / attempt_seconds)
        self._rates[size] = before + (window.rate - before) * weight, self._trained_seconds
        rates, expired = list[tuple[int, float]](), list[tuple[int, float]]()
        for each, (rate, age) in sorted(self._rates.items()):
            is_due = age <= _EARLY_SECONDS and self._trained_seconds >= _RETRY_SECONDS + 2 * age
            (expired if each > size and is_due else rates).append((each, rate))
        replica_seconds = speed.replica_seconds + seconds * size
        self.speed = Speed(tuple(rates), restart_seconds, replica_seconds, attempt_seconds, tuple(expired))
