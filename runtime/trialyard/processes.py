"""Finding and killing the processes of a node, a lease or a trial, even those that have daemonized.

A daemon can leave its parent, its session and its environment behind, but it keeps its resource limits. So
the mark is the value of RLIMIT_LOCKS, which Linux has not enforced since 2.4 and which needs no privilege.
"""

import ctypes
import os
import resource
import secrets
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

TRACKER_SECONDS = 3
"""The resource trackers of multiprocessing and joblib remove what dead processes have left in /dev/shm, and
then exit by themselves. They are spared for this long."""

CGROUPS_VARIABLE = "TRIALYARD_CGROUPS"

_PAGE_BYTES = resource.getpagesize()
_RLIMIT_LOCKS = 10
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LIBC = ctypes.CDLL(None)
_MARKED_BIT = 1 << 62
"""Tells a mark from an ordinary limit. Below it come 26 bits of family, 24 of lease and 12 of part."""
_LEASE_TAGS = 2**24 - 1

_variables_at_start: dict[str, str] = {}
"""Set in a fork of a zygote, where /proc/self/environ has the zygote's variables and not the fork's."""


class Mark(NamedTuple):
    family: int
    """Random for each node."""
    lease: int = 0
    """A `lease_tag`, or 0 for the node's own processes."""
    part: int = 0
    """0 for the slot's own processes; one more than its rank for a trial's."""


def new_family() -> int:
    """An even number. The head marks its manager with the next one, so that it outlives a restart of Ray."""
    return secrets.randbits(25) << 1


def lease_tag(lease: int) -> int:
    return lease % _LEASE_TAGS + 1


def mark_of(pid: int = 0) -> Mark | None:
    try:
        value = resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    except (ProcessLookupError, PermissionError):
        return None
    return (
        Mark((value ^ _MARKED_BIT) >> 36, value >> 12 & _LEASE_TAGS, value & 0xFFF)
        if value >= _MARKED_BIT
        else None
    )


def set_mark(mark: Mark, pid: int = 0) -> None:
    """What the process starts from now on inherits it."""
    value = _MARKED_BIT | mark.family << 36 | mark.lease << 12 | mark.part
    resource.prlimit(pid, _RLIMIT_LOCKS, (value, resource.RLIM_INFINITY))


def join_lease(lease: int, part: int = 0) -> Mark:
    """Marks this process, which one of our nodes started, as the lease's."""
    inherited = mark_of()
    mark = Mark(inherited.family if inherited else 0, lease_tag(lease), part)
    set_mark(mark)
    if part and (cgroup := cgroup_of(lease)):
        # If that fails, the agent's own watch still holds the trial to its limit.
        with suppress(OSError), open(f"{cgroup}/cgroup.procs", "w") as members:
            members.write(str(os.getpid()))
    return mark


def cgroup_of(lease: int) -> str:
    """The folder of the cgroup that limits the lease's trials on this node; empty if there is none."""
    parent = os.environ.get(CGROUPS_VARIABLE)
    return folder if parent and os.access(folder := f"{parent}/{lease}", os.F_OK) else ""


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def marked_processes() -> list[tuple[int, Mark]]:
    return [(pid, mark) for pid in all_pids() if (mark := mark_of(pid))]


def kill_marked(matches: Callable[[Mark], bool], spare_trackers: bool = False) -> set[Mark]:
    """One kill pass, which spares the caller. Returns the marks of the processes that were not yet gone."""
    found = set()
    for pid, mark in marked_processes():
        if matches(mark) and pid != os.getpid() and is_running(pid):
            found.add(mark)
            with suppress(ProcessLookupError, PermissionError):
                if not (spare_trackers and _is_tracker(pid)):
                    os.kill(pid, signal.SIGKILL)
    return found


def _is_tracker(pid: int) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return b".resource_tracker import main" in file.read()
    return False


def kill_until_gone(matches: Callable[[Mark], bool], timeout: float = 10) -> bool:
    began = time.monotonic()
    while kill_marked(matches, spare_trackers=time.monotonic() < began + TRACKER_SECONDS):
        if time.monotonic() > began + timeout:
            return False
        time.sleep(0.005)
    return True


def is_running(pid: int) -> bool:
    """A zombie counts as gone, unless it still has other threads, which keep its memory and devices."""
    fields = stat_fields(pid)
    return bool(fields) and (fields[0] not in b"ZX" or int(fields[17]) > 1)


def stat_fields(pid: int) -> list[bytes]:
    """Those of /proc/PID/stat from the third, its state, on. Empty if the process is gone."""
    return _read(pid, "stat").rpartition(b")")[2].split()


def anonymous_bytes(pid: int) -> int:
    """Its resident memory, less mapped files and shared memory. It is quick to read however much that is."""
    pages = _read(pid, "statm").split()
    return (int(pages[1]) - int(pages[2])) * _PAGE_BYTES if pages else 0


def memory_figures(pid: int, file: str) -> dict[str, int]:
    """In bytes, those that `status` or `smaps_rollup` gives in kB. Empty if it cannot be read."""
    rows = (line.split() for line in _read(pid, file).splitlines() if line.endswith(b" kB"))
    return {row[0][:-1].decode(): int(row[1]) * 1024 for row in rows if len(row) == 3 and row[1].isdigit()}


def _read(pid: int, file: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{file}", "rb", buffering=0) as opened:
            return opened.read(8192)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def variables_at_start() -> dict[str, str]:
    """Linux keeps the variables that a process was started with, whatever it sets later."""
    with open("/proc/self/environ", "rb") as file:
        pairs = (os.fsdecode(each).partition("=") for each in file.read().split(b"\0"))
    return _variables_at_start or {name: value for name, _, value in pairs}


def note_variables_at_start(variables: dict[str, str]) -> None:
    _variables_at_start.update(variables)


def peer_of(link: socket.socket) -> tuple[int, int]:
    """The pid and the user at the other end of a Unix socket."""
    pid, user, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, user


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def become_subreaper() -> None:
    """Orphans among our descendants become our children, for us to reap."""
    _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent_thread() -> None:
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def on_parent_death(parent: int, action: Callable[[], object]) -> None:
    """Polls, since the kernel's PR_SET_PDEATHSIG fires as soon as the thread that started us ends."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        action()

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()
