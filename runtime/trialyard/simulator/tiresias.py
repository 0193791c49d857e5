"""Tiresias (Gu et al., NSDI 2019) as the Pollux paper runs it: the baseline, and the replay's calibration."""

from collections import Counter
from collections.abc import Sequence

from trialyard.simulator.workload import GPUS, GPUS_PER_NODE, NODES, Training

_DEMOTED_AFTER_GPU_SECONDS = 16 * 3600


class Tiresias:
    """Jobs get their listed GPUs or none, in order of arrival. Those that have had much go last."""

    def __init__(self) -> None:
        self._demoted: dict[Training, None] = {}

    def allocate(self, jobs: Sequence[Training], now: float) -> dict[Training, Sequence[int]]:
        demoted = (*self._demoted, *(job for job in jobs if job.gpu_seconds >= _DEMOTED_AFTER_GPU_SECONDS))
        self._demoted = dict.fromkeys(job for job in demoted if job.ended_at is None)
        admitted, left = [], GPUS
        for job in (*(job for job in jobs if job not in self._demoted), *self._demoted):
            if job.listed.gpus <= left:
                admitted.append(job)
                left -= job.listed.gpus
        allocation = {job: job.nodes for job in admitted if job.nodes}
        used = Counter(node for nodes in allocation.values() for node in nodes)
        for job in (job for job in admitted if not job.nodes):
            nodes: list[int] = []
            while missing := job.listed.gpus - len(nodes):
                freest = min(range(NODES), key=used.__getitem__)
                nodes += (taken := [freest] * min(missing, GPUS_PER_NODE - used[freest]))
                used.update(taken)
            allocation[job] = nodes
        return allocation
