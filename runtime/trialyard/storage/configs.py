"""Configurations as they are stored."""

import json
from numbers import Integral, Real
from typing import Any

from trialyard.model.checks import PLAIN_TYPES
from trialyard.model.param_space import is_container

_TUPLE, _ITEMS = "$tuple", "$items"
_SHOWN_LENGTH = 200


def config_text(config: dict[str, Any]) -> str:
    """JSON that keeps tuples and keys that are not text. Any other object becomes a short description."""
    return json.dumps(_tagged(config))


def config_from(text: str) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(text, object_hook=_untagged)
    return config


def _tagged(value: Any) -> Any:
    if type(value) in PLAIN_TYPES:
        return value
    if not is_container(value):
        return _described(value)
    if type(value) is not dict:
        items = [_tagged(each) for each in value]
        return items if type(value) is list else {_TUPLE: items}
    if all(type(key) is str and key not in (_TUPLE, _ITEMS) for key in value):
        return {key: _tagged(each) for key, each in value.items()}
    return {_ITEMS: [[_tagged(key), _tagged(each)] for key, each in value.items()]}


def _described(value: Any) -> Any:
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, str):
        return value
    if isinstance(value, dict | list | tuple | bytes) and len(value) > _SHOWN_LENGTH:
        return f"<{type(value).__name__} of {len(value)}>"
    if shape := getattr(value, "shape", None):
        return f"<{type(value).__name__} of shape {shape}>"
    return getattr(value, "__qualname__", None) or repr(value)[:_SHOWN_LENGTH]


def _untagged(value: dict[str, Any]) -> Any:
    if _TUPLE in value:
        return tuple(value[_TUPLE])
    return dict(value[_ITEMS]) if _ITEMS in value else value
