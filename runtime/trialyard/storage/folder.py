"""An experiment's folder: where it is, who may write it, and writes that survive a power cut."""

import fcntl
import glob
import hashlib
import itertools
import json
import os
import re
import shlex
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trialyard.model.errors import InvalidRequestError, TrialyardError

if TYPE_CHECKING:
    from filelock import BaseFileLock

DATABASE = "experiment.db"
OUTPUT = "output.log"
DECISIONS = "driver.log"
CODE = "code"
VARIABLES = "variables.json"
"""Beside each generation of the code: the values of its `env_vars`, which may be secrets."""
ORIGIN = "pulled.json"
"""In a copy of a job that the head keeps: which job, and the experiment's epoch when it was pulled."""
LOCK = "lock"
JOBS = "jobs.txt"
"""The uid of each job that has run the experiment, a line each."""
TUNE_RUNS = ".trialyard"
"""In the folder of an experiment of Ray Tune's, it holds an experiment of ours for each run."""
DEFAULT_STORAGE = "trialyard_results"
_LOCK_SECONDS = 1
_NAME_BYTES = 255
"""Linux allows no longer name for a file or folder."""


class ReplacedError(TrialyardError):
    """A job's folder holds another job's experiment."""


def storage_folder(storage_path: object) -> Path:
    if not isinstance(storage_path, str | os.PathLike | None):
        raise InvalidRequestError(f"storage_path must be a folder's path, but is {storage_path!r}.")
    text = os.fspath(storage_path or DEFAULT_STORAGE)
    if "://" in text:
        raise InvalidRequestError(
            f"storage_path must be a folder of this machine, but is {text}. Checkpoints travel to it through "
            "Ray, so the nodes need no shared disk."
        )
    return Path(text).expanduser().absolute()


def default_name(label: str, otherwise: str) -> str:
    """For a job that was given none: what it runs, and the time."""
    return "-".join([re.sub(r"[^\w-]", "", label)[:64] or otherwise, time.strftime("%Y%m%d-%H%M%S")])


def folder_name(name: str) -> str:
    """It never leads out of the storage folder. One that is too long is cut, and ends in a hash of it."""
    safe = name.replace("/", "%2F") if name.strip(".") else name.replace(".", "%2E")
    if len(encoded := safe.encode()) <= _NAME_BYTES:
        return safe
    ending = f"-{hashlib.sha256(encoded).hexdigest()[:8]}"
    return encoded[: _NAME_BYTES - len(ending)].decode(errors="ignore") + ending


def make_folder(storage: Path, name: str, numbered: bool) -> Path:
    """With `numbered`, a name that is taken gets a number."""
    try:
        storage.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            path = storage / folder_name(name if number == 1 else f"{name}-{number}")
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


def is_experiment(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(os.path.join(os.path.expanduser(path), DATABASE))


def note_job(folder: Path, uid: str) -> None:
    with writing(folder), (folder / JOBS).open("a") as file:
        file.write(f"{uid}\n")


def check_is_of_job(folder: Path, uid: str, title: str) -> None:
    """A job keeps its path after the folder is removed, and another sweep may then be given the same one.

    The drivers of older versions noted no job, so nothing can be told of their experiments.
    """
    with suppress(OSError):
        if uid.encode() not in (folder / JOBS).read_bytes().split():
            raise ReplacedError(
                f"The experiment of {title} is no longer in {folder}, which holds another now."
            )


def awaits_pull(path: str | os.PathLike[str]) -> bool:
    """Whether it names a job on the head but holds no experiment, as after a `ty.run` that went away."""
    return os.path.isfile(os.path.join(os.path.expanduser(path), ORIGIN)) and not is_experiment(path)


def existing_folder(path: object, or_awaiting_pull: bool = False) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidRequestError(f"path must be an experiment's folder, but is {path!r}.")
    folder = Path(path).expanduser().absolute()
    if runs := sorted(folder.glob(f"{TUNE_RUNS}/*/{DATABASE}")):
        return runs[-1].parent
    if not (is_experiment(folder) or (or_awaiting_pull and awaits_pull(folder))):
        inside = sorted(map(os.path.dirname, glob.glob(f"{glob.escape(str(folder))}/*/{DATABASE}")))
        hint = f" It holds {len(inside)}, such as {inside[-1]}." if inside else ""
        if is_experiment(Path(DEFAULT_STORAGE, path)):
            hint = f" Did you mean {Path(DEFAULT_STORAGE, path)}?"
        if awaits_pull(folder) and not inside:
            with suppress(OSError, ValueError, KeyError):
                job = json.loads((folder / ORIGIN).read_bytes())["job"]
                hint = f" To fetch it from the head: trialyard pull {job} {shlex.quote(str(folder))}"
        raise InvalidRequestError(f"{folder} is not an experiment: it has no {DATABASE}.{hint}")
    return folder


def lock(folder: Path) -> "BaseFileLock":
    """Held until it is released, or this process ends."""
    import filelock  # It is slow to import, and readers do not need it.

    held = filelock.FileLock(folder / LOCK, thread_local=False)
    try:
        # A reader holds it for an instant, to see whether a driver does.
        held.acquire(timeout=_LOCK_SECONDS)
    except filelock.Timeout:
        raise InvalidRequestError(
            f"Another driver is running {folder}. Wait for it, or cancel its job."
        ) from None
    return held


def has_driver(folder: Path) -> bool:
    """Not through filelock, which needs write access, and whose readers would take each other for drivers."""
    try:
        with (folder / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextmanager
def flocked(folder: Path, kind: int) -> Iterator[bool]:
    """Gives whether it got the lock. Some file systems have none, and then the work goes on without."""
    with ExitStack() as stack:
        is_held = False
        with suppress(OSError):
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, kind)
            # Closing is not enough: a child that the user's code has forked meanwhile shares the lock.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            is_held = True
        yield is_held


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        if not path.is_symlink():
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
