"""Node labels, and selectors in Ray's syntax: `v`, `!v`, `in(a,b)` and `!in(a,b)`."""

import re
from collections.abc import Mapping
from functools import lru_cache

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError

Selector = tuple[tuple[str, str], ...]

ACCELERATOR_LABEL = "ray.io/accelerator-type"

_WORD = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_KEY = re.compile(rf"(?:[A-Za-z0-9.-]+/)?{_WORD}")
_VALUE = re.compile(rf"(?:{_WORD})?")
_EXPRESSION = re.compile(rf"(!?)(?:in\(\s*({_WORD}(?:\s*,\s*{_WORD})*)\s*\)|((?:{_WORD})?))")
_WORD_RULE = "up to 63 letters, digits, '-', '_' and '.', starting and ending with a letter or digit"


def parse_labels(given: object) -> dict[str, str]:
    labels = _text_pairs(given, "labels")
    for key, value in labels.items():
        if not _VALUE.fullmatch(value):
            raise InvalidRequestError(f"Label {key} has the value {value!r}; a value is {_WORD_RULE}.")
    return labels


def parse_selector(given: object) -> Selector:
    pairs = _text_pairs(given, "label_selector")
    for expression in pairs.values():
        _parse_expression(expression)
    return tuple(sorted(pairs.items()))


def mismatch(selector: Selector, labels: Mapping[str, str]) -> tuple[str, str] | None:
    """The first part of the selector that these labels fail, if any."""
    for key, expression in selector:
        negated, values = _parse_expression(expression)
        if (labels.get(key) in values) == negated:
            return key, expression
    return None


@lru_cache(maxsize=1024)
def _parse_expression(expression: str) -> tuple[bool, frozenset[str]]:
    match = len(expression) <= limits.TEXT_LENGTH and _EXPRESSION.fullmatch(expression)
    if not match:
        raise InvalidRequestError(
            f"label_selector has {expression[:80]!r}; write one of 'v', '!v', 'in(a,b)' and '!in(a,b)'."
        )
    negated, several, single = match.groups()
    return bool(negated), frozenset(value.strip() for value in (several or single).split(","))


def _text_pairs(given: object, what: str) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InvalidRequestError(f"{what} must be a mapping such as {{'zone': 'west'}}, but is {given!r}.")
    limits.check_count(len(given), limits.NAMES_PER_MAPPING, f"keys in {what}")
    for key, value in given.items():
        if not _KEY.fullmatch(limits.check_name(key, f"A key in {what}")):
            raise InvalidRequestError(f"{what} has the key {key!r}; a key is {_WORD_RULE}.")
        if not isinstance(value, str):
            raise InvalidRequestError(f"{what} must give text for {key}, but gives {value!r}. Quote it.")
    return dict(given)
