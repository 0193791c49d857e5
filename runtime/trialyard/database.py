"""Opens the SQLite files of the manager and of experiments, migrates old formats, and notices damage.

A file's format is SQLite's `user_version`. A store lists one migration for each format: the first makes
format 1 of an empty file, the second makes format 2 of format 1, and so on. New files go through all of
them, so a new file and a migrated one cannot differ. A released migration is never changed.

SQLite checks the structure of its file, but not the values in it. So each row ends in a checksum: the CRC-32
of its other values as a MessagePack array, an encoding that is quick and the same in every Python version.
"""

import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from trialyard.model.errors import InvalidRequestError

Migration = Callable[[sqlite3.Connection], None]
"""It runs inside a transaction, so it must not commit or call `executescript`."""

_BUSY_SECONDS = 10
_ERRORS_OF_ACCESS = ("BUSY", "CANTOPEN", "FULL", "IOERR", "LOCKED", "PERM", "READONLY")
"""SQLite's errors that come from the disk or from another process, and say nothing about the file."""


class DamageError(Exception):
    """What was read is not what was written. `Format.reading` turns it into an error for users."""


class DamagedFileError(InvalidRequestError):
    """The file is damaged for certain, and not just out of reach."""


class Format(NamedTuple):
    migrations: Sequence[Migration]
    remedy: str
    """What the owner of a damaged file can do."""

    @property
    def version(self) -> int:
        return len(self.migrations)

    def open_for_writing(self, path: Path) -> sqlite3.Connection:
        """Creates or migrates the file in one transaction, so a crash leaves the old format or the new."""
        with self.reading(path), ExitStack() as on_error:
            db = on_error.enter_context(closing(_connect(path, "rwc")))
            found = self._version_of(db, path)
            # Writing to a file whose structure is broken could destroy what is left of it.
            if (finding := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise DamageError(finding.splitlines()[-1])
            db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            if found < self.version:
                self._migrate(db, found)
            on_error.pop_all()
        return db

    def open_for_reading(self, path: Path) -> sqlite3.Connection:
        """All reads see one moment, even while another process writes. The file is never changed: of an
        older format, a temporary copy is migrated.
        """
        with self.reading(path), ExitStack() as cleanup:
            db = cleanup.enter_context(closing(_connect(path, "ro")))
            db.execute("BEGIN")
            if not (found := self._version_of(db, path)):
                raise DamageError("it is empty")
            if found == self.version:
                cleanup.pop_all()
                return db
            copy = _connect(None, "rwc")
            db.backup(copy)
            self._migrate(copy, found)
            return copy

    def is_outdated(self, path: Path) -> bool:
        """It opens the file as a writer does, since only a writer can undo what a crash left half done."""
        with self.reading(path), closing(_connect(path, "rw")) as db:
            return 0 < self._version_of(db, path) < self.version

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Turns whatever a damaged or unreadable file causes into an error that names it."""
        try:
            yield
        # A damaged length makes SQLite run out of memory, and damaged text cannot be decoded or parsed.
        except (sqlite3.Error, DamageError, MemoryError, ValueError, TypeError) as error:
            if getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_").startswith(_ERRORS_OF_ACCESS):
                raise InvalidRequestError(
                    f"{path} cannot be opened: {error}. Check its permissions, and the room on its disk. "
                    f"If they are fine, it is damaged. {self.remedy}"
                ) from None
            cause = ascii(str(error))[1:-1][:200]
            raise DamagedFileError(f"{path} cannot be read: it is damaged ({cause}). {self.remedy}") from None

    def _version_of(self, db: sqlite3.Connection, path: Path) -> int:
        found: int = db.execute("PRAGMA user_version").fetchone()[0]
        if found < 0:
            raise DamageError(f"its format is {found}")
        if found > self.version:
            raise InvalidRequestError(
                f"{path} has format {found}, which a newer trialyard wrote; this one reads up to "
                f"{self.version}. Upgrade trialyard. If there is no newer one, it is damaged. {self.remedy}"
            )
        return found

    def _migrate(self, db: sqlite3.Connection, found: int) -> None:
        with db:
            db.execute("BEGIN IMMEDIATE")
            for migration in self.migrations[found:]:
                migration(db)
            db.execute(f"PRAGMA user_version = {self.version}")


def _connect(path: Path | None, mode: str) -> sqlite3.Connection:
    """Without a path, to a temporary file that goes with the connection."""
    uri = f"{path.absolute().as_uri() if path else 'file:'}?mode={mode}"
    db = sqlite3.connect(uri, timeout=_BUSY_SECONDS, check_same_thread=False, uri=True)
    pack = msgpack.Packer().pack
    db.create_function("checksum", -1, lambda *row: zlib.crc32(pack(row)))
    return db


def put_rows(
    db: sqlite3.Connection, table: str, rows: Iterable[Sequence[Any]], replace: bool = False
) -> None:
    """For a table whose last column is the checksum of the others.

    SQLite calls for the checksum, so that it covers each value as it is stored: 1 for True, and NULL for NaN.
    No column may be declared REAL, since SQLite would then change integers after that.
    """
    pending = iter(rows)
    if first := next(pending, None):
        values = ", ".join(f"?{number}" for number in range(1, len(first) + 1))
        statement = f"{'REPLACE' if replace else 'INSERT'} INTO {table} VALUES ({values}, checksum({values}))"
        db.executemany(statement, chain([first], pending))


def checked_rows(
    db: sqlite3.Connection, table: str, clause: str = "", values: Sequence[Any] = ()
) -> Iterator[Any]:
    """The rows that `put_rows` wrote, without their checksums. Call it inside `Format.reading`."""

    def refuse() -> None:
        raise DamageError(f"a record in the table {table} has changed")

    return intact_rows(db, table, refuse, clause, values)


def intact_rows(
    db: sqlite3.Connection, table: str, on_damage: Callable[[], None], clause: str, values: Sequence[Any]
) -> Iterator[Any]:
    """As `checked_rows`, for a table whose other rows are still of use if one is damaged."""
    pack = msgpack.Packer().pack
    for stored in db.execute(f"SELECT * FROM {table} {clause}", values):
        if zlib.crc32(pack(row := stored[:-1])) == stored[-1]:
            yield row
        else:
            on_damage()
