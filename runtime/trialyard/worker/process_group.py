"""A running command, with the processes that it starts."""

import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from trialyard import processes
from trialyard.trial.session import AttemptFailedError
from trialyard.worker.python_workers import inspect_process, owner_of

_TAIL_BYTES = 4000
_TAIL_LINES = 30
_DRAIN_SECONDS = 1
_POLL_SECONDS = 0.02
_PIPE_BYTES = 2**16
_WORKER_START_SECONDS = 0.25
"""How long a process that has just been forked may take to show that it is a multiprocessing worker."""


class ProcessGroup:
    """Its output goes to ours. What leaves the group is ended with the trial, like any trial's daemons."""

    def __init__(
        self,
        arguments: list[str],
        folder: Path,
        env: Mapping[str, str],
        on_output: Callable[[bytes], None] | None,
    ) -> None:
        try:
            self._leader = subprocess.Popen(
                arguments,
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise AttemptFailedError(_why_not_started(arguments[0], folder, error)) from None
        assert self._leader.stdout
        self._output, self._on_output = self._leader.stdout, on_output
        os.set_blocking(self._output.fileno(), False)
        self._reading = threading.Lock()
        self._tail = b""
        self._spared: dict[int, int] = {}
        """The workers that have not been sent SIGTERM yet, each with the process that it works for."""
        self._relay = threading.Thread(target=self._pass_output, name="command-output", daemon=True)
        self._relay.start()

    @property
    def status(self) -> int | None:
        """The command's own: negative for a signal, and None while it runs."""
        # It is not reaped before `close`, so that no stranger can take the number of its group.
        end = os.waitid(os.P_PID, self._leader.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return end and (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status)

    @property
    def is_empty(self) -> bool:
        """A shell dies of SIGTERM at once, while the program that it started may still be saving."""
        return self.status is not None and not any(self._members())

    @property
    def last_output(self) -> str:
        return "\n".join(self._tail.decode(errors="replace").splitlines()[-_TAIL_LINES:])

    def terminate(self) -> None:
        """SIGTERM for each process, except the multiprocessing workers of one that handles it."""
        # While they are frozen, none can start a process that we would miss.
        with self.frozen():
            group = {pid: inspect_process(pid) for pid in self._members()}
            self._spared = {pid: owner for pid in group if (owner := owner_of(pid, group))}
            unsure = {
                pid
                for pid, each in group.items()
                if each.is_python_fork and each.parent in group and group[each.parent].survives_sigterm
            } - self._spared.keys()
            if not (self._spared or unsure):
                return self._send(signal.SIGTERM)
            for pid in group.keys() - self._spared.keys() - unsure:
                self._terminate_member(pid)
        if unsure:
            time.sleep(_WORKER_START_SECONDS)
        for pid in unsure:
            if inspect_process(pid).is_worker:
                self._spared[pid] = group[pid].parent
            else:
                self._terminate_member(pid)

    def terminate_orphans(self) -> None:
        """A spared worker gets its SIGTERM once its owner is gone, or it might wait for work for ever."""
        for pid, owner in list(self._spared.items()):
            if not processes.is_running(owner):
                del self._spared[pid]
                self._terminate_member(pid)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        self._send(signal.SIGSTOP)
        try:
            yield
        finally:
            self._send(signal.SIGCONT)

    def close(self, patience: float) -> None:
        """SIGTERM, and after `patience` seconds SIGKILL."""
        self.terminate()
        deadline = time.monotonic() + patience
        while not self.is_empty and time.monotonic() < deadline:
            self.terminate_orphans()
            time.sleep(_POLL_SECONDS)
        self._send(signal.SIGKILL)
        self._leader.wait()
        self.await_end_of_output()

    def read_output(self) -> bool:
        """Passes on what has been printed so far. False if no more can come."""
        with self._reading:
            if self._output.closed:
                return False
            try:
                data = os.read(self._output.fileno(), _PIPE_BYTES)
            except BlockingIOError:
                return True
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            with open(1, "wb", closefd=False) as ours:
                ours.write(data)
            if self._on_output:
                self._on_output(data)
            return bool(data)

    def await_end_of_output(self) -> None:
        """Only for a moment, since a process that the command left behind may keep the pipe open."""
        self._relay.join(_DRAIN_SECONDS)
        self.read_output()

    def _pass_output(self) -> None:
        readable = select.poll()
        readable.register(self._output, select.POLLIN)
        try:
            while readable.poll() and self.read_output():
                pass
        finally:
            with self._reading:
                self._output.close()

    def _members(self) -> Iterator[int]:
        return (pid for pid in processes.all_pids() if self._has(pid) and processes.is_running(pid))

    def _has(self, pid: int) -> bool:
        with suppress(ProcessLookupError, PermissionError):
            return os.getpgid(pid) == self._leader.pid
        return False

    def _terminate_member(self, pid: int) -> None:
        """If it has ended, its number may by now be a stranger's."""
        if self._has(pid):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGTERM)

    def _send(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._leader.pid, number)


def _why_not_started(program: str, folder: Path, error: OSError | ValueError) -> str:
    path, hint = folder / program, ""
    if os.path.isfile(path):
        with path.open("rb") as file:
            first_line = file.readline(1000)
        if first_line.endswith(b"\r\n"):
            hint = " Its lines end in CRLF; save it with LF."
        else:
            hint = " Name its interpreter, as in `sh train.sh`, or make it executable and write ./train.sh."
    elif isinstance(error, FileNotFoundError):
        hint = " It is neither in the job's folder nor on the node's PATH."
    return f"The command {program!r} could not start: {getattr(error, 'strerror', error)}.{hint}"
