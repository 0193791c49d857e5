"""Has Ray Train's trainers get their workers from a lease. It acts once the user's code imports them."""

import functools
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

from trialyard.model.errors import InvalidRequestError
from trialyard.model.options import Options, resolve_options
from trialyard.model.settings import checked_flag
from trialyard.worker.imports import after_import

_TRAINERS, _V1_TRAINERS = "ray.train.v2.api.data_parallel_trainer", "ray.train.base_trainer"

_settings: tuple[bool, Options] | None = None


def patch_train(adaptive: bool, options: Mapping[str, Any] | None) -> None:
    """A second call replaces the settings. Inside a trial, those of the trial's job count instead."""
    global _settings
    is_first, _settings = _settings is None, (checked_flag(adaptive, "adaptive"), resolve_options(options))
    if is_first:
        after_import(_TRAINERS, _patch_fit)
        after_import(_V1_TRAINERS, _refuse_v1)


def _patch_fit() -> None:
    kind = sys.modules[_TRAINERS].DataParallelTrainer
    trains_fit = kind.fit

    @functools.wraps(trains_fit)
    def fit(trainer: Any) -> Any:
        from trialyard.executor import train_fit

        assert _settings
        return train_fit.fit(trainer, trains_fit, *_settings)

    kind.fit = fit


def _refuse_v1() -> None:
    def fit(trainer: Any) -> NoReturn:
        raise InvalidRequestError(
            f"This {type(trainer).__name__} is of Ray Train V1, which would take its workers outside any "
            "lease. Unset RAY_TRAIN_V2_ENABLED, and import the trainer from its framework's package, as in "
            "`from ray.train.torch import TorchTrainer`."
        )

    sys.modules[_V1_TRAINERS].BaseTrainer.fit = fit
