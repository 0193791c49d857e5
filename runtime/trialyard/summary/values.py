"""Users' values as JSON that a browser reads without changing them."""

import json
import math
import pprint
import zlib
from collections.abc import Mapping
from typing import Any

from trialyard.model.metrics import flattened
from trialyard.text import printable

Record = dict[str, Any]

_CELL_LENGTH = 200
_SORTED_ITEMS = 20
_EXACT_IN_JAVASCRIPT = 2**53


def cell(value: object) -> object:
    """For a table: a number, a text, or else a record with its `text` and what to sort it by.

    That is a `number`, as text that JavaScript can parse, or the first `items` of a list.
    """
    if type(value) is float and math.isfinite(value):
        return value
    if isinstance(value, str):
        return _text(value)
    if type(value) is int and abs(value) < _EXACT_IN_JAVASCRIPT:
        return value
    if type(value) is int or value in (math.inf, -math.inf):
        return {"text": _text(value), "number": json.dumps(value)}
    if isinstance(value, list | tuple):
        return {"text": _text(value), "items": list(map(cell, value[:_SORTED_ITEMS]))}
    return {"text": _text(value)}


def _text(value: object) -> str:
    """One that is cut keeps both its ends, and gets a hash, so that values which differ never look alike."""
    if len(text := printable(str(value))) <= _CELL_LENGTH:
        return text
    half = _CELL_LENGTH // 2 - 10
    return f"{text[:half]} … {text[-half:]} (cut, {zlib.crc32(text.encode()):08x})"


def cells(values: Mapping[Any, Any]) -> Record:
    return {printable(name): cell(value) for name, value in flattened(values).items()}


def as_code(config: Mapping[Any, Any]) -> Record:
    """The whole of it, in each language that it can be pasted into."""
    return {
        "Python": pprint.pformat(_for_python(config), width=60, sort_dicts=False),
        "JSON": json.dumps(_for_json(config), indent=2),
    }


class _NotFinite(float):
    def __repr__(self) -> str:
        return f"float('{float(self)}')"


def _for_python(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _for_python(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_for_python, value))
    return _NotFinite(value) if isinstance(value, float) and not math.isfinite(value) else value


def _for_json(value: Any) -> Any:
    """A key may be a tuple, which JSON has no place for."""
    if isinstance(value, dict):
        return {str(key): _for_json(each) for key, each in value.items()}
    return list(map(_for_json, value)) if isinstance(value, list | tuple) else value
