"""`driver.log` in an experiment's folder: a line for each change of a trial's or a slot's state."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from trialyard.logs import rotate_in_place
from trialyard.storage import folder
from trialyard.text import printable


class DecisionLog:
    """A log that cannot be written must not end a sweep. If the disk is full, the store will say so."""

    def __init__(self, experiment: Path) -> None:
        self._path = experiment / folder.DECISIONS
        self._file = self._path.open("a", encoding="utf-8", errors="backslashreplace")

    def write(self, entries: Sequence[object]) -> None:
        time = datetime.now().isoformat(" ", "milliseconds")
        lines = (line if line.isprintable() else printable(line) for line in map(str, entries))
        with suppress(OSError):
            self._file.write("".join([f"{time} {line}\n" for line in lines]))

    def flush(self) -> None:
        with suppress(OSError):
            self._file.flush()
            rotate_in_place(self._path)

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
