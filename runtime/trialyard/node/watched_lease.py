"""One lease on this node: what its trials use, and whether that is above their request."""

from collections import Counter, deque
from collections.abc import Mapping

from trialyard import processes
from trialyard.model.quantities import format_bytes
from trialyard.model.samples import Sample
from trialyard.node.gpu_sampler import Reading
from trialyard.node.process_trees import ProcessTree
from trialyard.rpc import manager_pb2 as pb

LIMIT_CLAUSE = "which this cluster's enforce_memory makes a limit"
_SAMPLES_KEPT = 64
"""More than are taken between two questions of a supervisor (`worker/metering.py`)."""


class WatchedLease:
    def __init__(self, lease: pb.NodeLease, is_limited: bool, has_cgroup: bool) -> None:
        self.id, self.memory = lease.id, lease.memory_bytes
        self.is_limited, self.has_cgroup = is_limited, has_cgroup
        self.gpu_memory: Counter[str] = Counter()
        """By each of its devices, what it has asked for; 0 unless that was by memory."""
        for gpus in lease.gpus.values():
            self.gpu_memory.update(dict.fromkeys(gpus.ids, gpus.memory_bytes))
        self.trees: dict[int, ProcessTree] = {}
        """By the part of their mark: one for each replica, or one for all of a trial."""
        self.samples: dict[int, deque[Sample]] = {}
        self._slot_pids: list[int] = []
        self._cpu_seconds: dict[int, float] = {}

    def update(self, pids_by_part: Mapping[int, list[int]]) -> None:
        self._slot_pids = pids_by_part.get(0, [])
        for part in (pids_by_part.keys() | self.trees.keys()) - {0}:
            seconds = self.trees.setdefault(part, ProcessTree()).update(pids_by_part.get(part, ()))
            self._cpu_seconds[part] = self._cpu_seconds.get(part, 0) + seconds

    def measure(self, now: float) -> int:
        return sum(tree.measure(self._slot_pids, now) for tree in self.trees.values())

    def upper_bound(self) -> int:
        return sum(tree.upper_bound() for tree in self.trees.values())

    def take_samples(
        self, now: float, seconds: float, readings: Mapping[str, Reading], holders: Mapping[str, int]
    ) -> None:
        own = {gpu: readings[gpu] for gpu in self.gpu_memory if gpu in readings}
        percents = [each.percent for each in own.values() if each.percent is not None]
        percent = sum(percents) / len(percents) if percents else None
        for part, tree in self.trees.items():
            sizes = (_gpu_memory_of(tree, reading, holders[gpu] == 1) for gpu, reading in own.items())
            gpu_memory = max((size for size in sizes if size is not None), default=None)
            sample = Sample(
                now, seconds, tree.estimate, self._cpu_seconds.pop(part, 0) / seconds, percent, gpu_memory
            )
            self.samples.setdefault(part, deque(maxlen=_SAMPLES_KEPT)).append(sample)

    def passed_limit(self, now: float, readings: Mapping[str, Reading]) -> str:
        """Why its trial is to be killed; empty if it keeps to its request."""
        trees = self.trees.values()
        may_be_above = (
            sum(tree.resident if tree.has_unmeasured else tree.estimate for tree in trees) > self.memory
        )
        if self.memory and may_be_above and (used := self.measure(now)) > self.memory:
            return _over(used, self.memory, "memory")
        for gpu, asked in self.gpu_memory.items():
            by_process = readings[gpu].by_process if asked and gpu in readings else {}
            if (used := sum(by_process.get(pid, 0) for tree in trees for pid in tree.members)) > asked:
                return _over(used, asked, "gpu_memory")
        return ""


def _gpu_memory_of(tree: ProcessTree, reading: Reading, is_alone: bool) -> int | None:
    """In a container NVML's pids are not ours. A device that the lease has to itself then counts whole, less
    what is known to be another process's.
    """
    if sizes := [size for pid, size in reading.by_process.items() if pid in tree.members]:
        return sum(sizes)
    if not is_alone or reading.memory_bytes is None:
        return None
    others = sum(size for pid, size in reading.by_process.items() if processes.is_running(pid))
    return max(0, reading.memory_bytes - others)


def _over(used: int, asked: int, argument: str) -> str:
    limit = format_bytes(asked)
    use = f"just over {limit}" if format_bytes(used) == limit else format_bytes(used)
    return f"it used {use} and had asked for {limit} of {argument}, {LIMIT_CLAUSE}"
