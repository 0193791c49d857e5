"""The jobs: which there are, what they ask for, and which of that is refused."""

from collections.abc import Sequence

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError, TrialyardError, did_you_mean
from trialyard.model.slots import Ending
from trialyard.model.specs import JobSpec
from trialyard.scheduler.events import Demand
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.state import Ask, Job
from trialyard.scheduler.validation import check_permanent_limits, missing_nodes, queue_for

DRIVER_RECONNECT_SECONDS = 10.0
"""Seconds that a job outlives its driver's connection."""
HISTORY = 200
"""Ended jobs, and dead nodes, that are still shown."""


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

    def active(self, number: int) -> Job | None:
        job = self._ledger.jobs.get(number)
        return job if job and not job.outcome else None

    def find(self, id_or_name: str) -> Job:
        jobs = self._ledger.jobs.values()
        found = [job for job in jobs if job.id == id_or_name]
        found = found or [job for job in jobs if job.spec.name == id_or_name]
        if not found:
            hint = did_you_mean(id_or_name, {job.spec.name for job in list(jobs)[-HISTORY:]})
            raise InvalidRequestError(f"There is no job {id_or_name!r}.{hint} `trialyard status` lists them.")
        if len(active := [job for job in found if not job.outcome]) > 1:
            ids = ", ".join(job.id for job in active[:10])
            raise InvalidRequestError(f"Several jobs are named {id_or_name!r}. Give an id: {ids}.")
        return (active or found)[-1]

    def resume(self, now: float) -> None:
        for job in self._ledger.jobs.values():
            self.by_key[job.spec.key] = job
            if job.outcome:
                self._ended[job] = None
                continue
            self.note_absent(job, now)
            for ask in job.asks.values():
                if ask.unmet and not ask.held and job.spec.options.node_wait_timeout:
                    self._check_feasible(ask, now)
            self._ledger.pending.update(job)

    def connect(self, spec: JobSpec, now: float) -> None:
        ledger, job = self._ledger, self.by_key.get(spec.key)
        if job is None:
            queue = queue_for(ledger, spec.options)
            limits.check_count(len(ledger.jobs) - len(self._ended) + 1, limits.ACTIVE_JOBS, "active jobs")
            job = Job(ledger.next_job, spec, queue, now)
            self.by_key[spec.key] = ledger.jobs[job.number] = job
            ledger.next_job += 1
        elif job.abandoned:
            job.outcome, job.outcome_reason, job.abandoned = "", "", False
            del self._ended[job]
        self._absent.pop(job, None)
        self.set_suspended(job, False)
        ledger.decisions.jobs[job] = None

    def set_suspended(self, job: Job, suspended: bool) -> None:
        """What the job wants is left as it is, so that its driver need not repeat that when it is back."""
        if suspended == job.suspended:
            return
        job.suspended = suspended
        if suspended:
            self.suspended[job] = None
        else:
            del self.suspended[job]
        self._demand_changed(job)

    def note_absent(self, job: Job, now: float) -> None:
        self._absent.setdefault(job, now + DRIVER_RECONNECT_SECONDS)

    def note_new_node(self) -> None:
        for ask in [ask for ask in self._awaiting_nodes if not self._missing(ask)]:
            del self._awaiting_nodes[ask]
            self._ledger.decisions.jobs[ask.job] = None

    def set_demand(self, job: Job, demands: Sequence[Demand], now: float) -> None:
        wanted = {demand.shape: demand.wanted for demand in demands if demand.wanted}
        if wanted == {shape: ask.wanted for shape, ask in job.asks.items() if ask.wanted}:
            return
        for demand in demands:
            if demand.shape not in job.asks and demand.shape in wanted:
                job.asks[demand.shape] = Ask(job, demand.shape, demand.request)
                self._check_feasible(job.asks[demand.shape], now)
        for shape, ask in job.asks.items():
            self._want(ask, wanted.get(shape, 0))
        self._demand_changed(job)

    def end(self, job: Job, outcome: str, reason: str, now: float) -> None:
        job.outcome, job.outcome_reason, job.running, job.pending = outcome, reason, 0, 0
        self._absent.pop(job, None)
        self._ended[job] = None
        for lease in job.leases.values():
            self._ledger.end(lease, Ending.JOB_ENDED)
        for ask in job.asks.values():
            self._want(ask, 0)
        self.set_suspended(job, False)
        self._demand_changed(job)

    def expire(self, now: float) -> None:
        for job in [job for job, at in self._absent.items() if at <= now]:
            self.end(job, "failed", "its driver went away", now)
            job.abandoned = True
        for ask in [ask for ask, at in self._awaiting_nodes.items() if at <= now]:
            del self._awaiting_nodes[ask]
            ask.refusal = self._missing(ask)
            self._demand_changed(ask.job)

    def forget_old(self) -> None:
        ledger = self._ledger
        while len(self._ended) > HISTORY and not (job := next(iter(self._ended))).leases:
            del self._ended[job], ledger.jobs[job.number], self.by_key[job.spec.key]
            ledger.decisions.jobs.pop(job, None)
            ledger.decisions.forgotten.append(job)

    def _want(self, ask: Ask, wanted: int) -> None:
        ask.wanted = wanted
        if not wanted:
            self._awaiting_nodes.pop(ask, None)

    def _demand_changed(self, job: Job) -> None:
        """Drops the asks that are neither wanted nor held, and updates the job's place in the queue."""
        leased = {lease.ask for lease in job.leases.values()}
        job.asks = {shape: ask for shape, ask in job.asks.items() if ask.wanted or ask in leased}
        self._ledger.pending.update(job)
        self._ledger.decisions.jobs[job] = None
        self.changed = True

    def _check_feasible(self, ask: Ask, now: float) -> None:
        """Refuses a new ask at once if no node could help, or else after `node_wait_timeout` without one."""
        job = ask.job
        try:
            check_permanent_limits(job.queue, ask.request, job.spec.adaptive)
        except TrialyardError as error:
            ask.refusal = str(error)
            return
        for bundle in ask.request.bundles:
            self._ledger.pool.policy.observe(bundle, ask.request.selector)
        if ask.shape not in job.feasible and self._missing(ask):
            self._awaiting_nodes[ask] = now + job.spec.options.node_wait_timeout

    def _missing(self, ask: Ask) -> str:
        """Why the living nodes could never hold the ask; empty if they could, which is then remembered.

        A shape that was once feasible is never refused later: if its nodes leave, it waits for them.
        """
        missing = missing_nodes(self._ledger, ask.job.queue, ask.request, ask.job.spec.adaptive)
        if not missing and len(ask.job.feasible) < limits.SHAPES_PER_JOB:
            ask.job.feasible.add(ask.shape)
        return missing
