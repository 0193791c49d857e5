"""The logs that a sweep's driver keeps in its experiment's folder."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trialyard.model.errors import TrialyardError
from trialyard.storage import folder
from trialyard.storage.trial_files import files_folder

_POLL_SECONDS = 0.1


def log_path(experiment: Path, trial: int | None) -> Path:
    """Of the whole sweep, or of one trial. A trial has none until it has printed."""
    return (experiment if trial is None else files_folder(experiment, trial)) / folder.OUTPUT


def read_inside(top: Path, path: Path, offset: int, size: int) -> bytes:
    """For a reader who is not the file's owner. `top` has no link in it. A missing file reads as empty."""
    try:
        if not path.resolve().is_relative_to(top):
            raise TrialyardError(f"{path} is a link that leads out of its job's folder.")
        with suppress(FileNotFoundError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return os.pread(file.fileno(), size, offset)
    except (OSError, OverflowError, RuntimeError) as error:
        raise TrialyardError(f"{path} cannot be read: {error}.") from None
    return b""


def read_log(experiment: Path, trial: int | None, follow: bool) -> Iterator[bytes]:
    """With `follow` it ends when the driver does."""
    path, offset, more_to_come = log_path(experiment, trial), 0, True
    while more_to_come:
        # Asked before reading, so that the driver's last words are not missed.
        more_to_come = follow and folder.has_driver(experiment)
        if path.exists():
            with path.open("rb") as log:
                log.seek(offset)
                yield from iter(lambda: log.read(2**16), b"")
                offset = log.tell()
        if more_to_come:
            time.sleep(_POLL_SECONDS)
