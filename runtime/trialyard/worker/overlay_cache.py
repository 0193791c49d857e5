"""A machine's built overlays: each is built once, and the least recently used ones are removed.

The locks are `flock`s, so they end with their process however it ends. filelock has no shared locks.
"""

import fcntl
import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from trialyard.trial.scratch import remove_tree

UNUSED_OVERLAYS, UNUSED_BYTES = 20, 10 * 2**30
"""How much is kept of the overlays that no process holds."""
UNUSED_DOWNLOAD_BYTES = 2 * 2**30
"""How much is kept of the installer's downloads that are in no overlay."""

_USE_LOCK, _BUILD_LOCK, _RECORD = "use.lock", "build.lock", "built.json"


class BuildSite(NamedTuple):
    folder: Path
    """New and empty."""
    downloads: Path
    """The installer's own cache."""
    locks: list[int]
    """The installer must inherit these, so that no second build starts while it outlives a killed first."""


class OverlayCache:
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._built, self._removed, self._downloads = (self._path / n for n in ("built", "removed", "uv"))

    def hold(self, key: str, build: Callable[[BuildSite], dict[str, Any]]) -> dict[str, Any]:
        """Returns what `build` returned, now or earlier. The entry stays while this process lives."""
        entry = self._built / key
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        with _locked(self._path / "entries.lock", fcntl.LOCK_EX):
            entry.mkdir(parents=True, exist_ok=True)
            use = _lock(entry / _USE_LOCK, fcntl.LOCK_SH)
        is_new = False
        try:
            os.utime(use)
            with _locked(entry / _BUILD_LOCK, fcntl.LOCK_EX) as building:
                if is_new := not (record := _record(entry)):
                    record = self._build(entry, build, [use, building])
        except BaseException:
            os.close(use)
            raise
        finally:
            if is_new:
                # The job has what it needs, or an error of its own, whatever becomes of the other entries.
                with suppress(OSError):
                    self._evict()
        result: dict[str, Any] = record["result"]
        return result

    def _build(
        self, entry: Path, build: Callable[[BuildSite], dict[str, Any]], locks: list[int]
    ) -> dict[str, Any]:
        # An environment cannot be moved, so it is built in place. The record comes last, and so a build that
        # was killed has none.
        remove_tree(folder := entry / "overlay")
        folder.mkdir()
        with _locked(self._path / "uv.lock", fcntl.LOCK_SH) as downloading:
            result = build(BuildSite(folder, self._downloads, [*locks, downloading]))
        record = {"result": result, "bytes": sum(each.st_size for each in _files_in(folder))}
        (entry / _RECORD).write_text(json.dumps(record))
        return record

    def _evict(self) -> None:
        count = size = 0
        with _locked(self._path / "entries.lock", fcntl.LOCK_EX):
            for entry in sorted(self._built.iterdir(), key=_last_use, reverse=True):
                with suppress(BlockingIOError), _locked(entry / _USE_LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    if record := _record(entry):
                        count, size = count + 1, size + record["bytes"]
                    if not record or count > UNUSED_OVERLAYS or size > UNUSED_BYTES:
                        self._set_aside(entry)
        remove_tree(self._removed)
        with suppress(BlockingIOError), _locked(self._path / "uv.lock", fcntl.LOCK_EX | fcntl.LOCK_NB):
            # An overlay's files are hard links to the downloads.
            unused = sum(each.st_size for each in _files_in(self._downloads) if each.st_nlink == 1)
            if unused > UNUSED_DOWNLOAD_BYTES:
                self._set_aside(self._downloads)
        remove_tree(self._removed)

    def _set_aside(self, folder: Path) -> None:
        """In one step, so that nobody finds half of it, and nobody waits while its files are removed."""
        self._removed.mkdir(exist_ok=True)
        folder.rename(self._removed / uuid.uuid4().hex)


def _record(entry: Path) -> dict[str, Any]:
    """Empty unless the entry's build has finished."""
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads((entry / _RECORD).read_bytes()))
    return {}


def _last_use(entry: Path) -> int:
    with suppress(FileNotFoundError):
        return (entry / _USE_LOCK).stat().st_mtime_ns
    return 0


def _files_in(folder: Path) -> Iterator[os.stat_result]:
    return (os.lstat(os.path.join(parent, name)) for parent, _, names in os.walk(folder) for name in names)


def _lock(path: Path, operation: int) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, operation)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


@contextmanager
def _locked(path: Path, operation: int) -> Iterator[int]:
    descriptor = _lock(path, operation)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
