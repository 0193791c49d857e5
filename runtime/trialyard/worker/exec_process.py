"""The process of a `trialyard exec` command on its node, with pipes or with a terminal."""

import errno
import fcntl
import os
import pwd
import shutil
import termios
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from trialyard.descriptors import CHUNK_BYTES
from trialyard.libraries import search_path
from trialyard.text import printable
from trialyard.worker.spawning import spawn_in_session

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127
_IUTF8 = 0o40000
"""Makes backspace erase a whole character. Python 3.11's termios has no name for it."""


class NotStartedError(Exception):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class ExecProcess:
    """It changes the caller's folder and PATH, which `posix_spawnp` cannot be given, so make only one.

    `stdin`, `stdout` and `stderr` are descriptors that the caller closes. `stderr` is None if it is merged.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        folder: str,
        terminal_size: tuple[int, int] | None,
        merge_stderr: bool,
    ) -> None:
        folder = _enter(folder)
        env = {"PYTHONUNBUFFERED": "1", **os.environ, "PATH": search_path(), "PWD": folder}
        # These describe the terminal that the node was started from, and programs prefer them to the truth.
        for name in ("COLUMNS", "LINES"):
            env.pop(name, None)
        env |= variables
        os.environ["PATH"] = env["PATH"]
        self._terminal: int | None = None
        self._its_ends: list[int] = []
        actions = self._open_terminal(terminal_size) if terminal_size else self._open_pipes()
        self.stderr: int | None
        self.stderr, its_stderr = (None, 1) if merge_stderr else self._output_pipe()
        actions.append((os.POSIX_SPAWN_DUP2, its_stderr, 2))
        # Ray's own descriptors are not all closed on exec.
        actions += [(os.POSIX_SPAWN_CLOSE, fd) for fd in map(int, os.listdir("/proc/self/fd")) if fd > 2]
        arguments = list(arguments) or [_shell(env)]
        try:
            # Unlike `subprocess`, this can undo the signals that Ray blocks and ignores, SIGINT among them,
            # and can give a controlling terminal, without running Python in a fork of a threaded process.
            self._pid = spawn_in_session(arguments, env, actions)
        except OSError as error:
            raise _not_started(arguments[0], folder, error) from None
        finally:
            for fd in self._its_ends:
                os.close(fd)

    def wait(self) -> int:
        """Its status, as a shell gives it."""
        # It is not reaped, so that no stranger can take the number of its group.
        end = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT)
        assert end
        if self._terminal is not None:
            os.close(self._its_terminal)
        return end.si_status if end.si_code == os.CLD_EXITED else 128 + end.si_status

    def send_signal(self, number: int) -> None:
        """To its whole process group, as a terminal sends Ctrl-C."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, number)

    def resize(self, size: tuple[int, int]) -> None:
        if self._terminal is not None:
            termios.tcsetwinsize(self._terminal, size)

    def _open_terminal(self, size: tuple[int, int]) -> list[tuple[Any, ...]]:
        self._terminal, its_end = os.openpty()
        # Kept open until the command exits, or one that redirects all its streams would end its output early.
        self._its_terminal = its_end
        self.stdin, self.stdout = os.dup(self._terminal), os.dup(self._terminal)
        self.resize(size)
        modes = termios.tcgetattr(its_end)
        modes[0] |= _IUTF8
        termios.tcsetattr(its_end, termios.TCSANOW, modes)
        # The first terminal that the leader of a new session opens by name becomes its controlling terminal.
        return [(os.POSIX_SPAWN_OPEN, 0, os.ttyname(its_end), os.O_RDWR, 0), (os.POSIX_SPAWN_DUP2, 0, 1)]

    def _open_pipes(self) -> list[tuple[Any, ...]]:
        its_stdin, self.stdin = os.pipe()
        self._its_ends.append(its_stdin)
        self.stdout, its_stdout = self._output_pipe()
        return [(os.POSIX_SPAWN_DUP2, its_stdin, 0), (os.POSIX_SPAWN_DUP2, its_stdout, 1)]

    def _output_pipe(self) -> tuple[int, int]:
        ours, its = os.pipe()
        self._its_ends.append(its)
        # Only for speed. The kernel refuses it to a user who has many large pipes.
        with suppress(OSError):
            fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, CHUNK_BYTES)
        return ours, its


def _enter(folder: str) -> str:
    """Goes to `folder` or, failing that, to the home of the node's user. Returns where it went."""
    for each in (folder, os.path.expanduser("~")):
        with suppress(OSError):
            os.chdir(each)
            return each
    os.chdir("/")
    return "/"


def _shell(env: Mapping[str, str]) -> str:
    own = ""
    # The user of a container may have no entry, and that of a service has a shell that refuses to run.
    with suppress(KeyError):
        own = pwd.getpwuid(os.getuid()).pw_shell
    choices = (env.get("SHELL", ""), own, "/bin/bash")
    usable = (each for each in choices if os.path.basename(each) not in ("nologin", "false"))
    return next((each for each in usable if os.access(each, os.X_OK)), "/bin/sh")


def _not_started(program: str, folder: str, error: OSError) -> NotStartedError:
    where = f"on node {os.environ['TRIALYARD_NODE_NAME']}"
    if error.errno != errno.ENOENT:
        hint = " A script needs a first line such as #!/bin/sh." * (error.errno == errno.ENOEXEC)
        text = f"{program!r} cannot be run {where}: {error.strerror}.{hint}"
        return NotStartedError(printable(text), _NOT_EXECUTABLE)
    if shutil.which(program):
        hint = "The file is there, but the interpreter that it names is not."
    elif " " in program:
        hint = "No shell reads the command: give its words apart, or use `sh -c '...'`."
    elif "/" in program:
        hint = f"The command starts in {folder}, and no files are shipped."
    else:
        hint = "Install it there, or give its whole path."
    return NotStartedError(printable(f"{program!r} was not found {where}. {hint}"), _NOT_FOUND)
