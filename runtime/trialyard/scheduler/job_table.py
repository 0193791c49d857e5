"""The jobs: which there are, what they ask for, and which of that is refused."""

from collections.abc import Sequence
from itertools import islice

from trialyard.model import limits
from trialyard.model.errors import BAD_INPUT_STATUS, InvalidRequestError, TrialyardError
from trialyard.model.job_updates import Controls
from trialyard.model.labels import Selector
from trialyard.model.quantities import GPU_MEMORY, Bundle
from trialyard.model.slots import Ending
from trialyard.model.specs import JobSpec, Owner, job_number
from trialyard.scheduler.events import Demand
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.state import Ask, Job
from trialyard.scheduler.validation import check_permanent_limits, missing_nodes, queue_for

DRIVER_RECONNECT_SECONDS = 10.0
"""Seconds that a job outlives its driver's connection."""
HISTORY = 200
"""Ended jobs, and dead nodes, that are still shown."""
REJOIN_SECONDS = 60
"""A resumed sweep waits at least this long for its nodes, which may be starting again as its driver is."""


class JobTable:
    def __init__(self, ledger: Ledger) -> None:
        self.by_key: dict[str, Job] = {}
        self.changed = False
        """Some job's demand has changed since the last pass."""
        self.suspended: dict[Job, None] = {}
        self._ledger = ledger
        self._absent: dict[Job, float] = {}
        self._awaiting_nodes: dict[Ask, float] = {}
        self._ended: dict[Job, None] = {}
        self._archivable: dict[Job, None] = {}
        """The ended jobs that are next for the history. A script stands for its sweeps, which go with it."""

    def active(self, number: int) -> Job | None:
        job = self._ledger.jobs.get(number)
        return job if job and not job.outcome else None

    def with_id(self, job_id: str) -> Job | None:
        return self._ledger.jobs.get(job_number(job_id))

    def sweeps_of(self, script: Job) -> list[Job]:
        jobs = self._ledger.jobs.values() if script.is_script else ()
        return [job for job in jobs if job.spec.script == script.id]

    def recent(self) -> list[Job]:
        """The active jobs, and those that ended last."""
        latest = set(islice((job for job in reversed(self._ended) if not job.is_past), HISTORY))
        return [job for job in self._ledger.jobs.values() if not job.outcome or job in latest]

    def resume(self, now: float) -> None:
        for job in self._ledger.jobs.values():
            self.by_key[job.spec.key] = job
            if job.outcome:
                continue
            if not job.hosting:
                self.note_absent(job, now)
            self._ledger.fit_to_gpus(job.asks.values())
            for ask in job.asks.values():
                if ask.unmet and not ask.held and _seconds_for_nodes(job):
                    self._await_nodes(ask, now)
            self._update_in_queue(job)
        for job in sorted(self._ledger.jobs.values(), key=lambda each: each.ended_unix):
            if job.outcome:
                self._note_ended(job)

    def add(self, spec: JobSpec, owner: Owner, now: float) -> Job:
        ledger = self._ledger
        queue = queue_for(ledger, spec.options)
        limits.check_count(len(ledger.jobs) - len(self._ended) + 1, limits.ACTIVE_JOBS, "active jobs")
        job = Job(ledger.next_job, spec, queue, now, owner, ledger.unix_time)
        self.by_key[spec.key] = ledger.jobs[job.number] = job
        ledger.next_job += 1
        return job

    def connect(self, spec: JobSpec, owner: Owner, now: float) -> Job:
        """For an attached driver."""
        job = self.by_key.get(spec.key) or self._add_attached(spec, owner, now)
        if job.abandoned and job.queue.retired:
            job.abandoned = False
            job.outcome_reason += f", and its queue, {job.queue.name}, has since been removed"
        elif job.abandoned:
            self.reopen(job)
        self._absent.pop(job, None)
        self.set_suspended(job, False)
        self._ledger.decisions.jobs[job] = None
        return job

    def _add_attached(self, spec: JobSpec, owner: Owner, now: float) -> Job:
        script = self.with_id(spec.script) if spec.script else None
        if spec.script and not (script and script.is_script and not script.outcome):
            raise InvalidRequestError(f"This sweep belongs to the script {spec.script}, which has ended.")
        job = self.add(spec, script.owner if script else owner, now)
        if script and script.controls.paused:
            job.controls = Controls(revision=1, paused=True)
            self._update_in_queue(job)
        return job

    def reopen(self, job: Job) -> None:
        job.outcome, job.outcome_reason, job.abandoned = "", "", False
        job.ended_unix, job.is_past = 0.0, False
        del self._ended[job]
        self._archivable.pop(job, None)

    def delete(self, job: Job) -> None:
        """A script's sweeps go with it, since their experiments are in its folder."""
        if job.spec.script:
            raise InvalidRequestError(
                f"{job.title} belongs to the script {job.spec.script}. Delete that job."
            )
        together = [job, *self.sweeps_of(job)]
        for each in together:
            if not each.outcome:
                raise InvalidRequestError(
                    f"{each.title} has not ended. Run `trialyard cancel {each.id}` first."
                )
            if each.leases or not each.is_over:
                raise InvalidRequestError(
                    f"The processes of {each.title} are still ending. Try again in a moment."
                )
        for each in together:
            self._forget(each)

    def set_suspended(self, job: Job, suspended: bool) -> None:
        """What the job wants is left as it is, so that its driver need not repeat that when it is back."""
        if suspended == job.suspended:
            return
        job.suspended = suspended
        if suspended:
            self.suspended[job] = None
        else:
            del self.suspended[job]
        self.demand_changed(job)

    def note_absent(self, job: Job, now: float) -> None:
        self._absent.setdefault(job, now + DRIVER_RECONNECT_SECONDS)

    def note_new_node(self) -> None:
        for ask in [ask for ask in self._awaiting_nodes if not self._missing(ask)]:
            del self._awaiting_nodes[ask]
            self._ledger.decisions.jobs[ask.job] = None

    def set_demand(self, job: Job, demands: Sequence[Demand], now: float) -> None:
        wanted = {demand.shape: demand.wanted for demand in demands if demand.wanted}
        if wanted != {shape: ask.wanted for shape, ask in job.asks.items() if ask.wanted}:
            for demand in demands:
                if demand.shape not in job.asks and demand.shape in wanted:
                    new = job.asks[demand.shape] = Ask(job, demand.shape, demand.request)
                    self._ledger.fit_to_gpus([new])
                    self._check_feasible(new, now)
            for shape, ask in job.asks.items():
                self._want(ask, wanted.get(shape, 0))
            self.demand_changed(job)
        # Also if nothing has changed: the driver may have exited before it heard of a refusal.
        for ask in job.asks.values():
            self._end_if_refused(ask, now)

    def end(self, job: Job, outcome: str, reason: str, now: float, exit_status: int | None = None) -> None:
        job.outcome, job.outcome_reason, job.running, job.pending = outcome, reason, 0, 0
        job.exit_status = int(outcome != "finished") if exit_status is None else exit_status
        job.ended_unix = self._ledger.unix_time
        self._absent.pop(job, None)
        self._ledger.awaiting_driver.pop(job, None)
        self._note_ended(job)
        for sweep in self.sweeps_of(job):
            if not (sweep.outcome or sweep.hosting):
                ending = "cancelled" if outcome == "cancelled" else "failed"
                self.end(sweep, ending, f"Its script, {job.id}, has ended: {outcome}.", now)
            sweep.abandoned = False
        for lease in job.leases.values():
            self._ledger.end(lease, Ending.JOB_ENDED)
        for ask in job.asks.values():
            self._want(ask, 0)
        self.set_suspended(job, False)
        self.demand_changed(job)

    def expire(self, now: float) -> None:
        for job in [job for job, at in self._absent.items() if at <= now]:
            self.end(job, "failed", "its driver went away", now)
            job.abandoned = True
        for ask in [ask for ask, at in self._awaiting_nodes.items() if at <= now]:
            del self._awaiting_nodes[ask]
            ask.refusal = self._missing(ask)
            self.demand_changed(ask.job)
            self._end_if_refused(ask, now)

    def forget_old(self, most: int | None = None) -> None:
        """Moves the jobs that ended first into the history. A script goes together with its sweeps."""
        while len(self._archivable) > (HISTORY if most is None else most):
            together = [job := next(iter(self._archivable)), *self.sweeps_of(job)]
            if not all(each.outcome for each in together):
                del self._archivable[job]  # Until that sweep, which has been resumed, ends again.
                continue
            if any(each.leases or not each.is_over for each in together):
                return
            for each in together:
                self._forget(each)
            self._ledger.decisions.archived += together

    def archive_ended(self) -> None:
        """For a cluster that starts afresh, and holds no lease."""
        self.forget_old(most=0)
        for job in self._ended:
            job.is_past, self._ledger.decisions.jobs[job] = True, None

    def unarchive(self, jobs: Sequence[Job]) -> None:
        ledger = self._ledger
        for job in (job for job in jobs if job.number not in ledger.jobs):
            job.queue, job.is_past = ledger.queues.setdefault(job.queue.name, job.queue), True
            ledger.jobs[job.number] = job
            # A driver that came back after its job had gone into the history has a new job with the same key.
            self.by_key.setdefault(job.spec.key, job)
            self._note_ended(job)
            ledger.decisions.jobs[job] = None
            ledger.decisions.unarchived.append(job)
        ledger.jobs = dict(sorted(ledger.jobs.items()))

    def _note_ended(self, job: Job) -> None:
        self._ended[job] = None
        if (first := self.with_id(job.spec.script) or job).outcome:
            self._archivable[first] = None

    def _forget(self, job: Job) -> None:
        ledger = self._ledger
        del self._ended[job], ledger.jobs[job.number]
        if self.by_key.get(job.spec.key) is job:
            del self.by_key[job.spec.key]
        self._archivable.pop(job, None)
        ledger.decisions.jobs.pop(job, None)
        ledger.decisions.forgotten.append(job)

    def _end_if_refused(self, ask: Ask, now: float) -> None:
        """A driver would end its job for this, but a submitted job that waits has none."""
        if ask.refusal and ask.wanted and ask.job.needs_driver:
            self.end(ask.job, "failed", ask.refusal, now, BAD_INPUT_STATUS)

    def _want(self, ask: Ask, wanted: int) -> None:
        ask.wanted = wanted
        if not wanted:
            self._awaiting_nodes.pop(ask, None)

    def demand_changed(self, job: Job) -> None:
        """Drops the asks that are neither wanted nor held, and updates the job's place in the queue."""
        leased = {lease.ask for lease in job.leases.values()}
        job.asks = {shape: ask for shape, ask in job.asks.items() if ask.wanted or ask in leased}
        self._update_in_queue(job)
        self._ledger.decisions.jobs[job] = None
        self.changed = True

    def _update_in_queue(self, job: Job) -> None:
        job.set_aside = job.suspended or job.controls.paused or bool(job.hosting and job.hosting.is_dismissed)
        self._ledger.pending.update(job)
        if job.controls.revision and job.leases:
            self._ledger.to_recall[job] = None

    def _check_feasible(self, ask: Ask, now: float) -> None:
        """Refuses a new ask at once if no node could help, or else after `node_wait_timeout` without one."""
        job = ask.job
        try:
            if not ask.has_fitted:
                check_permanent_limits(self._ledger, job.queue, ask.request, job.spec.adaptive)
        except TrialyardError as error:
            ask.refusal = str(error)
        else:
            self._await_nodes(ask, now)

    def _await_nodes(self, ask: Ask, now: float) -> None:
        job = ask.job
        for bundle in ask.request.bundles:
            self._observe(bundle, ask.request.selector)
        if ask.shape not in job.feasible and self._missing(ask):
            self._awaiting_nodes[ask] = now + _seconds_for_nodes(job)

    def _observe(self, bundle: Bundle, selector: Selector) -> None:
        """The packing policy learns of GPU memory as its share of some device that could hold it."""
        pool, empty = self._ledger.pool, self._ledger.empty
        if GPU_MEMORY not in dict(bundle):
            pool.policy.observe(bundle, selector)
        elif node := empty.best(bundle, selector):
            pool.policy.observe(empty.free_by_node[node].piece(node, bundle).bundle, selector)

    def _missing(self, ask: Ask) -> str:
        """Why the living nodes could never hold the ask; empty if they could, which is then remembered.

        A shape that was once feasible is never refused later: if its nodes leave, it waits for them.
        """
        job = ask.job
        missing = missing_nodes(self._ledger, job.queue, ask.request, job.spec.adaptive or ask.has_fitted)
        if not missing and len(job.feasible) < limits.SHAPES_PER_JOB:
            job.feasible.add(ask.shape)
            job.note_fitted([ask])
        return missing


def _seconds_for_nodes(job: Job) -> float:
    is_resumed = job.hosting is not None and (job.hosting.drivers > 1 or bool(job.spec.script))
    return max(job.spec.options.node_wait_timeout, REJOIN_SECONDS * is_resumed)
