"""Reduces whatever `run` is given to a function of a config, a plain space and plain resources."""

import inspect
from typing import Any, NamedTuple

from trialyard.model.errors import InvalidRequestError


class Adapted(NamedTuple):
    trainable: Any
    param_space: Any
    resources: Any
    origin: object
    """The user's own function or class, whose module is shipped."""
    modules: bytes | None = None
    """A zip to ship in place of that module."""


def adapt(trainable: Any, param_space: Any, resources: Any) -> Adapted:
    adapted = Adapted(trainable, param_space, resources, trainable)
    _check_function(adapted.trainable)
    return adapted


def plain_resources(resources: object) -> object:
    return resources


def _check_function(trainable: Any) -> None:
    if not callable(trainable) or isinstance(trainable, type):
        raise InvalidRequestError(
            "The trainable must be a function of a config, a Ray Tune Trainable or an RLlib "
            f"AlgorithmConfig, but is {trainable!r:.200}."
        )
    try:
        inspect.signature(trainable, follow_wrapped=False).bind({})
    except TypeError as error:
        raise InvalidRequestError(
            f"The trainable is called with one argument, its config, and cannot be: {error}. Bind other "
            "arguments with functools.partial."
        ) from None
    except ValueError:
        pass  # It is built in, and has no signature.
