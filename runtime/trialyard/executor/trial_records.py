"""The controller's record of a trial, and of the trials that ask for the same resources."""

from dataclasses import dataclass, field
from operator import attrgetter

from trialyard.executor import retries
from trialyard.executor.needs import Needs
from trialyard.executor.speed_meter import SpeedMeter
from trialyard.executor.states import StateChanged, TrialState
from trialyard.model.messages import Usage
from trialyard.model.resources import Layout
from trialyard.storage.records import AttemptRow, ConfigRow, TrialRow


@dataclass(eq=False)
class Shape:
    """The trials that ask for the same resources."""

    number: int
    layout: Layout
    queue: list[tuple[int, int]] = field(default_factory=list)
    """The turn and the number of each pending or paused trial. A heap, so that one that was interrupted keeps
    its place."""
    retrying_soon: int = 0
    unfinished: int = 0
    seconds: float | None = None
    """How long its trials have lately taken."""
    refusal: str = ""
    """Why the cluster can never hold it."""
    needs: Needs = field(default_factory=Needs)


@dataclass(eq=False, slots=True)
class Trial:
    """After `config` come the fields of its `TrialRow`, and then what is not stored."""

    config: ConfigRow
    number: int
    status: str
    error: str | None
    failures: int
    preemptions: int
    pruned: int
    attempts: int
    reports: int
    score: float | None
    covered: int
    covered_score: float | None
    checkpoints: int
    checkpoint: str | None
    best_checkpoint: str | None
    best_score: float | None
    shape: Shape = field(init=False)
    state: TrialState = TrialState.PENDING
    history: list[StateChanged] = field(default_factory=list)
    slot: int = 0
    """The lease of the slot that it was last assigned to."""
    attempt: AttemptRow | None = None
    """The one that is running."""
    usage: Usage | None = None
    """Of that attempt, so far."""
    last_heard: float = 0.0
    """The latest time that the running attempt has named, by its node's clock."""
    has_saved: bool = False
    """The running attempt has stored a checkpoint."""
    failures_in_a_row: int = 0
    losses: tuple[retries.Loss, ...] = ()
    awaits_decision: bool = False
    meter: SpeedMeter | None = None
    """Once it has started, if it is elastic and its job names a `progress_metric`."""
    # The rest is set by a policy that schedules.
    turn: int = 0
    """Its place in the queue: trials get slots in the order in which the policy released them."""
    release: int = 0
    """How often the policy has released it, by which the policy recognises news of an earlier start."""
    max_failures: int | None = None
    is_held: bool = False
    """It does not wait for a slot until it is released."""
    is_leaving: bool = False
    """It was paused while it was in a slot, so what that attempt still reports is dropped."""

    def row(self) -> TrialRow:
        return TrialRow._make(_stored_fields(self))


_stored_fields = attrgetter(*TrialRow._fields)
