"""TRIALYARD_HOME: a machine's token, its record of the nodes that were started on it, and their logs."""

import fcntl
import json
import os
import secrets
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path

import platformdirs

from trialyard.model.errors import InvalidRequestError

HEAD_CLAIM = ".head"
"""Held by the head's daemon, whatever its name. No node's name starts with a dot."""
_CLAIM_SECONDS = 0.25
"""How long a claim waits for the lock, which `is_running` holds for an instant."""


@dataclass(frozen=True)
class NodeRecord:
    name: str
    pid: int
    family: int
    """Marks its Ray processes (see processes.py). The manager is marked with the next number."""
    head: bool
    folders: list[str]
    """Its temporary folders, which are removed when it stops."""
    address: str = ""

    @property
    def ray_folder(self) -> str:
        """Ray makes its folder accessible to every user, so it is inside our private one."""
        return f"{self.folders[0]}/ray"


class Home:
    def __init__(self, path: Path | None = None) -> None:
        given = path or os.environ.get("TRIALYARD_HOME") or platformdirs.user_state_dir("trialyard")
        self.path = Path(given).expanduser().absolute()
        self.token_file = self.path / "token"
        self.manager_store = self.path / "manager.db"
        self.logs = self.path / "logs"
        self.fetched = self.path / "fetched"
        """What this machine has fetched of jobs' results."""
        self._nodes = self.path / "nodes"

    def create(self) -> None:
        try:
            for folder in (self.path, self.logs, self._nodes):
                folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidRequestError(f"TRIALYARD_HOME cannot be {self.path}: {error.strerror}.") from None

    def token(self) -> str:
        """From TRIALYARD_TOKEN, else from this home; empty if there is none."""
        token = os.environ.get("TRIALYARD_TOKEN", "").strip()
        if not token and self.token_file.exists():
            token = self.token_file.read_text(encoding="utf-8-sig", errors="replace").strip()
        if not (token.isascii() and token.isprintable() and len(token) <= 1024):
            raise InvalidRequestError(
                f"The token, from TRIALYARD_TOKEN or {self.token_file}, must be one short line of ASCII."
            )
        return token

    def keep_token(self, token: str) -> None:
        draft = self.path / f"token.{secrets.token_hex(4)}"
        draft.touch(0o600)
        draft.write_text(token)
        draft.replace(self.token_file)

    def address(self) -> str | None:
        """The manager's address: of the head that runs here, else of the cluster that a node here joined."""
        living = [record for record in self.records() if record.address and self.is_running(record.name)]
        return max(living, key=lambda record: record.head).address if living else None

    def records(self) -> list[NodeRecord]:
        paths = sorted(self._nodes.glob("*.json"))
        return [record for path in paths if (record := self.record(path.stem))]

    def record(self, name: str) -> NodeRecord | None:
        try:
            return NodeRecord(**json.loads((self._nodes / f"{name}.json").read_text()))
        except (FileNotFoundError, ValueError):
            # A power cut can leave the file empty. It has ended the node too, so no record is needed.
            return None

    def write(self, record: NodeRecord) -> None:
        draft = self._nodes / f"{record.name}.draft"
        draft.write_text(json.dumps(asdict(record)))
        draft.replace(self._nodes / f"{record.name}.json")

    def forget(self, name: str) -> None:
        (self._nodes / f"{name}.json").unlink(missing_ok=True)

    def claim(self, name: str) -> AbstractContextManager[object] | None:
        """Holds the name until the result's `with` block or this process ends. None if another holds it."""
        # Imported here, since that takes tens of milliseconds and most commands claim nothing.
        import filelock

        lock = filelock.FileLock(self._nodes / f"{name}.lock", thread_local=False)
        try:
            return lock.acquire(_CLAIM_SECONDS, poll_interval=0.01)
        except filelock.Timeout:
            return None

    def is_running(self, name: str) -> bool:
        # filelock has only exclusive locks, and creates the file and its folder. With it, two processes that
        # asked at the same moment would each take the other for a running node.
        try:
            with (self._nodes / f"{name}.lock").open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, FileNotFoundError) as error:
            return isinstance(error, BlockingIOError)
        return False

    def forget_cluster(self) -> None:
        """Unless a head runs. The next cluster then starts with nothing but the submitted jobs."""
        if self.manager_store.exists() and self._nodes.exists() and (claim := self.claim(HEAD_CLAIM)):
            from trialyard.manager.store import forget_cluster  # Only `stop` should pay for loading it.

            with claim:
                forget_cluster(self.manager_store)


def new_token() -> str:
    return secrets.token_hex(32)
