"""What an attempt's folder starts with, and what of it goes back to the experiment."""

import json
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trialyard.ignore import Ignored
from trialyard.model import limits
from trialyard.model.messages import Keeping, Kept, Piece, Warned, trial_id
from trialyard.model.quantities import format_bytes
from trialyard.model.script import WORKING_DIR, Folders
from trialyard.worker.package import Package
from trialyard.worker.pieces import pieces_of_file

_AT_START = "at-start.json"
"""Beside the folder: the size and time of each file that it started with."""
_NAMED = 10


def lay_out(trial_dir: Path, package: Package | None, folders: Folders) -> None:
    trial_dir.mkdir(parents=True, exist_ok=True)
    if package and (shipped := package.path / WORKING_DIR).is_dir():
        shutil.copytree(shipped, trial_dir, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    for name in folders.empty:
        (trial_dir / name).mkdir(parents=True, exist_ok=True)
    for name, target in folders.links.items():
        # A link that leads nowhere would keep the trial from making a folder of that name.
        if not is_missing(target):
            (trial_dir / name).parent.mkdir(parents=True, exist_ok=True)
            (trial_dir / name).symlink_to(target)
    if found := {name: _version(status) for name, status in _entries(trial_dir, None)}:
        trial_dir.with_name(_AT_START).write_text(json.dumps(found))


def is_missing(target: str) -> bool:
    """Whether this node lacks the target of a link. A relative one leads into the trial's own folder."""
    return os.path.isabs(target) and not os.path.exists(target)


def kept_files(
    trial_dir: Path, trial: int, attempt: int, rank: int, folders: Folders
) -> Iterator[Piece | Keeping | Kept | Warned]:
    """The messages that bring back what is new or changed. None if nothing is."""
    at_start = {}
    with suppress(OSError, ValueError):
        at_start = json.loads(trial_dir.with_name(_AT_START).read_bytes())
    entries = _entries(trial_dir, Ignored(folders.excludes) if folders.excludes else None)
    changed = [(name, status) for name, status in entries if at_start.get(name) != _version(status)]
    if not changed:
        return
    yield Keeping(trial)
    room, over_limit, unreadable = folders.keep_bytes, list[str](), list[str]()
    # Folders first, and then the smallest files, so that one huge file costs no other its place.
    for count, (name, status) in enumerate(sorted(changed, key=lambda each: _version(each[1])[0]), 1):
        size = max(0, _version(status)[0])
        if size > room or count > limits.KEPT_FILES:
            over_limit.append(f"{name} ({format_bytes(size)})")
            continue
        room -= size
        try:
            yield from _pieces(trial, trial_dir, name, status)
        except OSError as error:
            unreadable.append(f"{name} ({error.strerror})")
    yield Kept(trial, attempt, rank)
    limit = f"keep_limit is {format_bytes(folders.keep_bytes)}, in at most {limits.KEPT_FILES:,} files"
    for lost, reason in ((over_limit[::-1], limit), (unreadable, "they cannot be read")):
        if lost:
            yield not_kept(trial, lost, reason)


def not_kept(trial: int, files: list[str], reason: str) -> Warned:
    more = f", and {len(files) - _NAMED:,} more" if len(files) > _NAMED else ""
    named = ", ".join(files[:_NAMED]) + more
    return Warned(f"These files of {trial_id(trial)} are not kept, since {reason}: {named}.", trial)


def _pieces(trial: int, trial_dir: Path, name: str, status: os.stat_result) -> Iterator[Piece]:
    if stat.S_ISDIR(status.st_mode):
        yield Piece(trial, name, 0, None)
        return
    for piece in pieces_of_file(trial, trial_dir, trial_dir / name):
        if isinstance(piece.data, str) and Path(piece.data).is_relative_to(trial_dir):
            # Such as wandb's `latest-run`. The folder is about to move.
            piece = piece._replace(data=os.path.relpath(piece.data, (trial_dir / name).parent))
        yield piece


def _entries(top: Path, ignored: Ignored | None) -> Iterator[tuple[str, os.stat_result]]:
    """Folders, files and links, parents first. No link is followed, and sockets and pipes are left out."""
    waiting = [""]
    while waiting:
        parent = waiting.pop()
        with suppress(OSError), os.scandir(top / parent) as found:
            for entry in found:
                name, is_folder = os.path.join(parent, entry.name), entry.is_dir(follow_symlinks=False)
                if entry.name == "__pycache__" or (ignored and ignored(name, is_folder)):
                    continue
                if is_folder or entry.is_symlink() or entry.is_file():
                    with suppress(FileNotFoundError):
                        yield name, entry.stat(follow_symlinks=False)
                if is_folder:
                    waiting.append(name)


def _version(status: os.stat_result) -> list[int]:
    """It differs once a file has been written. A folder's never does."""
    return [-1, 0] if stat.S_ISDIR(status.st_mode) else [status.st_size, status.st_mtime_ns]
