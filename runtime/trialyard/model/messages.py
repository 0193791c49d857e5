"""What the driver, a slot's supervisor and the process that runs a trial send each other.

    driver --commands--> supervisor --commands--> runner
    driver <--messages-- supervisor <--messages-- runner

Each hop keeps its order. Whatever can change an attempt carries the attempt's number, so that it can never
be taken for another attempt of the same trial. Times are Unix times by the node's clock.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from trialyard.model.metrics import ITERATION, number_at
from trialyard.model.script import Folders, Script

WORKER_PROTOCOL = 3
"""Raise it when a driver can no longer use the workers of the last release. The first release sent none."""
_LEAST_CLEANUP_SECONDS = 2
"""Even with no grace period, a process must get to flush its files."""


@dataclass(frozen=True)
class Rules:
    """The settings of a sweep that apply inside its trials."""

    metric: str | None = None
    stop: dict[str, float] = field(default_factory=dict)
    timeout: float | None = None
    reuse: bool = False
    judged: bool = False
    """A report with a score waits for the trial policy's `Decision`."""
    experiment: str = ""
    grace_period: float = 30.0
    scheduled: bool = False
    """Every report waits for a `Decision`, with a score or without."""

    @property
    def cleanup_seconds(self) -> float:
        """How long a trial may take to clean up once its attempt is over."""
        return max(self.grace_period, _LEAST_CLEANUP_SECONDS)

    def stops_at(self, metrics: Mapping[str, Any], step: int) -> bool:
        """The stop rule: whether a trial's report number `step` reaches a bound of `stop`."""
        for name, bound in self.stop.items():
            value = step if name == ITERATION else number_at(metrics, name)
            if value is not None and value >= bound:
                return True
        return False


@dataclass(frozen=True)
class Setup:
    """One rank of one slot."""

    lease: int
    rank: int
    world_size: int
    bundles: list[dict[str, float]]
    env_runners: int
    learners: int
    rules: Rules
    package: str
    """The name of the folder that holds the shipped code; empty if there is none."""
    sys_path: list[str]
    cwd: str
    sweep: str = ""
    """It tells this experiment's trial folders from those of others, and stays the same after a resume."""
    script: Script = field(default_factory=Script)
    folders: Folders = field(default_factory=Folders)
    env: dict[str, str] = field(default_factory=dict)
    """The rank's variables that are known this early. Some libraries read them as they are imported."""
    manager_port: int = 0
    token_prefix: str = ""
    experiment_path: str = ""
    driver_node: str = ""
    """With these four, a trial that runs a trainer of Ray Train finds its own job."""
    gpus: tuple[str, ...] = ()
    """Those that a replica sees, which may be more than its own."""


class Variables(NamedTuple):
    """The driver's environment variables, for its trials."""

    inherited: dict[str, str]
    """A node's own value of one of these stays."""
    set_by_script: dict[str, str]
    env_vars: dict[str, str]


class Ready(NamedTuple):
    """What a rank's worker says of itself once it has started."""

    ip: str
    port: int
    """Kept free for the rendezvous of this slot's replicas."""


class Usage(NamedTuple):
    """What one rank of an attempt has used so far. None is not measured."""

    peak_memory_bytes: int = 0
    cpu_seconds: float = 0.0
    gpu_percent: float | None = None
    peak_gpu_memory_bytes: int | None = None

    @classmethod
    def most(cls, of: Collection["Usage"]) -> "Usage":
        columns = zip(*of, strict=True)
        return cls(*(max((each for each in column if each is not None), default=None) for column in columns))  # type: ignore[arg-type]


class Outcome(StrEnum):
    """How a task ended on one rank."""

    COMPLETED = "completed"
    STOPPED = "stopped"
    FAILED = "failed"
    PAUSED = "paused"
    """It gave way, and goes on from its checkpoint."""
    WITHDRAWN = "withdrawn"
    """It was taken back before it started."""
    ABORTED = "aborted"
    """Another rank ended the attempt."""
    NEEDS_ACTOR = "needs actor"
    """Its code called Ray, which a forked process cannot do."""
    NODE_FAULT = "node fault"
    """The node's scratch folder is full or gone. The slot runs no further task."""


