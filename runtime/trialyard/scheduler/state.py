"""The records that the core keeps. Only the core changes them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TypeVar

from trialyard.model.job_updates import Controls, Progress, Speed
from trialyard.model.quantities import Amounts, total_of
from trialyard.model.queues import QueueConfig
from trialyard.model.request import Request
from trialyard.model.slots import Ending, Order, SlotActivity
from trialyard.model.specs import JobSpec, NodeSpec, Owner, Submission
from trialyard.scheduler.free_resources import FreeResources, Piece
from trialyard.scheduler.variants import Variant

Value = TypeVar("Value")

# These are immutable, so all jobs and leases can start with the same ones.
_NO_CONTROLS, _NO_PROGRESS, _NO_SPEED = Controls(), Progress(), Speed()


class NodeState(StrEnum):
    ALIVE = "alive"
    DRAINING = "draining"
    DEAD = "dead"


@dataclass(eq=False, slots=True)
class Node:
    spec: NodeSpec
    free: FreeResources
    """Its total less our leases. `offered` also takes away what is held outside them."""
    state: NodeState = NodeState.ALIVE
    outside: dict[str, int] = field(default_factory=dict)
    leases: dict[int, "Lease"] = field(default_factory=dict)
    problem: str = ""
    """Why it gets no work although it lives; empty if it is well. See `health.py`."""
    outside_by_job: dict["Job", dict[str, int]] = field(default_factory=dict)
    """The parts of `outside` that are the Ray Data work of trials. The rest is plain Ray jobs'."""
    outside_gpus: dict[int, int] = field(default_factory=dict)
    """Like the next two it is by the index of a GPU: the units that Ray workers outside leases use."""
    gpu_problems: dict[int, str] = field(default_factory=dict)
    """Why a GPU gets no work."""
    quiet_since: dict[int, float] = field(default_factory=dict)
    """Since when a GPU has been measured to do nothing."""
    memory_enforcement: str = ""

    @property
    def takes_work(self) -> bool:
        return self.state == NodeState.ALIVE and not self.problem

    def by_index(self, by_gpu_id: Mapping[str, Value]) -> dict[int, Value]:
        """Leaves out the ids that none of its GPUs has."""
        ids = map(self.spec.gpu_id, range(len(self.free.devices)))
        return {index: by_gpu_id[each] for index, each in enumerate(ids) if each in by_gpu_id}

    def unused(self) -> FreeResources:
        """What neither leases nor plain Ray jobs hold."""
        return (
            self.free.without(self.outside, self.outside_gpus)
            if self.outside or self.outside_gpus
            else self.free
        )

    def offered(self) -> FreeResources:
        return self.unused().without_devices(self.gpu_problems) if self.gpu_problems else self.unused()


@dataclass(slots=True)
class Use:
    """What a queue holds, the part of it that non-adaptive work holds, and each user's part."""

    total: dict[str, int] = field(default_factory=dict)
    non_adaptive: dict[str, int] = field(default_factory=dict)
    by_user: dict[str, dict[str, int]] = field(default_factory=dict)

    def of(self, user: str) -> dict[str, int]:
        return self.by_user.get(user, {})


@dataclass(eq=False, slots=True)
class Queue:
    name: str
    config: QueueConfig
    retired: bool = False
    """It has left the configuration, and takes no new jobs."""
    allocated: Use = field(default_factory=Use)
    """What its leases hold on the nodes now, those that are still being cleaned up included."""
    charged: Use = field(default_factory=Use)
    """What counts towards its share: without ending leases and, during a pass, with its nominations."""
    past_use: dict[str, dict[str, float]] = field(default_factory=dict)
    """By user. See `past_use.py`."""


class DriverState(StrEnum):
    """Of the process that the head runs for a submitted job."""

    NONE = "none"
    STARTING = "starting"
    CONNECTED = "connected"
    LEAVING = "leaving"
    """It has been told to exit."""
    KILLED = "killed"


@dataclass(eq=False, slots=True)
class Hosting:
    """What is particular to a submitted job. See `hosting.py`."""

    submission: Submission
    driver: DriverState = DriverState.NONE
    drivers: int = 0
    """How many have been started, which numbers the latest."""
    crashes: int = 0
    """Of its drivers, in a row."""
    has_run: bool = False
    """Some driver has connected."""
    is_due: bool = False
    """It needs a driver for something that takes no lease, such as marking a trial as stopped."""
    trials_left: int = 0
    """As of the latest driver's start. The fields below are not stored."""
    busy_at: float = 0.0
    deadline: float = math.inf
    """When the driver is killed, unless it has connected or exited by then."""
    is_overdue: bool = False

    @property
    def is_dismissed(self) -> bool:
        return self.driver in (DriverState.LEAVING, DriverState.KILLED)


