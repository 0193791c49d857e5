"""Stores once what the configurations of a sweep have in common.

A configuration is stored as a patch, in JSON, on the first long one of its sweep. A patch is one of:

    {"key": patch, ...}    the dict or list of that first one, with these entries patched
    [value]                this value
    "digest"               the long value that the table `constants` has under this digest
"""

import hashlib
import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from trialyard.storage.configs import untagged

_FIRST = "first"
"""The key, among the constants, of the configuration that patches apply to."""
_SHORT = 128
"""Up to this many characters, a value takes no more room than a reference to it would save."""


def whole_patch(config: str) -> str:
    """A patch that holds all of the configuration, and so needs no constants."""
    return f"[{config}]"


class Packer:
    def __init__(self, first: str | None = None) -> None:
        self._first = first and json.loads(first)

    def pack(self, config: str, constants: dict[str, str]) -> str:
        """Returns the patch, and adds the constants that it needs to `constants`."""
        if len(config) <= _SHORT:
            return whole_patch(config)
        if self._first is None:
            self._first, constants[_FIRST] = json.loads(config), config
            return "{}"
        return json.dumps(_patch(self._first, json.loads(config), constants) or {})

    @classmethod
    def continuing(cls, constants: Mapping[str, str]) -> "Packer":
        return cls(constants.get(_FIRST))


class Unpacker:
    def __init__(self, constants: Mapping[str, str]) -> None:
        self._constants = constants

    def unpack(self, patch: str) -> str:
        """The configuration as it was given to `Packer.pack`."""
        return patch[1:-1] if patch[0] == "[" else json.dumps(self._parsed(patch))

    def config(self, patch: str) -> dict[str, Any]:
        """As `config_from(self.unpack(patch))`, without writing the shared values as text again."""
        config: dict[str, Any] = untagged(self._parsed(patch))
        return config

    def _parsed(self, patch: str) -> Any:
        """Other trials' configurations share its parts, so it must not be changed."""
        return self._patched(None if patch[0] == "[" else self._first, json.loads(patch))

    @cached_property
    def _first(self) -> Any:
        return json.loads(self._constants[_FIRST])

    def _patched(self, first: Any, patch: Any) -> Any:
        if isinstance(patch, list):
            return patch[0]
        if isinstance(patch, str):
            return json.loads(self._constants[patch])
        value = first.copy()
        for name, inner in patch.items():
            key = name if isinstance(first, dict) else int(name)
            value[key] = self._patched(first[key], inner)
        return value


def _patch(first: Any, value: Any, constants: dict[str, str]) -> Any:
    """None if there is no difference. They are compared as text, since in Python 1 == 1.0 == True."""
    if (text := json.dumps(value)) == json.dumps(first):
        return None
    if len(text) <= _SHORT:
        return [value]
    if keys := _shared_keys(first, value):
        inner: dict[str, str] = {}
        changes = {key: each for key in keys if (each := _patch(first[key], value[key], inner))}
        # A list that differs all over, such as another choice of a grid, is better kept whole and once.
        if isinstance(value, dict) or len(json.dumps(changes)) <= _SHORT:
            constants |= inner
            return changes
    digest = hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
    constants[digest] = text
    return digest


def _shared_keys(first: Any, value: Any) -> list[Any]:
    """Empty unless both are dicts with the same keys in the same order, or lists of the same length."""
    if isinstance(first, dict) and isinstance(value, dict) and list(first) == list(value):
        return list(value)
    if isinstance(first, list) and isinstance(value, list) and len(first) == len(value):
        return list(range(len(value)))
    return []
