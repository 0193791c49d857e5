"""The manager's state on disk: one row for each node, job and lease."""

import json
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from trialyard.database import DamagedFileError, DamageError, Format, checked_rows, put_rows
from trialyard.model.errors import InvalidRequestError
from trialyard.scheduler.records import Record, Row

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


_FORMAT = Format(
    [_format_1, _format_2, _format_3],
    "Run `trialyard stop` on the head, which sets it aside, and start the head again. That forgets the list "
    "of jobs; experiments are not in this file, and can be resumed from their folders.",
)
FORMAT = _FORMAT.version


class Store:
    def __init__(self, path: Path) -> None:
        self._path, self._db = path, _FORMAT.open_for_writing(path)
        self.keys: set[tuple[str, str]] = set()

    def records(self) -> list[tuple[str, Record]]:
        """Call it before the first commit."""
        with _FORMAT.reading(self._path):
            rows = list(checked_rows(self._db, "records"))
            self.keys = {(kind, key) for kind, key, _ in rows}
            if self._db.execute("SELECT count FROM record_count").fetchall() != [(len(self.keys),)]:
                raise DamageError("records are missing")
            return [(kind, json.loads(text)) for kind, _, text in rows]

    def commit(self, rows: Iterable[Row]) -> None:
        last = {(kind, key): record for kind, key, record in rows}
        removed = [key for key, record in last.items() if record is None]
        count = len(self.keys)
        self.keys.update(last)
        self.keys.difference_update(removed)
        with self._db:
            self._db.executemany("DELETE FROM records WHERE kind = ? AND key = ?", removed)
            written = [(*key, _encode(record)) for key, record in last.items() if record is not None]
            put_rows(self._db, "records", written, replace=True)
            if len(self.keys) != count:
                self._db.execute("UPDATE record_count SET count = ?", [len(self.keys)])

    def close(self) -> None:
        self._db.close()


def is_kept(job: Record) -> bool:
    return "hosting" in job or bool(job["spec"].get("script"))


def forget_cluster(path: Path) -> None:
    """For a cluster that has stopped. Only the jobs that are kept until they are deleted stay
    in its store.
    """
    try:
        with closing(Store(path)) as store:
            records = store.records()
            kept = {("job", str(job["number"])) for kind, job in records if kind == "job" and is_kept(job)}
            if kept:
                return store.commit((*key, None) for key in store.keys - kept - {("counters", "")})
    except DamagedFileError:
        path.replace(path.with_name(f"damaged-{path.name}"))
    except (InvalidRequestError, sqlite3.Error):
        # It is of a newer format, or its disk is full. It may hold submitted jobs, so it is left as it is.
        return
    for each in path.parent.glob(f"{path.name}*"):
        each.unlink(missing_ok=True)
