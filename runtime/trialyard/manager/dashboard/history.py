"""What happened lately, which the core itself does not keep. It is bounded, and in memory only."""

import logging
import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from trialyard.manager.dashboard.metrics import Metrics
from trialyard.manager.dashboard.source import Source
from trialyard.model.messages import trial_id
from trialyard.model.slots import Ending
from trialyard.scheduler.ledger import Decisions
from trialyard.scheduler.state import Job, Lease

POINTS = 200
INTERRUPTIONS = 500
_LEAST_GAP_SECONDS = 0.25
"""A value that comes sooner than this after the last one replaces it."""
_INTERRUPTING = (
    Ending.PREEMPTED,
    Ending.KILLED,
    Ending.TIMED_OUT,
    Ending.RESIZED,
    Ending.NODE_LOST,
    Ending.OUT_OF_MEMORY,
    Ending.GPU_LOST,
    Ending.IDLE,
)

log = logging.getLogger(__name__)


class Series:
    """A value over time. When it is full, its older half loses every other point."""

    __slots__ = ("_times", "_values")

    def __init__(self) -> None:
        self._times, self._values = array("d"), array("d")

    def __len__(self) -> int:
        return len(self._times)

    def add(self, at: float, value: float) -> None:
        times, values = self._times, self._values
        if values and values[-1] == value:
            return
        if len(times) > 1 and at - times[-1] < _LEAST_GAP_SECONDS:
            values[-1] = value
            return
        if len(times) >= POINTS:
            del times[1 : POINTS // 2 : 2], values[1 : POINTS // 2 : 2]
        times.append(at)
        values.append(value)

    def points(self) -> list[tuple[float, float]]:
        return list(zip(self._times, self._values, strict=True))


@dataclass(slots=True)
class JobHistory:
    """One job's leases and best value over time. Times are the wall clock's."""

    held: int = 0
    leases: Series = field(default_factory=Series)
    best: Series = field(default_factory=Series)
    has_ended: bool = False


class Interruption(NamedTuple):
    time: float
    job: int
    name: str
    lease: int
    node: str
    ending: str
    trial: str
    """Empty if it is not known."""
    by: str
    """As in `Lease.preempted_by`."""


class History:
    def __init__(self, source: Source, metrics: Metrics, clock: Callable[[], float] = time.time) -> None:
        self._source, self._metrics, self.clock = source, metrics, clock
        self.jobs: dict[Job, JobHistory] = {}
        self.interruptions: deque[Interruption] = deque(maxlen=INTERRUPTIONS)
        ledger = source.core.ledger
        self._next_lease = ledger.next_lease
        self._live = {lease for lease in ledger.leases.values() if not lease.ending}
        for job in ledger.jobs.values():
            held = sum(not lease.ending for lease in job.leases.values())
            self.jobs[job] = JobHistory(held, has_ended=bool(job.outcome))
            self._note_job(job, clock())

    def note_tick(self, decisions: Decisions, seconds: float) -> None:
        self._metrics.ticks.observe(seconds)
        now, touched = self.clock(), dict(decisions.jobs)
        for lease in chain(decisions.leases, decisions.freed):
            if lease.id >= self._next_lease:
                self._granted(lease)
            if lease.ending and lease in self._live:
                self._ended(lease, lease.ending, now)
            touched[lease.job] = None
        self._next_lease = self._source.core.ledger.next_lease
        for job in touched:
            self._note_job(job, now)
        for gone in decisions.forgotten:
            if isinstance(gone, Job):
                self.jobs.pop(gone, None)

    def note_best(self, job: Job, best: float) -> None:
        self._job_history(job).best.add(self.clock(), best)

    def _job_history(self, job: Job) -> JobHistory:
        if job not in self.jobs:
            self.jobs[job] = JobHistory()
        return self.jobs[job]

    def _granted(self, lease: Lease) -> None:
        self._live.add(lease)
        self._job_history(lease.job).held += 1
        self._metrics.note_grant(lease.job, is_only_lease=self.jobs[lease.job].held == 1)

    def _ended(self, lease: Lease, ending: Ending, now: float) -> None:
        job = lease.job
        self._live.remove(lease)
        self._job_history(job).held -= 1
        self._metrics.note_ending(job, ending)
        if ending in _INTERRUPTING:
            where = lease.pieces[0].node
            log.info("lease %d of %s (%s) on %s: %s", lease.id, job.id, job.spec.name, where, ending)
            trial = "" if lease.trial is None else trial_id(lease.trial)
            by = "" if ending == Ending.NODE_LOST else lease.preempted_by
            self.interruptions.append(
                Interruption(now, job.number, job.spec.name, lease.id, where, ending, trial, by)
            )

    def _note_job(self, job: Job, now: float) -> None:
        past = self._job_history(job)
        if past.held or past.leases:
            past.leases.add(now, past.held)
        if job.outcome and not past.has_ended:
            log.info("%s (%s): %s", job.id, job.spec.name, job.outcome)
        past.has_ended = bool(job.outcome)
        self._metrics.note_waiting(job, not past.held and any(ask.unmet for ask in job.asks.values()))
