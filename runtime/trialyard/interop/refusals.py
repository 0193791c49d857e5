"""Ray's objects that `ty.run` is given in the wrong place. It goes by class names, and imports no Ray."""

from typing import NoReturn

from trialyard.model.errors import InvalidRequestError

_RUNNERS = {
    "Tuner": "Call its fit, after ty.patch_tune(), or pass its trainable and its param_space to ty.run.",
    "Experiment": "Pass its trainable and its config to ty.run.",
    "DataParallelTrainer": "Pass a function that calls its fit, or run the script with `trialyard tune`.",
    "BaseTrainer": "It is of Ray Train V1. Pass a function that calls the fit of a V2 trainer.",
}
_MISPLACED = {
    "TrialScheduler": "Pass it as scheduler.",
    "Searcher": "Pass it as search.",
}


def is_tunes_searcher(given: object) -> bool:
    return bool(_rays_classes(type(given)) & {"Searcher", "SearchAlgorithm"})


def refuse_scheduler(given: object) -> NoReturn:
    raise InvalidRequestError(
        f"scheduler must be a trial scheduler of Ray Tune, such as ASHAScheduler(), but is {given!r:.200}. "
        "'asha', 'median' and Optuna's pruners go in early_stopping."
    )


def refuse_runner(trainable: object) -> None:
    _refuse(trainable, "the trainable", _RUNNERS)


def refuse_algorithm(given: object, argument: str) -> None:
    _refuse(given, argument, _MISPLACED)


def _refuse(given: object, argument: str, alternatives: dict[str, str]) -> None:
    own = given if isinstance(given, type) else type(given)
    for kind in own.__mro__:
        if kind.__module__.startswith("ray.") and kind.__name__ in alternatives:
            raise InvalidRequestError(
                f"Ray's {own.__name__} is not supported as {argument}. {alternatives[kind.__name__]}"
            )


def _rays_classes(kind: type) -> set[str]:
    return {each.__name__ for each in kind.__mro__ if each.__module__.startswith("ray.")}