@dataclass(eq=False, slots=True)
class Job:
    number: int
    spec: JobSpec
    queue: Queue
    submitted_at: float
    owner: Owner = field(default_factory=Owner)
    submitted_unix: float = 0.0
    """Like every Unix time here it is only a record, and 0 if it is not known. No decision depends on it."""
    ended_unix: float = 0.0
    is_past: bool = False
    """It ended before the last stop, or is back from the history. Only a list of all jobs shows it."""
    outcome: str = ""
    """`finished`, `failed` or `cancelled`; empty while it is active."""
    outcome_reason: str = ""
    abandoned: bool = False
    """It ended because its driver stayed disconnected, so the same driver may take it up again."""
    suspended: bool = False
    """Its driver is stopped, so its demand is set aside. Not stored: a restart closes every stream anyway."""
    set_aside: bool = False
    """It is granted nothing for now: it is suspended or paused, or its driver has been dismissed."""
    exit_status: int = 0
    """Once it has ended, what `trialyard wait` exits with."""
    controls: Controls = _NO_CONTROLS
    applied: int = 0
    """The revision of `controls` that its driver has acted on."""
    hosting: Hosting | None = None
    """None if it is attached: its driver is a process of its user's."""
    on_head: bool = False
    """Its driver is attached on the head's machine, so the manager can reach its experiment."""
    driver_node_name: str = ""
    """Where that driver is, and so its experiment. The node itself may be long gone when somebody asks."""
    revision: int = 0
    running: int = 0
    pending: int = 0
    progress: Progress = _NO_PROGRESS
    """For display only, so a change of it alone is not worth a write to the store."""
    asks: dict[int, "Ask"] = field(default_factory=dict)
    leases: dict[int, "Lease"] = field(default_factory=dict)
    feasible: set[int] = field(default_factory=set)
    """The shapes that the cluster could hold at some time."""
    fitted: dict[str, int] = field(default_factory=dict)
    """The most of each resource that one of those has asked for in its present queue. If a reload has since
    made the quotas too tight for that, it waits and is not refused. Unlike shapes, it outlasts a driver."""
    charged: dict[str, int] = field(default_factory=dict)
    outside: dict[str, int] = field(default_factory=dict)
    """What its trials' Ray Data work holds outside its leases. It is not charged, and not stored."""
    share: float = 0.0
    ever_lost_idle_gpus: bool = False
    """It has lost a lease for its idle GPUs, and so takes no other job's. Two jobs whose trials begin with a
    long idle phase would otherwise kill each other for ever. Not stored.
    """
    just_lost_idle_gpus: bool = False
    """True for one `idle_gpu_timeout` after such a loss. Meanwhile it preempts nobody, so that it cannot take
    its GPUs straight back. Not stored.
    """

    @property
    def id(self) -> str:
        return f"job-{self.number}"

    @property
    def user(self) -> str:
        return self.owner.user

    @property
    def priority(self) -> int:
        return self.spec.options.priority

    @property
    def title(self) -> str:
        return f"{self.spec.name} ({self.id})"

    @property
    def state(self) -> str:
        if self.outcome or self.controls.paused:
            return self.outcome or "paused"
        live = any(not lease.ending for lease in self.leases.values())
        return "running" if live or (self.is_script and not self.needs_driver) else "waiting"

    @property
    def num_samples(self) -> int:
        return max(self.spec.num_samples, self.controls.num_samples)

    @property
    def trials(self) -> int:
        return self.spec.trials + (self.num_samples - self.spec.num_samples) * self.spec.grid_size

    @property
    def is_script(self) -> bool:
        return bool(self.hosting and self.hosting.submission.is_script)

    @property
    def is_kept(self) -> bool:
        """It stays until it is deleted: it was submitted, or a submitted script began it."""
        return bool(self.hosting or self.spec.script)

    @property
    def has_known_request(self) -> bool:
        return bool(self.hosting and self.hosting.submission.request)

    @property
    def needs_driver(self) -> bool:
        """It was submitted, and has no driver now."""
        return self.hosting is not None and self.hosting.driver == DriverState.NONE

    @property
    def is_over(self) -> bool:
        """It has ended, and the head runs no driver that could still write its files."""
        return bool(self.outcome) and (not self.hosting or self.needs_driver)

    def note_fitted(self, asks: Iterable["Ask"]) -> None:
        for ask in asks:
            if ask.shape in self.feasible and not ask.refusal:
                for name, units in ask.amounts.items():
                    self.fitted[name] = max(units, self.fitted.get(name, 0))

    def has_driver(self, driver: int) -> bool:
        """Whether the driver with this number is the job's present one. An attached driver has 0."""
        return driver == self.hosting.drivers and not self.needs_driver if self.hosting else not driver