class Piece(NamedTuple):
    """A part of a trial's checkpoint or of its folder, on its way."""

    trial: int
    path: str
    mode: int
    data: bytes | str | None
    """The next bytes of a file, the target of a symbolic link, or None for a folder."""


# Commands


class Task(NamedTuple):
    trial: int
    attempt: int
    sampled: str | bytes
    """As it is stored."""
    reports: int
    """How many reports its checkpoint covers."""
    checkpoint: str | None
    """The name, in the experiment, of the checkpoint whose pieces come before this task."""
    env: dict[str, str]
    give_way: bool = False
    """From the supervisor: a `GiveWay` came before the task started. Sent after the task, it could arrive
    too late for the trial's first checkpoint."""


class Withdraw(NamedTuple):
    """Takes back every task that has not started."""


class GiveWay(NamedTuple):
    """Asks the trial to end the attempt at its next checkpoint."""

    trial: int
    attempt: int


class Stop(NamedTuple):
    """Ends the attempt now, whether or not it reports again. Its code unwinds, as for the stop rule."""

    trial: int
    attempt: int


class Abort(NamedTuple):
    trial: int
    attempt: int


class Instruction(StrEnum):
    """What a trial is to do after the report that it waits at."""

    GO_ON = "go on"
    STOP = "stop"
    PAUSE = "pause"
    """End the attempt. The next one goes on from the latest checkpoint."""
    SAVE = "save"
    """Answer with a `Reported` that has no metrics, and a checkpoint if it can make one, and wait again."""


class Decision(NamedTuple):
    trial: int
    attempt: int
    instruction: Instruction


class Taken(NamedTuple):
    """From the supervisor: a checkpoint has left the scratch folder, which makes room for the next."""


class Exit(NamedTuple):
    """From the supervisor, to a reused process: no task follows, so it should exit as Python does. It answers
    with the same message once it has.
    """


# Messages


class Started(NamedTuple):
    trial: int
    attempt: int
    time: float


class Reported(NamedTuple):
    trial: int
    attempt: int
    time: float
    metrics: str | None
    """JSON. None when only a checkpoint is saved."""
    score: float | None = None
    checkpoint: str | None = None
    """Where it is now: in the scratch folder and then, once its pieces have arrived, in the experiment."""
    awaits_decision: bool = False
    final: Outcome | None = None
    """It ends the trial, so the report and the end are stored together."""
    payload: bytes = b""
    """For the trial policy alone, and not stored: a Tune script's result or error, with its real objects."""
    usage: Usage | None = None
    """With `final`."""


class Loading(NamedTuple):
    """To the supervisor: the trainable is being loaded, and that has not come to a halt."""


class Loaded(NamedTuple):
    """To the supervisor: the trainable is about to be called, so `trial_timeout` counts from here."""


class Leaving(NamedTuple):
    """To the supervisor: the attempt is over, though the trial's code may still be unwinding."""

    outcome: Outcome
    error: str = ""


class Output(NamedTuple):
    trial: int
    text: str


class Keeping(NamedTuple):
    """The pieces from here to the next `Kept` are of a trial's folder, and not of a checkpoint."""

    trial: int


class Kept(NamedTuple):
    """The pieces before it are the files of this attempt's folder."""

    trial: int
    attempt: int
    rank: int


class Wrote(NamedTuple):
    """The trial has written these files of the folder that all trials start in."""

    trial: int
    paths: list[str]


class Warned(NamedTuple):
    text: str
    trial: int | None = None
    """The one whose own log gets it too."""
    key: str = ""
    """If given, only the sweep's first warning with this key is shown."""


class Used(NamedTuple):
    """Sent now and then while an attempt runs, since its supervisor may be killed with it."""

    trial: int
    attempt: int
    usage: Usage
    is_last: bool = False
    """The agent is having the lease ended during this attempt, so the slot starts no other."""


class Ended(NamedTuple):
    trial: int
    attempt: int
    time: float
    outcome: Outcome
    error: str = ""
    seconds: float = 0.0
    reusable: bool = False
    """To the supervisor: the process waits for a further task."""
    usage: Usage | None = None


Command = Task | Piece | Withdraw | GiveWay | Stop | Abort | Decision
Message = Started | Reported | Piece | Keeping | Kept | Wrote | Warned | Output | Used | Ended


def trial_id(number: int) -> str:
    return f"trial-{number:05d}"
