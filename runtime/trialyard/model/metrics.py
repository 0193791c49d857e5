"""Reports as plain JSON, so that reading them needs none of the trial's libraries."""

import json
import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from trialyard.model import limits
from trialyard.model.checks import PLAIN_TYPES
from trialyard.model.errors import InvalidRequestError
from trialyard.model.quantities import format_bytes

ITERATION = "training_iteration"


def plain_metrics(metrics: object) -> dict[str, Any]:
    if not isinstance(metrics, Mapping):
        raise InvalidRequestError(f"A report is a dict such as {{'loss': 0.1}}, not {metrics!r:.200}.")
    return {str(key): _plain(value, 2) for key, value in metrics.items()}


def encode(metrics: dict[str, Any]) -> str:
    if len(text := json.dumps(metrics)) > limits.REPORT_BYTES:
        raise InvalidRequestError(
            f"This report takes {format_bytes(len(text))}; the limit is {format_bytes(limits.REPORT_BYTES)}. "
            "Put large values in a checkpoint."
        )
    return text


def as_number(value: object) -> float | None:
    """A reported value, if it is a number or a list of just one. An integer stays one."""
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    return value if isinstance(value, float | int) else None


def number_at(metrics: Mapping[str, Any], name: str | None) -> float | None:
    """`a/b` also finds `{"a": {"b": ...}}`. None unless there is a number."""
    if name is None:
        return None
    if name in metrics:
        return None if (number := as_number(metrics[name])) is None else float(number)
    for key, inner in metrics.items():
        if isinstance(inner, dict) and name.startswith(f"{key}/"):
            return number_at(inner, name[len(key) + 1 :])
    return None


def last_number(reports: Sequence[str], name: str) -> float | None:
    """From the latest of these encoded reports that has a number for `name`. None if that is NaN."""
    for text in reversed(reports):
        if (value := number_at(json.loads(text), name)) is not None:
            return None if math.isnan(value) else value
    return None


def flattened(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{key}/")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _plain(value: Any, depth: int) -> Any:
    if type(value) in PLAIN_TYPES:
        return value
    if depth > limits.NESTING:
        raise InvalidRequestError(f"This report nests deeper than {limits.NESTING} levels.")
    if isinstance(value, Mapping):
        return {str(key): _plain(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple | set):
        return [_plain(each, depth + 1) for each in value]
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if hasattr(value, "tolist"):
        # Arrays and tensors. One that holds a single number is that number.
        single = all(size == 1 for size in getattr(value, "shape", [0]))
        return _plain(value.item() if single else value.tolist(), depth)
    return str(value)
