"""A running command, with the processes that it starts."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from trialyard import processes
from trialyard.trial.session import AttemptFailedError

_TAIL_BYTES = 4000
_TAIL_LINES = 30
_DRAIN_SECONDS = 1
_POLL_SECONDS = 0.02


class ProcessGroup:
    """Its output goes to ours. What leaves the group is ended with the trial, like any trial's daemons."""

    def __init__(self, arguments: list[str], folder: Path, env: Mapping[str, str]) -> None:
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
        self._tail = b""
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
        if self.status is None:
            return False
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(ProcessLookupError, PermissionError):
                if os.getpgid(pid) == self._leader.pid and processes.is_running(pid):
                    return False
        return True

    @property
    def last_output(self) -> str:
        return "\n".join(self._tail.decode(errors="replace").splitlines()[-_TAIL_LINES:])

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._leader.pid, number)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        self.send(signal.SIGSTOP)
        try:
            yield
        finally:
            self.send(signal.SIGCONT)

    def close(self, patience: float) -> None:
        """SIGTERM, and after `patience` seconds SIGKILL."""
        self.send(signal.SIGTERM)
        deadline = time.monotonic() + patience
        while not self.is_empty and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        self.send(signal.SIGKILL)
        self._leader.wait()
        self._relay.join(_DRAIN_SECONDS)

    def _pass_output(self) -> None:
        assert self._leader.stdout
        with self._leader.stdout as source, open(1, "wb", closefd=False) as ours:
            while data := os.read(source.fileno(), 2**16):
                self._tail = (self._tail + data)[-_TAIL_BYTES:]
                ours.write(data)
                ours.flush()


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
