"""TRIALYARD_HOME: a machine's token, its record of the nodes that were started on it, and their logs."""

import fcntl
import json
import os
import secrets
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import platformdirs

from trialyard.model.errors import InvalidRequestError

HEAD_CLAIM = ".head"
"""Held by the head's daemon, whatever its name. No node's name starts with a dot."""
_CLAIM_TRIES = 5


@dataclass(frozen=True)
class NodeRecord:
    name: str
    pid: int
    family: int
    """The mark of its Ray processes. The manager's is the next number."""
    head: bool
    folders: list[str]
    """Temporary, and ours to remove."""
    address: str = ""

    @property
    def ray_folder(self) -> str:
        """Ray opens its folder to every user, so it gets one inside ours."""
        return f"{self.folders[0]}/ray"


class Home:
    def __init__(self, path: Path | None = None) -> None:
        given = path or os.environ.get("TRIALYARD_HOME") or platformdirs.user_state_dir("trialyard")
        self.path = Path(given).expanduser().absolute()
        self.token_file = self.path / "token"
        self.manager_store = self.path / "manager.db"
        self.logs = self.path / "logs"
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
        """Of the cluster that runs here, the head's own before one that a node here has joined."""
        living = [record for record in self.records() if record.address and self.is_running(record.name)]
        return max(living, key=lambda record: record.head).address if living else None

    def records(self) -> list[NodeRecord]:
        paths = sorted(self._nodes.glob("*.json"))
        return [record for path in paths if (record := self.record(path.stem))]

    def record(self, name: str) -> NodeRecord | None:
        try:
            return NodeRecord(**json.loads((self._nodes / f"{name}.json").read_text()))
        except (FileNotFoundError, ValueError):
            # A power cut can leave it empty, and has then ended the node's processes too.
            return None

    def write(self, record: NodeRecord) -> None:
        draft = self._nodes / f"{record.name}.draft"
        draft.write_text(json.dumps(asdict(record)))
        draft.replace(self._nodes / f"{record.name}.json")

    def forget(self, name: str) -> None:
        (self._nodes / f"{name}.json").unlink(missing_ok=True)

    def claim(self, name: str) -> IO[str] | None:
        """Holds the name until the file is closed or the process dies. None if another process holds it."""
        file = (self._nodes / f"{name}.lock").open("a")
        # `is_running` holds it for an instant.
        for _ in range(_CLAIM_TRIES):
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return file
            time.sleep(0.02)
        file.close()
        return None

    def is_running(self, name: str) -> bool:
        try:
            with (self._nodes / f"{name}.lock").open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, FileNotFoundError) as error:
            return isinstance(error, BlockingIOError)
        return False

    def forget_cluster(self) -> None:
        """Removes the manager's store unless a head runs, so that the next has no nodes or jobs of
        the last.
        """
        if self.manager_store.exists() and self._nodes.exists() and (claim := self.claim(HEAD_CLAIM)):
            with claim:
                for path in self.path.glob(f"{self.manager_store.name}*"):
                    path.unlink(missing_ok=True)


def new_token() -> str:
    return secrets.token_hex(32)
