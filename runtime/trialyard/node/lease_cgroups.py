"""A memory cgroup for each lease whose request is a limit, below the cgroup that the node runs in.

A trial's processes join it by themselves (`processes.join_lease`). The slot's own processes stay outside, and
so do the pages that a trial was forked with.
"""

import errno
import os
from contextlib import suppress
from pathlib import Path

from trialyard import processes
from trialyard.node.cgroup import Cgroup, read_counters

_OWN_LEAF = "trialyard-node"


class LeaseCgroups:
    def __init__(self, family: int, cgroup: Cgroup) -> None:
        self._family, self._parent = family, cgroup.own_folder("memory")
        self.folder = self._parent / f"trialyard-{family}"
        self._is_v2 = (self._parent / "cgroup.subtree_control").exists()

    def prepare(self) -> bool:
        """Whether this agent may make cgroups that limit memory."""
        try:
            if self._is_v2:
                self._delegate_memory()
            elif not (self._parent / "memory.limit_in_bytes").exists():
                return False
            self.folder.mkdir(exist_ok=True)
            if self._is_v2:
                (self.folder / "cgroup.subtree_control").write_text("+memory")
        except OSError:
            return False
        return True

    def make(self, lease: int, limit: int) -> bool:
        """Swap counts too. Otherwise a trial above its limit would crawl on, and slow the whole node."""
        folder = self.folder / str(lease)
        try:
            folder.mkdir(exist_ok=True)
            (folder / ("memory.max" if self._is_v2 else "memory.limit_in_bytes")).write_text(str(limit))
        except OSError:
            self.remove(lease)
            return False
        with suppress(OSError):  # The kernel may not account for swap.
            swap, value = ("memory.swap.max", 0) if self._is_v2 else ("memory.memsw.limit_in_bytes", limit)
            (folder / swap).write_text(str(value))
        return True

    def lift(self, lease: int) -> None:
        names = (
            ("memory.swap.max", "memory.max")
            if self._is_v2
            else ("memory.memsw.limit_in_bytes", "memory.limit_in_bytes")
        )
        for name in names:
            with suppress(OSError):
                (self.folder / str(lease) / name).write_text("max" if self._is_v2 else "-1")

    def has_killed(self, lease: int) -> bool:
        """At the limit the kernel kills a single process, which the rest of the trial may never notice."""
        file = self.folder / str(lease) / ("memory.events" if self._is_v2 else "memory.oom_control")
        return read_counters(file).get("oom_kill", 0) > 0

    def remove(self, lease: int) -> None:
        with suppress(OSError):
            (self.folder / str(lease)).rmdir()

    def remove_all(self) -> None:
        """Once the node's processes are gone."""
        with suppress(OSError):
            for folder in (*filter(Path.is_dir, self.folder.iterdir()), self.folder):
                folder.rmdir()

    def _delegate_memory(self) -> None:
        """In version 2, a cgroup that has processes of its own cannot limit those below it. So the node's
        processes move one level down, but only if the cgroup is the node's alone, as a service's is.
        """
        control = self._parent / "cgroup.subtree_control"
        try:
            control.write_text("+memory")
        except OSError as error:
            pids = list(map(int, (self._parent / "cgroup.procs").read_text().split()))
            if error.errno != errno.EBUSY or not all(map(self._is_of_node, pids)):
                raise
            (leaf := self._parent / _OWN_LEAF).mkdir(exist_ok=True)
            for pid in pids:
                with suppress(ProcessLookupError):
                    (leaf / "cgroup.procs").write_text(str(pid))
            control.write_text("+memory")

    def _is_of_node(self, pid: int) -> bool:
        """The daemon's parent is `trialyard start --block`, and process 1 is a container's init."""
        mark = processes.mark_of(pid)
        return pid in (1, os.getpid(), os.getppid()) or bool(
            mark and mark.family in (self._family, self._family + 1)
        )
