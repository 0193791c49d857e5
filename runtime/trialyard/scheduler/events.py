"""Everything that can happen to the core. A late or repeated event changes nothing."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trialyard.model.job_updates import Change, Progress, Speed
from trialyard.model.quantities import Amounts
from trialyard.model.queues import QueueConfig
from trialyard.model.request import Request
from trialyard.model.slots import Ending, SlotActivity
from trialyard.model.specs import JobSpec, NodeSpec, Owner, Submission
from trialyard.scheduler.past_use import Averages
from trialyard.scheduler.state import Job


@dataclass(frozen=True)
class Configured:
    """The cluster's file was read. It is refused if it leaves out a queue that has active jobs."""

    queues: Mapping[str, QueueConfig]
    max_drivers: int
    half_life: float = 0.0
    past_use: Averages = field(default_factory=dict)


@dataclass(frozen=True)
class ClusterStopped:
    """The head was stopped on purpose, which has ended every node and driver. It has now started again."""

    at_unix: float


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
class NodeLeft:
    """It was stopped on purpose. The pid tells it from a node that has taken its name since."""

    name: str
    agent_pid: int


@dataclass(frozen=True)
class NodeDrained:
    name: str
    draining: bool = True


@dataclass(frozen=True)
class NodeProblem:
    """The node's agent says why the node cannot run trials. An empty problem says that it can again."""

    ray_id: str
    problem: str


@dataclass(frozen=True)
class NodeFindings:
    """All that the node's agent has found out about its GPUs, by their ids, and about its leases."""

    ray_id: str
    gpu_problems: Mapping[str, str] = field(default_factory=dict)
    outside_gpus: Mapping[str, int] = field(default_factory=dict)
    leases_to_end: Sequence[tuple[int, Ending, str]] = ()
    """Each with the reason."""
    memory_enforcement: str = ""


@dataclass(frozen=True)
class GpusQuiet:
    """These GPUs of the node were measured to do nothing. The others are busy, or could not be measured."""

    ray_id: str
    gpu_ids: Collection[str]


@dataclass(frozen=True)
class NodeFault:
    """A driver says that a slot failed because of its node, which then gets no work for a while."""

    ray_id: str
    problem: str


@dataclass(frozen=True)
class SlotsUnattended:
    """All the leases whose slots have finished their trials and wait for a driver that does not come.

    It replaces the last such event, and matters only for jobs that are, or later become, suspended.
    """

    leases: tuple[int, ...]


@dataclass(frozen=True)
class OutsideUse:
    """What is held outside leases, as by plain Ray jobs, by the `ray_id` of every node where anything is."""

    by_node: Mapping[str, Amounts]
    shares: Sequence[tuple[str, int, Amounts]] = ()
    """The parts of it that trials' Ray Data work holds, each with its `ray_id` and its trial's lease."""


@dataclass(frozen=True)
class Cleaned:
    """These leases have no process left on the node."""

    ray_id: str
    leases: tuple[int, ...]


@dataclass(frozen=True)
class JobConnected:
    """A driver connected, for the first time or again. If its job was suspended, that is over."""

    spec: JobSpec
    owner: Owner = field(default_factory=Owner)


@dataclass(frozen=True)
class JobAbsent:
    """Its driver's stream closed. Unless the driver opens another soon, the job fails."""

    job: int
    driver: int = 0


@dataclass(frozen=True)
class JobSuspended:
    """Its driver is connected but silent, as after Ctrl-Z. The job keeps only the leases that run a trial."""

    job: int


@dataclass(frozen=True)
class JobResumed:
    """Its driver is back, and the demand that it last stated holds again."""

    job: int


@dataclass(frozen=True)
class Demand:
    shape: int
    request: Request
    wanted: int


@dataclass(frozen=True)
class SlotReport:
    lease: int
    state: SlotActivity
    runs: int = 0
    """Rises when the slot starts another trial."""
    trial: int | None = None
    speed: Speed | None = None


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
    applied: int = 0
    """The revision of the job's controls that the driver has acted on."""
    driver: int = 0
    """As in `JobSpec`. What an earlier driver of the job says changes nothing."""
    progress: Progress | None = None


@dataclass(frozen=True)
class JobEnded:
    job: int
    outcome: str
    reason: str = ""
    exit_status: int | None = None
    """By default 0 for a job that finished, and 1 for any other."""
    driver: int | None = None
    """None if it is not the driver that ends the job."""
    applied: int = 0
    progress: Progress | None = None


@dataclass(frozen=True)
class JobSubmitted:
    """The head has the job's files, and is to run its driver."""

    spec: JobSpec
    submission: Submission
    owner: Owner = field(default_factory=Owner)


@dataclass(frozen=True)
class JobSteered:
    """Unlike the other events it counts again if it is repeated, as does the command that it stands for."""

    job: int
    change: Change


@dataclass(frozen=True)
class JobReopened:
    """A sweep that has ended on the head is to be resumed there."""

    job: int
    folder: str
    add_samples: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class JobsUnarchived:
    """An ended job, or a script and then its sweeps, come back from the history to be resumed or deleted."""

    jobs: Sequence[Job]


@dataclass(frozen=True)
class JobDeleted:
    job: int


@dataclass(frozen=True)
class DriverExited:
    """The process of a submitted job's driver is gone, with all that it started."""

    job: int
    driver: int
    cause: str = ""
    """Such as "was killed by SIGKILL"."""
    with_head: bool = False
    """It ended while the manager was down, most likely with the whole head."""


Event = (
    Configured
    | ClusterStopped
    | NodeJoined
    | NodeAbsent
    | NodeLeft
    | NodeDrained
    | NodeProblem
    | NodeFindings
    | GpusQuiet
    | NodeFault
    | SlotsUnattended
    | OutsideUse
    | Cleaned
    | JobConnected
    | JobAbsent
    | JobSuspended
    | JobResumed
    | JobUpdated
    | JobEnded
    | JobSubmitted
    | JobSteered
    | JobReopened
    | JobsUnarchived
    | JobDeleted
    | DriverExited
)
