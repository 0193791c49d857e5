"""A node's temporary folder: kept from tmpfiles ageing, and restored if it is removed all the same."""

import fcntl
import os
import stat
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trialyard.trial.scratch import remove_tree, storage_problem

OVERLAYS = "overlays"


class TempFolder:
    """The folder as one start of Ray uses it. Making one clears the sessions of earlier starts.

    `roots` has a second folder, for the sockets, if the path of the first is too long for them.
    """

    def __init__(self, roots: Sequence[str]) -> None:
        self._roots = [Path(root) for root in roots]
        self.path = self._roots[0]
        self.scratch, self.ray = self.path / "scratch", self.path / "ray"
        self.overlays = self.path / OVERLAYS
        """Jobs' own packages. They outlive a restart of Ray."""
        self._folders = [self.scratch]
        self._root_descriptors: dict[Path, int] = {}
        self._socket_descriptors: dict[Path, int] = {}
        self._lock, self._closed = threading.Lock(), False
        try:
            self._restore()
            self.sockets = Path(tempfile.mkdtemp(prefix="", dir=self._roots[-1]))
        except OSError:
            self._close_descriptors()
            raise
        # Only the logs of the last start stay, since they say why it ended.
        for session in self.ray.glob("session_[0-9]*"):
            with suppress(OSError):
                remove_tree(self.ray / "previous-logs")
                (session / "logs").rename(self.ray / "previous-logs")
            remove_tree(session)
        (self.ray / "session_latest").unlink(missing_ok=True)

    def remember_layout(self, session: Path) -> None:
        """Call it once Ray has started. From then on `check` restores Ray's folders and sockets too."""
        self._folders += [self.sockets, self.ray, session]
        for parent in (session / "logs", session / "runtime_resources"):
            self._folders += [parent, *(each for each in parent.glob("*/") if not each.is_symlink())]
        for path in self.sockets.iterdir():
            self._socket_descriptors[path] = os.open(path, os.O_PATH)

    def check(self) -> str:
        """Restores what is missing, and returns the problem, or "".

        A removal counts as a problem although it is mended at once. The running slots have lost their
        files, and a problem is what makes the manager recall them.
        """
        with self._lock:
            if self._closed:
                return ""
            try:
                if self._restore():
                    return f"{self.path} was removed, whole or in part, and is being restored"
            except OSError as error:
                return f"{error.filename or self.path} cannot be restored: {error.strerror}"
        return storage_problem(self.scratch)

    def close(self) -> None:
        """Removes the scratch folder and the sockets. Nothing is restored after this."""
        with self._lock:
            self._closed = True
            self._close_descriptors()
        remove_tree(self.scratch)
        remove_tree(self.sockets)

    def _restore(self) -> bool:
        """Returns whether anything was missing."""
        replaced = [root for root in self._roots if self._hold(root)]
        folders = [folder for folder in self._folders if not folder.is_dir()]
        for folder in folders:
            folder.mkdir(exist_ok=True)
        sockets = [path for path in self._socket_descriptors if not os.path.lexists(path)]
        for path in sockets:
            # Only the raylet could bind the path again. But Linux finds a listening socket by its inode,
            # which our descriptor keeps alive, so clients can connect through /proc.
            path.symlink_to(f"/proc/{os.getpid()}/fd/{self._socket_descriptors[path]}")
        return bool(replaced or folders or sockets)

    def _hold(self, root: Path) -> bool:
        """Makes and locks the folder, unless it is the one that we hold already. Returns whether it did."""
        held = self._root_descriptors.get(root)
        with suppress(FileNotFoundError):
            if held is not None and os.path.samestat(os.fstat(held), root.lstat()):
                return False
        root.mkdir(0o700, parents=True, exist_ok=True)
        # Once the folder has gone, any user can take its name.
        found = root.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise PermissionError(0, "something else has taken its name", str(root))
        # Ray makes missing parents by itself, and leaves them open to every user.
        root.chmod(0o700)
        self._root_descriptors[root] = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        if held is not None:
            os.close(held)
        # systemd-tmpfiles skips a locked folder and all below it. Some file systems have no locks.
        with suppress(OSError):
            fcntl.flock(self._root_descriptors[root], fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True

    def _close_descriptors(self) -> None:
        for descriptor in (*self._root_descriptors.values(), *self._socket_descriptors.values()):
            os.close(descriptor)
