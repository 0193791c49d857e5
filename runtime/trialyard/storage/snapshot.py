"""An experiment's files as they were at one moment, even while its driver runs. No link is followed."""

import os
import sqlite3
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from trialyard.model.errors import TrialyardError
from trialyard.model.messages import Piece
from trialyard.storage import checkpoints, folder
from trialyard.storage.formats import EXPERIMENT
from trialyard.storage.records import PENDING, RUNNING
from trialyard.worker.pieces import NO_TRIAL, WIRE_BYTES, pieces_of_open_file

_NOT_SENT = (folder.DATABASE, folder.LOCK, checkpoints.INCOMING)


def experiment_pieces(experiment: Path, paths: Collection[str], have: Collection[str]) -> Iterator[Piece]:
    """Of `paths` or, if there are none, of everything. The checkpoints in `have` are left out.

    A driver removes a checkpoint as soon as a later one replaces it. So those that may still be replaced are
    opened together with the store, while removals are held off: an open file can be read to its end.
    """
    with ExitStack() as stack:
        copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="trialyard-"))
        with checkpoints.holding_off_removal(experiment):
            if not paths or folder.DATABASE in paths:
                named = _copy_database(experiment / folder.DATABASE, copy.name)
            else:
                named = dict.fromkeys(filter(checkpoints.is_checkpoint, paths), True)
            wanted = [name for name in named if _is_among(name, paths) and name not in have]
            if gone := [name for name in wanted if name in paths and not (experiment / name).is_dir()]:
                raise TrialyardError(
                    f"{gone[0]} has been replaced by a later checkpoint. Read the results again."
                )
            entries = (each for name in wanted if named[name] for each in _walk(experiment, name))
            held = [_opened(experiment, each, stack) for each in entries]
        yield from chain.from_iterable(held)
        for entry in (each for name in wanted if not named[name] for each in _walk(experiment, name)):
            yield from _pieces(experiment, entry)
        for top in paths or sorted(os.listdir(experiment)):
            for entry in _walk(experiment, top, _is_left_out):
                with suppress(FileNotFoundError):
                    yield from _pieces(experiment, entry)
        if not paths or folder.DATABASE in paths:
            yield from _file_pieces(folder.DATABASE, 0o644, stack.enter_context(open(copy.name, "rb")))


def pieces_changed_since(top: Path, time_ns: int, made_by_us: Collection[str]) -> Iterator[Piece]:
    """The files that a script has written in its folder, apart from its experiments."""

    def is_left_out(name: str) -> bool:
        return name in made_by_us or name.endswith("__pycache__") or _holds_only_experiments(top / name)

    for name in sorted(os.listdir(top)):
        for entry in _walk(top, name, is_left_out):
            with suppress(FileNotFoundError):
                # By the time of its inode, since a file that was moved or unpacked keeps its own.
                if (top / entry).lstat().st_ctime_ns > time_ns:
                    yield from _pieces(top, entry)


def _holds_only_experiments(path: Path) -> bool:
    """It is one, or it is their `storage_path`."""
    with suppress(OSError):
        inside = list(path.iterdir())
        return folder.is_experiment(path) or (bool(inside) and all(map(folder.is_experiment, inside)))
    return False


def _copy_database(source: Path, target: str) -> dict[str, bool]:
    """Returns the checkpoints that the copy names, and of each whether it may yet be replaced."""
    if source.is_symlink():
        raise TrialyardError(f"{source} is a link, and links are not followed.")
    with (
        closing(EXPERIMENT.open_for_reading(source)) as live,
        closing(sqlite3.connect(target)) as copy,
        EXPERIMENT.reading(source),
    ):
        live.backup(copy)
        copy.execute("PRAGMA journal_mode = DELETE")
        rows = copy.execute("SELECT status, checkpoint, best_checkpoint FROM trials").fetchall()
    return {
        name: status in (PENDING, RUNNING)
        for status, *names in rows
        for name in names
        if name and checkpoints.is_checkpoint(name)
    }


def _is_among(name: str, paths: Collection[str]) -> bool:
    return not paths or name in paths or name.partition("/")[0] in paths


def _is_left_out(name: str) -> bool:
    """Checkpoints are sent apart, and the values of variables never."""
    is_secret = name.startswith(f"{folder.CODE}/") and name.endswith(f"/{folder.VARIABLES}")
    return is_secret or name.startswith(_NOT_SENT) or checkpoints.is_checkpoint(name)


def _walk(top: Path, name: str, is_left_out: Callable[[str], bool] = lambda _: False) -> Iterator[str]:
    """`name` and all below it, folders first."""
    parent = (top / name).parent
    if parent.resolve() != top.resolve() / parent.relative_to(top):
        raise TrialyardError(f"{name} lies behind a link, and links are not followed.")
    waiting = [name]
    while waiting:
        if is_left_out(entry := waiting.pop()) or not os.path.lexists(path := top / entry):
            continue
        yield entry
        if path.is_dir() and not path.is_symlink():
            with suppress(FileNotFoundError):
                waiting += [f"{entry}/{each}" for each in sorted(os.listdir(path), reverse=True)]


def _pieces(top: Path, name: str) -> Iterator[Piece]:
    with ExitStack() as stack:
        yield from _opened(top, name, stack)


def _opened(top: Path, name: str, stack: ExitStack) -> Iterable[Piece]:
    """The pieces of one entry, which can be read even after its removal. A pipe or a socket has none."""
    if (path := top / name).is_symlink():
        return [Piece(NO_TRIAL, name, 0, os.readlink(path))]
    if path.is_file():
        return _file_pieces(name, path.stat().st_mode & 0o777, stack.enter_context(path.open("rb")))
    return [Piece(NO_TRIAL, name, 0, None)] if path.is_dir() else []


def _file_pieces(name: str, mode: int, file: BinaryIO) -> Iterator[Piece]:
    return pieces_of_open_file(NO_TRIAL, name, mode, file, WIRE_BYTES)
