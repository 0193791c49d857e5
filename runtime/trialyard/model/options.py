"""Scheduler options, declared once with their type, default and help."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from trialyard.model import limits
from trialyard.model.checks import finite_number, whole_number
from trialyard.model.errors import InvalidRequestError, did_you_mean

DEFAULT_QUEUE = "default"
_LARGEST_PRIORITY = 10**9


def _option(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Options:
    queue: str = _option(DEFAULT_QUEUE, "Whose share this counts against")
    priority: int = _option(0, "Higher goes first")
    grace_period: float = _option(
        30, "Seconds that a trial has to checkpoint when asked, and to clean up at its end"
    )
    node_wait_timeout: float = _option(
        0, "Seconds to wait for nodes that have not joined, before a request counts as infeasible"
    )

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


DECLARED = {declared.name: declared for declared in fields(Options)}


def resolve_options(given: object) -> Options:
    """Checks names and types, and fills in the defaults."""
    if given is None:
        return Options()
    if not isinstance(given, Mapping):
        raise InvalidRequestError(f"options must be a mapping such as {{'priority': 10}}, but is {given!r}.")
    return Options(**{name: _checked(name, value) for name, value in given.items()})


def cast_options(text: str) -> dict[str, Any]:
    """Reads `a=1,b=2` (or with `;`), casting each value to its option's type."""
    options = {}
    for pair in filter(str.strip, re.split("[,;]", text)):
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not equals:
            raise InvalidRequestError(
                f"{pair.strip()!r} is not name=value, as in priority=10,queue=research."
            )
        if name in options:
            raise InvalidRequestError(f"Option {name} is given twice.")
        kind = _type_of(name)
        try:
            options[name] = _checked(name, kind(value))
        except ValueError:
            raise InvalidRequestError(
                f"Option {name} is of type {kind.__name__}, but got {value!r}."
            ) from None
    return options


def _type_of(name: object) -> Any:
    if name not in DECLARED:
        raise InvalidRequestError(
            f"There is no option {name!r}.{did_you_mean(str(name), DECLARED)} "
            f"The options are {', '.join(DECLARED)}."
        )
    return DECLARED[str(name)].type


def _checked(name: object, value: object) -> Any:
    kind, what = _type_of(name), f"Option {name}"
    if kind is str:
        return limits.check_name(value, what)
    return finite_number(value, what) if kind is float else check_priority(value, what)


def check_priority(value: object, what: str) -> int:
    if abs(number := whole_number(value, what, least=None)) > _LARGEST_PRIORITY:
        raise InvalidRequestError(f"{what} must lie within ±{_LARGEST_PRIORITY:,}, but is {number}.")
    return number
