"""An experiment's folder: where it is, who may write it, and writes that survive a power cut."""

import fcntl
import itertools
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from trialyard.model.errors import InvalidRequestError, TrialyardError

DATABASE = "experiment.db"
OUTPUT = "output.log"
_LOCK = "lock"
_DEFAULT_STORAGE = "trialyard_results"
_LOCK_SECONDS = 1


def storage_folder(storage_path: object) -> Path:
    if not isinstance(storage_path, str | os.PathLike | None):
        raise InvalidRequestError(f"storage_path must be a folder's path, but is {storage_path!r}.")
    text = os.fspath(storage_path or _DEFAULT_STORAGE)
    if "://" in text:
        raise InvalidRequestError(
            f"storage_path must be a folder of this machine, but is {text}. Checkpoints travel to it through "
            "Ray, so the nodes need no shared disk."
        )
    return Path(text).expanduser().absolute()


def make_folder(storage: Path, name: str, numbered: bool) -> Path:
    """With `numbered`, a name that is taken gets a number. A name never leads out of `storage`."""
    safe = name.replace("/", "%2F") if name.strip(".") else name.replace(".", "%2E")
    try:
        storage.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            path = storage / (safe if number == 1 else f"{safe}-{number}")
            with suppress(FileExistsError):
                path.mkdir()
                break
            if not numbered:
                if path.is_dir() and not any(path.iterdir()):
                    break
                raise InvalidRequestError(
                    f"{path} exists already. Choose another name, or carry on with ty.resume({str(path)!r})."
                )
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"storage_path {storage} cannot be written to: {error}.") from None
    return path


def existing_folder(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidRequestError(f"path must be an experiment's folder, but is {path!r}.")
    folder = Path(path).expanduser().absolute()
    if not (folder / DATABASE).is_file():
        inside = sorted(str(each.parent) for each in folder.glob(f"*/{DATABASE}"))
        hint = f" It holds {len(inside)}, such as {inside[-1]}." if inside else ""
        if (Path(_DEFAULT_STORAGE, path) / DATABASE).is_file():
            hint = f" Did you mean {Path(_DEFAULT_STORAGE, path)}?"
        raise InvalidRequestError(f"{folder} is not an experiment: it has no {DATABASE}.{hint}")
    return folder


def lock(folder: Path) -> IO[bytes]:
    """Held until the file is closed, or this process ends."""
    file = (folder / _LOCK).open("ab")
    # A reader holds it for an instant, to see whether a driver does.
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        time.sleep(0.02)
    file.close()
    raise InvalidRequestError(f"Another driver is running {folder}. Wait for it, or cancel its job.")


def has_driver(folder: Path) -> bool:
    try:
        with (folder / _LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        sync(path)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turns a failed write into an error that says what is safe."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise TrialyardError(
            f"{folder} cannot be written to: {error}. What was stored before is intact; make room and resume."
        ) from None
