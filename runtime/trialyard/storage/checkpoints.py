"""Checkpoints in an experiment's folder. One is whole on disk before the store names it."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from trialyard.model.errors import InvalidRequestError
from trialyard.model.messages import Message, Piece, Reported
from trialyard.storage.folder import DATABASE, sync, sync_tree, writing
from trialyard.worker.pieces import write_pieces

_INCOMING = "incoming"


class Receiver:
    """Puts one slot's checkpoints together in `incoming/` as their pieces arrive."""

    def __init__(self, experiment: Path) -> None:
        self._experiment = experiment
        self._folder: Path | None = None

    def receive(self, messages: list[Message]) -> list[Message]:
        """Returns the messages other than pieces, each report naming the folder that came for it."""
        rest: list[Message] = []
        with writing(self._experiment):
            for message in messages:
                if isinstance(message, Piece):
                    write_pieces(self._folder_for(message), [message])
                elif isinstance(message, Reported) and message.checkpoint and self._folder:
                    sync_tree(self._folder)
                    rest.append(message._replace(checkpoint=f"{_INCOMING}/{self._folder.name}"))
                    self._folder = None
                else:
                    rest.append(message)
        return rest

    def discard_partial(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    def _folder_for(self, piece: Piece) -> Path:
        # Each checkpoint starts with its top folder, so one that was cut short is never continued.
        if self._folder is None or piece.path == ".":
            self.discard_partial()
            (incoming := self._experiment / _INCOMING).mkdir(exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(dir=incoming))
            self._folder.chmod(incoming.stat().st_mode)
        return self._folder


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
        shutil.rmtree(experiment / name, ignore_errors=True)


def discard_incoming(experiment: Path) -> None:
    discard(experiment, [_INCOMING])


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
    discard(experiment, {_INCOMING, *found} - named)
