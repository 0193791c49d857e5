"""Answers the dashboard's queries about experiments, and remembers what it has read for the next ones.

A query is a record with a `kind`, which is the name of a method of `Experiment`, and that method's arguments.
"""

import gzip
import json
import time
from collections import OrderedDict
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path

from trialyard.model.errors import InvalidRequestError
from trialyard.model.messages import trial_id
from trialyard.storage import folder
from trialyard.storage.records import TrialRow
from trialyard.storage.store import Reader
from trialyard.summary import files
from trialyard.summary.curves import TrialCurves
from trialyard.summary.sweep import SweepTable
from trialyard.summary.trial import trial_record
from trialyard.summary.values import Record

_EXPERIMENTS = 16
_CURVE_VALUES = 5_000_000
"""Of one experiment, beside those that the latest query asked for."""
READING_SECONDS = 0.7
"""After this long an answer says what is still unread, so that other viewers get their turn."""
_SHARE = 0.1
"""The most of the time that goes into looking for changes of one experiment."""
_SHORTEST_PAUSE_SECONDS = 0.5


def answer(path: Path, query: Record) -> bytes:
    """Part of a file as it is, and anything else as gzipped JSON."""
    arguments, written = dict(query), 0
    with suppress(FileNotFoundError):
        written = (path / folder.CODE).stat().st_mtime_ns
    found: bytes = getattr(_experiment(path, written), arguments.pop("kind"))(**arguments)
    return found


@lru_cache(_EXPERIMENTS)
def _experiment(path: Path, _code_written: int) -> "Experiment":
    """The time tells it from an earlier experiment that was removed from the same path."""
    return Experiment(path)


class Experiment:
    def __init__(self, path: Path) -> None:
        self._path, self._table = path, SweepTable()
        self._curves: OrderedDict[int, TrialCurves] = OrderedDict()
        self._stamp: object = None
        self._next_look = 0.0
        self._changes = lru_cache(8)(lambda *arguments: _packed(self._table.changes_since(*arguments)))

    def sweep(self, since: str, with_output: bool) -> bytes:
        started = time.monotonic()
        if self._table.unread or (started >= self._next_look and self._present_stamp() != self._stamp):
            stamp = self._present_stamp()
            with closing(Reader(self._path)) as reader:
                self._table.read(reader, folder.has_driver(self._path), READING_SECONDS)
            self._stamp = stamp
            self._changes.cache_clear()
            self._next_look = started + max(_SHORTEST_PAUSE_SECONDS, (time.monotonic() - started) / _SHARE)
        return self._changes(since, with_output)

    def curves(self, trials: list[int], points: int) -> bytes:
        deadline, records = time.monotonic() + READING_SECONDS, {}
        with closing(Reader(self._path)) as reader:
            for row in filter(None, map(reader.row_of, trials)):
                curves = self._curves.setdefault(row.number, TrialCurves())
                self._curves.move_to_end(row.number)
                curves.read(reader, row, deadline)
                records[row.number] = curves.record(row, points)
        size = sum(each.size for each in self._curves.values())
        while size > _CURVE_VALUES and len(self._curves) > len(trials):
            size -= self._curves.popitem(last=False)[1].size
        return _packed(records)

    def trial(self, trial: int, with_output: bool) -> bytes:
        with closing(Reader(self._path)) as reader:
            return _packed(trial_record(reader, self._row(reader, trial), with_output))

    def files(self, inside: str) -> bytes:
        return _packed(files.file_list(self._path.resolve() / inside))

    def file(self, inside: str, name: str, offset: int) -> bytes:
        return files.file_part(self._path.resolve() / inside, name, offset)

    def log(self, inside: str, name: str, offset: int) -> bytes:
        return _packed(files.log_end(self._path.resolve() / inside, name, offset))

    def _row(self, reader: Reader, trial: int) -> TrialRow:
        if not (row := reader.row_of(trial)):
            raise InvalidRequestError(f"This sweep has no {trial_id(trial)}, or has not drawn it yet.")
        return row.as_seen(folder.has_driver(self._path))

    def _present_stamp(self) -> object:
        """It changes with every commit, and when the driver comes or goes."""
        stamp: list[object] = [folder.has_driver(self._path)]
        for name in (folder.DATABASE, f"{folder.DATABASE}-wal"):
            with suppress(FileNotFoundError):
                facts = (self._path / name).stat()
                stamp.append((facts.st_ino, facts.st_mtime_ns, facts.st_size))
        return stamp


def _packed(record: object) -> bytes:
    return gzip.compress(json.dumps(record, separators=(",", ":"), allow_nan=False).encode(), 1)
