"""The check that a trainable can be called as one."""

import inspect
from typing import Any

from trialyard.model.errors import InvalidRequestError


def check_function(trainable: Any) -> None:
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
