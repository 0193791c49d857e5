"""An experiment's SQLite file. Changes gather in memory, and `commit` makes them durable together."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from operator import attrgetter
from pathlib import Path
from typing import Any

from trialyard.database import open_database
from trialyard.executor import checkpoints, folder
from trialyard.model.errors import InvalidRequestError, TrialyardError

FORMAT = 1
PENDING, RUNNING, COMPLETED, STOPPED, FAILED = "pending", "running", "completed", "stopped", "failed"

_SCHEMA = """
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE trials (
    number INTEGER PRIMARY KEY, picks NOT NULL, config TEXT NOT NULL, status TEXT NOT NULL, error TEXT,
    failures INTEGER NOT NULL, preemptions INTEGER NOT NULL, pruned INTEGER NOT NULL,
    reports INTEGER NOT NULL, score REAL, covered INTEGER NOT NULL, covered_score REAL,
    checkpoints INTEGER NOT NULL, checkpoint TEXT, best_checkpoint TEXT, best_score REAL
);
CREATE TABLE reports (
    trial INTEGER, step INTEGER, score REAL, metrics TEXT NOT NULL, PRIMARY KEY (trial, step)
) WITHOUT ROWID;
"""


@dataclass(slots=True, eq=False)
class Row:
    """A trial as it is stored."""

    number: int
    picks: str | bytes
    config: str
    status: str = PENDING
    error: str | None = None
    failures: int = 0
    preemptions: int = 0
    pruned: bool = False
    reports: int = 0
    score: float | None = None
    """The sweep's metric in the last report."""
    covered: int = 0
    """How many reports the latest checkpoint covers."""
    covered_score: float | None = None
    checkpoints: int = 0
    """How many it has ever stored, which numbers the next."""
    checkpoint: str | None = None
    best_checkpoint: str | None = None
    best_score: float | None = None

    @property
    def is_finished(self) -> bool:
        return self.status not in (PENDING, RUNNING)


_COLUMNS = [each.name for each in fields(Row)]
_values_of = attrgetter(*_COLUMNS)


class Reader:
    def __init__(self, path: Path, schema: str | None = None) -> None:
        self.path = path
        self._db = open_database(path / folder.DATABASE, FORMAT, schema)

    def meta(self, key: str) -> Any:
        for (value,) in self._select("SELECT value FROM meta WHERE key = ?", key):
            return json.loads(value)
        raise InvalidRequestError(f"{self.path} holds no sweep: its driver ended before it had stored one.")

    def hold_still(self) -> None:
        """Makes all later reads see one moment, even while a driver writes."""
        self._db.execute("BEGIN")

    def rows(self) -> Iterator[Row]:
        return (
            Row(*each) for each in self._select(f"SELECT {', '.join(_COLUMNS)} FROM trials ORDER BY number")
        )

    def reports(self) -> Iterator[tuple[int, str]]:
        return self._select("SELECT trial, metrics FROM reports ORDER BY trial, step")

    def scores(self, trial: int) -> Iterator[tuple[int, float]]:
        return self._select(
            "SELECT step, score FROM reports WHERE trial = ? AND score NOT NULL ORDER BY 1", trial
        )

    def close(self) -> None:
        self._db.close()

    def _select(self, query: str, *values: object) -> Iterator[Any]:
        try:
            yield from self._db.execute(query, values)
        except sqlite3.Error as error:
            raise InvalidRequestError(f"{self.path / folder.DATABASE} cannot be read: {error}.") from None


class Store(Reader):
    """The one writer of an experiment."""

    def __init__(self, path: Path) -> None:
        with folder.writing(path):
            self._lock = folder.lock(path)
        try:
            super().__init__(path, _SCHEMA)
        except BaseException:
            self._lock.close()
            raise
        self._changed: set[Row] = set()
        self._reports: list[tuple[int, int, float | None, str]] = []
        self._outdated: list[str] = []
        self._failure: TrialyardError | None = None

    def set_meta(self, **values: object) -> None:
        with folder.writing(self.path), self._db:
            pairs = [(key, json.dumps(value)) for key, value in values.items()]
            self._db.executemany("INSERT OR REPLACE INTO meta VALUES (?, ?)", pairs)

    def save(self, row: Row) -> None:
        self._changed.add(row)

    def add_report(self, row: Row, metrics: str, score: float | None) -> None:
        row.reports, row.score = row.reports + 1, score
        self._reports.append((row.number, row.reports, score, metrics))
        self._changed.add(row)

    def rewind(self, row: Row) -> None:
        """Drops the reports that came after the trial's checkpoint."""
        if row.reports > row.covered:
            with self._writing():
                self._write_reports()
                self._db.execute(
                    "DELETE FROM reports WHERE trial = ? AND step > ?", (row.number, row.covered)
                )
            row.reports, row.score = row.covered, row.covered_score
            self._changed.add(row)

    def add_checkpoint(self, row: Row, arrived: str, is_best: bool) -> None:
        before = {row.checkpoint, row.best_checkpoint}
        row.checkpoint = checkpoints.keep(self.path, row.number, row.checkpoints + 1, arrived)
        row.checkpoints, row.covered, row.covered_score = row.checkpoints + 1, row.reports, row.score
        if is_best:
            row.best_checkpoint, row.best_score = row.checkpoint, row.score
        self._outdated += filter(None, before - {row.best_checkpoint})
        self._changed.add(row)

    def commit(self) -> None:
        if not self._changed:
            return
        with self._writing(), self._db:
            self._write_reports()
            marks = ", ".join("?" * len(_COLUMNS))
            self._db.executemany(
                f"INSERT OR REPLACE INTO trials VALUES ({marks})", map(_values_of, self._changed)
            )
        self._changed.clear()
        checkpoints.discard(self.path, self._outdated)
        self._outdated.clear()

    def close(self) -> None:
        """What was not committed is dropped."""
        checkpoints.discard_incoming(self.path)
        # Without its log the file can be copied alone, and read from a read-only disk.
        with suppress(sqlite3.Error):
            self._db.rollback()
            self._db.executescript("PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE;")
        super().close()
        self._lock.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A failed write rolls back reports that the rows in memory count, so none may follow it."""
        if self._failure:
            raise self._failure
        try:
            with folder.writing(self.path):
                yield
        except TrialyardError as error:
            self._failure = error
            raise

    def _write_reports(self) -> None:
        self._db.executemany("INSERT INTO reports VALUES (?, ?, ?, ?)", self._reports)
        self._reports.clear()
