"""Groups the errors of a sweep by their cause."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from trialyard.storage.records import TrialRow
from trialyard.summary.values import Record
from trialyard.text import OUTPUT_FOLLOWS, printable, printable_lines

GROUPS = 50
_MESSAGES, _HEADING_LENGTH = 5, 300
_TRACEBACK = "Traceback (most recent call last):"
_GROUP_MARGIN = re.compile(r"^ +\| ", re.MULTILINE)
"""Before each line of the tracebacks in an `ExceptionGroup`."""
_FRAME = re.compile(r'^  File "(.*)", line (\d+)', re.MULTILINE)
_EXCEPTION = re.compile(r"^\w.*(?:(?<=:)\n.*)?", re.MULTILINE)
"""In a traceback, the first line that is not indented. If it ends in a colon, the next belongs to it."""
_LIBRARY = re.compile(r"/(?:site|dist)-packages/|/lib/python3|^<frozen")
_PARTICULARS = re.compile(
    r"""[^\s'"]*/[^\s'"]+|\btmp\w{6,}|\b[0-9a-f-]{8,}\b|0x[0-9a-f]+|"""
    r"""-?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?: [KMGT]?i?B\b)?"""
)
"""Paths, temporary names, ids, addresses, numbers and sizes, which differ from one trial to the next."""


class Cause(NamedTuple):
    key: str
    """The same for errors that differ only in paths, ids and numbers."""
    heading: str
    place: str


@lru_cache(maxsize=10_000)
def cause_of(error: str) -> Cause:
    own, _, output = error.partition(OUTPUT_FOLLOWS)
    text, place = _GROUP_MARGIN.sub("", output or own).strip(), ""
    if tracebacks := text.split(_TRACEBACK)[1:]:
        # Of chained exceptions the first is the root cause, and the last the one that ended the trial.
        root, last = (_exception_in(each) for each in (tracebacks[0], tracebacks[-1]))
        heading = last if len(tracebacks) == 1 else f"{last}, after {root}"
        frames = _FRAME.findall(tracebacks[-1])
        for file, line in ([each for each in frames if not _LIBRARY.search(each[0])] or frames)[-1:]:
            place = f"{file.rpartition('/')[2]}, line {line}"
    else:
        heading = (text.rpartition("\n")[2] if output else text.partition("\n")[0])[:_HEADING_LENGTH]
    # Commands that exit with different statuses have failed in different ways.
    status = own if own.startswith("The command") else ""
    key = hashlib.sha256("\n".join([status, place, _PARTICULARS.sub("#", heading)]).encode()).hexdigest()[:8]
    return Cause(key, f"{own} {heading}" if output else heading, place)


def _exception_in(traceback: str) -> str:
    return " ".join(found[0][:_HEADING_LENGTH].split()) if (found := _EXCEPTION.search(traceback)) else ""


def shown_error(error: str, with_output: bool) -> str:
    """A command's error quotes its log, which is not for everyone who may see its results."""
    own, _, output = error.partition(OUTPUT_FOLLOWS)
    hidden = f"{own} Sign in to see how its output ended."
    return printable_lines((hidden if output and not with_output else error).strip())


def error_groups(rows: Iterable[TrialRow]) -> list[list[TrialRow]]:
    """The largest first."""
    groups: dict[str, list[TrialRow]] = {}
    for row in rows:
        if row.error:
            groups.setdefault(cause_of(row.error).key, []).append(row)
    return sorted(groups.values(), key=len, reverse=True)


def group_record(group: list[TrialRow], with_output: bool) -> Record:
    errors = [row.error or "" for row in group]
    causes = [cause_of(each if with_output else each.partition(OUTPUT_FOLLOWS)[0]) for each in errors]
    messages = Counter(cause.heading for cause in causes)
    return {
        "key": cause_of(errors[0]).key,
        "heading": printable(causes[0].heading),
        "place": printable(causes[0].place),
        "count": len(group),
        "messages": [(printable(text), count) for text, count in messages.most_common(_MESSAGES)],
        "different_messages": len(messages),
        "example": group[0].number,
        "text": shown_error(errors[0], with_output),
    }
