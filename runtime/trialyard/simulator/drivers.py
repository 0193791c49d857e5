"""Runs a workload's jobs on the production scheduler, by standing in for their drivers and the nodes' agents.

The scheduler is told what it would be told on a cluster: each job's range of GPUs, and what the driver's own
meter makes of its reports. It learns nothing of a job's application, listed GPUs or length.
"""

import random
from collections.abc import Sequence

from trialyard.executor.speed_meter import SpeedMeter
from trialyard.model.job_updates import Speed
from trialyard.model.quantities import GPU, STEP, make_bundle
from trialyard.model.request import Request
from trialyard.model.slots import Order, SlotActivity
from trialyard.model.specs import JobSpec, NodeSpec
from trialyard.scheduler import events
from trialyard.scheduler.core import Core
from trialyard.scheduler.policy import default_policy
from trialyard.scheduler.state import Lease
from trialyard.simulator.fill import core_with
from trialyard.simulator.workload import GPUS_PER_NODE, NODES, Training

_REPORT_SECONDS = 10
_MOST_TICKS = 1000
_ONE_GPU = make_bundle({GPU: STEP})


class Drivers:
    def __init__(self, settling_seconds: int, noise: float, seed: int) -> None:
        """The scheduler waits some seconds before it resizes a trial. With `settling_seconds`, its own clock
        runs on for that long in each allocation, while the jobs stand still.
        """
        nodes = [NodeSpec(str(n), str(n), {GPU: GPUS_PER_NODE * STEP}) for n in range(NODES)]
        self._core, self._settling_seconds = core_with(nodes, default_policy()), settling_seconds
        self._noise, self._chance = noise, random.Random(seed)
        self._drivers: dict[Training, _Driver] = {}

    def allocate(self, jobs: Sequence[Training], now: float) -> dict[Training, Sequence[int]]:
        for job in [job for job in self._drivers if job.ended_at is not None]:
            self._core.handle(events.JobEnded(self._drivers.pop(job).number, "finished"), now)
        for job in jobs:
            if job not in self._drivers:
                self._drivers[job] = _Driver(self._core, job, self._noise, self._chance, now)
            self._drivers[job].measure(now)
        for second in range(self._settling_seconds + 1):
            self._settle(now + second)
        return {job: driver.nodes for job, driver in self._drivers.items()}

    def _settle(self, now: float) -> None:
        """Everyone obeys at once, since the stall of a job that is resized stands for all that takes time."""
        core = self._core
        for _ in range(_MOST_TICKS):
            for lease in list(core.ledger.ending):
                for node in lease.nodes:
                    core.handle(events.Cleaned(node, (lease.id,)), now)
            if not core.tick(now).leases:
                return
            for driver in self._drivers.values():
                driver.obey(now)
        raise AssertionError(f"The scheduler does not come to rest at {now} s.")


class _Driver:
    def __init__(self, core: Core, job: Training, noise: float, chance: random.Random, now: float) -> None:
        self._core, self._job, self._noise, self._chance = core, job, noise, chance
        # Samples mean little once a job changes its batch, so it then reports progress, as AdaptDL's jobs do.
        self._metric = "progress" if job.chooses_batch else "samples"
        spec = JobSpec(job.listed.name, job.listed.name, adaptive=True, progress_metric=self._metric)
        core.handle(events.JobConnected(spec), now)
        self._record = core.by_key[spec.key]
        self.number, self._revision = self._record.number, 0
        self._demand = events.Demand(0, Request((_ONE_GPU,), gang=1, spare=job.most_gpus - 1), 1)
        self._lease: Lease | None = None
        self._meter, self._starts = SpeedMeter(self._metric), 0
        self._errors: dict[int, float] = {}
        """By size, the factor by which its rate was last misread."""
        self._read_at = self._value = self._reported_at = 0.0
        self._update(now)

    @property
    def nodes(self) -> Sequence[int]:
        return tuple(int(piece.node) for piece in self._lease.pieces) if self._lease else ()

    def obey(self, now: float) -> None:
        lease = next((each for each in self._record.leases.values() if not each.ending), None)
        if lease and lease.order == Order.EVICT:
            self._lease = None
            self._update(now, returned=(lease.id,))
        elif lease is not self._lease:
            self._lease = lease
            self._update(now)

    def measure(self, now: float) -> None:
        """Makes up the reports since the last call, between which progress is taken to have been even."""
        job, meter, before = self._job, self._meter, self._meter.speed
        value = job.progress if job.chooses_batch else job.samples
        if job.starts != self._starts:
            meter.begin(len(job.nodes), self._read_at)
            self._starts, self._reported_at = job.starts, job.stalled_until
        began = max(self._read_at, job.stalled_until)
        while job.nodes and (time := self._reported_at + _REPORT_SECONDS) <= now:
            meter.note(self._value + (value - self._value) * (time - began) / (now - began), time, time)
            self._reported_at = time
        self._read_at, self._value = now, value
        if meter.speed != before:
            self._errors[len(job.nodes)] = self._chance.lognormvariate(0, self._noise)
            self._update(now)

    def _speed(self) -> Speed:
        speed = self._meter.speed
        return speed._replace(rates=tuple((size, rate * self._errors[size]) for size, rate in speed.rates))

    def _update(self, now: float, returned: tuple[int, ...] = ()) -> None:
        self._revision += 1
        lease = self._lease
        slots = (events.SlotReport(lease.id, SlotActivity.RUNNING, 1, 0, self._speed()),) if lease else ()
        self._core.handle(
            events.JobUpdated(self.number, self._revision, (self._demand,), slots, returned), now
        )
