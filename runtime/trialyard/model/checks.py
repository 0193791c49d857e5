"""Checks of the plain values that users pass as arguments."""

from numbers import Integral, Real

from trialyard.model.errors import InvalidRequestError

PLAIN_TYPES = (float, int, str, bool, type(None))
"""Those whose values come back from JSON as they went in. Their subclasses do not."""


def whole_number(value: object, what: str, least: int | None = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InvalidRequestError(f"{what} must be a whole number, but is {value!r}.")
    if least is not None and int(value) < least:
        raise InvalidRequestError(f"{what} must be at least {least}, but is {value}.")
    return int(value)


def finite_number(value: object, what: str, least: float | None = 0) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InvalidRequestError(f"{what} must be a number, but is {value!r}.")
    if not -1e300 < (value if isinstance(value, int) else float(value)) < 1e300:
        raise InvalidRequestError(f"{what} must be a finite number, but is {value}.")
    if least is not None and value < least:
        raise InvalidRequestError(f"{what} must be at least {least:g}, but is {value}.")
    return float(value)
