"""The job protocol's values: the state that a job sends to the manager, and the updates that it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from trialyard.model.request import Request
from trialyard.model.slots import Ending, Order, SlotActivity


class Place(NamedTuple):
    """The node that holds one bundle of a lease."""

    node: str
    ray_id: str


class SlotView(NamedTuple):
    activity: SlotActivity
    runs: int
    """How many trials the slot has started."""
    devices: Mapping[int, list[str]]
    """The GPUs that Ray gave, by bundle."""


class Progress(NamedTuple):
    total: int = 0
    done: int = 0
    failed: int = 0
    metric: str = ""
    best: float | None = None


@dataclass(frozen=True)
class JobState:
    """All that the manager needs to know of a job."""

    demands: Mapping[int, tuple[Request, int]] = field(default_factory=dict)
    """By the job's own number for a request: the request, and how many leases of it the job could use."""
    slots: Mapping[int, SlotView] = field(default_factory=dict)
    """By lease."""
    running: int = 0
    pending: int = 0
    progress: Progress = field(default_factory=Progress)


@dataclass(frozen=True)
class JobAccepted:
    job_id: str


@dataclass(frozen=True)
class LeaseGranted:
    """Comes once for a lease, and before any other update about it."""

    lease: int
    shape: int
    places: tuple[Place, ...]


@dataclass(frozen=True)
class LeaseOrdered:
    lease: int
    order: Order


@dataclass(frozen=True)
class LeaseEnded:
    """Comes at most once for a lease, and not for one that the job has released."""

    lease: int
    ending: Ending | None
    """None if it ended while the job was out of touch."""


@dataclass(frozen=True)
class ShapeRefused:
    """The cluster can never grant this request. The manager repeats it while the job goes on asking."""

    shape: int
    reason: str


@dataclass(frozen=True)
class JobEnded:
    job_id: str
    outcome: str
    reason: str


JobUpdate = JobAccepted | LeaseGranted | LeaseOrdered | LeaseEnded | ShapeRefused | JobEnded
