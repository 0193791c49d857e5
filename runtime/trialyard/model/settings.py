"""The arguments of a sweep that are plain data: checked once, and stored with the experiment."""

import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

from trialyard.model import limits
from trialyard.model.checks import finite_number, whole_number
from trialyard.model.errors import InvalidRequestError
from trialyard.model.options import Options, resolve_options

UNLIMITED = -1
LAST, BEST = "last", "best"


@dataclass(frozen=True)
class Settings:
    name: str
    num_samples: int
    metric: str | None
    mode: str | None
    adaptive: bool
    options: Options
    max_concurrent_trials: int | None
    max_failures: int
    reuse_actors: bool
    stop: dict[str, float]
    trial_timeout: float | None
    seed: int
    verbose: int
    rank_by: str = LAST
    """Which of a trial's values of `metric` is its score."""
    time_budget_s: float | None = None
    max_failed_trials: int | None = None
    progress_metric: str | None = None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"options": self.options.as_dict()}

    def is_better(self, score: float | None, than: float | None) -> bool:
        """A missing score, or NaN, is never better."""
        if score is None or score != score:
            return False
        return than is None or (score > than if self.mode == "max" else score < than)

    def score_after(self, score: float | None, reported: float | None) -> float | None:
        """A trial's score once it has made another report. `reported` is None if that lacks the metric."""
        counts = self.is_better(reported, score) if self.rank_by == BEST else reported is not None
        return reported if counts else score


def checked_settings(given: Mapping[str, Any]) -> Settings:
    metric, mode = given["metric"], given["mode"]
    if mode not in (None, "min", "max"):
        raise InvalidRequestError(f"mode must be 'min' or 'max', but is {mode!r}.")
    if metric is not None and mode is None:
        raise InvalidRequestError(
            f"metric={metric!r} needs mode='min' or mode='max', to say which is better."
        )
    if metric is None and mode is not None:
        raise InvalidRequestError(f"mode={mode!r} needs metric, the name of the reported value to rank by.")
    # Experiments of format 1 stored no `rank_by`.
    if (rank_by := given.get("rank_by", LAST)) not in (LAST, BEST):
        raise InvalidRequestError(f"rank_by must be 'last' or 'best', but is {rank_by!r}.")
    if metric is None and rank_by == BEST:
        raise InvalidRequestError("rank_by='best' needs metric and mode, to know which value is best.")
    cap, timeout, seed = given["max_concurrent_trials"], given["trial_timeout"], given["seed"]
    if timeout is not None and finite_number(timeout, "trial_timeout", None) <= 0:
        raise InvalidRequestError(f"trial_timeout must be above 0 seconds, but is {timeout!r}.")
    verbose, progress = given["verbose"], given.get("progress_metric")
    points = given.get("points_to_evaluate")
    # Every point is run and counts as a sample, so a sample that is added later comes after them all.
    least_samples = len(points) if isinstance(points, list | tuple) else 0
    return Settings(
        name=limits.check_name(given["name"], "name"),
        num_samples=max(whole_number(given["num_samples"], "num_samples", 1), least_samples),
        metric=None if metric is None else limits.check_name(metric, "metric"),
        mode=mode,
        adaptive=checked_flag(given["adaptive"], "adaptive"),
        options=resolve_options(given["options"]),
        max_concurrent_trials=None if cap is None else whole_number(cap, "max_concurrent_trials", 1),
        max_failures=whole_number(given["max_failures"], "max_failures", UNLIMITED),
        reuse_actors=checked_flag(given["reuse_actors"], "reuse_actors"),
        stop=_checked_stop(given["stop"]),
        trial_timeout=None if timeout is None else float(timeout),
        seed=secrets.randbits(31) if seed is None else whole_number(seed, "seed", None),
        verbose=int(verbose) if isinstance(verbose, bool) else whole_number(verbose, "verbose", 0),
        rank_by=rank_by,
        time_budget_s=_checked_budget(given.get("time_budget_s")),
        max_failed_trials=_checked_failed_trials(given.get("max_failed_trials")),
        progress_metric=None if progress is None else limits.check_name(progress, "progress_metric"),
    )


def checked_flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise InvalidRequestError(f"{what} must be True or False, but is {value!r}.")
    return value


def _checked_budget(budget: object) -> float | None:
    if budget is None:
        return None
    seconds = budget.total_seconds() if isinstance(budget, timedelta) else budget
    if (checked := finite_number(seconds, "time_budget_s", None)) <= 0:
        raise InvalidRequestError(f"time_budget_s must be above 0 seconds, but is {seconds!r}.")
    return checked


def _checked_failed_trials(count: object) -> int | None:
    if count is None:
        return None
    if (checked := whole_number(count, "max_failed_trials", None)) < 1:
        raise InvalidRequestError(
            f"max_failed_trials must be at least 1, but is {checked}. The sweep ends once that many trials "
            "have failed: give 1 to end it at the first, or leave it out for no bound."
        )
    return checked


def _checked_stop(stop: object) -> dict[str, float]:
    if not isinstance(stop, Mapping | None):
        raise InvalidRequestError(
            f"stop must be a dict such as {{'training_iteration': 10}}, but is {stop!r}. For any other "
            "condition, return from the trainable or use early_stopping."
        )
    return {
        limits.check_name(name, "A key of stop"): finite_number(bound, f"stop[{name!r}]", None)
        for name, bound in (stop or {}).items()
    }
