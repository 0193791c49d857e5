"""Checkpoints in an experiment's folder. One is whole on disk before the store names it."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from trialyard.executor.folder import sync, sync_tree, writing
from trialyard.trial.folders import write_pieces
from trialyard.trial.messages import Event, Piece, Reported, trial_id

_INCOMING = "incoming"


class Receiver:
    """Takes the pieces out of one slot's events, and points each report at the folder that they made."""

    def __init__(self, experiment: Path) -> None:
        self._experiment = experiment
        self._folder: Path | None = None

    def sift(self, events: list[Event]) -> list[Event]:
        rest: list[Event] = []
        with writing(self._experiment):
            for event in events:
                if isinstance(event, Piece):
                    write_pieces(self._folder_for(event), [event])
                elif isinstance(event, Reported) and event.checkpoint and self._folder:
                    sync_tree(self._folder)
                    rest.append(event._replace(checkpoint=str(self._folder)))
                    self._folder = None
                else:
                    rest.append(event)
        return rest

    def _folder_for(self, piece: Piece) -> Path:
        # Each checkpoint starts with its top folder, so one that was cut short is never continued.
        if self._folder is None or piece.path == ".":
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)
            (incoming := self._experiment / _INCOMING).mkdir(exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(dir=incoming))
            self._folder.chmod(incoming.stat().st_mode)
        return self._folder


def keep(experiment: Path, trial: int, serial: int, arrived: str) -> str:
    """Moves a checkpoint into its trial's folder, and returns its path within the experiment."""
    relative = f"{trial_id(trial)}/checkpoint_{serial:06d}"
    target = experiment / relative
    with writing(experiment):
        if not target.parent.exists():
            target.parent.mkdir()
            sync(experiment)
        Path(arrived).rename(target)
        sync(target.parent)
    return relative


def discard(experiment: Path, paths: Iterable[str]) -> None:
    for path in paths:
        shutil.rmtree(experiment / path, ignore_errors=True)


def discard_incoming(experiment: Path) -> None:
    discard(experiment, [_INCOMING])


def discard_unnamed(experiment: Path, named: set[str]) -> None:
    """Removes what a killed driver left between a rename and its commit, or a commit and its pruning."""
    found = {str(path.relative_to(experiment)) for path in experiment.glob("trial-*/checkpoint_[0-9]*")}
    discard(experiment, {_INCOMING, *found} - named)
