"""Reduces whatever `run` is given to a function of a config, a plain space and plain resources.

Ray Tune takes seconds to import and is optional, so the modules that need it are loaded only if the user's
code has loaded Tune.
"""

import sys
from typing import Any, NamedTuple

from trialyard.interop.functions import check_function
from trialyard.interop.refusals import refuse_runner
from trialyard.model.errors import InvalidRequestError
from trialyard.worker.imports import after_import


class Adapted(NamedTuple):
    trainable: Any
    param_space: Any
    resources: Any
    origin: object
    """The user's own function or class, whose module is shipped."""


def adapt(trainable: Any, param_space: Any, resources: Any) -> Adapted:
    refuse_runner(trainable)
    origin = trainable
    if isinstance(trainable, str) and trainable.isidentifier():
        trainable = _named(trainable)
    if "ray.tune" in sys.modules:
        from trialyard.interop.tune_objects import adapt_tune

        trainable, param_space, resources, origin = adapt_tune(trainable, param_space, resources)
    check_function(trainable)
    return Adapted(with_tune_session(trainable), param_space, resources, origin)


def with_tune_session(trainable: object) -> object:
    return _WithTuneSession(trainable)


def plain_resources(resources: object) -> object:
    if "ray.tune" not in sys.modules:
        return resources
    from trialyard.interop.tune_resources import from_factory

    return from_factory(resources)


def _named(name: str) -> object:
    try:
        from trialyard.interop.tune_objects import registered_trainable
    except ImportError as error:
        raise InvalidRequestError(
            f"The trainable {name!r} is a name, which only RLlib's algorithms have, and RLlib cannot be "
            f"imported: {error}. Pass the function itself, or install ray[rllib]."
        ) from None
    return registered_trainable(name)


class _WithTuneSession(NamedTuple):
    """Unpickles as the function itself, in a process where `tune.report` reaches the trial's session.

    Any function may turn out to import Tune, and Tune without a session drops its reports.
    """

    function: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_tune_session, (self.function,)


def _with_tune_session(function: object) -> object:
    def install() -> None:
        from trialyard.interop import tune_session

        tune_session.install()

    after_import("ray.tune", install)
    return function
