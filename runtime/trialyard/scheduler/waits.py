"""Why a job waits, as records. `explain.py` works them out, and `rpc/waits.py` puts them into words."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

from trialyard.model.request import Request


class HolderStatus(IntEnum):
    """What the waiting job can expect from a job that holds what it needs."""

    ITSELF = auto()
    PINNED = auto()
    """A `ty.reserve` block, which is never asked back."""
    EXEC = auto()
    """The command of a `trialyard exec`, which is never asked back either."""
    ENDING = auto()
    EVICTING = auto()
    WARNED = auto()
    """Its GPUs are idle, and are taken when its grace period is over."""
    SUSPENDED = auto()
    """Its driver is stopped, so trials that wait for their driver do not end."""
    GIVES_WAY = auto()
    """Its slots are taken back as their trials end."""
    GUARANTEED = auto()
    """It is within its queue's guarantee."""
    STAYS = auto()


class Holder(NamedTuple):
    id: str
    name: str
    status: HolderStatus
    other_queue: str
    """Its queue, or empty if that is the waiting job's queue too."""
    priority: int
    adaptive: bool
    other_user: str = ""
    """Its user, or empty if that is the waiting job's user too."""
    time_limit: float = 0
    """The longest that one of its attempts may last, in seconds; 0 if there is no limit."""


class Holders(NamedTuple):
    first: tuple[Holder, ...] = ()
    """The oldest few."""
    more: int = 0


@dataclass(frozen=True, slots=True)
class MissingNodes:
    """The living nodes could not hold the request even if they were empty."""

    refusal: str
    """What a new request of this shape would be refused with."""
    dead: tuple[str, ...]
    """The names of the first few dead nodes."""


@dataclass(frozen=True, slots=True)
class QueueLimit:
    queue: str
    resource: str
    limit: int
    holders: Holders


@dataclass(frozen=True, slots=True)
class UserLimit:
    queue: str
    user: str
    resource: str
    limit: int
    holders: Holders


@dataclass(frozen=True, slots=True)
class AboveLimit:
    """The request alone is above a limit, which was lowered after the job had asked."""

    queue: str
    is_user_limit: bool
    resource: str
    limit: int


@dataclass(frozen=True, slots=True)
class MayNotBorrow:
    """Non-adaptive work already holds all of the resource that such work may hold."""

    resource: str
    guaranteed_to_others: bool
    holders: Holders


@dataclass(frozen=True, slots=True)
class WrongLabel:
    key: str
    wanted: str


@dataclass(frozen=True, slots=True)
class TooSmall:
    resource: str
    total: int
    """Of GPU memory, that of the largest device."""


@dataclass(frozen=True, slots=True)
class Draining:
    pass


@dataclass(frozen=True, slots=True)
class HasProblem:
    """The node has one, or a GPU that would otherwise have room."""

    problem: str


@dataclass(frozen=True, slots=True)
class Reserved:
    """The node has enough free, but that is kept for a job that is ahead."""

    job_id: str
    job_name: str


@dataclass(frozen=True, slots=True)
class NoFit:
    """The node has enough free, but the rest of the request fits nowhere."""


@dataclass(frozen=True, slots=True)
class Held:
    resource: str
    holders: Holders
    outside: bool
    """Plain Ray jobs hold some of it."""
    split: bool
    """Enough GPU is free in all, but not on one device."""
    data_of: tuple[str, ...] = ()
    """The names of the first few jobs whose Ray Data work holds some of it outside their leases."""


ClusterCause = MissingNodes | QueueLimit | UserLimit | AboveLimit | MayNotBorrow
NodeCause = WrongLabel | TooSmall | Draining | HasProblem | Reserved | NoFit | Held
Cause = ClusterCause | NodeCause


@dataclass(frozen=True, slots=True)
class ShapeWait:
    request: Request
    causes: Mapping[Cause, int]
    """Either one `ClusterCause`, with 0, or each `NodeCause` with the number of living nodes that it holds
    for. Empty if no detail was asked for."""


class UserShare(NamedTuple):
    """Both are fractions of the cluster. Their sum decides who goes first in a queue."""

    user: str
    held: float
    past: float


@dataclass(frozen=True, slots=True)
class InQueue:
    """The job wants more leases than it holds."""

    trials: int
    position: int
    """Among the waiting jobs, from 1."""
    shapes: tuple[ShapeWait, ...]
    """The first few of the request shapes that wait."""
    shares: tuple[UserShare, ...] = ()
    """If others hold or wait for anything in its queue: its own user's, and then those of a few of them."""
    needs_half_life: bool = False
    """Another user holds more, but to move a slot would not even their shares out. The two would take turns
    only with `fair_share_half_life`, which is not set."""


@dataclass(frozen=True, slots=True)
class OwnSlots:
    """The job holds all the leases that it asked for, and has more trials than those."""

    trials: int


@dataclass(frozen=True, slots=True)
class Suspended:
    """The job's driver is stopped, as by Ctrl-Z."""


@dataclass(frozen=True, slots=True)
class Paused:
    job_id: str


@dataclass(frozen=True, slots=True)
class NoDriver:
    """The job was submitted, and the head has no room for its driver."""

    position: int
    """Among the jobs that wait as it does, from 1."""
    max_drivers: int
    """0 while the head's own node is down."""


Wait = InQueue | OwnSlots | Suspended | Paused | NoDriver
