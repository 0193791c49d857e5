"""Configurations as they are stored."""

import json
from numbers import Integral, Real
from typing import Any

from trialyard.model.checks import PLAIN_TYPES
from trialyard.model.param_space import ShownDict, ShownList, is_container

_TUPLE, _ITEMS = "$tuple", "$items"
_SHOWN_LENGTH = 200

Descriptions = dict[int, tuple[object, Any]]
"""Objects with their descriptions, by id. The `repr` of one that holds a data set is too slow to repeat for
each trial."""


def config_text(config: dict[str, Any], known: Descriptions | None = None) -> str:
    """JSON that keeps tuples and keys that are not text. Any other object becomes a short description, which
    is added to `known`.
    """
    return json.dumps(_tagged(config, {} if known is None else known))


def config_from(text: str) -> dict[str, Any]:
    config: dict[str, Any] = untagged(json.loads(text))
    return config


def untagged(value: Any) -> Any:
    """A copy of parsed `config_text`, with its tuples and its keys that are not text restored."""
    if not isinstance(value, dict):
        return list(map(untagged, value)) if isinstance(value, list) else value
    if _TUPLE in value:
        return tuple(untagged(value[_TUPLE]))
    if _ITEMS in value:
        return dict(untagged(value[_ITEMS]))
    return {key: untagged(each) for key, each in value.items()}


def _tagged(value: Any, known: Descriptions) -> Any:
    if type(value) in PLAIN_TYPES:
        return value
    if not (is_container(value) or isinstance(value, ShownDict | ShownList)):
        if id(value) not in known:
            known[id(value)] = value, described(value)
        return known[id(value)][1]
    if not isinstance(value, dict):
        items = [_tagged(each, known) for each in value]
        return items if isinstance(value, list) else {_TUPLE: items}
    if all(type(key) is str and key not in (_TUPLE, _ITEMS) for key in value):
        return {key: _tagged(each, known) for key, each in value.items()}
    return {_ITEMS: [[_tagged(key, known), _tagged(each, known)] for key, each in value.items()]}


def described(value: Any) -> Any:
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, str):
        return value
    if isinstance(value, dict | list | tuple | bytes) and len(value) > _SHOWN_LENGTH:
        return f"<{type(value).__name__} of {len(value)}>"
    if not isinstance(value, type) and (shape := getattr(value, "shape", None)):
        return f"<{type(value).__name__} of shape {shape}>"
    return getattr(value, "__qualname__", None) or repr(value)[:_SHOWN_LENGTH]
