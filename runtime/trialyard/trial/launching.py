"""How a supervisor gets a fresh process for a trial, and what it says when one dies."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from typing import NamedTuple, Protocol

from trialyard import processes
from trialyard.model.quantities import MEMORY, format_bytes
from trialyard.trial.spool import Spool


class NeedsActorError(Exception):
    """The trainable cannot run in a forked process."""


class Exit(NamedTuple):
    status: int | None
    """Negative for a signal, and None if it is not known."""
    peak: int = 0
    out_of_memory: bool = False


class Launcher(Protocol):
    """Has one runner at a time, which connects to the spool's socket."""

    def launch(self) -> None: ...

    def has_exited(self) -> bool: ...

    def kill(self, pid: int) -> None: ...

    def finish(self, pid: int | None) -> Exit:
        """For a runner that has ended or is ending. Returns when all that it started is gone too."""


class Forker:
    """Launches through a template, which runs `module`."""

    def __init__(self, module: str, spool: Spool, rank: int) -> None:
        self._module, self._spool, self._rank = module, spool, rank
        self._template: subprocess.Popen[bytes] | None = None

    def launch(self) -> None:
        if self._template is None or self._template.poll() is not None:
            self._channel, theirs = Pipe()
            with theirs:
                command = [
                    sys.executable,
                    "-P",
                    "-m",
                    self._module,
                    str(self._spool.path),
                    str(theirs.fileno()),
                ]
                self._template = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
                )
            try:
                self._channel.recv()
            except EOFError:
                raise NeedsActorError from None
        self._channel.send(None)

    def has_exited(self) -> bool:
        return self._channel.poll()

    def kill(self, pid: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    def finish(self, pid: int | None) -> Exit:
        try:
            ended: Exit = self._channel.recv()
        except (EOFError, ConnectionError):
            assert self._template
            ended = Exit(self._template.wait())
            kill_trial_processes(self._rank)
        return ended


def kill_trial_processes(rank: int) -> None:
    """Call it from one of the slot's own processes."""
    own = processes.mark_of()
    assert own
    processes.kill_until_gone(own._replace(part=rank + 1).__eq__)


def describe_death(ended: Exit, bundle: dict[str, float]) -> str:
    request = (
        f"it asked for {format_bytes(bundle[MEMORY])}" if MEMORY in bundle else "it made no memory request"
    )
    memory = f"Its peak was {format_bytes(ended.peak)}, and {request}."
    if ended.out_of_memory:
        return f"The trial was killed because its node ran out of memory. {memory}"
    if ended.status is None:
        return f"The trial's process died: it crashed, exited, or was killed, perhaps for memory. {memory}"
    if ended.status == -signal.SIGKILL:
        return f"The trial's process was killed by SIGKILL, most often a sign that memory ran out. {memory}"
    if ended.status < 0:
        name = next(
            (each.name for each in signal.Signals if each == -ended.status), f"signal {-ended.status}"
        )
        return f"The trial's process crashed: it was killed by {name}."
    return f"The trial's process exited with status {ended.status} before the trainable returned."
