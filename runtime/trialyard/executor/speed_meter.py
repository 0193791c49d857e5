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
_SECONDS_BEFORE_WARNING = 60.0
_WINDOW_PART = 0.5
"""Later windows are this part of the time so far, so that the manager hears less and less often."""
_FORGET_SECONDS = 600
"""A size's rate is the mean of its latest window and its rate until then, so that it follows a change and
one noisy window does not overturn it. An earlier rate that is older than this has no part in the mean."""
_EARLY_SECONDS = 2 * 3600
_RETRY_SECONDS = 600
"""Training often scales badly at first, as while caches fill or its batch is still small. So the rate of a
larger size expires once the trial has trained twice as long as then and ten minutes more, and the size
may be tried again. A rate from after the first two hours is kept, so that these tries come to an end."""


@dataclass(slots=True)
class _Window:
    """The reports that one rate is taken from.

    A long gap between two may hold an evaluation, a compilation or the saving of a checkpoint. So the longest
    gap is left out, and one more each time that the others add up to `_LEAST_SECONDS`. Leaving out only one
    would make a size that was measured briefly look faster than one that was measured for long.
    """

    began: float
    time: float
    value: float
    """These two are of the latest report in which the value rose."""
    seconds: float = 0.0
    progress: float = 0.0
    shortest: float = math.inf
    """The total time, the total progress and the shortest time of the gaps that are not left out."""
    longest: tuple[float, float] | None = None
    """The seconds and the progress of the gap that is left out, unless a longer one comes in time."""
    next_skip_at: float = _LEAST_SECONDS
    """The value of `seconds` at which another gap may be left out."""

    def add(self, time: float, value: float) -> None:
        gap, self.time, self.value = (time - self.time, value - self.value), time, value
        if self.longest is None:
            self.longest = gap
            return
        (seconds, progress), self.longest = sorted((gap, self.longest))
        self.seconds += seconds
        self.progress += progress
        self.shortest = min(self.shortest, seconds)
        if self.seconds >= self.next_skip_at:
            self.longest, self.next_skip_at = None, self.seconds + _LEAST_SECONDS

    def has_lasted(self, seconds: float) -> bool:
        return self.seconds >= _LEAST_SECONDS and self.time - self.began >= seconds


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
        self._start_seconds: list[float] = []
        """Until the first rate is taken: from the grant to the first report, and from that to the first rise.
        """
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
            if not self.note(value, report.time, now):
                trouble = f"has fallen, to {value:g}"
            elif self._has_never_risen(report.time):
                trouble = f"has stayed at {value:g} for {_SECONDS_BEFORE_WARNING:g} s"
            else:
                return None
            return Warned(
                f"The progress_metric {name!r} of {trial} {trouble}. It must be a running total that rises "
                "often, such as all the samples so far, or the trial's speed is misjudged.",
                key="progress is no total",
            )
        self._reports_without += 1
        if self._window or self._rates or self._reports_without != _REPORTS_BEFORE_WARNING:
            return None
        return Warned(
            f"The first reports of {trial} have no number for the progress_metric {name!r}, and it does "
            f"not grow until they do.{did_you_mean(name, flattened(metrics).keys() - {name})}",
            key="no progress",
        )

    def _has_never_risen(self, time: float) -> bool:
        if self._rates or self._has_risen or not self._window:
            return False
        return time - self._window.began >= _SECONDS_BEFORE_WARNING

    def note(self, value: float, time: float, now: float) -> bool:
        """`time` is by the node's clock, and `now` by the driver's. Returns False if the value has fallen."""
        if self._granted_at is not None:
            self._start_seconds, self._granted_at = [now - self._granted_at], None
        if not (window := self._window) or value < window.value or time < window.time:
            self._window = _Window(time, time, value)
            return not window or value >= window.value
        if value == window.value:
            # A count that rises seldom, as of epochs, may have been about to rise at the attempt's first
            # report. So the first window begins only at its first rise.
            self._awaits_rise = not self._has_risen
            return True
        if self._start_seconds and not self._has_risen:
            self._start_seconds.append(time - window.time)
        window.add(time, value)
        if self._awaits_rise:
            self._window = _Window(time, time, value)
        elif window.has_lasted(min(_MOST_SECONDS, self.speed.attempt_seconds * _WINDOW_PART)):
            self._take_rate(window)
            self._window = _Window(time, time, value)
        self._awaits_rise, self._has_risen = False, True
        return True

    def _take_rate(self, window: _Window) -> None:
        size, speed, seconds = self._size, self.speed, window.time - window.began
        restart_seconds = speed.restart_seconds
        if self._start_seconds:
            # Each of these times holds some training, which is no part of the cost.
            restart_seconds = sum(max(0.0, each - window.shortest) for each in self._start_seconds)
            self._start_seconds = []
        self._trained_seconds += seconds
        attempt_seconds = speed.attempt_seconds + seconds
        latest = window.progress / window.seconds
        before, measured_at = self._rates.get(size, (0.0, -math.inf))
        is_recent = self._trained_seconds - measured_at < _FORGET_SECONDS
        self._rates[size] = (before + latest) / 2 if is_recent else latest, self._trained_seconds
        rates, expired = list[tuple[int, float]](), list[tuple[int, float]]()
        for each, (rate, age) in sorted(self._rates.items()):
            is_due = age <= _EARLY_SECONDS and self._trained_seconds >= _RETRY_SECONDS + 2 * age
            (expired if each > size and is_due else rates).append((each, rate))
        replica_seconds = speed.replica_seconds + seconds * size
        self.speed = Speed(tuple(rates), restart_seconds, replica_seconds, attempt_seconds, tuple(expired))
