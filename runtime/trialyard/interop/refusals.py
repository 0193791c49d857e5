"""What of Ray Tune has no place here, and what to use for each. It goes by class names, and imports
no Ray.
"""

from trialyard.model.errors import InvalidRequestError

_RANDOM = "Leave search out: grids and random draws are the default."
_HYPERBAND = "Use early_stopping=optuna.pruners.HyperbandPruner()."
_RUNNERS = {
    "Tuner": "Pass its trainable and its param_space to ty.run.",
    "Experiment": "Pass its trainable and its config to ty.run.",
    "DataParallelTrainer": (
        "Pass its training loop to ty.run with resources=ty.Replicas(n), and call ty.report in it."
    ),
    "BaseTrainer": "Pass a function that trains to ty.run.",
}
_ALGORITHMS = {
    "AsyncHyperBandScheduler": (
        "Use early_stopping='asha', or optuna.pruners.SuccessiveHalvingPruner(min_resource=grace_period, "
        "reduction_factor=...), with stop={'training_iteration': max_t}."
    ),
    "MedianStoppingRule": "Use early_stopping='median'.",
    "HyperBandScheduler": _HYPERBAND,
    "PopulationBasedTraining": (
        "Trials never exchange checkpoints or change their config. Use search='tpe' with "
        "early_stopping='asha'."
    ),
    "ResourceChangingScheduler": "Ask for a range, such as ty.Replicas((1, 4)), with adaptive=True.",
    "FIFOScheduler": "Leave early_stopping out, or use 'asha', 'median' or an Optuna pruner.",
    "TrialScheduler": "Use early_stopping='asha', 'median' or an Optuna pruner.",
    "BasicVariantGenerator": _RANDOM,
    "ConcurrencyLimiter": "Use max_concurrent_trials, with search='tpe' or an Optuna sampler.",
    "OptunaSearch": "Pass its sampler as search, or use search='tpe'.",
    "Searcher": "Use search='tpe' or an Optuna sampler.",
    "SearchAlgorithm": "Use search='tpe' or an Optuna sampler.",
}


def refuse_runner(trainable: object) -> None:
    _refuse(trainable, "the trainable", _RUNNERS)


def refuse_algorithm(given: object, argument: str) -> None:
    _refuse(given, argument, _ALGORITHMS)


def _refuse(given: object, argument: str, alternatives: dict[str, str]) -> None:
    own = given if isinstance(given, type) else type(given)
    for kind in own.__mro__:
        if kind.__module__.startswith("ray.") and kind.__name__ in alternatives:
            raise InvalidRequestError(
                f"Ray's {own.__name__} is not supported as {argument}. {alternatives[kind.__name__]}"
            )
