"""Groups the errors of a sweep by their cause."""

import hashlib
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from trialyard.storage.records import TrialRow
from trialyard.summary.values import Record
from trialyard.text import OUTPUT_FOLLOWS, printable, printable_lines

GROUPS = 50
_HEADING_LENGTH = 300
_FRAME = re.compile(r'^  File "(.*)", line (\d+).*\n(?: .*\n)*(.*)', re.MULTILINE)
"""A traceback's frame. The last also holds the exception's first line, which alone is not indented."""
_NUMBER = re.compile(r"0x[0-9a-f]+|\b[0-9a-f-]{8,}\b|(?<=tmp)\w{8}|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
"""Addresses, ids and the names of temporary files too, which all differ from one trial to the next."""
_GROUP_MARGIN = re.compile(r"^ +\| ", re.MULTILINE)
"""Before each line of the tracebacks in an `ExceptionGroup`."""
_UNIT = re.compile(r"# [KMGT]?i?B\b")


class Cause(NamedTuple):
    key: str
    """The same for errors that differ only in their numbers."""
    heading: str
    place: str


@lru_cache(maxsize=10_000)
def cause_of(error: str) -> Cause:
    own, _, output = error.partition(OUTPUT_FOLLOWS)
    text, place = _GROUP_MARGIN.sub("", output or own).strip(), ""
    if frames := _FRAME.findall(text.replace('\n  File "', '\n\n  File "')):
        file, line, heading = frames[-1]
        place = f"{file.rpartition('/')[2]}, line {line}"
    else:
        heading = text.rpartition("\n")[2] if output else text.partition("\n")[0]
    # Commands that exit with different statuses have failed in different ways.
    status = own if own.startswith("The command") else ""
    alike = "\n".join([status, place, _UNIT.sub("#", _NUMBER.sub("#", heading))])
    heading = f"{own} {heading}" if output else heading
    return Cause(hashlib.sha256(alike.encode()).hexdigest()[:8], heading[:_HEADING_LENGTH], place)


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
    error = group[0].error or ""
    key, heading, place = cause_of(error)
    if OUTPUT_FOLLOWS in error and not with_output:
        heading, place = cause_of(error.partition(OUTPUT_FOLLOWS)[0]).heading, ""
    return {
        "key": key,
        "heading": printable(heading),
        "place": printable(place),
        "count": len(group),
        "example": group[0].number,
        "text": shown_error(error, with_output),
    }
