"""The books: which lease holds what on which node. Decides nothing."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from trialyard.model.quantities import GPU, STEP, Amounts, add_into
from trialyard.model.queues import QueueConfig
from trialyard.model.slots import Order
from trialyard.model.specs import NodeSpec
from trialyard.scheduler.line import Line
from trialyard.scheduler.placement import Placement
from trialyard.scheduler.policy import BestFit, Policy
from trialyard.scheduler.pool import Pool
from trialyard.scheduler.quota import Excess, add_use, excess
from trialyard.scheduler.room import Devices, Room
from trialyard.scheduler.state import Ask, Ending, Job, Lease, Node, NodeState, Queue, amounts_of


@dataclass
class Decisions:
    """What changed since the last tick: to be stored first, and then told. Ordered sets."""

    leases: dict[Lease, None] = field(default_factory=dict)
    """Granted, given a new order, or ended."""
    freed: dict[Lease, None] = field(default_factory=dict)
    jobs: dict[Job, None] = field(default_factory=dict)
    nodes: dict[Node, None] = field(default_factory=dict)
    forgotten: list[Job | Node] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.leases or self.freed or self.jobs or self.nodes or self.forgotten)


class Ledger:
    def __init__(self, queues: Mapping[str, QueueConfig], policy: Policy) -> None:
        self.queues = {name: Queue(name, config) for name, config in queues.items()}
        self.nodes: dict[str, Node] = {}
        self.jobs: dict[int, Job] = {}
        self.leases: dict[int, Lease] = {}
        self.next_lease = 1
        self.next_job = 1
        self.line = Line()
        self.pool = Pool(policy)
        """What may be granted now."""
        self.empty = Pool(BestFit())
        """Every living node as if nothing ran on it."""
        self.ending: dict[Lease, None] = {}
        self.elastic: dict[Lease, None] = {}
        self.draining: dict[Node, None] = {}
        self.decisions = Decisions()

    def add_node(self, spec: NodeSpec) -> Node:
        node = self.nodes[spec.name] = Node(spec, Room.of(spec.total, spec.labels), NodeState.DEAD)
        return node

    def set_state(self, node: Node, state: NodeState) -> None:
        lives = state != NodeState.DEAD
        if lives != (node.state != NodeState.DEAD):
            add_into(self.line.capacity, node.spec.total, 1 if lives else -1)
            self.empty.set(node.spec.name, Room.of(node.spec.total, node.spec.labels) if lives else None)
        node.state = state
        self.draining.pop(node, None)
        if state == NodeState.DRAINING:
            self.draining[node] = None
        self.offer(node)
        self.decisions.nodes[node] = None

    def offer(self, node: Node) -> None:
        self.pool.set(node.spec.name, node.offered() if node.state == NodeState.ALIVE else None)

    def excess(self, queue: Queue, adaptive: bool, amounts: Amounts) -> Excess | None:
        """What forbids a grant now: quotas must hold both at once and when all promises are kept."""
        queues, capacity = self.queues.values(), self.line.capacity
        return excess(queue, adaptive, amounts, {q: q.booked for q in queues}, capacity) or excess(
            queue, adaptive, amounts, {q: q.claimed for q in queues}, capacity
        )

    def grant(self, ask: Ask, placement: Placement, now: float) -> Lease:
        lease = Lease(self.next_lease, ask, placement, granted_at=now, since=now)
        self.next_lease += 1
        self.enter(lease)
        self.decisions.leases[lease] = None
        return lease

    def enter(self, lease: Lease) -> None:
        self.leases[lease.id] = lease.job.leases[lease.id] = lease
        self._book(lease, 1)
        self._count(lease, 1)

    @contextmanager
    def lifted(self, lease: Lease) -> Iterator[None]:
        """Takes a lease off the books while its pieces are changed."""
        self._count(lease, -1)
        self._book(lease, -1)
        yield
        self._book(lease, 1)
        self._count(lease, 1)

    def end(self, lease: Lease, why: Ending) -> None:
        """Its room stays booked until every node that it is on has cleaned up."""
        if lease.ending:
            return
        self._count(lease, -1)
        if why not in (Ending.RESIZED, Ending.KILLED):
            lease.keep = ()
        lease.ending, lease.order, lease.deadline = why, Order.ENDED, None
        lease.uncleaned = {node.spec.name for node in self._nodes_of(lease)}
        self._count(lease, 1)
        self.decisions.leases[lease] = None

    def leave(self, lease: Lease, node: Node) -> None:
        """Takes an ending lease off a node that died, while its other nodes still clean up."""
        with self.lifted(lease):
            lease.lost.add(node.spec.name)
            lease.keep = ()
        self.decisions.leases[lease] = None

    def free(self, lease: Lease) -> None:
        self._count(lease, -1)
        self._book(lease, -1)
        del self.leases[lease.id], lease.job.leases[lease.id]
        self.decisions.leases.pop(lease, None)
        self.decisions.freed[lease] = None

    def rebook(self, lease: Lease, real: Mapping[int, Devices]) -> list[Lease]:
        """Moves pieces to the devices that Ray chose. Returns the leases whose guess no longer fits."""
        lease.confirmed |= real.keys()
        wrong = {index: devices for index, devices in real.items() if lease.pieces[index].devices != devices}
        self.decisions.leases[lease] = None
        misfits = []
        for name in dict.fromkeys(lease.pieces[index].node for index in wrong):
            misfits += self._rebook_node(self.nodes[name], lease, wrong)
        return misfits

    def _rebook_node(self, node: Node, reporter: Lease, real: Mapping[int, Devices]) -> list[Lease]:
        name = node.spec.name
        room = Room.of(node.spec.total, node.spec.labels)
        here = [
            (lease, i) for lease in node.leases.values() for i, p in enumerate(lease.pieces) if p.node == name
        ]
        here.sort(key=lambda pair: (pair[1] not in pair[0].confirmed or bool(pair[0].ending), pair[0].id))
        moves: dict[tuple[Lease, int], Devices] = {}
        misfits = []
        for lease, index in here:
            piece = lease.pieces[index]
            if index in lease.confirmed and not lease.ending:
                devices = real.get(index, piece.devices) if lease is reporter else piece.devices
                fits = all(room.devices[each] >= min(STEP, dict(piece.bundle)[GPU]) for each in devices)
            else:
                devices, fits = room.pick_devices(piece.bundle), not room.short(piece.bundle)
            if fits:
                moves[lease, index] = devices
                room = room.take(piece.bundle, devices)
            else:
                misfits.append(lease)
        if misfits:
            # The old guess is at least consistent. It stands until the misfits are gone.
            reporter.confirmed -= real.keys()
            return misfits
        for (lease, index), devices in moves.items():
            if devices != (piece := lease.pieces[index]).devices:
                lease.pieces = (
                    *lease.pieces[:index],
                    piece._replace(devices=devices),
                    *lease.pieces[index + 1 :],
                )
                self.decisions.leases[lease] = None
        node.room = room
        self.offer(node)
        return []

    def _nodes_of(self, lease: Lease) -> Iterable[Node]:
        return [self.nodes[name] for name in lease.nodes if name not in lease.lost]

    def _book(self, lease: Lease, sign: int) -> None:
        for node in self._nodes_of(lease):
            for name, bundle, devices in lease.pieces:
                if name == node.spec.name:
                    node.room = (node.room.take if sign > 0 else node.room.give)(bundle, devices)
            if sign > 0:
                node.leases[lease.id] = lease
            else:
                del node.leases[lease.id]
            self.offer(node)
        add_use(lease.job.queue.booked, lease.job, amounts_of(lease.pieces), sign)

    def _count(self, lease: Lease, sign: int) -> None:
        index = self.ending if lease.ending else self.elastic if lease.ask.request.spare else {}
        if sign > 0:
            index[lease] = None
        else:
            index.pop(lease, None)
        if counted := lease.counted():
            lease.ask.held += sign
            self.line.charge(lease.job, amounts_of(counted), sign)
