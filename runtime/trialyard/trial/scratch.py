"""The scratch folder that one rank of a slot has on its node. The agent removes it with the lease."""

import hashlib
import os
import pickle
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from trialyard.model.errors import InvalidRequestError
from trialyard.model.messages import Setup

_PROBE_BYTES = 4 * 2**20


def storage_problem(folder: str | Path) -> str:
    """Why checkpoints cannot be stored in `folder` now; empty if they can.

    It reserves space for real, since a count of free blocks shows neither a quota nor a read-only disk.
    """
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, _PROBE_BYTES)
    except OSError as error:
        return f"{folder} cannot be written to: {error.strerror}"
    return ""


def checked_checkpoint(given: object) -> str | os.PathLike[str]:
    if not isinstance(given, str | os.PathLike) or not os.path.isdir(given):
        raise InvalidRequestError(f"checkpoint must be a folder that exists, but is {given!r:.200}.")
    return given


def copy_checkpoint(source: str | os.PathLike[str], target: str | Path) -> None:
    """Links are followed, since what they point to may not outlive the trial. One that dangles, or that
    leads back to a folder which holds it, stays a link.
    """

    def keep_as_links(parent: str, names: list[str]) -> list[str]:
        paths = (Path(parent, name) for name in names)
        kept = [path for path in paths if path.is_symlink() and not _can_be_followed(path, Path(source))]
        for path in kept:
            (link := Path(target, path.relative_to(source))).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.readlink(path))
        return [path.name for path in kept]

    shutil.copytree(source, target, ignore=keep_as_links, copy_function=shutil.copy, dirs_exist_ok=True)


def _can_be_followed(link: Path, source: Path) -> bool:
    """`link` may itself have been reached through links, so each folder on the way to it is resolved."""
    above = ((source / each).resolve() for each in link.relative_to(source).parents)
    return os.path.exists(link) and not any(folder.is_relative_to(link.resolve()) for folder in above)


def remove_tree(path: str | Path) -> None:
    """Removes as much of a folder as it can, read-only subfolders included. It follows no link."""
    shutil.rmtree(path, ignore_errors=True)
    if os.path.isdir(path) and not os.path.islink(path):
        _make_writable(path)
        for parent, folders, _ in os.walk(path):
            for name in folders:
                _make_writable(os.path.join(parent, name))
        shutil.rmtree(path, ignore_errors=True)


def _make_writable(folder: str | Path) -> None:
    with suppress(OSError):
        if not os.path.islink(folder):
            os.chmod(folder, 0o700)


def lease_folder(lease: int) -> Path:
    """It holds the scratch folder of each of the lease's ranks on this node."""
    return Path(os.environ["TRIALYARD_SCRATCH"], str(lease))


class ScratchError(Exception):
    """The node's scratch folder is full or gone."""


class ScratchFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.trainable, self.space = self.path / "trainable", self.path / "space"
        self._setup = self.path / "setup"
        self.socket = f"\0trialyard-{hashlib.sha256(bytes(self.path)).hexdigest()[:32]}"
        """Abstract, since a socket's path holds only 107 bytes."""

    @classmethod
    def create(cls, setup: Setup, trainable: bytes, space: bytes) -> "ScratchFolder":
        (parent := lease_folder(setup.lease)).mkdir(exist_ok=True)
        scratch = cls(tempfile.mkdtemp(prefix="", dir=parent))
        scratch._setup.write_bytes(pickle.dumps(setup))
        scratch.trainable.write_bytes(trainable)
        scratch.space.write_bytes(space)
        return scratch

    def problem(self) -> str:
        """Why trials cannot rely on it any more; empty if they can."""
        if not all(each.exists() for each in (self._setup, self.trainable, self.space)):
            return f"a slot's files were removed from {self.path}"
        return storage_problem(self.path)

    def setup(self) -> Setup:
        setup: Setup = pickle.loads(self._setup.read_bytes())
        return setup

    def restored(self, trial: int) -> Path:
        return self.path / f"checkpoint-{trial}"
