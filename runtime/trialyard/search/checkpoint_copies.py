"""Copies of checkpoints for a scheduler that restarts one trial from another's. They are hard links wherever
the file system has those, so they cost neither time nor room.
"""

import os
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trialyard.interop.tune_storage import is_local
from trialyard.storage.checkpoints import INCOMING
from trialyard.storage.folder import sync_tree
from trialyard.trial.scratch import remove_tree


class CheckpointCopies:
    """They lie in `incoming/`, which a driver empties when it starts and when it ends."""

    def __init__(self, experiment: Path) -> None:
        self._incoming = experiment / INCOMING
        self._pinned: dict[int, tuple[str, Path]] = {}
        """By trial, the path of the checkpoint that the scheduler holds, and its copy."""

    def pin(self, trial: int, checkpoint: Any) -> None:
        """The scheduler may give it to another trial when this one has long since replaced it."""
        self.unpin(trial)
        if is_local(checkpoint.filesystem):
            link_tree(Path(checkpoint.path), copy := self._new_folder())
            self._pinned[trial] = checkpoint.path, copy

    def unpin(self, trial: int) -> None:
        if pinned := self._pinned.pop(trial, None):
            remove_tree(pinned[1])

    def arrive(self, checkpoint: Any, added: dict[str, bytes] | None = None) -> str:
        """Returns the name of a copy, with these files added, as if a trial had just sent it."""
        target = self._new_folder()
        if is_local(checkpoint.filesystem):
            link_tree(dict(self._pinned.values()).get(checkpoint.path, Path(checkpoint.path)), target)
        else:
            checkpoint.to_directory(str(target))
        for name, data in (added or {}).items():
            (target / name).write_bytes(data)
        sync_tree(target)
        return f"{INCOMING}/{target.name}"

    def _new_folder(self) -> Path:
        self._incoming.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self._incoming))


def link_tree(source: Path, target: Path, without: Collection[str] = ()) -> None:
    def left_out(folder: str, _: list[str]) -> Collection[str]:
        return without if Path(folder) == source else ()

    shutil.copytree(source, target, symlinks=True, ignore=left_out, copy_function=_link, dirs_exist_ok=True)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