@dataclass(eq=False, slots=True)
class Ask:
    """A job's demand for leases of one request shape."""

    job: Job
    shape: int
    request: Request
    wanted: int = 0
    """Leases that it could use now, those that it holds included."""
    held: int = 0
    nominated: int = 0
    """During a pass, the leases that it will get once others have given way."""
    refusal: str = ""
    variants: list[Variant] = field(init=False)
    amounts: dict[str, int] = field(init=False)
    """Those of the first variant. `Ledger.fit_to_gpus` keeps both up to date."""

    def __post_init__(self) -> None:
        self.amounts = total_of(self.request.bundles)
        self.variants = [Variant(self.request, self.amounts)]

    @property
    def to_place(self) -> Request:
        """Its request with the conditions on its devices, in the variant that may go on any size of GPU."""
        return self.variants[0].request

    def to_place_within(self, amounts: Amounts) -> Request:
        """Likewise, in the variant that has these amounts, which are those that a quota has allowed."""
        return next(each.request for each in self.variants if each.amounts == amounts)

    @property
    def has_fitted(self) -> bool:
        """Whether its job has asked for as much before, and was not refused. See `Job.fitted`."""
        return all(units <= self.job.fitted.get(name, 0) for name, units in self.amounts.items())

    @property
    def unmet(self) -> int:
        """How many more leases it should be granted."""
        missing = self.wanted - self.held - self.nominated
        return missing if missing > 0 and not self.refusal and not self.job.set_aside else 0


@dataclass(eq=False, slots=True)
class Lease:
    id: int
    ask: Ask
    pieces: tuple[Piece, ...]
    granted_at: float
    since: float
    """When its current trial started."""
    charged_unix: float = 0.0
    """Since when it counts as usage of its job's present queue."""
    limit_at_start: float = 0.0
    """Its queue's `max_trial_time` when its current trial started, or what a reload has raised that to."""
    slot: SlotActivity = SlotActivity.STARTING
    runs: int = 0
    trial: int | None = None
    """The number of the trial that its slot started last, or that it was resized for."""
    speed: Speed = _NO_SPEED
    """That trial's. Neither is stored, since the driver repeats both to a manager that has restarted."""
    is_restored: bool = False
    """It was read from the store, and its driver has not reported on it since."""
    is_spared_while_starting: bool = False
    """It is its ask's first lease, or others gave way for it. Fair share leaves it alone while it starts."""
    order: Order = Order.KEEP
    deadline: float | None = None
    preempted_by: str = ""
    """For display, while its trial is asked to leave: the job that it gives way to, or what else takes it."""
    keep: tuple[int, ...] = ()
    """In a resize, the pieces that pass to the lease that follows this one."""
    over_quota: bool = False
    """Its job has moved to a queue that has no room for it."""
    has_shrunk: bool = False
    """It follows a lease that was larger. Not stored."""
    target_size: int = 0
    """While it is about to grow, the size for which other leases are shrunk; otherwise 0. Not stored."""
    awaits_others_since: float | None = None
    """When its growth began to wait for other leases to shrink. Not stored."""
    growable_since: float | None = None
    """Since when the room that it would grow into has been free. Not stored."""
    is_warned: bool = False
    """Its order and deadline are for its idle GPUs."""
    ending: Ending | None = None
    ending_reason: str = ""
    """What the agent that had it ended has found."""
    uncleaned: set[str] = field(default_factory=set)
    """Nodes that have yet to confirm that its processes are gone."""
    lost: set[str] = field(default_factory=set)
    """Nodes that died under it. A node of the same name that joins later holds no part of it."""

    @property
    def job(self) -> Job:
        return self.ask.job

    @property
    def nodes(self) -> list[str]:
        return list({piece.node: None for piece in self.pieces})

    @property
    def gpus(self) -> list[tuple[str, int]]:
        """The node and the index of each."""
        return [(piece.node, device) for piece in self.pieces for device in piece.devices]

    @property
    def size(self) -> int:
        """How many replicas or learners it has."""
        return len(self.pieces) - self.ask.request.first_rank

    @property
    def is_grown(self) -> bool:
        """It is elastic, and has pieces beyond the least that its request needs."""
        return len(self.pieces) > len(self.ask.request.bundles)

    @property
    def grows_by(self) -> dict[str, int]:
        """If it is elastic, the amounts of one more bundle."""
        return dict(self.pieces[-1].bundle)

    @property
    def is_sized_by_gain(self) -> bool:
        return bool(self.job.spec.progress_metric and self.ask.request.spare)

    @property
    def time_limit(self) -> float:
        """For its current trial, or 0. A limit that is set or lowered spares the trials that are running."""
        present = self.limit_at_start if self.ending else self.job.queue.config.max_trial_time
        return self.limit_at_start and present and max(self.limit_at_start, present)

    def counted(self) -> tuple[Piece, ...]:
        """The pieces that count towards its job's share."""
        return tuple(self.pieces[index] for index in self.keep) if self.ending else self.pieces


def amounts_of(pieces: Sequence[Piece]) -> dict[str, int]:
    return dict(pieces[0].bundle) if len(pieces) == 1 else total_of([piece.bundle for piece in pieces])
