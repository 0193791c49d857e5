"""Picks tests by name, group, team and frequency."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from unicodedata import normalize

from trialyard.model.errors import InvalidRequestError, did_you_mean
from trialyard.release.suite import ReleaseTest


def filtered(
    tests: list[ReleaseTest],
    *,
    names: Sequence[str] = (),
    groups: Sequence[str] = (),
    teams: Sequence[str] = (),
    frequencies: Sequence[str] = (),
) -> list[ReleaseTest]:
    """The tests that match one value of each filter that has any. A part of a name is enough."""
    return [
        test
        for test in tests
        if (_matches(test.name, names) or any(_folded(name) in _folded(test.name) for name in names))
        and _matches(test.group, groups)
        and _matches(test.team, teams)
        and _matches(test.frequency, frequencies)
    ]


def named(tests: list[ReleaseTest], names: Sequence[str]) -> list[ReleaseTest]:
    """The tests in file order, or all without names. A name that no test has is a pattern or a bare name."""
    chosen: set[str] = set()
    known = [test.name for test in tests]
    for name in names:
        matches = [name] if name in known else [each for each in known if _matches(each, [name, f"{name}.*"])]
        if not matches:
            hint = did_you_mean(name, known) or " `trialyard release list` shows the names."
            raise InvalidRequestError(f"no test is named {name!r}.{hint}")
        chosen.update(matches)
    return [test for test in tests if test.name in chosen or not names]


def _matches(value: str | None, patterns: Sequence[str]) -> bool:
    text = _folded(value or "")
    return not patterns or any(
        text == pattern or fnmatchcase(text, pattern) for pattern in map(_folded, patterns)
    )


def _folded(text: str) -> str:
    return normalize("NFC", text).casefold()
