"""Runs a test's shell commands, and ends them with all that they started."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import psutil

from trialyard import processes

GRACE_SECONDS = 3
_POLL_SECONDS = 0.05


class Shell:
    """A context manager. What a command leaves in the background lives until the block ends.

    So `prepare` can start a server for the script. A daemon that has left both its process group and its
    parent is found by its mark, and gets only the SIGKILL.
    """

    def __init__(self, folder: Path, env: Mapping[str, str], log: IO[Any]) -> None:
        self._folder = folder
        self._env = env
        self._log = log
        self._mark = processes.Mark(processes.new_family())
        self._commands: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        roots = [psutil.Process(command.pid) for command in self._commands]
        descendants = [child for root in roots for child in root.children(recursive=True)]
        try:
            self._signal(descendants, signal.SIGTERM)
            psutil.wait_procs(roots + descendants, GRACE_SECONDS)
        finally:
            self._signal(descendants, signal.SIGKILL)
            processes.kill_until_gone(self._mark.__eq__)
            for command in self._commands:
                command.wait()

    def run(self, command_line: str, timeout: float) -> int | None:
        """The exit status, negative for a signal, or None if the command is still running at the timeout."""
        command = subprocess.Popen(
            # It starts nothing before it has its mark.
            ["bash", "-c", 'read -r; exec bash -c "$0" </dev/null', command_line],
            cwd=self._folder,
            env=self._env,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._commands.append(command)
        processes.set_mark(self._mark, command.pid)
        assert command.stdin
        command.stdin.close()
        deadline = time.monotonic() + timeout
        # Not reaped until the block ends, so that no stranger can take the number of its process group.
        while not (end := os.waitid(os.P_PID, command.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            if time.monotonic() >= deadline:
                return None
            time.sleep(_POLL_SECONDS)
        return end.si_status if end.si_code == os.CLD_EXITED else -end.si_status

    def _signal(self, descendants: list[psutil.Process], number: int) -> None:
        groups = {command.pid for command in self._commands}
        for process in descendants:
            # Once only: a second SIGTERM would cut short the handler of the first.
            with suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) not in groups:
                    process.send_signal(number)
        for group in groups:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)
