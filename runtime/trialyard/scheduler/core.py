"""The core's entry point: `handle` applies events, and `tick` returns the decisions that they led to."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError, TrialyardError, did_you_mean
from trialyard.model.job_updates import Change
from trialyard.model.quantities import Amounts, add_into
from trialyard.model.queues import QueueConfig
from trialyard.model.slots import Ending, Order, SlotActivity
from trialyard.model.specs import JobSpec, NodeSpec, Owner
from trialyard.scheduler import events, steering
from trialyard.scheduler.explain import Explainer
from trialyard.scheduler.health import NodeHealth
from trialyard.scheduler.hosting import HostedJobs
from trialyard.scheduler.job_table import HISTORY, JobTable
from trialyard.scheduler.ledger import Decisions, Ledger
from trialyard.scheduler.past_use import PastUse
from trialyard.scheduler.planner import Carryover, Pass
from trialyard.scheduler.policy import Policy, default_policy
from trialyard.scheduler.sampler import SAMPLING_THRESHOLD
from trialyard.scheduler.state import Job, Lease, Node, NodeState, amounts_of
from trialyard.scheduler.time_limits import TimeLimits
from trialyard.scheduler.validation import queue_for

NODE_RECONNECT_SECONDS = 15.0
"""Seconds that agents have to find a manager that has restarted."""


class StaleNodeError(TrialyardError):
    """The node was declared dead, or belongs to an earlier head. It must start its Ray processes anew."""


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
        self._past_use, self._time_limits = PastUse(self.ledger), TimeLimits(self.ledger, self._job_table)
        self.by_key = self._job_table.by_key
        self.check_resumable = self._hosted.check_resumable
        self.sweeps_of, self.recent_jobs = self._job_table.sweeps_of, self._job_table.recent
        self.by_ray_id: dict[str, Node] = {}
        self._now = 0.0
        self._carryover = Carryover()
        self._needs_pass = self._capacity_changed = False
        self._successors: set[Lease] = set()
        self._absent_nodes: dict[Node, float] = {}
        self._to_rebook: dict[Node, None] = {}
        self._with_outside_use: set[str] = set()
        self._with_outside_shares: list[tuple[Node, Job]] = []
        self._dead: dict[Node, None] = {}
        self._unattended: frozenset[int] = frozenset()

    @property
    def head(self) -> NodeSpec | None:
        return self.ledger.head

    def handle(self, event: events.Event, now: float) -> None:
        """Raises a `TrialyardError`, having changed nothing, if the event is refused."""
        self._now = now
        match event:
            case events.Configured():
                self._configure(event)
            case events.ClusterStopped():
                self._start_afresh()
            case events.NodeJoined(spec):
                self._join(spec)
            case events.NodeLeft(name, agent_pid):
                if (node := self.ledger.nodes.get(name)) and node.spec.agent_pid == agent_pid:
                    self._lose(node)
                    self._drop_node(node)
            case events.NodeAbsent(ray_id, patience):
                if node := self._living(ray_id):
                    self._absent_nodes[node] = min(
                        now + patience, self._absent_nodes.get(node, now + patience)
                    )
            case events.NodeDrained(name, draining):
                self._drain(name, draining)
            case events.OutsideUse(by_node, shares):
                self._set_outside_use(by_node)
                self._attribute_outside_use(shares)
            case events.Cleaned(ray_id, leases):
                if node := self.by_ray_id.get(ray_id):
                    for lease in filter(None, map(node.leases.get, leases)):
                        self._cleaned(lease, node)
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
                for job in steering.steer(self.ledger, self._job_table, self._existing(number), change):
                    self._hosted.note(job)
            case events.JobReopened(number, folder, add_samples, options):
                self._reopen(self._existing(number), folder, Change(False, options, add_samples=add_samples))
            case events.JobDeleted(number):
                self._job_table.delete(self._existing(number))
            case events.DriverExited(number, driver):
                if (job := self.ledger.jobs.get(number)) and job.has_driver(driver):
                    self._hosted.exited(job, event, now)
            case events.NodeProblem(ray_id, problem):
                if node := self._living(ray_id):
                    self._health.report(node, problem)
            case events.NodeFault(ray_id, problem):
                if node := self._living(ray_id):
                    self._health.fault(node, problem, now)
            case events.JobSuspended(number):
                if job := self._job_table.active(number):
                    self._job_table.set_suspended(job, True)
                    self._end_unattended(job)
            case events.JobResumed(number):
                if job := self._job_table.active(number):
                    self._job_table.set_suspended(job, False)
            case events.SlotsUnattended(leases):
                self._unattended = frozenset(leases)
                for job in self._job_table.suspended:
                    self._end_unattended(job)

    def tick(self, now: float) -> Decisions:
        self._now = now
        self._expire()
        self._rebook()
        self._needs_pass |= self._job_table.changed or bool(self.ledger.decisions.nodes)
        if self._capacity_changed:
            self.ledger.pending.rescale()
        if self._past_use.advance(now) or self._needs_pass or now >= self._carryover.wake_at:
            fresh = {lease for lease in self._successors if not lease.ending}
            self._carryover = Pass(self.ledger, self._carryover, fresh, now, self.sampling_threshold).run()
            self._successors = set()
            self._hosted.start_drivers(now)
        self._forget()
        decisions, self.ledger.decisions = self.ledger.decisions, Decisions()
        self.version += bool(decisions or self._needs_pass)
        self._needs_pass = self._capacity_changed = self._job_table.changed = False
        return decisions

    def explainer(self) -> Explainer:
        return Explainer(self.ledger, self._carryover.reservations)

    def find_job(self, id_or_name: str, user: str | None = None) -> Job:
        """By name, the jobs of `user` come first, then an active job, and then the newest."""
        return self._job_table.find(limits.check_name(id_or_name, "A job's name"), user)

    def resume(self, now: float) -> None:
        """Starts from a ledger that was loaded from the store. Agents and drivers get time to reconnect."""
        self._now = now
        for node in self.ledger.nodes.values():
            self._index(node)
            if node.state == NodeState.DEAD:
                self._dead[node] = None
            else:
                self._absent_nodes[node] = now + NODE_RECONNECT_SECONDS
        self._job_table.resume(now)
        self._hosted.resume(now)
        self._past_use.replace({}, now)
        self._carryover.ordered = [lease for lease in self.ledger.leases.values() if lease.order]
        self.ledger.decisions = Decisions()
        self._needs_pass = self._capacity_changed = True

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
        self._needs_pass = True

    def _start_afresh(self) -> None:
        """Only the submitted jobs that have yet to end go on."""
        ledger, now = self.ledger, self._now
        for job in list(ledger.with_driver):
            assert job.hosting
            exited = events.DriverExited(job.number, job.hosting.drivers, "ended with the head.", True)
            self._hosted.exited(job, exited, now)
        for job in ledger.jobs.values():
            if not (job.outcome or job.hosting):
                self._job_table.end(job, "failed", "the cluster was stopped", now)
        for node in list(ledger.nodes.values()):
            self._lose(node)
            self._drop_node(node)
        self._job_table.archive_ended()

    # Jobs

    def _existing(self, number: int) -> Job:
        if number not in self.ledger.jobs:
            raise InvalidRequestError(f"Job job-{number} has just been deleted.")
        return self.ledger.jobs[number]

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

    def _end(self, event: events.JobEnded) -> None:
        is_by_driver = event.driver is not None
        job = (
            self._driven_by(event.job, event.driver or 0)
            if is_by_driver
            else self._job_table.active(event.job)
        )
        if not job:
            return
        job.applied = max(job.applied, event.applied)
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

    # Nodes

    def _living(self, ray_id: str) -> Node | None:
        node = self.by_ray_id.get(ray_id)
        return node if node and node.state != NodeState.DEAD else None

    def _index(self, node: Node) -> None:
        self.by_ray_id[node.spec.ray_id] = node
        if node.spec.is_head and node.state != NodeState.DEAD:
            self.ledger.head = node.spec

    def _join(self, spec: NodeSpec) -> None:
        known = self.by_ray_id.get(spec.ray_id)
        if known and known.state != NodeState.DEAD:
            self._absent_nodes.pop(known, None)
            return
        if known or (
            spec.head_id and not spec.is_head and (not self.head or self.head.ray_id != spec.head_id)
        ):
            raise StaleNodeError(f"Node {spec.name} is no longer a part of this cluster.")
        namesake = self.ledger.nodes.get(spec.name)
        if namesake and namesake.state != NodeState.DEAD and namesake not in self._absent_nodes:
            raise InvalidRequestError(
                f"A living node is already named {spec.name!r}. Choose another --node-name."
            )
        limits.check_count(len(self.ledger.nodes) + 1, limits.NODES, "nodes")
        draining = namesake is not None and namesake.state == NodeState.DRAINING
        # A new head is a new Ray cluster, of which no earlier node is a part.
        for node in list(self.ledger.nodes.values()) if spec.is_head else filter(None, [namesake]):
            self._lose(node)
        if namesake:
            self._drop_node(namesake)
        node = self.ledger.add_node(spec)
        self.ledger.set_state(node, NodeState.DRAINING if draining else NodeState.ALIVE)
        self._index(node)
        self._needs_pass = self._capacity_changed = True
        self._job_table.note_new_node()
        if spec.is_head:
            self._hosted.note_new_head()

    def _lose(self, node: Node) -> None:
        if node.state == NodeState.DEAD:
            return
        self._absent_nodes.pop(node, None)
        self._dead[node] = None
        self.ledger.set_state(node, NodeState.DEAD)
        self._health.forget(node)
        node.outside, node.outside_by_job = {}, {}
        if self.head is node.spec:
            self.ledger.head = None
            for job in self.ledger.with_driver:
                # Ray would leave such a driver blocked for a minute, and then end it.
                if not job.is_script:
                    self._hosted.dismiss(job, self._now, kill=True)
        for lease in list(node.leases.values()):
            self.ledger.end(lease, Ending.NODE_LOST)
            self._cleaned(lease, node)
        for job in self.ledger.jobs.values():
            if not (job.outcome or job.hosting) and job.spec.driver_node == node.spec.ray_id:
                self._job_table.end(job, "failed", f"its driver's node, {node.spec.name}, died", self._now)
        self._needs_pass = self._capacity_changed = True

    def _drop_node(self, node: Node) -> None:
        del self._dead[node], self.ledger.nodes[node.spec.name], self.by_ray_id[node.spec.ray_id]
        self.ledger.decisions.nodes.pop(node, None)
        self.ledger.decisions.forgotten.append(node)

    def _drain(self, name: str, draining: bool) -> None:
        node = self.ledger.nodes.get(name)
        if node is None:
            raise InvalidRequestError(f"There is no node {name!r}.{did_you_mean(name, self.ledger.nodes)}")
        if node.state == NodeState.DEAD:
            raise InvalidRequestError(f"Node {name} is dead, so it gets no work as it is.")
        self.ledger.set_state(node, NodeState.DRAINING if draining else NodeState.ALIVE)
        self._needs_pass = True

    def _set_outside_use(self, by_node: Mapping[str, Mapping[str, int]]) -> None:
        for ray_id in sorted(self._with_outside_use | by_node.keys()):
            node, outside = self.by_ray_id.get(ray_id), by_node.get(ray_id, {})
            if node and node.state != NodeState.DEAD:
                known = {
                    name: units for name, units in outside.items() if units > 0 and name in node.spec.total
                }
                if known != node.outside:
                    node.outside = known
                    self.ledger.offer(node)
                    self._needs_pass = True
        self._with_outside_use = set(by_node)

    def _attribute_outside_use(self, shares: Iterable[tuple[str, int, Amounts]]) -> None:
        """Only views and explanations read this, so it needs no pass."""
        while self._with_outside_shares:
            earlier, job = self._with_outside_shares.pop()
            earlier.outside_by_job, job.outside = {}, {}
        for ray_id, number, amounts in shares:
            if (node := self._living(ray_id)) and (lease := self.ledger.leases.get(number)):
                add_into(node.outside_by_job.setdefault(lease.job, {}), amounts)
                add_into(lease.job.outside, amounts)
                self._with_outside_shares.append((node, lease.job))

    # Leases

    def _cleaned(self, lease: Lease, node: Node) -> None:
        if not lease.ending:
            return
        lease.uncleaned.discard(node.spec.name)
        if lease.uncleaned:
            if node.state == NodeState.DEAD:
                self.ledger.leave(lease, node)
            return
        self.ledger.free(lease)
        self._needs_pass = True
        for left in filter(None, map(self.ledger.nodes.get, lease.nodes)):
            if left.free.devices and any(other.reported for other in left.leases.values()):
                self._to_rebook[left] = None
        if lease.keep:
            self._grant_successor(lease)

    def _grant_successor(self, old: Lease) -> None:
        """Grants the lease that follows a resize, on the pieces that the old one kept.

        This happens before the pass, so that no other job can take those pieces from a trial that only
        shrank.
        """
        ledger, kept = self.ledger, old.counted()
        if (
            old.ask.unmet
            and ledger.fits(kept)
            and not ledger.excess(old.job.queue, old.job.user, True, amounts_of(kept))
        ):
            self._successors.add(ledger.grant(old.ask, kept, self._now))

    def _returned(self, lease: Lease) -> None:
        if lease.order == Order.EVICT:
            self.ledger.end(lease, Ending.RESIZED if lease.keep else Ending.PREEMPTED)
        else:
            self.ledger.end(lease, Ending.RECALLED if lease.order else Ending.RETURNED)
        self._needs_pass = True

    def _end_unattended(self, job: Job) -> None:
        """Ends the leases of a suspended job that run no trial, since its driver cannot hand them back.

        A stopped driver cannot report that a trial has ended either, so for a slot that it last reported as
        running, only the head's list of unattended slots can tell.
        """
        if job.spec.pinned:
            return
        for lease in job.leases.values():
            if not lease.ending and (lease.slot != SlotActivity.RUNNING or lease.id in self._unattended):
                self.ledger.end(lease, Ending.UNATTENDED)
                self._needs_pass = True

    def _note_slot(self, lease: Lease, report: events.SlotReport) -> None:
        has_begun = report.runs > lease.runs or report.state == SlotActivity.RUNNING != lease.slot
        # The store knows when a lease's first trial began. The time of a later one starts again.
        if has_begun and not (lease.is_restored and report.runs <= 1):
            lease.since, lease.limit_at_start = self._now, lease.job.queue.config.max_trial_time
        lease.is_restored = False
        self._needs_pass |= report.state != lease.slot
        lease.slot, lease.runs = report.state, report.runs
        if lease.slot == SlotActivity.IDLE and not lease.job.spec.pinned:
            self.ledger.idle[lease] = None
        else:
            self.ledger.idle.pop(lease, None)
        for index, ids in report.devices.items():
            if index not in lease.confirmed and 0 <= index < len(lease.pieces):
                piece = lease.pieces[index]
                node = self.ledger.nodes[piece.node]
                known = node.spec.gpu_ids
                devices = tuple(sorted({known.index(each) for each in ids if each in known}))
                if devices and len(devices) == len(piece.devices) and devices[-1] < len(node.free.devices):
                    lease.reported[index] = devices
                    self._to_rebook[node] = None

    def _rebook(self) -> None:
        """Corrects the ledger where Ray gave a slot other GPUs than we guessed. A lease that then no longer
        fits is ended if it has not started yet, and its job is granted another.
        """
        for node in self._to_rebook:
            before = node.free
            for misfit in self.ledger.rebook(node):
                if misfit.slot == SlotActivity.STARTING and not (misfit.confirmed or misfit.reported):
                    self.ledger.end(misfit, Ending.REBOOKED)
                    self._needs_pass = True
            self._needs_pass |= node.free is not before
        self._to_rebook = {}

    def _update(self, job: Job, event: events.JobUpdated) -> None:
        limits.check_count(len(event.demands), limits.SHAPES_PER_JOB, "request shapes in one job")
        job.revision, job.running, job.pending = event.revision, event.running, event.pending
        if event.applied != job.applied:
            job.applied, self.ledger.decisions.jobs[job] = event.applied, None
        for lease in filter(None, map(job.leases.get, event.returned)):
            self._returned(lease)
        for report in event.slots:
            if (held := job.leases.get(report.lease)) and not held.ending:
                self._note_slot(held, report)
        self._job_table.set_demand(job, event.demands, self._now)
        if job.suspended:
            self._end_unattended(job)

    # Time

    def _expire(self) -> None:
        now = self._now
        for node in [node for node, at in self._absent_nodes.items() if at <= now]:
            self._lose(node)
        self._job_table.expire(now)
        self._hosted.expire(now)
        self._health.expire(now)
        self._needs_pass |= self._time_limits.expire(now)
        for lease in self._carryover.ordered:
            if lease.deadline is not None and lease.deadline <= now:
                self.ledger.end(lease, Ending.TIMED_OUT if lease in self.ledger.overdue else Ending.KILLED)
                self._needs_pass = True

    def _forget(self) -> None:
        while len(self._dead) > HISTORY:
            self._drop_node(next(iter(self._dead)))
        self._job_table.forget_old()
