"""Replays a timed workload, by the method of Qiao et al., "Pollux" (OSDI 2021)."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from trialyard.scheduler.growth import COOLDOWN_SECONDS, STABLE_SECONDS
from trialyard.simulator.drivers import Drivers
from trialyard.simulator.tiresias import Tiresias
from trialyard.simulator.workload import Listed, Training

ROUND_SECONDS = 60
TIRESIAS = "tiresias"


class _Allocator(Protocol):
    def allocate(self, jobs: Sequence[Training], now: float) -> Mapping[Training, Sequence[int]]:
        """The node of each GPU of each job that is to run. `jobs` are the unfinished ones, oldest first."""


@dataclass(frozen=True)
class Replay:
    completion_seconds: Sequence[float]
    """Of each job, from its submission."""
    gpu_hours: float
    restarts: int

    @property
    def mean_completion_seconds(self) -> float:
        return float(np.mean(self.completion_seconds))

    @property
    def p99_completion_seconds(self) -> float:
        return float(np.percentile(self.completion_seconds, 99))


def replay(
    workload: Sequence[Listed],
    policy: str = "default",
    *,
    chooses_batch: bool = False,
    in_rounds: bool = True,
    noise: float = 0.0,
    seed: int = 0,
) -> Replay:
    """Unless `in_rounds`, the scheduler hears of everything within a second, as a manager does."""
    allocator: _Allocator = Tiresias()
    if policy != TIRESIAS:
        settling_seconds = math.ceil(COOLDOWN_SECONDS + STABLE_SECONDS) * in_rounds
        allocator = Drivers(settling_seconds, noise, seed)
    jobs = [Training(listed, chooses_batch) for listed in workload]
    interval, now = ROUND_SECONDS if in_rounds else 1, 0
    coming, active = deque(jobs), list[Training]()
    while coming or active:
        now = max(now + interval, 0 if active else interval * math.ceil(coming[0].now / interval))
        while coming and coming[0].now <= now:
            active.append(coming.popleft())
        for job in active:
            job.run_until(now)
        active = [job for job in active if job.ended_at is None]
        allocation = allocator.allocate(active, now)
        for job in active:
            if (nodes := allocation.get(job, ())) != job.nodes:
                job.move_to(nodes)
    return Replay(
        [job.ended_at - job.listed.submitted_at for job in jobs if job.ended_at is not None],
        sum(job.gpu_seconds for job in jobs) / 3600,
        sum(job.starts - 1 for job in jobs),
    )
