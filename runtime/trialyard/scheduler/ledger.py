"""The ledger: which lease holds what on which node. It decides nothing."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from trialyard.model.quantities import Amounts, add_into, total_of
from trialyard.model.queues import QueueConfig
from trialyard.model.slots import Ending, Order
from trialyard.model.specs import NodeSpec
from trialyard.scheduler.free_resources import FreeResources
from trialyard.scheduler.pending import PendingQueue
from trialyard.scheduler.placement import Placement
from trialyard.scheduler.policy import BestFit, Policy
from trialyard.scheduler.pool import Pool
from trialyard.scheduler.quota import Excess, add_use, excess, within_guarantee
from trialyard.scheduler.state import Ask, Job, Lease, Node, NodeState, Queue, amounts_of
from trialyard.scheduler.variants import depends_on_gpus, variants_of

DEFAULT_MAX_DRIVERS = 8


@dataclass
class Decisions:
    """What changed since the last tick. The manager stores it, then sends it. The dicts are ordered sets."""

    leases: dict[Lease, None] = field(default_factory=dict)
    """Granted, given a new order, or ended."""
    freed: dict[Lease, None] = field(default_factory=dict)
    jobs: dict[Job, None] = field(default_factory=dict)
    nodes: dict[Node, None] = field(default_factory=dict)
    forgotten: list[Job | Node] = field(default_factory=list)
    archived: list[Job] = field(default_factory=list)
    """Those of the forgotten jobs that go into the history: all that nobody has deleted."""
    unarchived: list[Job] = field(default_factory=list)
    """The jobs that have come back from the history. They are among `jobs` too."""

    def __bool__(self) -> bool:
        return bool(self.leases or self.freed or self.jobs or self.nodes or self.forgotten)


class Ledger:
    def __init__(self, queues: Mapping[str, QueueConfig], policy: Policy) -> None:
        self.queues: dict[str, Queue] = {}
        self.set_queues(queues)
        self.half_life = 0.0
        """Of past use, in seconds. With 0, only what is held now counts towards a share."""
        self.unix_time = 0.0
        """The caller sets it before it hands over a tick's events. Jobs and leases are stamped with it."""
        self.nodes: dict[str, Node] = {}
        self.jobs: dict[int, Job] = {}
        self.leases: dict[int, Lease] = {}
        self.next_lease = 1
        self.next_job = 1
        self.pending = PendingQueue()
        self.pool = Pool(policy)
        """What may be granted now."""
        self.empty = Pool(BestFit())
        """Every living node as if nothing ran on it."""
        self.ending: dict[Lease, None] = {}
        self.elastic: dict[Lease, None] = {}
        self.idle: dict[Lease, None] = {}
        """Slots that are between two trials, and could be asked back."""
        self.draining: dict[Node, None] = {}
        self.with_problem: dict[Node, None] = {}
        """The nodes that have one, or whose GPUs do."""
        self.with_idle_gpus: dict[Lease, None] = {}
        """See `idle_gpus.py`."""
        self.to_recall: dict[Job, None] = {}
        """Jobs that are paused, or that may have leases over quota."""
        self.overdue: dict[Lease, None] = {}
        """Their trials are adaptive, and have passed their time limit."""
        self.head: NodeSpec | None = None
        self.max_drivers = DEFAULT_MAX_DRIVERS
        self.with_driver: dict[Job, None] = {}
        """The submitted jobs whose driver the head runs now."""
        self.awaiting_driver: dict[Job, None] = {}
        """Those that need one before they can hold a lease."""
        self.decisions = Decisions()

    def set_queues(self, configs: Mapping[str, QueueConfig]) -> None:
        """A queue that is left out is retired, since ended jobs still name it."""
        for queue in self.queues.values():
            queue.config, queue.retired = configs.get(queue.name, QueueConfig()), queue.name not in configs
        self.queues = {
            name: self.queues.get(name) or Queue(name, config) for name, config in configs.items()
        } | self.queues
        self.has_quotas = any(each.limit or each.guarantee or each.user_limit for each in configs.values())

    def add_node(self, spec: NodeSpec) -> Node:
        node = self.nodes[spec.name] = Node(spec, FreeResources.of(spec), NodeState.DEAD)
        return node

    def set_state(self, node: Node, state: NodeState) -> None:
        lives = state != NodeState.DEAD
        if lives != (node.state != NodeState.DEAD):
            add_into(self.pending.capacity, node.spec.total, 1 if lives else -1)
            self.empty.set(node.spec.name, FreeResources.of(node.spec) if lives else None)
        node.state = state
        self.draining.pop(node, None)
        if state == NodeState.DRAINING:
            self.draining[node] = None
        self.offer(node)
        self.decisions.nodes[node] = None

    def set_problems(self, node: Node, problem: str, gpu_problems: dict[int, str]) -> None:
        """The node stays whole in `empty`, so a request that needs it waits and is not refused."""
        node.problem, node.gpu_problems = problem, gpu_problems
        self.with_problem.pop(node, None)
        if problem or gpu_problems:
            self.with_problem[node] = None
        self.offer(node)
        self.decisions.nodes[node] = None

    def offer(self, node: Node) -> None:
        """Brings the pool up to date with the node."""
        self.pool.set(node.spec.name, node.offered() if node.takes_work else None)

    def fit_to_gpus(self, asks: Iterable[Ask]) -> None:
        """For new asks, and for all once nodes have come or gone."""
        for ask in asks:
            if depends_on_gpus(ask.request):
                ask.variants = variants_of(self.empty, ask.request)
                ask.amounts = ask.variants[0].amounts

    def excess(self, queue: Queue, user: str, adaptive: bool, amounts: Amounts) -> Excess | None:
        """The quota that forbids a grant, if any. Quotas must hold both for what is allocated now, and for
        what will be once ending leases are gone and this pass's nominations are granted.
        """
        if not self.has_quotas:
            return None
        queues, capacity = self.queues.values(), self.pending.capacity
        return excess(queue, user, adaptive, amounts, {q: q.allocated for q in queues}, capacity) or excess(
            queue, user, adaptive, amounts, {q: q.charged for q in queues}, capacity
        )

    def has_room_for_driver(self, job: Job, promised: Iterable[Job] = ()) -> bool:
        """Jobs with a known request and those without are counted apart, so that scripts which wait for
        their sweeps cannot keep other sweeps out. Nor can sweeps that the job might preempt, since it could
        not do so without a driver: those of a lower priority, or of other queues while it is within its own
        queue's guarantee. A user who has no driver always gets one, or others could keep that user from any
        share at all.
        """
        request = job.hosting and job.hosting.submission.request
        rivals = [
            other for other in (*self.with_driver, *promised) if other.has_known_request == bool(request)
        ]
        if not any(other.user == job.user for other in rivals):
            return self.head is not None
        if request:
            rivals = [other for other in rivals if other.priority >= job.priority]
        if request and within_guarantee(job.queue, total_of(request.bundles)):
            rivals = [other for other in rivals if other.queue is job.queue]
        return self.head is not None and len(rivals) < self.max_drivers

    def in_line_for_drivers(self) -> list[Job]:
        """Within a priority, users take turns, and those who have the fewest drivers go first."""
        drivers, turns = Counter((job.user, job.has_known_request) for job in self.with_driver), {}
        for job in sorted(self.awaiting_driver, key=lambda job: (-job.priority, job.number)):
            drivers[key := (job.user, job.has_known_request)] += 1
            turns[job] = -job.priority, drivers[key], job.number
        return sorted(turns, key=turns.__getitem__)

    def fits(self, placement: Placement) -> bool:
        """Whether it could be granted on these very nodes and devices."""
        left: dict[str, FreeResources] = {}
        for name, bundle, devices in placement:
            free = left.get(name) or self.pool.free_by_node.get(name)
            if free is None or free.short(bundle):
                return False
            left[name] = free.take(bundle, devices)
        return all(units >= 0 for free in left.values() for units in free.devices)

    def grant(self, ask: Ask, placement: Placement, now: float) -> Lease:
        limit = ask.job.queue.config.max_trial_time
        lease = Lease(self.next_lease, ask, placement, now, now, self.unix_time, limit)
        self.next_lease += 1
        self.enter(lease)
        self.decisions.leases[lease] = None
        return lease

    def enter(self, lease: Lease) -> None:
        self.leases[lease.id] = lease.job.leases[lease.id] = lease
        self._allocate(lease, 1)
        self._count(lease, 1)

    def take_out(self, lease: Lease) -> None:
        """For changing what it is counted under. `enter` puts it back."""
        self._count(lease, -1)
        self._allocate(lease, -1)

    @contextmanager
    def taken_out(self, lease: Lease) -> Iterator[None]:
        """Takes a lease out of the ledger while its pieces are changed."""
        self.take_out(lease)
        yield
        self.enter(lease)

    def end(self, lease: Lease, why: Ending) -> None:
        """Its resources stay allocated until each of its nodes confirms that its processes are gone."""
        if lease.ending:
            return
        self._count(lease, -1)
        if why not in (Ending.RESIZED, Ending.KILLED):
            lease.keep = ()
        lease.ending, lease.order, lease.deadline = why, Order.ENDED, None
        self.idle.pop(lease, None)
        lease.uncleaned = set(lease.nodes) - lease.lost
        self._count(lease, 1)
        self.decisions.leases[lease] = None

    def leave(self, lease: Lease, node: Node) -> None:
        """Takes an ending lease off a node that died, while its other nodes still clean up."""
        with self.taken_out(lease):
            lease.lost.add(node.spec.name)
            lease.keep = ()
        self.decisions.leases[lease] = None

    def free(self, lease: Lease) -> None:
        self.take_out(lease)
        del self.leases[lease.id], lease.job.leases[lease.id]
        self.decisions.leases.pop(lease, None)
        self.decisions.freed[lease] = None

    def _allocate(self, lease: Lease, sign: int) -> None:
        """Puts the lease on its nodes (1), or takes it off them (-1)."""
        nodes: dict[Node, None] = {}
        for name, bundle, devices in lease.pieces:
            if name not in lease.lost:
                nodes[node := self.nodes[name]] = None
                node.free = node.free.moved(bundle, devices, -sign)
        for node in nodes:
            if sign > 0:
                node.leases[lease.id] = lease
            else:
                del node.leases[lease.id]
            self.offer(node)
        add_use(lease.job.queue.allocated, lease.job, amounts_of(lease.pieces), sign)

    def _count(self, lease: Lease, sign: int) -> None:
        """Counts the lease towards its ask and its job's share (1), or stops counting it (-1)."""
        index = self.ending if lease.ending else self.elastic if lease.ask.request.spare else {}
        if sign > 0:
            index[lease] = None
        else:
            index.pop(lease, None)
        if counted := lease.counted():
            lease.ask.held += sign
            self.pending.charge(lease.job, amounts_of(counted), sign)
