"""The job protocol's values: the state that a job sends to the manager, and the updates that it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trialyard.model.durations import format_duration
from trialyard.model.options import Options
from trialyard.model.request import Request
from trialyard.model.slots import Ending, Order, SlotActivity

DISMISSED = "dismissed"
"""The outcome that a submitted job's driver is told when it should exit although its job goes on."""


class Place(NamedTuple):
    """The node that holds one bundle of a lease."""

    node: str
    ray_id: str
    gpu_ids: tuple[str, ...] = ()
    gpu_amount: int = 0
    """In units, of all those devices together."""


class Speed(NamedTuple):
    """What the driver has measured of an elastic trial, by its job's `progress_metric`."""

    rates: tuple[tuple[int, float], ...] = ()
    """Each size that it has run at, in replicas or learners and ascending, with its progress a second."""
    restart_seconds: float = 0.0
    """From the grant of a slot until a trial in it makes progress, which is what a resize costs."""
    replica_seconds: float = 0.0
    """How much it has had so far: the time that it has trained, times its size."""
    attempt_seconds: float = 0.0
    """How long it has trained since it last started."""
    expired: tuple[tuple[int, float], ...] = ()
    """As `rates`, for larger sizes that were measured so early that they may be tried again.

    They explain a size to users, and have no part in choosing it.
    """


class SlotView(NamedTuple):
    activity: SlotActivity
    runs: int
    """How many trials the slot has started."""
    trial: int | None = None
    """The last of them."""
    speed: Speed | None = None
    """That trial's. None unless it is elastic, and its job names a `progress_metric`."""


class Progress(NamedTuple):
    total: int = 0
    done: int = 0
    failed: int = 0
    metric: str = ""
    best: float | None = None
    best_is_unfinished: bool = False
    """`best` is the score so far of a trial that has not ended, so it may yet get worse."""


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
    applied: int = 0
    """The revision of the `Controls` that the driver has stored and acted on."""
    ended_unstopped: tuple[int, ...] = ()
    """Those of the controls' `stopped` trials that had ended by themselves."""


@dataclass(frozen=True)
class Controls:
    """All that users have changed of a job. Each field says what should be true and not what to add, so a
    driver that gets it twice, or a later driver of the same job, does nothing twice.
    """

    revision: int = 0
    """Rises with each change."""
    paused: bool = False
    """The manager recalls a paused job's leases and grants it none."""
    max_concurrent_trials: int | None = None
    """None leaves the sweep's own, and 0 lifts it."""
    num_samples: int = 0
    """It counts only if it is above the sweep's own."""
    stopped: tuple[int, ...] = ()
    """The trials that are to end as stopped. Some may not have been drawn yet."""


@dataclass(frozen=True)
class Change:
    """What one command changes of a job. Each default leaves it as it is."""

    paused: bool | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    max_concurrent_trials: int | None = None
    add_samples: int = 0
    stop_trial: int | None = None


@dataclass(frozen=True)
class JobAccepted:
    job_id: str


@dataclass(frozen=True)
class LeaseGranted:
    """Comes once for a lease, and before any other update about it."""

    lease: int
    shape: int
    places: tuple[Place, ...]
    trial: int | None = None
    """If it follows a resize, the trial that it was sized for."""

    def of(self, request: Request) -> Request:
        """What the lease holds, if its shape is this request."""
        return request.as_granted([place.gpu_amount for place in self.places])


@dataclass(frozen=True)
class LeaseOrdered:
    lease: int
    order: Order
    preempted_by: str = ""
    """As in the scheduler's `Lease`."""


@dataclass(frozen=True)
class LeaseWarned:
    """Its GPUs are idle, and it will be ended unless they are used or nobody waits any more."""

    lease: int
    text: str


class Overrun(NamedTuple):
    """Of a lease that has timed out."""

    run: int
    """Which of its slot's trials the manager has timed, as in `SlotView.runs`."""
    limit_seconds: float

    def __str__(self) -> str:
        limit = format_duration(self.limit_seconds)
        return f"it ran for longer than the max_trial_time of its queue, {limit}"


@dataclass(frozen=True)
class LeaseEnded:
    """Comes at most once for a lease, and not for one that the job has released."""

    lease: int
    ending: Ending | None
    """None if it ended while the job was out of touch."""
    overrun: Overrun | None = None
    reason: str = ""
    """If its node's agent has had it ended, what that found."""


@dataclass(frozen=True)
class ShapeRefused:
    """The cluster can never grant this request. The manager repeats it while the job goes on asking."""

    shape: int
    reason: str


@dataclass(frozen=True)
class Steered:
    """Comes once for each revision that the driver sees, before the orders for leases that follow from it."""

    controls: Controls
    options: Options


@dataclass(frozen=True)
class JobEnded:
    job_id: str
    outcome: str
    reason: str


JobUpdate = (
    JobAccepted | LeaseGranted | LeaseOrdered | LeaseWarned | LeaseEnded | ShapeRefused | Steered | JobEnded
)
