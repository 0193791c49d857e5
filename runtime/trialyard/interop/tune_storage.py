"""Tune's experiment folder, which may be on any file system that pyarrow knows. Only the driver writes it."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyarrow import fs as arrow

from trialyard.interop import tune_private

_LEAST_SECONDS, _LATEST_FIRST_SECONDS = 1, 10
_SECONDS_A_TRIAL = 0.005
"""About what each trial that has changed adds to a snapshot."""
_WORK_PER_SNAPSHOT = 20
"""Snapshots take at most one part in this many of the time."""


def is_local(filesystem: Any) -> bool:
    return isinstance(filesystem, arrow.LocalFileSystem)


def upload_file(source: Path, filesystem: Any, target: str) -> None:
    """A driver that is killed meanwhile leaves the file as it was. An object store sees to that itself."""
    filesystem.create_dir(os.path.dirname(target))
    written = f"{os.path.dirname(target)}/.trialyard-unfinished" if is_local(filesystem) else target
    with source.open("rb") as data, filesystem.open_output_stream(written, compression=None) as stream:
        shutil.copyfileobj(data, stream)
    if written != target:
        filesystem.move(written, target)


def upload_tree(source: Path, filesystem: Any, target: str, without: str) -> None:
    filesystem.create_dir(target)
    for path in source.rglob("*"):
        if path.is_file() and path != source / without:
            upload_file(path, filesystem, f"{target}/{path.relative_to(source)}")


def move_file(source: Path, filesystem: Any, target: str) -> None:
    if is_local(filesystem):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.move(source, target)
    elif source.is_file():
        upload_file(source, filesystem, target)
        source.unlink()


class Snapshots:
    """Tune's loggers and algorithms write to a local staging folder. A snapshot copies what has changed there
    to the experiment's folder, together with the state of the trials, as Tune itself would write it.
    """

    def __init__(self, storage: Any) -> None:
        self._storage, self._filesystem = storage, storage.storage_filesystem
        self._started = time.time()
        self.session = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(self._started))
        self._states: dict[str, Any] = {}
        self._changed: dict[Any, None] = {}
        self._copied: dict[str, tuple[int, int]] = {}
        """The size and the time that each file of the staging folder had when it was last copied."""
        self._outdated: set[str] = set()
        self._due_at, self._is_restored = 0.0, False
        period = os.environ.get("TUNE_GLOBAL_CHECKPOINT_S", "auto")
        self._period = None if period == "auto" else float(period)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    @property
    def _staging(self) -> Path:
        return Path(self._storage.experiment_driver_staging_path)

    def adopt(self, trial: Any) -> None:
        """A search algorithm that was restored gives its new trials the folders of the run before."""
        if self._is_restored:
            tune_private.move_to(trial, self._storage)

    def put_off_first(self, trials: int) -> None:
        """Until trials have run it would hold nothing of value, and would slow the start of their slots."""
        if self._period is None:
            seconds = trials * _SECONDS_A_TRIAL * _WORK_PER_SNAPSHOT
            self._due_at = time.monotonic() + min(seconds, _LATEST_FIRST_SECONDS)

    def note_change(self, trial: Any) -> None:
        self._changed[trial] = None

    def delete_later(self, checkpoint: str) -> None:
        """Once neither the snapshot nor a trial needs it, so that a driver may be killed at any time."""
        self._outdated.add(checkpoint)

    def make_room(self, checkpoint: Any) -> None:
        self._delete(checkpoint.path)

    def take(self, unfinished: list[Any], stopper: Any, iteration: int, algorithms: list[Any]) -> None:
        began, staging = time.monotonic(), self._staging
        staging.mkdir(parents=True, exist_ok=True)
        with tune_private.pickling_datasets():
            self._states |= {trial.trial_id: tune_private.state_of(trial) for trial in self._changed}
            self._changed = {}
            text = tune_private.snapshot_text(
                list(self._states.values()), stopper, iteration, self.session, self._started
            )
            for algorithm in algorithms:
                algorithm.save_to_dir(str(staging), session_str=self.session)
        self.copy_files()
        (file := staging / tune_private.snapshot_name(self.session)).write_text(text)
        self._copy(str(file))
        # Under PBT a trial's latest checkpoint may be another trial's.
        needed = {trial.checkpoint.path for trial in unfinished if self._outdated and trial.checkpoint}
        for path in self._outdated - needed:
            self._delete(path)
        self._outdated &= needed
        period = max(_LEAST_SECONDS, (time.monotonic() - began) * _WORK_PER_SNAPSHOT)
        self._due_at = began + (period if self._period is None else self._period)

    def copy_files(self, only_under: str | None = None) -> None:
        for folder, _, names in os.walk(only_under or self._staging):
            for name in names:
                with suppress(FileNotFoundError):  # A logger's own thread may have removed it.
                    self._copy(os.path.join(folder, name))

    def restore(self) -> tune_private.Snapshot | None:
        """The latest snapshot, if there is one. It fills the staging folder."""
        if not (found := tune_private.read_snapshot(self._storage)):
            return None
        self._is_restored = True
        # The driver before may have left results here that came after its last snapshot.
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir(parents=True)
        for info in self._filesystem.get_file_info(arrow.FileSelector(self._storage.experiment_fs_path)):
            if info.is_file and info.extension in ("json", "pkl", "txt"):
                with self._filesystem.open_input_stream(info.path) as stream:
                    (self._staging / info.base_name).write_bytes(stream.readall())
        return found

    def _copy(self, path: str) -> None:
        stat = os.stat(path)
        if self._copied.get(path) != (version := (stat.st_size, stat.st_mtime_ns)):
            name = os.path.relpath(path, self._staging)
            upload_file(Path(path), self._filesystem, f"{self._storage.experiment_fs_path}/{name}")
            self._copied[path] = version

    def _delete(self, path: str) -> None:
        if self._filesystem.get_file_info(path).type == arrow.FileType.Directory:
            self._filesystem.delete_dir(path)
