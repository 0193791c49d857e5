"""A trial's files and its own log, in the experiment's folder."""

import os
import shutil
import threading
from collections import OrderedDict
from pathlib import Path

from trialyard.model.messages import Kept, trial_id
from trialyard.storage.folder import OUTPUT, sync

OWN_OUTPUT = "output.own.log"
"""What a trial's own `output.log` is kept as, since ours has that name."""
_REMEMBERED_ATTEMPTS = 1000


def files_folder(experiment: Path, trial: int) -> Path:
    """Apart from the checkpoints, whose names a trial may use for folders of its own."""
    return experiment / trial_id(trial) / "files"


class TrialFiles:
    """Safe to use from any thread."""

    def __init__(self, experiment: Path) -> None:
        self.experiment, self._lock = experiment, threading.Lock()
        self._ranks: OrderedDict[tuple[int, int], dict[str, int]] = OrderedDict()
        """For the latest attempts of replicas, the rank whose file has each name."""

    def log(self, trial: int, text: str) -> None:
        (folder := files_folder(self.experiment, trial)).mkdir(parents=True, exist_ok=True)
        with (folder / OUTPUT).open("a", encoding="utf-8", errors="backslashreplace") as log:
            log.write(text if text.endswith("\n") else f"{text}\n")

    def lay_over(self, arrived: Path, kept: Kept, has_peers: bool) -> None:
        """Moves the files of `arrived` into the trial's folder, over those of its earlier attempts.

        Of ranks that have a file of the same name, the lowest keeps the name, and rank N's goes to `rank-N/`.
        """
        top, changed = files_folder(self.experiment, kept.trial), set[Path]()
        if os.path.lexists(arrived / OUTPUT):
            (arrived / OUTPUT).replace(arrived / OWN_OUTPUT)
        with self._lock:
            top.mkdir(parents=True, exist_ok=True)
            owners = self._ranks.setdefault((kept.trial, kept.attempt), {}) if has_peers else {}
            if len(self._ranks) > _REMEMBERED_ATTEMPTS:
                self._ranks.popitem(last=False)
            for path in sorted(arrived.rglob("*")):
                name = str(path.relative_to(arrived))
                if path.is_dir() and not path.is_symlink():
                    changed.add(_make_folder(top, Path(name)).parent)
                    continue
                owner = owners.setdefault(name, kept.rank)
                if owner > kept.rank:
                    changed.add(_move(top / name, top, Path(f"rank-{owner}", name)))
                    owners[name] = kept.rank
                changed.add(_move(path, top, Path(f"rank-{kept.rank}" if owner < kept.rank else "", name)))
        for folder in {*changed, top.parent, self.experiment}:
            sync(folder)
        shutil.rmtree(arrived, ignore_errors=True)


def _make_folder(top: Path, relative: Path) -> Path:
    """It replaces a link that an earlier attempt left on the way, so that no write can lead out of `top`."""
    folder = top
    for part in relative.parts:
        if (folder := folder / part).is_symlink() or folder.is_file():
            folder.unlink()
        folder.mkdir(exist_ok=True)
    return folder


def _move(source: Path, top: Path, relative: Path) -> Path:
    """Returns the folder that it is now in."""
    target = _make_folder(top, relative.parent) / relative.name
    if target.is_dir() and not target.is_symlink():
        shutil.rmtree(target)
    return source.replace(target).parent
