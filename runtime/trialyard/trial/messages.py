"""What the executor, a slot's supervisor and the process that runs a trial tell each other.

    executor --commands--> supervisor --commands--> runner
    executor <--events---- supervisor <--events---- runner

Each hop keeps its order, and a slot's messages are dropped with its lease, so none can come late.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple


@dataclass(frozen=True)
class Rules:
    """The settings of a sweep that apply inside its trials."""

    metric: str | None = None
    stop: dict[str, float] = field(default_factory=dict)
    timeout: float | None = None
    reuse: bool = False
    verdicts: bool = False
    """A report with a score waits to hear whether the trial is stopped early."""
    experiment: str = ""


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


class Outcome(StrEnum):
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


class Piece(NamedTuple):
    """A part of a trial's checkpoint, on its way in either direction. `data` is None for a folder."""

    trial: int
    path: str
    mode: int
    data: bytes | None


# Commands


class Task(NamedTuple):
    trial: int
    picks: bytes
    reports: int
    """How many reports its checkpoint covers."""
    restore: bool
    env: dict[str, str]


class Withdraw(NamedTuple):
    """Takes back every task that has not started."""


class GiveWay(NamedTuple):
    trial: int


class Abort(NamedTuple):
    trial: int


class Verdict(NamedTuple):
    trial: int
    stop: bool


class Taken(NamedTuple):
    """A checkpoint has left the node's spool."""


# Events


class Started(NamedTuple):
    trial: int


class Reported(NamedTuple):
    trial: int
    metrics: str | None
    """JSON. None when only a checkpoint is saved."""
    score: float | None
    checkpoint: str | None
    """Its folder in the spool. The executor has been sent its pieces."""
    verdict: bool = False
    """The trial waits for a `Verdict`."""
    final: Outcome | None = None
    """It ends the trial, so the report and the end are stored together."""


class Leaving(NamedTuple):
    """The attempt is over, though the trial's code may still be unwinding."""

    outcome: Outcome


class Output(NamedTuple):
    trial: int
    text: str


class Peak(NamedTuple):
    """Sent as it grows, since Ray may kill the supervisor for the trial's memory."""

    trial: int
    bytes: int


class Ended(NamedTuple):
    trial: int
    outcome: Outcome
    error: str = ""
    seconds: float = 0.0


Command = Task | Piece | Withdraw | GiveWay | Abort | Verdict
Event = Started | Reported | Piece | Output | Peak | Ended


def trial_id(number: int) -> str:
    return f"trial-{number:05d}"
