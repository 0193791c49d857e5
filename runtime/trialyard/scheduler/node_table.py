"""The nodes: which there are, and what their coming and going does to leases and jobs."""

from collections import deque
from collections.abc import Iterable, Mapping

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError, TrialyardError, did_you_mean
from trialyard.model.quantities import Amounts, add_into
from trialyard.model.slots import Ending
from trialyard.model.specs import NodeSpec
from trialyard.scheduler.events import NodeFindings
from trialyard.scheduler.health import NodeHealth
from trialyard.scheduler.hosting import HostedJobs
from trialyard.scheduler.job_table import HISTORY, JobTable
from trialyard.scheduler.lease_table import LeaseTable
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.state import Job, Node, NodeState

NODE_RECONNECT_SECONDS = 15.0
"""Seconds that agents have to find a manager that has restarted."""


class StaleNodeError(TrialyardError):
    """The node was declared dead, or belongs to an earlier head. It must start its Ray processes anew."""


class NodeTable:
    def __init__(
        self, ledger: Ledger, jobs: JobTable, hosted: HostedJobs, leases: LeaseTable, health: NodeHealth
    ) -> None:
        self.by_ray_id: dict[str, Node] = {}
        self.changed = self.capacity_changed = False
        """Since the last pass."""
        self._ledger, self._jobs, self._hosted = ledger, jobs, hosted
        self._leases, self._health = leases, health
        self._absent: dict[Node, float] = {}
        self._dead: dict[Node, None] = {}
        self._left: deque[str] = deque(maxlen=HISTORY)
        """The `ray_id`s of the last nodes that left, since a greeting of theirs may still be on its way."""
        self._with_outside_use: set[str] = set()
        self._with_outside_shares: list[tuple[Node, Job]] = []

    def resume(self, now: float) -> None:
        for node in self._ledger.nodes.values():
            self._index(node)
            if node.state == NodeState.DEAD:
                self._dead[node] = None
            else:
                self._absent[node] = now + NODE_RECONNECT_SECONDS
        self.changed = self.capacity_changed = True

    def note_absent(self, node: Node, dead_at: float) -> None:
        self._absent[node] = min(dead_at, self._absent.get(node, dead_at))

    def remove(self, node: Node, now: float) -> None:
        """For a node that was stopped on purpose, and so is not shown as dead."""
        self._lose(node, now)
        self._drop(node)
        self._left.append(node.spec.ray_id)

    def expire(self, now: float) -> None:
        for node in [node for node, at in self._absent.items() if at <= now]:
            self._lose(node, now)

    def forget_old(self) -> None:
        while len(self._dead) > HISTORY:
            self._drop(next(iter(self._dead)))

    def living(self, ray_id: str) -> Node | None:
        node = self.by_ray_id.get(ray_id)
        return node if node and node.state != NodeState.DEAD else None

    def _index(self, node: Node) -> None:
        self.by_ray_id[node.spec.ray_id] = node
        if node.spec.is_head and node.state != NodeState.DEAD:
            self._ledger.head = node.spec

    def join(self, spec: NodeSpec, now: float) -> None:
        known = self.by_ray_id.get(spec.ray_id)
        if known and known.state != NodeState.DEAD:
            self._absent.pop(known, None)
            return
        head = self._ledger.head
        has_other_head = spec.head_id and not spec.is_head and (not head or head.ray_id != spec.head_id)
        if known or has_other_head or spec.ray_id in self._left:
            raise StaleNodeError(f"Node {spec.name} is no longer a part of this cluster.")
        namesake = self._ledger.nodes.get(spec.name)
        if namesake and namesake.state != NodeState.DEAD and namesake not in self._absent:
            raise InvalidRequestError(
                f"A living node is already named {spec.name!r}. Choose another --node-name."
            )
        limits.check_count(len(self._ledger.nodes) + 1, limits.NODES, "nodes")
        draining = namesake is not None and namesake.state == NodeState.DRAINING
        # A new head is a new Ray cluster, of which no earlier node is a part.
        for node in list(self._ledger.nodes.values()) if spec.is_head else filter(None, [namesake]):
            self._lose(node, now)
        if namesake:
            self._drop(namesake)
        node = self._ledger.add_node(spec)
        self._ledger.set_state(node, NodeState.DRAINING if draining else NodeState.ALIVE)
        self._index(node)
        self.changed = self.capacity_changed = True
        self._jobs.note_new_node()
        if spec.is_head:
            self._hosted.note_new_head()

    def _lose(self, node: Node, now: float) -> None:
        if node.state == NodeState.DEAD:
            return
        self._absent.pop(node, None)
        self._dead[node] = None
        self._ledger.set_state(node, NodeState.DEAD)
        self._health.forget(node)
        node.outside, node.outside_by_job, node.outside_gpus = {}, {}, {}
        if self._ledger.head is node.spec:
            self._ledger.head = None
            for job in self._ledger.with_driver:
                # Ray would leave such a driver blocked for a minute, and then end it.
                if not job.is_script:
                    self._hosted.dismiss(job, now, kill=True)
        for lease in list(node.leases.values()):
            self._ledger.end(lease, Ending.NODE_LOST)
            self._leases.cleaned(lease, node, now)
        for job in self._ledger.jobs.values():
            if not (job.outcome or job.hosting) and job.spec.driver_node == node.spec.ray_id:
                self._jobs.end(job, "failed", f"its driver's node, {node.spec.name}, died", now)
        self.changed = self.capacity_changed = True

    def _drop(self, node: Node) -> None:
        del self._dead[node], self._ledger.nodes[node.spec.name], self.by_ray_id[node.spec.ray_id]
        self._ledger.decisions.nodes.pop(node, None)
        self._ledger.decisions.forgotten.append(node)

    def drain(self, name: str, draining: bool) -> None:
        node = self._ledger.nodes.get(name)
        if node is None:
            raise InvalidRequestError(f"There is no node {name!r}.{did_you_mean(name, self._ledger.nodes)}")
        if node.state == NodeState.DEAD:
            raise InvalidRequestError(f"Node {name} is dead, so it gets no work as it is.")
        self._ledger.set_state(node, NodeState.DRAINING if draining else NodeState.ALIVE)
        self.changed = True

    def note_findings(self, node: Node, findings: NodeFindings, now: float) -> None:
        self._health.report_gpus(node, node.by_index(findings.gpu_problems))
        outside = {index: units for index, units in node.by_index(findings.outside_gpus).items() if units > 0}
        node.outside_gpus, node.memory_enforcement, self.changed = outside, findings.memory_enforcement, True
        self._ledger.offer(node)
        for number, ending, reason in findings.leases_to_end:
            if not (lease := node.leases.get(number)) or lease.ending:
                continue
            if not lease.job.spec.pinned or ending == Ending.REBOOKED:
                lease.ending_reason = reason
                self._ledger.end(lease, ending)
            # A shell or a reservation cannot move, and may have other work than that on its lost GPU.
            elif ending == Ending.OUT_OF_MEMORY:
                self._jobs.end(lease.job, "failed", f"it was killed, since {reason}", now)

    def set_outside_use(self, by_node: Mapping[str, Mapping[str, int]]) -> None:
        for ray_id in sorted(self._with_outside_use | by_node.keys()):
            if node := self.living(ray_id):
                outside = by_node.get(ray_id, {})
                known = {
                    name: units for name, units in outside.items() if units > 0 and name in node.spec.total
                }
                if known != node.outside:
                    node.outside = known
                    self._ledger.offer(node)
                    self.changed = True
        self._with_outside_use = set(by_node)

    def attribute_outside_use(self, shares: Iterable[tuple[str, int, Amounts]]) -> None:
        """Only views and explanations read this, so it needs no pass."""
        while self._with_outside_shares:
            earlier, job = self._with_outside_shares.pop()
            earlier.outside_by_job, job.outside = {}, {}
        for ray_id, number, amounts in shares:
            if (node := self.living(ray_id)) and (lease := self._ledger.leases.get(number)):
                add_into(node.outside_by_job.setdefault(lease.job, {}), amounts)
                add_into(lease.job.outside, amounts)
                self._with_outside_shares.append((node, lease.job))
