"""Which of the node's GPUs are to get no work: those that are lost, and those that strangers have filled."""

import time
from collections.abc import Container, Mapping, Sequence

from trialyard import processes
from trialyard.node.gpu_sampler import Reading
from trialyard.node.gpus import Gpu

_FILLED_SHARE = 0.5
"""Less than this, such as a desktop's, leaves the device in use."""
_SETTLING_SECONDS = 3
"""A reading may be from before the last of our own processes left the device."""


class GpuProblems:
    def __init__(self, gpus: Sequence[Gpu], family: int) -> None:
        self.by_id: dict[str, str] = {}
        self._sizes, self._family = {gpu.id: gpu.memory_bytes for gpu in gpus}, family
        self._ours_until: dict[str, float] = {}

    def update(self, readings: Mapping[str, Reading], held: Container[str]) -> None:
        """`held` has the devices on which a lease or a Ray worker of this node may have processes."""
        now = time.monotonic()
        # While NVML hangs there are no readings, and a device keeps the problem that it had.
        problems = {gpu: problem for gpu, problem in self.by_id.items() if gpu not in readings}
        for gpu, reading in readings.items():
            if gpu in held:
                self._ours_until[gpu] = now + _SETTLING_SECONDS
            if problem := reading.problem or self._filled(gpu, reading, now < self._ours_until.get(gpu, 0)):
                problems[gpu] = problem
        self.by_id = problems

    def _filled(self, gpu: str, reading: Reading, may_be_ours: bool) -> str:
        """A pid that cannot be seen from here, as in a container, may be that of one of our own processes."""
        limit = self._sizes[gpu] * _FILLED_SHARE
        if not limit or (reading.memory_bytes or 0) <= limit:
            return ""
        strangers = {pid: size for pid, size in reading.by_process.items() if self._is_stranger(pid)}
        if may_be_ours and sum(strangers.values()) <= limit:
            return ""
        largest = f" (pid {max(strangers, key=strangers.__getitem__)})" if strangers else ""
        return f"has its memory filled by a process outside trialyard{largest}"

    def _is_stranger(self, pid: int) -> bool:
        mark = processes.mark_of(pid) if pid else None
        return processes.is_running(pid) and not (mark and mark.family == self._family)
