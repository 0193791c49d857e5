"""Recognises the processes that Python's `multiprocessing` has started, from what /proc says of them.

PyTorch's DataLoader raises in the main process as soon as one of its workers dies. So a program that saves
its state on SIGTERM can do so only if its workers do not get that signal too.
"""

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_STARTED_AFRESH = (
    b"from multiprocessing.spawn import spawn_main",
    b"from multiprocessing.forkserver import main",
    b"loky.backend.popen_loky_posix",
)
"""In the command lines of the start methods `spawn` and `forkserver`, and of joblib's variant of `spawn`."""
_FORKED_WITHOUT_EXEC = 0x40
"""Linux's PF_FORKNOEXEC, among the flags in /proc/PID/stat."""


class Process(NamedTuple):
    parent: int
    survives_sigterm: bool
    is_python_fork: bool
    is_worker: bool


def inspect_process(pid: int) -> Process:
    """One that is gone, or that hides from us, counts as no worker."""
    folder = Path("/proc", str(pid))
    try:
        fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
        parent, flags, ignored, caught = (int(fields[index]) for index in (1, 6, 30, 31))
        is_python = (folder / "exe").readlink().name.startswith(("python", "pypy"))
        command_line = (folder / "cmdline").read_bytes()
    except (OSError, IndexError):
        return Process(0, False, False, False)
    is_fork = is_python and bool(flags & _FORKED_WITHOUT_EXEC)
    # A worker of the start method `fork` differs from a child of a plain os.fork() in one visible way: the
    # first thing that it does is to open /dev/null as its new sys.stdin.
    is_worker = any(each in command_line for each in _STARTED_AFRESH) or (
        is_fork and bool(_reading_devnull(pid) - _reading_devnull(parent))
    )
    return Process(parent, bool((ignored | caught) >> (signal.SIGTERM - 1) & 1), is_fork, is_worker)


def owner_of(pid: int, group: dict[int, Process]) -> int | None:
    """The process that survives SIGTERM, and that `pid` works for. A fork server may stand between them."""
    while group[pid].is_worker and (pid := group[pid].parent) in group:
        if group[pid].survives_sigterm:
            return owner_of(pid, group) or pid
    return None


def _reading_devnull(pid: int) -> set[str]:
    """Its file descriptors that do, other than the standard streams."""
    found = set()
    with suppress(OSError):
        for link in Path("/proc", str(pid), "fd").iterdir():
            with suppress(OSError):
                is_read_only = not link.lstat().st_mode & 0o200
                if int(link.name) > 2 and is_read_only and os.readlink(link) == os.devnull:
                    found.add(link.name)
    return found
