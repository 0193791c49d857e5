"""Checkpoints in an experiment's folder. One is whole on disk before the store names it."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from trialyard.model.errors import InvalidRequestError
from trialyard.storage.folder import DATABASE, sync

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
        with _locked(experiment, fcntl.LOCK_EX):
            shutil.rmtree(experiment / name, ignore_errors=True)


def holding_off_removal(experiment: Path) -> AbstractContextManager[None]:
    """Inside it no checkpoint is removed, and none is half removed."""
    return _locked(experiment, fcntl.LOCK_SH)


@contextmanager
def _locked(experiment: Path, kind: int) -> Iterator[None]:
    with ExitStack() as stack:
        # Some file systems have no locks, and the sweep matters more than a copy of it.
        with suppress(OSError):
            stack.callback(os.close, descriptor := os.open(experiment, os.O_RDONLY))
            fcntl.flock(descriptor, kind)
            # Closing is not enough: a child that the user's code has forked meanwhile shares the lock.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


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
