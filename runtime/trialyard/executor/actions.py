"""Everything that the controller can ask of the shell. What is for the policy is in search/questions.py."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trialyard.executor.states import StateChanged
from trialyard.model.job_updates import JobState, Place
from trialyard.model.messages import Command, Output, Task
from trialyard.model.resources import Layout
from trialyard.search.questions import Question
from trialyard.storage.records import Batch


@dataclass(frozen=True, slots=True)
class Commit:
    """Carried out before any action that a slot, the manager or the user could notice."""

    batch: Batch


@dataclass(frozen=True, slots=True)
class Exit:
    """The driver's work is over. `error` is what `ty.run` raises."""

    error: BaseException | None = None


# To slots


@dataclass(frozen=True, slots=True)
class OpenSlot:
    """With a higher `generation` than before, it replaces the slot's workers."""

    slot: int
    generation: int
    layout: Layout
    """With as many bundles as the lease has."""
    places: Sequence[Place]
    forked: bool


@dataclass(frozen=True, slots=True)
class Assign:
    slot: int
    tasks: Sequence[Task]
    variables: Sequence[dict[str, str]]
    """For each rank, the environment variables that its tasks get."""


@dataclass(frozen=True, slots=True)
class Send:
    """To every rank of the slot."""

    slot: int
    commands: Sequence[Command]


@dataclass(frozen=True, slots=True)
class CloseSlot:
    slot: int


# To the manager


@dataclass(frozen=True, slots=True)
class UpdateJob:
    state: JobState


@dataclass(frozen=True, slots=True)
class ReleaseLease:
    lease: int


@dataclass(frozen=True, slots=True)
class ReportFault:
    place: Place
    problem: str


# To the user


@dataclass(frozen=True, slots=True)
class ShowSubmitted:
    job_id: str


@dataclass(frozen=True, slots=True)
class ShowFailure:
    trial: int
    config: str
    error: str
    is_retried: bool


@dataclass(frozen=True, slots=True)
class ShowNodeFault:
    node: str
    problem: str


@dataclass(frozen=True, slots=True)
class ShowStopping:
    """After an interrupt: how many trials the driver waits for, and how long at most."""

    trials: int
    seconds: float


@dataclass(frozen=True, slots=True)
class ShowPaused:
    is_paused: bool


@dataclass(frozen=True, slots=True)
class ShowSteered:
    changed: Mapping[str, object]
    """The new value of each setting and option that a user has changed."""
    stopped: Sequence[int]


@dataclass(frozen=True, slots=True)
class ShowBound:
    reason: str


@dataclass(frozen=True, slots=True)
class ShowWarning:
    text: str


Notice = (
    StateChanged
    | Output
    | ShowSubmitted
    | ShowFailure
    | ShowNodeFault
    | ShowStopping
    | ShowPaused
    | ShowSteered
    | ShowBound
    | ShowWarning
)
Action = (
    Commit
    | Exit
    | Question
    | OpenSlot
    | Assign
    | Send
    | CloseSlot
    | UpdateJob
    | ReleaseLease
    | ReportFault
    | Notice
)
