"""What this machine, or the container that we are in, has and uses."""

import os
import time

import psutil

from trialyard.node.cgroup import Cgroup, memory_used_in


class Machine:
    def __init__(self, cgroup: Cgroup | None = None) -> None:
        self.cgroup = cgroup or Cgroup()
        host_memory, allowed = psutil.virtual_memory().total, len(os.sched_getaffinity(0))
        self._cpu_capacity = min(allowed, self.cgroup.cpu_limit() or allowed)
        self.cpus = max(1, int(self._cpu_capacity))
        self.memory = min(host_memory, self.cgroup.memory_limit() or host_memory)
        self._cpu_is_limited = self._cpu_capacity < (os.cpu_count() or 0)
        self._memory_is_limited = self.memory < host_memory
        self._limits = {
            folder: size for folder, size in self.cgroup.memory_limits().items() if size < host_memory
        }
        self._last = time.monotonic(), self._cpu_seconds()

    def cpu_percent(self) -> float:
        """Since the last call."""
        (then, before), now = self._last, (time.monotonic(), self._cpu_seconds())
        self._last = now
        busy = (now[1] - before) / max(now[0] - then, 0.01) / self._cpu_capacity
        return round(100 * min(max(busy, 0), 1), 1)

    def memory_used(self) -> int:
        host = psutil.virtual_memory()
        return (self._memory_is_limited and self.cgroup.memory_used()) or host.total - host.available

    def memory_left(self) -> int:
        """Until the kernel, having dropped all file cache, must kill on the host or in a cgroup above us."""
        cache = "inactive_file", "active_file"
        in_cgroups = (limit - (memory_used_in(folder, cache) or 0) for folder, limit in self._limits.items())
        return max(0, min([psutil.virtual_memory().available, *in_cgroups]))

    def _cpu_seconds(self) -> float:
        host = psutil.cpu_times()
        return (self._cpu_is_limited and self.cgroup.cpu_seconds()) or host.user + host.nice + host.system
