"""Submitted jobs, whose drivers the head runs: when a driver is started, dismissed, or given up.

A submitted job that waits is only a record. If its request is known, the record itself asks for one lease,
and so keeps the job's place in line; its driver is started once that lease is granted. If the request is not
known, as for a script, the job waits for room under `max_drivers`.

This module only sets `Hosting.driver`. The manager starts and kills the processes to match.
"""

import math
from dataclasses import replace

from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.model.slots import Ending
from trialyard.model.specs import JobSpec, Owner, Submission
from trialyard.scheduler import events
from trialyard.scheduler.job_table import JobTable
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.state import DriverState, Hosting, Job

CRASHES = 5
"""A job fails when its driver has crashed so many times with no trial ended in between."""
IDLE_SECONDS = 20
"""A driver that has held no lease for this long, while its job waits or is paused, is dismissed."""
REBOOT_SECONDS = 3600
"""How long a job that has outlived a head waits for nodes, which may come up long after the new head."""
_START_SECONDS = 900
"""Before it connects, a driver may have to install its job's packages."""
_ABSENT_SECONDS = _LEAVE_SECONDS = 60
_CHECK_SECONDS = 0.5


class StaleDriverError(TrialyardError):
    """The job has another driver by now, or has been deleted."""


class HostedJobs:
    def __init__(self, ledger: Ledger, table: JobTable) -> None:
        self._ledger, self._table = ledger, table
        self._check_at = 0.0

    def resume(self, now: float) -> None:
        for job in self._ledger.jobs.values():
            if job.hosting and job.hosting.driver != DriverState.NONE:
                self._ledger.with_driver[job] = None
                job.hosting.deadline = now + _patience(job.hosting.driver)
            self.update_awaiting(job)

    def submit(self, spec: JobSpec, submission: Submission, owner: Owner, now: float) -> None:
        if spec.key not in self._table.by_key:
            job = self._table.add(spec, owner, now)
            job.hosting, job.pending = Hosting(submission), spec.trials
            self._wait(job, now)

    def check_resumable(self, job: Job) -> None:
        if not job.outcome:
            raise InvalidRequestError(f"{job.title} has not ended. Wait for it, or cancel it first.")
        if job.is_script or not job.is_kept:
            raise InvalidRequestError(f"{job.title} is not a sweep that the head keeps.")

    def reopen(self, job: Job, folder: str, now: float) -> None:
        """Takes up a sweep that has ended. One that a submitted script began gets `folder` as its own."""
        self.check_resumable(job)
        self._table.reopen(job)
        job.hosting = hosting = job.hosting or Hosting(Submission(folder))
        # Only its driver can tell whether any work is left, so it does not wait for a lease to find out.
        hosting.crashes, hosting.is_due = 0, True
        if hosting.driver == DriverState.NONE:
            self._wait(job, now)

    def connect(self, job: Job | None, driver: int) -> None:
        if not (job and job.hosting and job.has_driver(driver)):
            raise StaleDriverError("The head no longer runs this job with this driver.")
        hosting = job.hosting
        if hosting.driver in (DriverState.STARTING, DriverState.CONNECTED):
            hosting.driver, hosting.deadline, hosting.has_run = DriverState.CONNECTED, math.inf, True
            self._table.set_suspended(job, False)
        self._ledger.decisions.jobs[job] = None

    def note_absent(self, job: Job, now: float) -> None:
        assert job.hosting
        job.hosting.deadline = min(job.hosting.deadline, now + _ABSENT_SECONDS)

    def is_job_over(self, job: Job, outcome: str) -> bool:
        """Whether the job ends with its driver. It does not if the driver was only interrupted, as when the
        head shuts down, or if it finished just before it would have heard of more samples.
        """
        if job.is_script:
            return True
        return outcome == "failed" or (outcome == "finished" and job.applied >= job.controls.revision)

    def dismiss(self, job: Job, now: float, kill: bool = False) -> None:
        """Has the job's driver exit, if it has one. That is no crash."""
        hosting = job.hosting
        if not hosting or hosting.driver in (DriverState.NONE, DriverState.KILLED):
            return self.update_awaiting(job)
        if kill or hosting.driver == DriverState.STARTING:
            hosting.driver = DriverState.KILLED
        elif hosting.driver == DriverState.CONNECTED:
            hosting.driver, hosting.deadline = DriverState.LEAVING, now + _LEAVE_SECONDS
        self._take_leases(job)

    def exited(self, job: Job, event: events.DriverExited, now: float) -> None:
        assert job.hosting
        hosting, left = job.hosting, job.running + job.pending
        is_crash = not (event.with_head or hosting.is_dismissed) or hosting.is_overdue
        cause = "did not answer, and was killed." if hosting.is_overdue else event.cause
        hosting.crashes = (0 if left < hosting.trials_left else hosting.crashes) + is_crash
        hosting.driver, hosting.is_overdue = DriverState.NONE, False
        del self._ledger.with_driver[job]
        self._take_leases(job)
        if job.outcome:
            return
        if job.is_script and hosting.has_run:
            rule = "A script is never run twice, but its sweeps can be resumed."
            self._table.end(job, "failed", f"Its process {cause.removesuffix('.')}. {rule}", now)
        elif hosting.crashes >= CRASHES:
            self._table.end(
                job, "failed", f"Its driver crashed {CRASHES} times in a row. The last {cause}", now
            )
        else:
            self._wait(job, now)

    def note_new_head(self) -> None:
        """A request that the nodes of the moment cannot hold is refused. For a job whose requests are not
        known yet, that must not happen only because the head has come back before the other nodes.
        """
        for job in self._ledger.jobs.values():
            if job.hosting and not (job.outcome or job.has_known_request):
                wait = max(job.spec.options.node_wait_timeout, REBOOT_SECONDS)
                job.spec = replace(job.spec, options=replace(job.spec.options, node_wait_timeout=wait))
                self._ledger.decisions.jobs[job] = None

    def update_awaiting(self, job: Job) -> None:
        """Call it after a change that may decide whether the job belongs in `Ledger.awaiting_driver`."""
        is_due = bool(job.hosting and job.hosting.is_due)
        if (
            job.needs_driver
            and not job.outcome
            and (is_due or not (job.has_known_request or job.controls.paused))
        ):
            self._ledger.awaiting_driver[job] = None
        else:
            self._ledger.awaiting_driver.pop(job, None)

    def expire(self, now: float) -> None:
        if now < self._check_at:
            return
        self._check_at = now + _CHECK_SECONDS
        for job in self._ledger.with_driver:
            assert job.hosting
            hosting = job.hosting
            if hosting.driver != DriverState.KILLED and now > hosting.deadline:
                hosting.is_overdue = not hosting.is_dismissed
                self.dismiss(job, now, kill=True)
            elif not _is_idle(job):
                hosting.busy_at = now
            elif now > hosting.busy_at + IDLE_SECONDS:
                self.dismiss(job, now)

    def start_drivers(self, now: float) -> None:
        """Call it after each pass."""
        ledger = self._ledger
        for lease in list(ledger.decisions.leases):
            if not lease.ending and lease.job.needs_driver:
                self._start(lease.job, now)
        if not ledger.awaiting_driver:
            return
        full = set[tuple[bool, str]]()
        for job in ledger.in_line_for_drivers():
            # A new driver numbers its shapes anew, so the leases of the one before must be gone.
            if (job.has_known_request, job.user) in full or (job.leases and not job.has_known_request):
                continue
            if ledger.has_room_for_driver(job):
                self._start(job, now)
            else:
                full.add((job.has_known_request, job.user))

    def _start(self, job: Job, now: float) -> None:
        assert job.hosting
        hosting = job.hosting
        hosting.driver, hosting.drivers, hosting.is_due = DriverState.STARTING, hosting.drivers + 1, False
        hosting.busy_at = now
        hosting.deadline, hosting.trials_left = now + _START_SECONDS, job.pending
        if not job.has_known_request:
            job.asks, job.feasible = {}, set()
        self._ledger.with_driver[job] = None
        self.update_awaiting(job)
        self._table.demand_changed(job)

    def _take_leases(self, job: Job) -> None:
        for lease in job.leases.values():
            self._ledger.end(lease, Ending.JOB_ENDED)
        job.running, job.pending = 0, job.pending + job.running
        self._table.set_suspended(job, False)
        self._table.demand_changed(job)

    def _wait(self, job: Job, now: float) -> None:
        """Makes the job a record that waits. A sweep with one request always calls that shape 0."""
        assert job.hosting
        request, job.revision = job.hosting.submission.request, 0
        self._table.set_demand(job, [events.Demand(0, request, 1)] if request else [], now)
        self._table.demand_changed(job)
        self.update_awaiting(job)


def _patience(state: DriverState) -> float:
    return _START_SECONDS if state == DriverState.STARTING else _ABSENT_SECONDS


def _is_idle(job: Job) -> bool:
    """A sweep whose requests depend on its trials keeps its driver in line, since no record
    could ask for it.
    """
    assert job.hosting
    if job.hosting.driver != DriverState.CONNECTED or job.leases or job.is_script:
        return False
    waits = job.has_known_request and any(ask.unmet for ask in job.asks.values())
    return (waits or job.controls.paused) and job.applied >= job.controls.revision
