"""The core's one door: `handle` takes events, and `tick` returns the decisions that they led to."""

from collections.abc import Mapping

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError, TrialyardError, did_you_mean
from trialyard.model.queues import QueueConfig
from trialyard.model.slots import Order, SlotState
from trialyard.model.specs import JobSpec, NodeSpec
from trialyard.scheduler import events
from trialyard.scheduler.explain import Explainer
from trialyard.scheduler.ledger import Decisions, Ledger
from trialyard.scheduler.planner import Memory, Pass
from trialyard.scheduler.policy import Policy, default_policy
from trialyard.scheduler.state import Ask, Ending, Job, Lease, Node, NodeState, amounts_of
from trialyard.scheduler.validation import check_for_good, missing_nodes, queue_for

DRIVER_PATIENCE = 10.0
"""Seconds that a job outlives its driver's connection."""
NODE_PATIENCE = 15.0
"""Seconds that agents have to find a manager that has restarted."""
HISTORY = 200
"""Ended jobs, and dead nodes, that are still shown."""


class StaleNodeError(TrialyardError):
    """The node was declared dead, or belongs to an earlier head. It must start its Ray processes anew."""


class Core:
    """Time is whatever the caller passes, and must not run while the caller itself is away."""

    def __init__(self, queues: Mapping[str, QueueConfig], policy: Policy | None = None) -> None:
        self.ledger = Ledger(queues, policy or default_policy())
        self.version = 0
        """Rises with each tick that changed nodes, leases or jobs."""
        self.head: NodeSpec | None = None
        self.by_key: dict[str, Job] = {}
        self.by_ray_id: dict[str, Node] = {}
        self._now = 0.0
        self._memory = Memory()
        self._stale = self._resized = False
        self._successors: set[Lease] = set()
        self._absent_nodes: dict[Node, float] = {}
        self._absent_jobs: dict[Job, float] = {}
        self._awaiting_nodes: dict[Ask, float] = {}
        self._to_rebook: dict[Node, None] = {}
        self._with_outside_use: set[str] = set()
        self._ended: dict[Job, None] = {}
        self._dead: dict[Node, None] = {}

    def handle(self, event: events.Event, now: float) -> None:
        """Raises a `TrialyardError`, having changed nothing, if the event is refused."""
        self._now = now
        match event:
            case events.NodeJoined(spec):
                self._join(spec)
            case events.NodeAbsent(ray_id, patience):
                if (node := self.by_ray_id.get(ray_id)) and node.state != NodeState.DEAD:
                    self._absent_nodes[node] = min(
                        now + patience, self._absent_nodes.get(node, now + patience)
                    )
            case events.NodeDrained(name, draining):
                self._drain(name, draining)
            case events.OutsideUse(by_node):
                self._set_outside_use(by_node)
            case events.Cleaned(ray_id, leases):
                if node := self.by_ray_id.get(ray_id):
                    for lease in filter(None, map(node.leases.get, leases)):
                        self._cleaned(lease, node)
            case events.JobConnected(spec):
                self._connect(spec)
            case events.JobAbsent(number):
                if job := self._active(number):
                    self._absent_jobs.setdefault(job, now + DRIVER_PATIENCE)
            case events.JobUpdated():
                if (job := self._active(event.job)) and event.revision > job.revision:
                    self._update(job, event)
            case events.JobEnded(number, outcome, reason):
                if job := self._active(number):
                    self._end_job(job, outcome, reason)

    def tick(self, now: float) -> Decisions:
        self._now = now
        self._expire()
        self._rebook()
        if self._resized:
            self.ledger.line.rescale()
        if self._stale or now >= self._memory.wake_at:
            fresh = {lease for lease in self._successors if not lease.ending}
            self._memory = Pass(self.ledger, self._memory, fresh, now).run()
            self._successors = set()
        self._forget()
        decisions, self.ledger.decisions = self.ledger.decisions, Decisions()
        self.version += bool(decisions or self._stale)
        self._stale = self._resized = False
        return decisions

    def explainer(self) -> Explainer:
        return Explainer(self.ledger, self._memory.holds)

    def find_job(self, id_or_name: str) -> Job:
        """By name, an active job comes before ended ones, and then the newest."""
        jobs = self.ledger.jobs.values()
        found = [job for job in jobs if job.id == id_or_name] or [
            j for j in jobs if j.spec.name == id_or_name
        ]
        if not found:
            hint = did_you_mean(id_or_name, {job.spec.name for job in list(jobs)[-HISTORY:]})
            raise InvalidRequestError(f"There is no job {id_or_name!r}.{hint} `trialyard status` lists them.")
        if len(active := [job for job in found if not job.outcome]) > 1:
            ids = ", ".join(job.id for job in active[:10])
            raise InvalidRequestError(f"Several jobs are named {id_or_name!r}. Give an id: {ids}.")
        return (active or found)[-1]

    def resume(self, now: float) -> None:
        """Takes up a ledger that was loaded from the store. Everyone gets time to reconnect."""
        self._now = now
        for node in self.ledger.nodes.values():
            self._index(node)
            if node.state == NodeState.DEAD:
                self._dead[node] = None
            else:
                self._absent_nodes[node] = now + NODE_PATIENCE
        for job in self.ledger.jobs.values():
            self.by_key[job.spec.key] = job
            if job.outcome:
                self._ended[job] = None
            else:
                self._absent_jobs[job] = now + DRIVER_PATIENCE
                for ask in job.asks.values():
                    if ask.unmet and not ask.held and job.spec.options.node_wait_timeout:
                        self._judge(ask)
                self.ledger.line.update(job)
        self._memory.marked = [lease for lease in self.ledger.leases.values() if lease.order]
        self.ledger.decisions = Decisions()
        self._stale = self._resized = True

    # Nodes

    def _index(self, node: Node) -> None:
        self.by_ray_id[node.spec.ray_id] = node
        if node.spec.is_head and node.state != NodeState.DEAD:
            self.head = node.spec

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
        self._stale = self._resized = True
        for ask in [ask for ask in self._awaiting_nodes if not self._missing(ask)]:
            del self._awaiting_nodes[ask]
            self.ledger.decisions.jobs[ask.job] = None

    def _lose(self, node: Node) -> None:
        if node.state == NodeState.DEAD:
            return
        self._absent_nodes.pop(node, None)
        self._dead[node] = None
        self.ledger.set_state(node, NodeState.DEAD)
        node.outside = {}
        if self.head is node.spec:
            self.head = None
        for lease in list(node.leases.values()):
            self.ledger.end(lease, Ending.NODE_LOST)
            self._cleaned(lease, node)
        for job in self.ledger.jobs.values():
            if not job.outcome and job.spec.driver_node == node.spec.ray_id:
                self._end_job(job, "failed", f"its driver's node, {node.spec.name}, died")
        self._stale = self._resized = True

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
        self._stale = True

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
                    self._stale = True
        self._with_outside_use = set(by_node)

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
        self._stale = True
        for left in filter(None, map(self.ledger.nodes.get, lease.nodes)):
            if left.room.devices and any(other.reported for other in left.leases.values()):
                self._to_rebook[left] = None
        if lease.keep:
            self._pass_on(lease)

    def _pass_on(self, old: Lease) -> None:
        """Grants the next lease of a resize at once, so that a trial never loses its place by shrinking."""
        ledger, kept = self.ledger, old.counted()
        if old.ask.unmet and ledger.fits(kept) and not ledger.excess(old.job.queue, True, amounts_of(kept)):
            self._successors.add(ledger.grant(old.ask, kept, self._now))

    def _returned(self, lease: Lease) -> None:
        if lease.order == Order.EVICT:
            self.ledger.end(lease, Ending.RESIZED if lease.keep else Ending.PREEMPTED)
        else:
            self.ledger.end(lease, Ending.RECALLED if lease.order else Ending.RETURNED)
        self._stale = True

    def _note_slot(self, lease: Lease, report: events.SlotReport) -> None:
        if report.runs > max(lease.runs, 1):
            lease.since = self._now
        self._stale |= report.state != lease.slot
        lease.slot, lease.runs = report.state, report.runs
        if lease.slot == SlotState.IDLE and not lease.job.spec.pinned:
            self.ledger.idle[lease] = None
        else:
            self.ledger.idle.pop(lease, None)
        for index, ids in report.devices.items():
            if index not in lease.confirmed and 0 <= index < len(lease.pieces):
                piece = lease.pieces[index]
                node = self.ledger.nodes[piece.node]
                known = node.spec.gpu_ids
                devices = tuple(sorted({known.index(each) for each in ids if each in known}))
                if devices and len(devices) == len(piece.devices) and devices[-1] < len(node.room.devices):
                    lease.reported[index] = devices
                    self._to_rebook[node] = None

    def _rebook(self) -> None:
        for node in self._to_rebook:
            before = node.room
            for misfit in self.ledger.rebook(node):
                if misfit.slot == SlotState.STARTING and not (misfit.confirmed or misfit.reported):
                    self.ledger.end(misfit, Ending.REBOOKED)
                    self._stale = True
            self._stale |= node.room is not before
        self._to_rebook = {}

    # Jobs

    def _active(self, number: int) -> Job | None:
        job = self.ledger.jobs.get(number)
        return job if job and not job.outcome else None

    def _connect(self, spec: JobSpec) -> None:
        ledger, job = self.ledger, self.by_key.get(spec.key)
        if job is None:
            queue = queue_for(ledger, spec.options)
            limits.check_count(len(ledger.jobs) - len(self._ended) + 1, limits.ACTIVE_JOBS, "active jobs")
            job = Job(ledger.next_job, spec, queue, self._now)
            self.by_key[spec.key] = ledger.jobs[job.number] = job
            ledger.next_job += 1
        elif job.abandoned:
            job.outcome, job.outcome_reason, job.abandoned = "", "", False
            del self._ended[job]
        self._absent_jobs.pop(job, None)
        ledger.decisions.jobs[job] = None

    def _update(self, job: Job, event: events.JobUpdated) -> None:
        limits.check_count(len(event.demands), limits.SHAPES_PER_JOB, "request shapes in one job")
        job.revision, job.running, job.pending = event.revision, event.running, event.pending
        for lease in filter(None, map(job.leases.get, event.returned)):
            self._returned(lease)
        for report in event.slots:
            if (held := job.leases.get(report.lease)) and not held.ending:
                self._note_slot(held, report)
        demands = {demand.shape: demand for demand in event.demands}
        if {s: d.wanted for s, d in demands.items() if d.wanted} == {
            s: a.wanted for s, a in job.asks.items() if a.wanted
        }:
            return
        for shape, demand in demands.items():
            if shape not in job.asks and demand.wanted:
                job.asks[shape] = Ask(job, shape, demand.request)
                self._judge(job.asks[shape])
        for shape, ask in job.asks.items():
            self._want(ask, demands[shape].wanted if shape in demands else 0)
        self._refile(job)

    def _want(self, ask: Ask, wanted: int) -> None:
        if not ask.unmet:
            ask.waiting_since = self._now
        ask.wanted = wanted
        if not wanted:
            self._awaiting_nodes.pop(ask, None)

    def _refile(self, job: Job) -> None:
        leased = {lease.ask for lease in job.leases.values()}
        job.asks = {shape: ask for shape, ask in job.asks.items() if ask.wanted or ask in leased}
        self.ledger.line.update(job)
        self.ledger.decisions.jobs[job] = None
        self._stale = True

    def _judge(self, ask: Ask) -> None:
        job = ask.job
        try:
            check_for_good(job.queue, ask.request, job.spec.adaptive)
        except TrialyardError as error:
            ask.refusal = str(error)
            return
        for bundle in ask.request.bundles:
            self.ledger.pool.policy.observe(bundle, ask.request.selector)
        if ask.shape not in job.feasible and self._missing(ask):
            self._awaiting_nodes[ask] = self._now + job.spec.options.node_wait_timeout

    def _missing(self, ask: Ask) -> str:
        """Once a shape has been found feasible, nodes that leave make it wait, not fail."""
        missing = missing_nodes(self.ledger, ask.job.queue, ask.request, ask.job.spec.adaptive)
        if not missing and len(ask.job.feasible) < limits.SHAPES_PER_JOB:
            ask.job.feasible.add(ask.shape)
        return missing

    def _end_job(self, job: Job, outcome: str, reason: str) -> None:
        job.outcome, job.outcome_reason, job.running, job.pending = outcome, reason, 0, 0
        self._absent_jobs.pop(job, None)
        self._ended[job] = None
        for lease in job.leases.values():
            self.ledger.end(lease, Ending.JOB_ENDED)
        for ask in job.asks.values():
            self._want(ask, 0)
        self._refile(job)

    # Time

    def _expire(self) -> None:
        now = self._now
        for node in [node for node, at in self._absent_nodes.items() if at <= now]:
            self._lose(node)
        for job in [job for job, at in self._absent_jobs.items() if at <= now]:
            self._end_job(job, "failed", "its driver went away")
            job.abandoned = True
        for ask in [ask for ask, at in self._awaiting_nodes.items() if at <= now]:
            del self._awaiting_nodes[ask]
            ask.refusal = self._missing(ask)
            self._refile(ask.job)
        for lease in self._memory.marked:
            if lease.deadline is not None and lease.deadline <= now:
                self.ledger.end(lease, Ending.KILLED)
                self._stale = True

    def _forget(self) -> None:
        while len(self._dead) > HISTORY:
            self._drop_node(next(iter(self._dead)))
        while len(self._ended) > HISTORY and not (job := next(iter(self._ended))).leases:
            del self._ended[job], self.ledger.jobs[job.number], self.by_key[job.spec.key]
            self.ledger.decisions.jobs.pop(job, None)
            self.ledger.decisions.forgotten.append(job)
