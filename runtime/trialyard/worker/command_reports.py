"""What a command leaves for us: lines in its report file, and changes in its checkpoint folder."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trialyard.model import limits
from trialyard.model.quantities import format_bytes
from trialyard.trial.command_side import REPORT_VARIABLE
from trialyard.trial.session import AttemptFailedError

Fingerprint = frozenset[tuple[str, int, int, int]]


class ReportFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = self._lines = 0
        self._last = b""

    def read(self, finished: bool = False) -> Iterator[tuple[dict[str, Any], bool]]:
        """The new reports, each with whether it is the newest. Only a `finished` file may lack its
        last \\n.
        """
        waiting = None
        for line in self._new_lines(finished):
            if line.strip():
                if waiting is not None:
                    yield waiting, False
                waiting = self._parsed(line)
        if waiting is not None:
            yield waiting, True

    def has_unread(self) -> bool:
        with suppress(FileNotFoundError):
            return self._path.stat().st_size > self._offset
        return False

    def _new_lines(self, finished: bool) -> Iterator[bytes]:
        with self._path.open("a+b") as file:
            # What is appended meanwhile waits, or a quick writer would keep us here for ever.
            end = file.tell()
            file.seek(self._offset - len(self._last))
            if file.read(len(self._last)) != self._last:
                raise AttemptFailedError(f"${REPORT_VARIABLE} was overwritten. Append to it, as with >>.")
            while self._offset < end and (line := file.readline(limits.REPORT_BYTES + 2)):
                if len(line) > limits.REPORT_BYTES + 1:
                    self._lines += 1
                    raise self._mistake(f"is longer than the limit of {format_bytes(limits.REPORT_BYTES)}.")
                if not (finished or line.endswith(b"\n")):
                    return
                self._offset, self._lines, self._last = self._offset + len(line), self._lines + 1, line
                yield line

    def _parsed(self, line: bytes) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            if isinstance(report := json.loads(line), dict):
                return report
        shown = line.decode(errors="replace").strip()
        raise self._mistake(f'must be one JSON object such as {{"loss": 0.5}}, but is {shown!r:.200}.')

    def _mistake(self, problem: str) -> AttemptFailedError:
        return AttemptFailedError(f"Line {self._lines} of ${REPORT_VARIABLE} {problem}")


def fingerprint(folder: Path) -> Fingerprint:
    """It differs once a file has been written, added or removed."""
    found = set()
    for parent, _, names in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            with suppress(FileNotFoundError):
                stat = os.stat(path)
                found.add((path, stat.st_ino, stat.st_size, stat.st_ctime_ns))
    return frozenset(found)
