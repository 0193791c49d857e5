"""Parameters that keep the spelling they were typed in, where YAML's reading of it would change it.

YAML reads `008` as 8, `3.10` as 3.1 and `no` as false, but to a command they may be a subject, a version and
a language. Stored search spaces name these classes in their pickles.
"""

import json
import re
from typing import Any

from trialyard.userfiles.yaml_tree import Node

_KEYWORDS = ("", "true", "false", "null", ".inf", "+.inf", "-.inf", ".nan")
_SCIENTIFIC = re.compile(r"[-+]?(?!0\d)(\d*\.\d*e[-+]?\d+|\d+e[-+]\d+|\d{1,3}e\d{1,2})")
"""Not `1234e567`, which is more likely the id of a commit."""
_PADDED_OR_ID = re.compile(r"[-+]?0\d.*|\d+e\d+")
_VERSION = re.compile(r"[1-9]\d*\.[1-9]\d*0")
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")


class IntAsTyped(int):
    """Such as `1_000`, `+5` or `0x1F`. Results show the number."""

    text: str


class FloatAsTyped(float):
    """Such as `0.10` or `0.00001`. Results show the number."""

    text: str


class TextAsTyped(str):
    """Such as `008` or `no`. Results show the text, since 8 or false would not say what the command got."""


class VersionAsTyped(str):
    """Such as `3.10`, which results must tell from 3.1. Inside JSON it is still a number."""


class NullAsTyped(str):
    """`~`."""


def as_typed(node: Node) -> Any:
    """Like `Node.plain`, but each scalar keeps its spelling, unless it plainly means what YAML reads."""
    value, text = node.value, node.text or ""
    if isinstance(value, dict):
        return {key: as_typed(child) for key, child in value.items()}
    if isinstance(value, list):
        return [as_typed(child) for child in value]
    lowered = text.lower()
    if isinstance(value, str) or lowered in _KEYWORDS or _SCIENTIFIC.fullmatch(lowered):
        return value
    if text == json.dumps(value):
        return value
    if value is None:
        return NullAsTyped(text)
    if isinstance(value, bool) or _PADDED_OR_ID.fullmatch(lowered):
        return TextAsTyped(text)
    if _VERSION.fullmatch(text):
        return VersionAsTyped(text)
    number = IntAsTyped(value) if isinstance(value, int) else FloatAsTyped(value)
    number.text = text
    return number


def argument_text(value: Any) -> str:
    """Text as it is, a number as it was typed, and anything else as JSON."""
    if isinstance(value, IntAsTyped | FloatAsTyped):
        return value.text
    return str(value) if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    """Always valid JSON, so `.5` is 0.5 in it, and `008` is in quotes."""
    if isinstance(value, list):
        return f"[{', '.join(map(_json, value))}]"
    if isinstance(value, dict):
        keys = (_json(key if isinstance(key, str) else _json(key)) for key in value)
        return (
            "{"
            + ", ".join(f"{key}: {_json(each)}" for key, each in zip(keys, value.values(), strict=True))
            + "}"
        )
    is_number = isinstance(value, IntAsTyped | FloatAsTyped | VersionAsTyped)
    if is_number and _JSON_NUMBER.fullmatch(text := argument_text(value)):
        return text
    return json.dumps(None if isinstance(value, NullAsTyped) else value, ensure_ascii=False)
