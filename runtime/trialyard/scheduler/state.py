"""The records that the core keeps. Only the core changes them."""

from dataclasses import dataclass, field
from enum import StrEnum

from trialyard.model.quantities import total_of
from trialyard.model.queues import QueueConfig
from trialyard.model.request import Request
from trialyard.model.slots import Order, SlotState
from trialyard.model.specs import JobSpec, NodeSpec
from trialyard.scheduler.room import Devices, Piece, Room


class NodeState(StrEnum):
    ALIVE = "alive"
    DRAINING = "draining"
    DEAD = "dead"


class Ending(StrEnum):
    """Why a lease ended."""

    RETURNED = "returned"
    RECALLED = "recalled"
    PREEMPTED = "preempted"
    RESIZED = "resized"
    KILLED = "killed"
    """Its grace period ran out."""
    NODE_LOST = "node lost"
    JOB_ENDED = "job ended"
    REBOOKED = "rebooked"


@dataclass(eq=False, slots=True)
class Node:
    spec: NodeSpec
    room: Room
    """Its total less our leases."""
    state: NodeState = NodeState.ALIVE
    outside: dict[str, int] = field(default_factory=dict)
    leases: dict[int, "Lease"] = field(default_factory=dict)

    def offered(self) -> Room:
        return self.room.without(self.outside)


@dataclass(slots=True)
class Use:
    """What a queue holds, and the part of it that non-adaptive work holds."""

    total: dict[str, int] = field(default_factory=dict)
    firm: dict[str, int] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Queue:
    name: str
    config: QueueConfig
    retired: bool = False
    booked: Use = field(default_factory=Use)
    """On the nodes now, leases that are still being cleaned up included."""
    claimed: Use = field(default_factory=Use)
    """Once ending leases are gone and, during a tick, its promises are kept."""


@dataclass(eq=False, slots=True)
class Job:
    number: int
    spec: JobSpec
    queue: Queue
    submitted_at: float
    outcome: str = ""
    """`finished`, `failed` or `cancelled`; empty while it is active."""
    outcome_reason: str = ""
    abandoned: bool = False
    """It ended because its driver fell silent, so the same driver may take it up again."""
    revision: int = 0
    running: int = 0
    pending: int = 0
    asks: dict[int, "Ask"] = field(default_factory=dict)
    leases: dict[int, "Lease"] = field(default_factory=dict)
    feasible: set[int] = field(default_factory=set)
    """The shapes that the cluster could hold at some time."""
    claimed: dict[str, int] = field(default_factory=dict)
    share: float = 0.0

    @property
    def id(self) -> str:
        return f"job-{self.number}"

    @property
    def priority(self) -> int:
        return self.spec.options.priority

    @property
    def state(self) -> str:
        live = any(not lease.ending for lease in self.leases.values())
        return self.outcome or ("running" if live else "waiting")


@dataclass(eq=False, slots=True)
class Ask:
    """A job's demand for one request shape."""

    job: Job
    shape: int
    request: Request
    wanted: int = 0
    """Leases that it could use now, those that it holds included."""
    held: int = 0
    promised: int = 0
    refusal: str = ""
    amounts: dict[str, int] = field(init=False)

    def __post_init__(self) -> None:
        self.amounts = total_of(self.request.bundles)

    @property
    def unmet(self) -> int:
        return 0 if self.refusal else max(0, self.wanted - self.held - self.promised)


@dataclass(eq=False, slots=True)
class Lease:
    id: int
    ask: Ask
    pieces: tuple[Piece, ...]
    granted_at: float
    since: float
    """When its current trial started."""
    slot: SlotState = SlotState.STARTING
    runs: int = 0
    confirmed: frozenset[int] = frozenset()
    """The pieces that are booked on the devices that Ray really gave."""
    reported: dict[int, Devices] = field(default_factory=dict)
    """The devices that Ray gave to other pieces, until the node can be rebooked to match."""
    owed: bool = False
    """It is its ask's first, or others gave way for it, so no equal takes it before it has run a trial."""
    order: Order = Order.KEEP
    deadline: float | None = None
    keep: tuple[int, ...] = ()
    """In a resize, the pieces that pass to the lease that follows this one."""
    growable_since: float | None = None
    ending: Ending | None = None
    uncleaned: set[str] = field(default_factory=set)
    """Nodes that have yet to confirm that its processes are gone."""
    lost: set[str] = field(default_factory=set)
    """Nodes that died under it. One of the same name that joins later has nothing of it."""

    @property
    def job(self) -> Job:
        return self.ask.job

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(piece.node for piece in self.pieces))

    def counted(self) -> tuple[Piece, ...]:
        """The pieces that count towards its job's share."""
        return tuple(self.pieces[index] for index in self.keep) if self.ending else self.pieces


def amounts_of(pieces: tuple[Piece, ...]) -> dict[str, int]:
    return total_of(piece.bundle for piece in pieces)
