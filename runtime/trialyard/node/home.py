"""TRIALYARD_HOME: a machine's tokens, its record of the nodes that were started on it, and their logs.

Several hosts may share one, as they do a home directory on NFS.
"""

import fcntl
import json
import os
import socket
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import platformdirs

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError
from trialyard.node.settings import is_loopback
from trialyard.private_files import write_private
from trialyard.rpc.tokens import parse_token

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
    host: str = ""
    host_id: str = ""
    """As `this_host` gives them. Empty for a node that an older version started."""

    @property
    def is_of_this_host(self) -> bool:
        name, host_id = this_host()
        return self.host in ("", name) or self.host_id == host_id

    @property
    def ray_folder(self) -> str:
        """Ray makes its folder accessible to every user, so it is inside our private one."""
        return f"{self.folders[0]}/ray"


class Login(NamedTuple):
    address: str
    token: str


def this_host() -> tuple[str, str]:
    """Its name, and an id that lasts until it is rebooted, even if DHCP gives it another name meanwhile."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname(), f"{boot} {os.readlink('/proc/self/ns/uts')}"


def checked_token(text: str, source: object) -> str:
    token = text.strip()
    if not (token.isascii() and token.isprintable() and len(token) <= limits.TOKEN_LENGTH):
        hint = " If it was wrapped when it was sent to you, join its lines." * ("\n" in token)
        raise InvalidRequestError(f"The token, from {source}, must be one short line of ASCII.{hint}")
    return token


class Home:
    def __init__(self, path: Path | None = None) -> None:
        given = path or os.environ.get("TRIALYARD_HOME") or platformdirs.user_state_dir("trialyard")
        self.path = Path(given).expanduser().absolute()
        self.token_file = self.path / "token"
        self.login_file = self.path / "login.json"
        self.authority = self.path / "tls"
        """The folder of the head's own authority."""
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

    def secrets_folder(self, node: str) -> Path:
        """For Ray's token and the node's certificate. A temporary folder might be removed under Ray."""
        return self._nodes / f"{node}.secrets"

    def token(self) -> str:
        """The cluster's own: from TRIALYARD_TOKEN, else from this home; empty if there is none."""
        if not (given := checked_token(os.environ.get("TRIALYARD_TOKEN", ""), "TRIALYARD_TOKEN")):
            return self.kept_token()
        # A head that is given a bare secret and uses TLS keeps that secret with its authority in front.
        with suppress(OSError, InvalidRequestError):
            if parse_token(kept := self.kept_token()).secret == given:
                return kept
        return given

    def kept_token(self) -> str:
        if not self.token_file.exists():
            return ""
        return checked_token(
            self.token_file.read_text(encoding="utf-8-sig", errors="replace"), self.token_file
        )

    def token_for(self, address: str) -> str:
        """As `token`, but a login to that address comes before the token that a node here has kept."""
        login = None if os.environ.get("TRIALYARD_TOKEN", "").strip() else self.login()
        return login.token if login and login.address == address else self.token()

    def keep_token(self, token: str) -> None:
        write_private(self.token_file, token.encode())

    def login(self) -> Login | None:
        try:
            return Login(**json.loads(self.login_file.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, TypeError) as error:
            raise InvalidRequestError(
                f"{self.login_file} cannot be read: {error}. Run `trialyard login` or `trialyard logout`."
            ) from None

    def keep_login(self, login: Login) -> None:
        self.create()
        write_private(self.login_file, json.dumps(login._asdict()).encode())

    def replace_config_path(self, path: str | None) -> str | None:
        """Notes which file a head was started with. Returns that of the head before, if it had one."""
        link = self.path / "last-config"
        earlier = os.readlink(link) if link.is_symlink() else None
        link.unlink(missing_ok=True)
        if path:
            link.symlink_to(path)
        return earlier

    def address(self) -> str | None:
        """The manager's address: of the head that runs here, else of the cluster that a node here joined."""
        living = [record for record in self.records() if record.address and self.is_running(record.name)]
        living = [record for record in living if not is_loopback(record.address) or record.is_of_this_host]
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

    def is_here(self, record: NodeRecord) -> bool:
        """Whether its pid, its marks and its folders mean anything on this host.

        Two hosts or containers may have one name, so for a node that runs, the process with its pid must also
        be the one that has its lock open.
        """
        if not record.is_of_this_host:
            return False
        with suppress(OSError):
            lock = (self._nodes / f"{record.name}.lock").stat()
            for descriptor in Path(f"/proc/{record.pid}/fd").iterdir():
                with suppress(OSError):
                    if os.path.samestat(descriptor.stat(), lock):
                        return True
        return not self.is_running(record.name)

    def note_stopped(self) -> None:
        """Unless a head runs. The next cluster then starts with no nodes, and only active submitted jobs."""
        if self.manager_store.exists() and self._nodes.exists() and (claim := self.claim(HEAD_CLAIM)):
            from trialyard.manager.after_stop import note_stopped  # Only `stop` should load it.

            with claim:
                note_stopped(self.manager_store)
