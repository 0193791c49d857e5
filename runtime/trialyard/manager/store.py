"""The manager's state on disk: one row for each node, job and lease."""

import json
import sqlite3
from collections.abc import Iterable
from pathlib import Path

from trialyard.database import open_database
from trialyard.scheduler.records import Record, Row

FORMAT = 1
_SCHEMA = "CREATE TABLE records (kind TEXT, key TEXT, record TEXT, PRIMARY KEY (kind, key)) WITHOUT ROWID;"
_encode = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode


class Store:
    def __init__(self, path: Path) -> None:
        self._db: sqlite3.Connection = open_database(path, FORMAT, _SCHEMA)

    def records(self) -> list[tuple[str, Record]]:
        return [
            (kind, json.loads(text)) for kind, text in self._db.execute("SELECT kind, record FROM records")
        ]

    def commit(self, rows: Iterable[Row]) -> None:
        last = {(kind, key): record for kind, key, record in rows}
        with self._db:
            self._db.executemany(
                "DELETE FROM records WHERE kind = ? AND key = ?",
                [key for key, record in last.items() if record is None],
            )
            self._db.executemany(
                "REPLACE INTO records VALUES (?, ?, ?)",
                [(*key, _encode(record)) for key, record in last.items() if record is not None],
            )

    def close(self) -> None:
        self._db.close()
