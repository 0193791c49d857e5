"""The core's entry point: `handle` applies events, and `tick` returns the decisions that they led to."""

from collections.abc import Mapping
from dataclasses import replace

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError
from trialyard.model.job_updates import Change
from trialyard.model.queues import QueueConfig
from trialyard.model.slots import Ending
from trialyard.model.specs import JobSpec, NodeSpec, Owner
from trialyard.scheduler import events, steering
from trialyard.scheduler.explain import Explainer
from trialyard.scheduler.health import NodeHealth
from trialyard.scheduler.hosting import HostedJobs
from trialyard.scheduler.idle_gpus import IdleGpus
from trialyard.scheduler.job_table import JobTable
from trialyard.scheduler.lease_table import LeaseTable
from trialyard.scheduler.ledger import Decisions, Ledger
from trialyard.scheduler.node_table import NodeTable
from trialyard.scheduler.past_use import PastUse
from trialyard.scheduler.planner import Carryover, Pass
from trialyard.scheduler.policy import Policy, default_policy
from trialyard.scheduler.sampler import SAMPLING_THRESHOLD
from trialyard.scheduler.state import Job
from trialyard.scheduler.time_limits import TimeLimits
from trialyard.scheduler.validation import queue_for


class Core:
    """The caller supplies the time. Its clock must stand still while the caller is stalled or down, or the
    core would time out agents and drivers whose messages simply went unread.
    """

    def __init__(self, queues: Mapping[str, QueueConfig], policy: Policy | None = None) -> None:
        self.ledger = Ledger(queues, policy or default_policy())
        self.version = 0
        """Rises with each tick that changed nodes, leases or jobs."""
        self.sampling_threshold = SAMPLING_THRESHOLD
        """Above this many leases, victims are sampled. Tests lower it to run that code on a small cluster."""
        self._job_table = JobTable(self.ledger)
        self._hosted = HostedJobs(self.ledger, self._job_table)
        self._health = NodeHealth(self.ledger)
        self._leases = LeaseTable(self.ledger)
        self._nodes = NodeTable(self.ledger, self._job_table, self._hosted, self._leases, self._health)
        self._past_use, self._time_limits = PastUse(self.ledger), TimeLimits(self.ledger, self._job_table)
        self._idle_gpus = IdleGpus(self.ledger, self._job_table)
        self.by_key, self.job_with_id = self._job_table.by_key, self._job_table.with_id
        self.check_resumable = self._hosted.check_resumable
        self.sweeps_of, self.recent_jobs = self._job_table.sweeps_of, self._job_table.recent
        self.by_ray_id = self._nodes.by_ray_id
        self._now = 0.0
        self._carryover = Carryover()
        self._needs_pass = False

    @property
    def head(self) -> NodeSpec | None:
        return self.ledger.head

    def handle(self, event: events.Event, now: float) -> None:
        """Raises a `TrialyardError`, having changed nothing, if the event is refused."""
        self._now = now
        match event:
            case events.Configured():
                self._configure(event)
            case events.ClusterStopped(at_unix):
                self._start_afresh(at_unix)
            case events.NodeJoined(spec):
                self._nodes.join(spec, now)
            case events.NodeLeft(name, agent_pid):
                if (node := self.ledger.nodes.get(name)) and node.spec.agent_pid == agent_pid:
                    self._nodes.remove(node, now)
            case events.NodeAbsent(ray_id, patience):
                if node := self._nodes.living(ray_id):
                    self._nodes.note_absent(node, now + patience)
                    self._idle_gpus.note_quiet(node, (), now)
            case events.NodeDrained(name, draining):
                self._nodes.drain(name, draining)
            case events.OutsideUse(by_node, shares):
                self._nodes.set_outside_use(by_node)
                self._nodes.attribute_outside_use(shares)
            case events.Cleaned(ray_id, leases):
                if node := self.by_ray_id.get(ray_id):
                    for lease in filter(None, map(node.leases.get, leases)):
                        self._leases.cleaned(lease, node, now)
            case events.JobConnected(spec, owner):
                self._connect(spec, owner)
            case events.JobAbsent(number, driver):
                if job := self._driven_by(number, driver):
                    (self._hosted if job.hosting else self._job_table).note_absent(job, now)
            case events.JobUpdated():
                if (job := self._driven_by(event.job, event.driver)) and event.revision > job.revision:
                    self._update(job, event)
            case events.JobEnded():
                self._end(event)
            case events.JobSubmitted(spec, submission, owner):
                self._hosted.submit(spec, submission, owner, now)
            case events.JobSteered(number, change):
                for job in steering.steer(self.ledger, self._job_table, self.existing_job(number), change):
                    self._hosted.update_awaiting(job)
            case events.JobReopened(number, folder, add_samples, options):
                self._reopen(
                    self.existing_job(number), folder, Change(False, options, add_samples=add_samples)
                )
            case events.JobsUnarchived(jobs):
                self._job_table.unarchive(jobs)
            case events.JobDeleted(number):
                self._job_table.delete(self.existing_job(number))
            case events.DriverExited(number, driver):
                if (job := self.ledger.jobs.get(number)) and job.has_driver(driver):
                    self._hosted.exited(job, event, now)
            case events.NodeProblem(ray_id, problem):
                if node := self._nodes.living(ray_id):
                    self._health.report(node, problem)
            case events.NodeFindings(ray_id):
                if node := self._nodes.living(ray_id):
                    self._nodes.note_findings(node, event, now)
            case events.GpusQuiet(ray_id, gpu_ids):
                if node := self._nodes.living(ray_id):
                    self._idle_gpus.note_quiet(node, gpu_ids, now)
            case events.NodeFault(ray_id, problem):
                if node := self._nodes.living(ray_id):
                    self._health.fault(node, problem, now)
            case events.JobSuspended(number):
                # The stream of a driver that was killed while it was stopped may close a little later.
                if (job := self._job_table.active(number)) and not job.needs_driver:
                    self._job_table.set_suspended(job, True)
                    self._leases.end_unattended(job)
            case events.JobResumed(number):
                if job := self._job_table.active(number):
                    self._job_table.set_suspended(job, False)
            case events.SlotsUnattended(leases):
                self._leases.unattended = frozenset(leases)
                for job in self._job_table.suspended:
                    self._leases.end_unattended(job)

    def tick(self, now: float) -> Decisions:
        self._now = now
        self._expire()
        self._needs_pass |= self._job_table.changed or self._leases.changed or self._nodes.changed
        self._needs_pass |= bool(self.ledger.decisions.nodes)
        if self._nodes.capacity_changed:
            self.ledger.pending.rescale()
            self.ledger.fit_to_gpus(ask for job in self.ledger.jobs.values() for ask in job.asks.values())
        if self._past_use.advance(now) or self._needs_pass or now >= self._carryover.wake_at:
            fresh = self._leases.take_successors()
            self._carryover = Pass(self.ledger, self._carryover, fresh, now, self.sampling_threshold).run()
            self._hosted.start_drivers(now)
        self._nodes.forget_old()
        self._job_table.forget_old()
        decisions, self.ledger.decisions = self.ledger.decisions, Decisions()
        self.version += bool(decisions or self._needs_pass)
        self._needs_pass = self._job_table.changed = self._leases.changed = False
        self._nodes.changed = self._nodes.capacity_changed = False
        return decisions

    def explainer(self) -> Explainer:
        return Explainer(self.ledger, self._carryover.reservations)

    def existing_job(self, number: int) -> Job:
        if number not in self.ledger.jobs:
            raise InvalidRequestError(f"Job job-{number} has just been deleted, or moved into the history.")
        return self.ledger.jobs[number]

    def resume(self, now: float) -> None:
        """Starts from a ledger that was loaded from the store. Agents and drivers get time to reconnect."""
        self._now = now
        self._nodes.resume(now)
        self._job_table.resume(now)
        self._hosted.resume(now)
        self._past_use.replace({}, now)
        self._carryover.ordered = [lease for lease in self.ledger.leases.values() if lease.order]
        self.ledger.decisions = Decisions()

    def _configure(self, event: events.Configured) -> None:
        ledger = self.ledger
        for queue in (q for q in ledger.queues.values() if q.name not in event.queues and not q.retired):
            if jobs := [job.id for job in ledger.jobs.values() if job.queue is queue and not job.outcome]:
                named = ", ".join(jobs[:10]) + ", ..." * (len(jobs) > 10)
                raise InvalidRequestError(
                    f"Queue {queue.name!r} still has active jobs ({named}), so it cannot be removed, and "
                    "nothing was changed. Keep it with `users: []` until they have ended, or move them with "
                    "`trialyard update JOB -cfg queue=OTHER`."
                )
        ledger.set_queues(event.queues)
        ledger.max_drivers, ledger.half_life = event.max_drivers, event.half_life
        self._past_use.replace(event.past_use, self._now)
        self._time_limits.note_reload()
        self._needs_pass = True

    def _start_afresh(self, stopped_unix: float) -> None:
        """Only the submitted jobs that have yet to end go on."""
        ledger, now = self.ledger, self._now
        active = [job for job in ledger.jobs.values() if not job.outcome]
        for job in list(ledger.with_driver):
            assert job.hosting
            exited = events.DriverExited(job.number, job.hosting.drivers, "ended with the head.", True)
            self._hosted.exited(job, exited, now)
        for job in ledger.jobs.values():
            if not (job.outcome or job.hosting):
                self._job_table.end(job, "failed", "the cluster was stopped", now)
        for job in (job for job in active if job.outcome):
            job.ended_unix = stopped_unix
        for node in list(ledger.nodes.values()):
            self._nodes.remove(node, now)
        self._job_table.archive_ended()

    # Jobs

    def _driven_by(self, number: int, driver: int) -> Job | None:
        """The job, if it is active and what this driver says of it still counts."""
        job = self._job_table.active(number)
        return (
            job if job and job.has_driver(driver) and not (job.hosting and job.hosting.is_dismissed) else None
        )

    def _connect(self, spec: JobSpec, owner: Owner) -> None:
        if spec.driver or ((known := self.by_key.get(spec.key)) and known.hosting):
            return self._hosted.connect(self.by_key.get(spec.key), spec.driver)
        job, node = self._job_table.connect(spec, owner, self._now), self.by_ray_id.get(spec.driver_node)
        job.on_head |= bool(node and self.head and node.spec.ip == self.head.ip)
        job.driver_node_name = node.spec.name if node else job.driver_node_name

    def _end(self, event: events.JobEnded) -> None:
        is_by_driver = event.driver is not None
        job = (
            self._driven_by(event.job, event.driver or 0)
            if is_by_driver
            else self._job_table.active(event.job)
        )
        if not job:
            return
        job.applied, job.progress = max(job.applied, event.applied), event.progress or job.progress
        if not (job.hosting and is_by_driver) or self._hosted.is_job_over(job, event.outcome):
            self._job_table.end(job, event.outcome, event.reason, self._now, event.exit_status)
        elif event.outcome == "finished":
            job.hosting.is_due = True
        self._hosted.dismiss(job, self._now)

    def _reopen(self, job: Job, folder: str, change: Change) -> None:
        # Its queue may have gone from the cluster's file since it ran.
        queue_for(self.ledger, replace(job.spec.options, **change.options))
        steering.check_change(self.ledger, job, change)
        self._hosted.reopen(job, folder, self._now)
        # A trial that had failed when someone tried to stop it must be free to run again.
        if job.applied >= job.controls.revision:
            job.controls = replace(job.controls, stopped=())
        steering.apply_change(self.ledger, self._job_table, job, change)

    def _update(self, job: Job, event: events.JobUpdated) -> None:
        limits.check_count(len(event.demands), limits.SHAPES_PER_JOB, "request shapes in one job")
        job.revision, job.running, job.pending = event.revision, event.running, event.pending
        job.progress = event.progress or job.progress
        if event.applied != job.applied:
            job.applied, self.ledger.decisions.jobs[job] = event.applied, None
        for lease in filter(None, map(job.leases.get, event.returned)):
            self._leases.returned(lease)
        for report in event.slots:
            if (held := job.leases.get(report.lease)) and not held.ending:
                self._leases.note_slot(held, report, self._now)
        self._job_table.set_demand(job, event.demands, self._now)
        if job.suspended:
            self._leases.end_unattended(job)

    # Time

    def _expire(self) -> None:
        now = self._now
        self._nodes.expire(now)
        self._job_table.expire(now)
        self._hosted.expire(now)
        self._health.expire(now)
        was_overdue = self.ledger.overdue
        self._needs_pass |= self._time_limits.expire(now)
        self._needs_pass |= self._idle_gpus.update(now)
        for lease in self._carryover.ordered:
            if lease.is_warned and lease.ending:
                self._idle_gpus.note_taken(lease.job, now)
            if lease.deadline is None or lease.deadline > now:
                continue
            if lease in self.ledger.overdue:
                self.ledger.end(lease, Ending.TIMED_OUT)
            elif lease.is_warned:
                self._idle_gpus.end(lease, now)
            # Otherwise its trial has just ended or been given more time, and the pass withdraws the order.
            elif lease not in was_overdue:
                self.ledger.end(lease, Ending.KILLED)
            self._needs_pass = True
