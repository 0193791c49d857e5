"""Checks a searcher and a scheduler of Ray Tune for `ty.run`, and tells them what the sweep is about."""

from collections.abc import Mapping
from typing import Any

from ray.tune import Checkpoint
from ray.tune.schedulers import (
    FIFOScheduler,
    PopulationBasedTraining,
    ResourceChangingScheduler,
    TrialScheduler,
)
from ray.tune.search import BasicVariantGenerator, Searcher
from ray.tune.stopper import NoopStopper, TimeoutStopper

from trialyard.interop import tune_private
from trialyard.interop.refusals import refuse_scheduler
from trialyard.interop.tune_spaces import searched_space
from trialyard.model.errors import InvalidRequestError
from trialyard.model.param_space import ParamSpace
from trialyard.model.settings import Settings

# Tune's three classes are here for `search`, which may not import Ray itself.
__all__ = [
    "Checkpoint",
    "FIFOScheduler",
    "NoopStopper",
    "are_passive",
    "has_metrics",
    "metrics_of",
    "prepare",
    "with_random_search",
]


def prepare(searcher: Any, scheduler: Any, space: ParamSpace, settings: Settings, is_sampled: bool) -> None:
    """`is_sampled` says that an Optuna sampler draws the configurations."""
    if searcher is not None:
        _prepare_searcher(searcher, space, settings)
    if scheduler is not None:
        _prepare_scheduler(scheduler, settings, has_search=is_sampled or searcher is not None)


def with_random_search(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """`ty.run`'s arguments, with a `BasicVariantGenerator` as those that say the same."""
    if type(given["search"]) is not BasicVariantGenerator:
        return given
    its = {k: v for k, v in tune_private.settings_of_random_search(given["search"]).items() if v is not None}
    for name in its:
        if name not in given:
            raise InvalidRequestError(
                f"BasicVariantGenerator({name}=...) is not supported by ty.run, which draws anew for each "
                "point of a grid. Run the Tune script itself with `trialyard tune`."
            )
        if given[name] is not None:
            raise InvalidRequestError(f"{name} is given to ty.run, and by its BasicVariantGenerator too.")
    return {**given, **its, "search": None}


def metrics_of(algorithm: Any) -> list[str]:
    metric = getattr(algorithm, "metric", None)
    names = [metric] if isinstance(metric, str) else list(metric or ())
    return [name for name in names if name != tune_private.UNNAMED_METRIC]


def are_passive(scheduler: Any, stopper: Any, callbacks: Any) -> bool:
    """Whether these never answer a result, so that a trial need not wait for them. A callback of the user's
    own might rely on the trial standing still.
    """
    is_passive = type(scheduler) is FIFOScheduler and type(stopper) in (NoopStopper, TimeoutStopper)
    return is_passive and all(type(each).__module__.startswith("ray.") for each in callbacks)


def has_metrics(flat_result: dict[str, Any], algorithm: Any) -> bool:
    """A report of `ty.run` may lack the metric, which Tune does not allow, and its algorithms trip over."""
    return all(name in flat_result for name in metrics_of(algorithm))


def _prepare_searcher(searcher: Any, space: ParamSpace, settings: Settings) -> None:
    name = type(searcher).__name__
    if not isinstance(searcher, Searcher):
        raise InvalidRequestError(
            f"search takes a Searcher of Ray Tune, such as OptunaSearch(), but is a {name}. Pass the "
            "searcher that it wraps, or run the Tune script itself with `trialyard tune`."
        )
    searched = searched_space(space, name)
    try:
        is_taken = searcher.set_search_properties(settings.metric, settings.mode, searched) or not searched
    except ValueError as error:
        raise InvalidRequestError(f"{name} cannot search this param_space: {error}") from error
    if not is_taken:
        raise InvalidRequestError(
            f"{name} has a search space of its own, and param_space has one too. Keep one of the two."
        )


def _prepare_scheduler(scheduler: Any, settings: Settings, has_search: bool) -> None:
    name = type(scheduler).__name__
    if not isinstance(scheduler, TrialScheduler):
        refuse_scheduler(scheduler)
    if isinstance(scheduler, ResourceChangingScheduler):
        raise InvalidRequestError(
            f"Ray's {name} is not supported by ty.run. Ask for a range, such as ty.Replicas((1, 4)), with "
            "adaptive=True, or run the Tune script itself with `trialyard tune`."
        )
    if has_search and isinstance(scheduler, PopulationBasedTraining):
        raise InvalidRequestError(
            f"{name} changes the configs of its trials, so search would learn from values that they did not "
            "run with. Leave search out."
        )
    own_metric, own_mode = next(iter(metrics_of(scheduler)), None), tune_private.mode_of(scheduler)
    if own_metric and not own_mode and own_metric != settings.metric and settings.metric:
        raise InvalidRequestError(f"{name} goes by {own_metric!r}, and not by metric, so give it a mode too.")
    metric, mode = None if own_metric else settings.metric, None if own_mode else settings.mode
    scheduler.set_search_properties(metric, mode)
    if tune_private.needs_mode(scheduler) and not (metrics_of(scheduler) and tune_private.mode_of(scheduler)):
        raise InvalidRequestError(f"{name} needs metric and mode. Give them to it, or to ty.run.")
