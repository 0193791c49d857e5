"""Everything that can happen to the core. A late or repeated event changes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trialyard.model.quantities import Amounts
from trialyard.model.request import Request
from trialyard.model.slots import SlotState
from trialyard.model.specs import JobSpec, NodeSpec


@dataclass(frozen=True)
class NodeJoined:
    """An agent connected, for the first time or again."""

    spec: NodeSpec


@dataclass(frozen=True)
class NodeAbsent:
    """Its agent is out of touch. Unless it connects within `patience` seconds, the node is dead."""

    ray_id: str
    patience: float = 0.0


@dataclass(frozen=True)
class NodeDrained:
    name: str
    draining: bool = True


@dataclass(frozen=True)
class OutsideUse:
    """What plain Ray jobs hold, by the `ray_id` of every node where they hold anything."""

    by_node: Mapping[str, Amounts]


@dataclass(frozen=True)
class Cleaned:
    """These leases have no process left on the node."""

    ray_id: str
    leases: tuple[int, ...]


@dataclass(frozen=True)
class JobConnected:
    """A driver connected, for the first time or again."""

    spec: JobSpec


@dataclass(frozen=True)
class JobAbsent:
    job: int


@dataclass(frozen=True)
class Demand:
    shape: int
    request: Request
    wanted: int


@dataclass(frozen=True)
class SlotReport:
    lease: int
    state: SlotState
    runs: int = 0
    """Rises when the slot starts another trial."""
    devices: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    """The GPU ids that Ray gave, by bundle."""


@dataclass(frozen=True)
class JobUpdated:
    """The job's whole demand, and what changed in its slots."""

    job: int
    revision: int
    demands: tuple[Demand, ...] = ()
    slots: tuple[SlotReport, ...] = ()
    returned: tuple[int, ...] = ()
    running: int = 0
    pending: int = 0


@dataclass(frozen=True)
class JobEnded:
    job: int
    outcome: str
    reason: str = ""


Event = (
    NodeJoined
    | NodeAbsent
    | NodeDrained
    | OutsideUse
    | Cleaned
    | JobConnected
    | JobAbsent
    | JobUpdated
    | JobEnded
)
