"""The log files of our daemons."""

import fcntl
import logging
import os
import threading
import time
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

FILE_BYTES = 10 * 2**20
OLD_FILES = 3
_CHECK_SECONDS = 5


def log_to(path: Path) -> None:
    handler = RotatingFileHandler(path, maxBytes=FILE_BYTES, backupCount=OLD_FILES, encoding="utf-8")
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", handlers=[handler]
    )


def bound_stderr(path: Path) -> None:
    """Keeps the file `path` small. It is the standard error of this process and its children."""
    # Without O_APPEND, the writers would go on at their old offset after the file has been truncated.
    fcntl.fcntl(2, fcntl.F_SETFL, fcntl.fcntl(2, fcntl.F_GETFL) | os.O_APPEND)

    def watch() -> None:
        while True:
            with suppress(OSError):
                rotate_in_place(path)
            time.sleep(_CHECK_SECONDS)

    threading.Thread(target=watch, name="log-rotation", daemon=True).start()


def rotate_in_place(path: Path) -> None:
    """For a file that others hold open: once it is too large, its end moves to `path`.1."""
    if path.stat().st_size > FILE_BYTES:
        with path.open("r+b") as file:
            file.seek(-FILE_BYTES, os.SEEK_END)
            end = file.read()
            file.truncate(0)
        path.with_name(f"{path.name}.1").write_bytes(end)
