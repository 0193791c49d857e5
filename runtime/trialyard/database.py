"""Opens the SQLite files that the manager and experiments are stored in."""

import sqlite3
from pathlib import Path

from trialyard.model.errors import InvalidRequestError


def open_database(path: Path, version: int, schema: str | None = None) -> sqlite3.Connection:
    """With `schema`, for durable writing, and created if it is new. Without, for reading only."""
    mode = "rwc" if schema else "ro"
    try:
        db = sqlite3.connect(f"{path.absolute().as_uri()}?mode={mode}", 10, check_same_thread=False, uri=True)
        (found,) = db.execute("PRAGMA user_version").fetchone()
        if found > version:
            db.close()
            raise InvalidRequestError(
                f"{path} has format {found}, which a newer trialyard wrote; this one reads up to {version}. "
                "Upgrade trialyard."
            )
        if schema:
            db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            if not found:
                db.executescript(f"BEGIN; {schema} PRAGMA user_version = {version}; COMMIT;")
    except sqlite3.Error as error:
        raise InvalidRequestError(f"{path} cannot be opened: {error}.") from None
    return db
