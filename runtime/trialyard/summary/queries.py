"""Answers the dashboard's queries about experiments, and remembers what it has read for the next ones.

A query has a `kind`, which names a method of `ExperimentQueries`, and that method's arguments.
"""

import gzip
import json
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path

from trialyard.model.errors import InvalidRequestError
from trialyard.model.messages import trial_id
from trialyard.storage import folder
from trialyard.storage.store import Reader
from trialyard.summary import files
from trialyard.summary.curves import TrialCurves
from trialyard.summary.sweep import SweepTable
from trialyard.summary.trial import trial_record
from trialyard.summary.values import Record

_EXPERIMENTS = 16
_CURVE_VALUES, _CURVE_TRIALS = 10_000_000, 2000
"""Of all experiments together. Those that the latest query asked for are kept even beyond that."""
READING_SECONDS = 0.7
"""After this long an answer says what is still unread, so that other viewers get their turn."""
_POLLING_SHARE = 0.1
"""The most of the time that goes into looking for changes of one experiment."""
_SHORTEST_PAUSE_SECONDS = 0.5

_curves: OrderedDict[tuple[object, int], TrialCurves] = OrderedDict()


def answer(path: Path, query: Record) -> bytes:
    """Part of a file as it is, and anything else as gzipped JSON."""
    arguments, written = dict(query), 0
    with suppress(FileNotFoundError):
        written = (path / folder.CODE).stat().st_mtime_ns
    found: bytes = getattr(_experiment(path, written), arguments.pop("kind"))(**arguments)
    return found


@lru_cache(_EXPERIMENTS)
def _experiment(path: Path, _code_written: int) -> "ExperimentQueries":
    """The time tells it from an earlier experiment that was removed from the same path."""
    return ExperimentQueries(path)


class ExperimentQueries:
    def __init__(self, path: Path) -> None:
        self._path, self._table = path, SweepTable()
        self._cache_key = object()
        """Stands for this experiment in `_curves`. With `self` there, its table would never be freed."""
        self._table_stamp: object = None
        self._copy: tuple[object, Reader] | None = None
        """Of an experiment in an older format, with the stamp of the files that it was made from."""
        self._next_look = 0.0
        self._changes = lru_cache(8)(lambda *arguments: _packed(self._table.changes_since(*arguments)))

    def sweep(self, since: str, with_output: bool) -> bytes:
        started = time.monotonic()
        if self._table.unread or started >= self._next_look:
            # The files change a moment before a commit can be read, so they tell nothing while a driver runs.
            stamp = None if (has_driver := folder.has_driver(self._path)) else self._file_stamp()
            if self._table.unread or has_driver or stamp != self._table_stamp:
                with self._reading() as reader:
                    self._table.read(reader, has_driver, READING_SECONDS)
                self._table_stamp = stamp
                self._changes.cache_clear()
            self._next_look = started + max(
                _SHORTEST_PAUSE_SECONDS, (time.monotonic() - started) / _POLLING_SHARE
            )
        return self._changes(since, with_output)

    def curves(self, trials: list[int], points: int) -> bytes:
        records = {}
        with self._reading() as reader:
            deadline = time.monotonic() + READING_SECONDS
            for row in filter(None, map(reader.row_of, trials)):
                curves = _curves.setdefault(key := (self._cache_key, row.number), TrialCurves())
                _curves.move_to_end(key)
                curves.read(reader, row, deadline)
                records[row.number] = curves.record(row, points)
        size = sum(each.size for each in _curves.values())
        while len(_curves) > len(trials) and (size > _CURVE_VALUES or len(_curves) > _CURVE_TRIALS):
            size -= _curves.popitem(last=False)[1].size
        return _packed(records)

    def trial(self, trial: int, with_output: bool) -> bytes:
        with self._reading() as reader:
            if not (row := reader.row_of(trial)):
                raise InvalidRequestError(f"This sweep has no {trial_id(trial)}, or has not drawn it yet.")
            return _packed(trial_record(reader, row, folder.has_driver(self._path), with_output))

    def files(self, inside: str) -> bytes:
        return _packed(files.file_list(self._path.resolve() / inside))

    def file(self, inside: str, name: str, offset: int) -> bytes:
        return files.file_part(self._path.resolve() / inside, name, offset)

    def log(self, inside: str, name: str, offset: int) -> bytes:
        return _packed(files.log_end(self._path.resolve() / inside, name, offset))

    @contextmanager
    def _reading(self) -> Iterator[Reader]:
        stamp = self._file_stamp()
        if self._copy and self._copy[0] != stamp:
            self._copy[1].close()
            self._copy = None
        reader = self._copy[1] if self._copy else Reader(self._path)
        if reader.is_migrated_copy:
            self._copy = stamp, reader
        with nullcontext() if self._copy else closing(reader):
            yield reader

    def _file_stamp(self) -> object:
        stamp = []
        for name in (folder.DATABASE, f"{folder.DATABASE}-wal"):
            with suppress(FileNotFoundError):
                facts = (self._path / name).stat()
                stamp.append((facts.st_ino, facts.st_mtime_ns, facts.st_size))
        return stamp


def _packed(record: object) -> bytes:
    return gzip.compress(json.dumps(record, separators=(",", ":"), allow_nan=False).encode(), 1)
