"""The manager's state on disk: a record for each node, job, lease and user, and the history."""

import json
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from trialyard.database import DamageError, Format, checked_rows, put_rows
from trialyard.manager.past_jobs import PastJobs
from trialyard.manager.usage_table import Span, add_spans, merge_oldest
from trialyard.model.errors import TrialyardError
from trialyard.scheduler.records import Record, Row
from trialyard.scheduler.state import Job

STOPPED = "stopped"
"""The kind of the record that `trialyard stop` leaves for the next manager."""
_ROWS_BETWEEN_MERGES = 500

_encode = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode


def _format_1(db: sqlite3.Connection) -> None:
    db.execute(
        "CREATE TABLE records (kind TEXT, key TEXT, record TEXT, PRIMARY KEY (kind, key)) WITHOUT ROWID"
    )


def _format_2(db: sqlite3.Connection) -> None:
    """Adds a checksum to each record, and their count, which shows if one has vanished."""
    rows = db.execute("SELECT kind, key, record FROM records").fetchall()
    db.execute("DELETE FROM records")
    db.execute("ALTER TABLE records ADD COLUMN checksum INTEGER")
    put_rows(db, "records", rows)
    db.execute("CREATE TABLE record_count (count INTEGER)")
    db.execute("INSERT INTO record_count VALUES (?)", [len(rows)])


def _format_3(db: sqlite3.Connection) -> None:
    """Jobs may be submitted and steered. Older records lack those keys, and `records.py` fills them in."""


def _format_4(db: sqlite3.Connection) -> None:
    """Adds the history. Jobs have owners, and there are records of users."""
    db.execute(
        "CREATE TABLE past_jobs (number INTEGER PRIMARY KEY, name, user, script, folder, record, checksum)"
    )
    for column in ("name", "script", "folder"):
        db.execute(f"CREATE INDEX past_jobs_by_{column} ON past_jobs ({column}) WHERE {column} IS NOT NULL")
    db.execute(
        "CREATE INDEX past_jobs_without_files ON past_jobs (number) WHERE script IS NULL AND folder IS NULL"
    )
    db.execute(
        "CREATE TABLE usage (tier, period, job, user, queue, name, start, end, cpu_seconds, gpu_seconds, "
        "gpu_seconds_used, checksum, PRIMARY KEY (tier, period, job, user, queue)) WITHOUT ROWID"
    )


def _format_5(db: sqlite3.Connection) -> None:
    """Nodes have the models and the memory of their GPUs, and requests may be by GPU memory."""


def _format_6(db: sqlite3.Connection) -> None:
    """Jobs have their progress and the name of their driver's node, and leases say who preempts them."""


def _format_7(db: sqlite3.Connection) -> None:
    """Jobs may name a `progress_metric`."""


_FORMAT = Format(
    [_format_1, _format_2, _format_3, _format_4, _format_5, _format_6, _format_7],
    "Restore it from a copy, such as last-stop-manager.db beside it, or run `trialyard stop` on the head, "
    "which sets it aside, and start the head again. That forgets users, usage and the list of jobs; "
    "experiments are not in this file, and can be resumed from their folders.",
)
FORMAT = _FORMAT.version


class Store:
    def __init__(self, path: Path) -> None:
        self._path, self._db = path, _FORMAT.open_for_writing(path)
        self.past_jobs = PastJobs(self._db)
        self._keys: set[tuple[str, str]] = set()
        self._rows_since_merge = _ROWS_BETWEEN_MERGES

    def records(self) -> list[tuple[str, Record]]:
        """Call it before the first commit."""
        with _FORMAT.reading(self._path):
            rows = list(checked_rows(self._db, "records"))
            self._keys = {(kind, key) for kind, key, _ in rows}
            if self._db.execute("SELECT count FROM record_count").fetchall() != [(len(self._keys),)]:
                raise DamageError("records are missing")
            return [(kind, json.loads(text)) for kind, _, text in rows]

    def record(self, kind: str) -> Record | None:
        """For a kind of which there is one at most."""
        with _FORMAT.reading(self._path):
            rows = checked_rows(self._db, "records", "WHERE kind = ?", [kind])
            return next((json.loads(text) for _, _, text in list(rows)), None)

    def commit(
        self,
        rows: Iterable[Row],
        spans: Sequence[Span] = (),
        archived: Iterable[Job] = (),
        unarchived: Iterable[Job] = (),
    ) -> None:
        """In one transaction. If it raises, nothing has changed."""
        last = {(kind, key): record for kind, key, record in rows}
        removed = [key for key, record in last.items() if record is None and key in self._keys]
        added = [key for key, record in last.items() if record is not None and key not in self._keys]
        with self._db:
            self._db.executemany("DELETE FROM records WHERE kind = ? AND key = ?", removed)
            written = [(*key, _encode(record)) for key, record in last.items() if record is not None]
            put_rows(self._db, "records", written, replace=True)
            if len(added) != len(removed):
                self._db.execute("UPDATE record_count SET count = count + ?", [len(added) - len(removed)])
            self.past_jobs.update(archived, unarchived)
            self._rows_since_merge += add_spans(self._db, spans)
            if spans and self._rows_since_merge >= _ROWS_BETWEEN_MERGES:
                self._rows_since_merge = 0
                merge_oldest(self._db)
        self._keys.update(added)
        self._keys.difference_update(removed)

    def commit_or_refuse(self, rows: Iterable[Row]) -> None:
        """For a change that takes effect only once it is stored, so the manager can go on without it."""
        try:
            self.commit(rows)
        except sqlite3.Error as error:
            raise TrialyardError(
                f"The head cannot write {self._path}: {error}. Nothing was changed."
            ) from None

    def commit_if_possible(self, rows: Iterable[Row], spans: Sequence[Span]) -> bool:
        """For what nobody waits for, and is tried again soon. It does not wait for the disk either, so it
        outlives the manager's process, but a power cut only once a later commit has followed.
        """
        self._db.execute("PRAGMA synchronous = NORMAL")
        try:
            self.commit(rows, spans)
        except sqlite3.Error:
            return False
        finally:
            self._db.execute("PRAGMA synchronous = FULL")
        return True

    def reader(self) -> sqlite3.Connection:
        """For another thread. It sees the store as it is now, whatever is committed later."""
        return _FORMAT.open_for_reading(self._path)

    def copy_to(self, path: Path) -> None:
        """Whole or not at all. It replaces what is there, even if that is no database."""
        (draft := path.with_suffix(".draft")).unlink(missing_ok=True)
        with closing(sqlite3.connect(draft)) as copy:
            self._db.backup(copy)
        draft.replace(path)

    def close(self) -> None:
        self._db.close()
