"""The memory and the CPU time of a trial's processes on this node.

A page that several processes share counts once, and not at all if they share it with the slot's fork server.
Mapped files do not count, since the kernel drops them when memory runs short. Nor does Ray's object store,
which has memory of its own. That exact figure comes from the kernel's proportional set size (PSS), which
takes about 10 ms for each GB. So between two exact figures, memory is estimated from the resident size, which
is quick to read.
"""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trialyard import processes

_TICKS = os.sysconf("SC_CLK_TCK")
_OBJECT_STORE_PSS = re.compile(rb"/dev/shm/plasma\w+ \(deleted\)\n(?:.*\n)*?Pss: +(\d+) kB")
_LITTLE_SHARED_BYTES = 2**22
"""Up to here it is not worth a second, slower reading to tell how much of it is the object store."""


class Process(NamedTuple):
    parent: int
    resident: int
    """Its anonymous memory, with every page that it shares."""
    cpu_seconds: float
    """With that of the children that it has waited for."""


def read_processes(pids: Collection[int]) -> dict[int, Process]:
    """Without those that are gone."""
    return {
        pid: Process(int(fields[1]), processes.anonymous_bytes(pid), sum(map(int, fields[11:15])) / _TICKS)
        for pid in pids
        if (fields := processes.stat_fields(pid))
    }


class ProcessTree:
    def __init__(self) -> None:
        self.members: dict[int, Process] = {}
        self.measured_at = 0.0
        self.is_lasting = False
        """Some of its processes were there at the update before, too."""
        self._overstated: dict[int, int] = {}
        """By how much each resident size exceeded the exact figure, when that was last measured."""

    def update(self, pids: Collection[int]) -> float:
        """Returns the CPU seconds since the last update."""
        before, self.members = self.members, read_processes(pids)
        self.is_lasting = not before.keys().isdisjoint(self.members)
        # The time of a process that has ended has passed to its parent, if that is in the tree.
        counted = sum(each.cpu_seconds for each in before.values()) if self.is_lasting else 0
        return max(0.0, sum(each.cpu_seconds for each in self.members.values()) - counted)

    @property
    def resident(self) -> int:
        return sum(each.resident for each in self.members.values())

    def upper_bound(self) -> int:
        """The resident size with shared memory, which is a little slower to read."""
        figures = (processes.memory_figures(pid, "status") for pid in self.members)
        return sum(each.get("RssAnon", 0) + each.get("RssShmem", 0) for each in figures)

    @property
    def has_unmeasured(self) -> bool:
        return not self.members.keys() <= self._overstated.keys()

    @property
    def estimate(self) -> int:
        """A process counts once it has been measured, since a new fork may share all of its memory."""
        known = self._overstated
        return max(0, sum(each.resident - known[pid] for pid, each in self.members.items() if pid in known))

    def measure(self, fork_servers: Collection[int], now: float) -> int:
        """The exact figure. `fork_servers` may hold other pids too."""
        total, self._overstated, self.measured_at, uncounted = 0, {}, now, set(fork_servers)
        for pid, process in list(self.members.items()):
            resident, exact = _sizes(pid)
            if process.parent in uncounted:
                # What the server's own share falls short of its size is its children's share of its pages,
                # and a few MB that it shares with its zygote.
                uncounted.remove(process.parent)
                servers_resident, servers_exact = _sizes(process.parent)
                exact -= max(0, servers_resident - servers_exact)
            self.members[pid], self._overstated[pid] = process._replace(resident=resident), resident - exact
            total += exact
        return max(0, total)


def _sizes(pid: int) -> tuple[int, int]:
    """Resident and proportional. Of another user's process, or on an old kernel, both are the resident."""
    figures = processes.memory_figures(pid, "smaps_rollup")
    if "Pss_Anon" not in figures:
        return (resident := processes.anonymous_bytes(pid)), resident
    if (shared := figures["Pss_Shmem"]) > _LITTLE_SHARED_BYTES:
        shared = max(0, shared - _object_store_bytes(pid))
    return figures["Anonymous"], figures["Pss_Anon"] + shared


def _object_store_bytes(pid: int) -> int:
    with suppress(OSError):
        return sum(map(int, _OBJECT_STORE_PSS.findall(Path(f"/proc/{pid}/smaps").read_bytes()))) * 1024
    return 0
