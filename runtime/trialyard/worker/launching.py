"""How a supervisor gets a fresh process for a trial, and what it says when one dies."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NamedTuple, Protocol

from trialyard import processes
from trialyard.model.messages import Setup
from trialyard.model.quantities import MEMORY, format_bytes
from trialyard.trial.scratch import ScratchFolder
from trialyard.worker.loading import LoadTimeoutError, describe_stall, stall_seconds
from trialyard.worker.zygote_client import FORK_SERVERS, fork_from_zygote


class NeedsActorError(Exception):
    """The trainable cannot run in a forked process."""


class Exit(NamedTuple):
    status: int | None
    """Negative for a signal, and None if it is not known."""
    peak: int = 0


class Launcher(Protocol):
    """Has one runner at a time, which connects to the scratch folder's socket."""

    def launch(self) -> None: ...

    def has_exited(self) -> bool: ...

    def kill(self, pid: int) -> None: ...

    def finish(self, pid: int | None) -> Exit:
        """For a runner that has ended or is ending. Returns when all that it started is gone too."""


class Forker:
    """Launches through a fork server, which runs `module`."""

    def __init__(
        self, module: str, scratch: ScratchFolder, setup: Setup, python: str = sys.executable
    ) -> None:
        self._module, self._scratch, self._rank, self._python = module, scratch, setup.rank, python
        self._timeout = setup.rules.timeout
        self.server_pid: int | None = None
        self._channel: Connection

    def launch(self) -> None:
        # An idle fork server says nothing, so a channel that can be read has ended.
        if self.server_pid is None or self._channel.poll():
            self._channel, theirs = Pipe()
            with theirs:
                self.server_pid = self._start_server(theirs.fileno())
            self._await_load(self.server_pid)
        self._channel.send(None)

    def _start_server(self, channel: int) -> int:
        arguments = [self._module, str(self._scratch.path)]
        # The zygote has the node's Python, and not that of a job with packages of its own.
        if self._python == sys.executable and (
            pid := fork_from_zygote(FORK_SERVERS, arguments, dict(os.environ), stdin=channel)
        ):
            return pid
        server = subprocess.Popen([self._python, "-P", "-m", *arguments], stdin=channel)
        threading.Thread(target=server.wait, name="fork-server-reaper", daemon=True).start()
        return server.pid

    def _await_load(self, server: int) -> None:
        """The fork server loads the libraries once, for all its children, and then sends None."""
        try:
            while self._channel.recv() is not None:
                if self._timeout and not self._channel.poll(stall_seconds(self._timeout)):
                    self.kill(server)
                    self.server_pid = None
                    raise LoadTimeoutError(describe_stall(self._timeout))
        except EOFError:
            raise NeedsActorError from None

    def has_exited(self) -> bool:
        return self._channel.poll()

    def kill(self, pid: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    def finish(self, pid: int | None) -> Exit:
        try:
            ended: Exit = self._channel.recv()
        except (EOFError, ConnectionError):
            ended, self.server_pid = Exit(None), None
            kill_trial_processes(self._rank)
        return ended


def kill_trial_processes(rank: int) -> None:
    """Call it from one of the slot's own processes."""
    own = processes.mark_of()
    assert own
    processes.kill_until_gone(own._replace(part=rank + 1).__eq__)


def describe_death(ended: Exit, bundle: dict[str, float]) -> str:
    asked = (
        f"it asked for {format_bytes(bundle[MEMORY])}" if MEMORY in bundle else "it made no memory request"
    )
    memory = f"Its peak was {format_bytes(ended.peak)}, and {asked}."
    if ended.status is None:
        return f"The trial's process died: it crashed, exited, or was killed, perhaps for memory. {memory}"
    if ended.status == -signal.SIGKILL:
        return f"The trial's process was killed by SIGKILL, most often a sign that memory ran out. {memory}"
    if ended.status < 0:
        return f"The trial's process crashed: it was killed by {processes.signal_name(-ended.status)}."
    return f"The trial's process exited with status {ended.status} before the trainable returned."
