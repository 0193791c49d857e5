"""Checkpoints in an experiment's folder. One is whole on disk before the store names it."""

import fcntl
import re
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from trialyard.model.errors import InvalidRequestError
from trialyard.storage.folder import DATABASE, flocked, sync

INCOMING = "incoming"


def keep(experiment: Path, arrived: str, name: str) -> None:
    """Moves a checkpoint from `incoming/` into its trial's folder. Both names are within the experiment."""
    target = experiment / name
    if not target.parent.exists():
        target.parent.mkdir()
        sync(experiment)
    (experiment / arrived).rename(target)
    sync(target.parent)


def discard(experiment: Path, names: Iterable[str]) -> None:
    for name in names:
        with flocked(experiment, fcntl.LOCK_EX):
            shutil.rmtree(experiment / name, ignore_errors=True)


def holding_off_removal(experiment: Path) -> AbstractContextManager[bool]:
    """Inside it no checkpoint is removed, and none is half removed."""
    return flocked(experiment, fcntl.LOCK_SH)


def is_checkpoint(name: str) -> bool:
    return bool(re.fullmatch(r"trial-\d+/checkpoint_\d+", name))


def discard_incoming(experiment: Path) -> None:
    discard(experiment, [INCOMING])


def check_not_superseded(experiment: Path, latest: str) -> None:
    """A checkpoint is removed only once the store names a later one. So if the store's latest is gone and a
    later one is there, the store has lost commits, and resuming would remove the trial's only checkpoint.
    """
    path = experiment / latest
    if not path.exists() and (later := [each for each in path.parent.glob("checkpoint_*") if each > path]):
        raise InvalidRequestError(
            f"{experiment / DATABASE} is older than the checkpoints beside it, such as {max(later)}: it is "
            f"an old copy, or {DATABASE}-wal is lost or damaged. Restore the whole folder from a copy. Or "
            "move those checkpoints away and resume, which fails their trials."
        )


def discard_unnamed(experiment: Path, named: set[str | None]) -> None:
    """Removes what a killed driver left: half received, kept but not committed, or outdated."""
    found = {str(path.relative_to(experiment)) for path in experiment.glob("trial-*/checkpoint_[0-9]*")}
    discard(experiment, {INCOMING, *found} - named)
