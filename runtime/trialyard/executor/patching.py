"""`patch_tune`. It imports no Ray itself, since a script may set Ray's variables before its own import."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from trialyard.executor.train_jobs import patch_train
from trialyard.model.errors import InvalidRequestError
from trialyard.worker.imports import after_import

_SHAPE = ("num_cpus", "num_gpus", "resources", "object_store_memory")
"""The arguments of `ray.init` that shape an embedded cluster."""
_FOR_DRIVER = ("configure_logging", "job_config", "log_to_driver", "logging_config", "logging_format")
_FOR_DRIVER += ("logging_level", "namespace")  # type: ignore[assignment]
_FOR_OWN_HEAD = ("dashboard_host", "dashboard_port", "include_dashboard", "_temp_dir", "_system_config")
"""They say where and how Ray's head runs, and change no result."""

_settings: dict[str, Any] = {}


def patch_tune(*, adaptive: bool = False, options: Mapping[str, Any] | None = None) -> None:
    """From here on, Ray Tune and Ray Train run on trialyard in this process, and `ray.init` attaches to it.

    `adaptive` says that the trials checkpoint, so that they may be preempted. `options` are those of
    `ty.run`. A second call replaces both for the runs that follow.
    """
    patch_train(adaptive, options)  # It checks both.
    is_first = not _settings
    _settings.update(adaptive=adaptive, options=dict(options or {}))
    if is_first:
        after_import("ray", _patch_ray)
        after_import("ray.tune", _patch_tune)


def _patch_ray() -> None:
    from trialyard.engine import ray_private

    ray_private.instead_of_init(_init)


def _patch_tune() -> None:
    from trialyard.interop import tune_private

    def new_run(**given: Any) -> object:
        from trialyard.executor.tune_run import TuneRun

        return TuneRun(_settings["adaptive"], _settings["options"], **given)

    tune_private.replace_controller(new_run)
    tune_private.spare_imports()


def _init(address: str | None, given: dict[str, Any]) -> None:
    """`given` has the arguments of `ray.init` that differ from its defaults."""
    from trialyard.client import connection

    shape = {name: given.pop(name) for name in _SHAPE if name in given}
    for_driver = {name: given.pop(name) for name in _FOR_DRIVER if name in given}
    runtime_env = given.pop("runtime_env", None)
    ignored = [name for name in _FOR_OWN_HEAD if given.pop(name, None)]
    if given:
        raise InvalidRequestError(
            f"ray.init({', '.join(f'{name}=...' for name in given)}) cannot be honoured, since trialyard "
            "starts the nodes. Leave it out; `trialyard start` has the settings of a node."
        )
    if ignored:
        warnings.warn(
            f"ray.init: {', '.join(ignored)}: not applied, since trialyard starts Ray's head itself, and "
            "without Ray's dashboard.",
            stacklevel=3,
        )
    if not address and os.environ.get("RAY_ADDRESS", "auto") != "auto":
        address = os.environ["RAY_ADDRESS"]
    connection.init_for_ray(None if address in ("auto", "local") else address, shape, runtime_env, for_driver)
