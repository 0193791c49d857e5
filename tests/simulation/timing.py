"""Judges `max_trial_time`, by its own watch on what drivers have told the manager."""

import math
from dataclasses import dataclass

from simulation.invariants import require
from trialyard.model.slots import Ending, SlotActivity
from trialyard.scheduler import events
from trialyard.scheduler.ledger import Decisions, Ledger
from trialyard.scheduler.state import Lease

_LATE_SECONDS = 1.5
"""The scheduler looks at the time twice a second, and the simulation ticks four times."""


@dataclass
class _Run:
    number: int
    activity: SlotActivity
    began: float
    watched_since: float
    """A restarted manager may start the time again."""
    limit: float | None
    """The longest that has held since it began. None if a restart leaves that open."""


class Timing:
    def __init__(self) -> None:
        self.timed_out: dict[int, tuple[float, float]] = {}
        """By lease: when, and under which limit."""
        self._runs: dict[int, _Run] = {}
        self._stored_at = 0.0

    def hear(self, ledger: Ledger, event: events.Event, restored: set[int], now: float) -> None:
        """After the event. `restored` has the leases on which nobody had reported before it."""
        if isinstance(event, events.Configured | events.JobSteered):
            for number, run in self._runs.items():
                if run.limit and (lease := ledger.leases.get(number)) and not lease.ending:
                    run.limit = max(run.limit, _limit(lease))
        for report in event.slots if isinstance(event, events.JobUpdated) else ():
            lease, run = ledger.leases.get(report.lease), self._runs.get(report.lease)
            if not lease or lease.is_restored:
                continue
            if not run or run.number != lease.runs:
                limit = None if lease.id in restored else _limit(lease)
                self._runs[lease.id] = _Run(lease.runs, lease.slot, now, now, limit)
            elif run.activity != lease.slot:
                run.activity, run.limit = lease.slot, None
            elif lease.id in restored:
                run.watched_since = now

    def restarted(self) -> None:
        for run in self._runs.values():
            if run.began > self._stored_at:
                run.limit = None

    def check_stored(self, ledger: Ledger, decisions: Decisions, now: float) -> None:
        self._stored_at = now
        for lease in (*decisions.leases, *ledger.overdue):
            is_ended = lease.ending == Ending.TIMED_OUT or "max_trial_time" in lease.job.outcome_reason
            if is_ended:
                self.timed_out.setdefault(lease.id, (now, lease.time_limit))
            if (is_ended or (lease in ledger.overdue and not lease.ending)) and (run := self._run_of(lease)):
                require(
                    now - run.began >= run.limit - 1e-6, "a trial is stopped within its time limit", lease
                )
        for lease in decisions.freed:
            self._runs.pop(lease.id, None)

    def check(self, ledger: Ledger, now: float) -> None:
        for lease in ledger.leases.values():
            is_running = lease.slot == SlotActivity.RUNNING and lease.runs and not lease.ending
            if is_running and not lease.is_restored and (run := self._run_of(lease)):
                grace = lease.job.spec.options.grace_period * lease.job.spec.adaptive
                most = max(run.limit, _limit(lease)) + grace + _LATE_SECONDS
                require(now - run.watched_since <= most, "a trial outlasts its time limit", lease)

    def _run_of(self, lease: Lease) -> _Run | None:
        run = self._runs.get(lease.id)
        return run if run and run.limit and run.number == lease.runs else None


def _limit(lease: Lease) -> float:
    return lease.job.queue.config.max_trial_time or math.inf
