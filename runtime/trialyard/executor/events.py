"""Everything that can happen to the controller. One about a slot that has closed changes nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from trialyard.model.job_updates import JobUpdate
from trialyard.model.messages import Instruction, Message, Outcome, Ready
from trialyard.model.resources import Layout
from trialyard.storage.records import ConfigRow, TrialRow


@dataclass(frozen=True, slots=True)
class Tick:
    """Follows each batch of other events. Trials are assigned, timers fire and changes are committed."""


@dataclass(frozen=True, slots=True)
class ClusterChanged:
    capacity: Mapping[str, int]
    """The total of the living nodes."""
    nodes: int
    """How many of them offer a CPU or a GPU."""


@dataclass(frozen=True, slots=True)
class Interrupted:
    """Ctrl-C or a signal. The first lets trials checkpoint, and a second that `insists` does not wait."""

    insists: bool = True


@dataclass(frozen=True, slots=True)
class ShuttingDown:
    """The driver is about to exit, whatever the trials are doing."""


# From the trial policy


@dataclass(frozen=True, slots=True)
class TrialSuggested:
    config: ConfigRow
    layout: Layout | str
    """The resources that it needs, or why the `resources` function could not say."""


@dataclass(frozen=True, slots=True)
class TrialRecalled:
    """A trial that an earlier driver stored. These come before all other events."""

    row: TrialRow
    config: ConfigRow
    layout: Layout | str | None
    """None if it has ended."""


@dataclass(frozen=True, slots=True)
class Judged:
    trial: int
    attempt: int
    instruction: Instruction


# From a policy that schedules. Each trial that it suggests, or that is recalled, waits until it is released.


@dataclass(frozen=True, slots=True)
class TrialReleased:
    """The trial joins the end of the line for a slot."""

    trial: int
    number: int
    """Counts this trial's releases, from 1."""
    max_failures: int | None = None
    """In place of the sweep's."""


@dataclass(frozen=True, slots=True)
class TrialPaused:
    """Its attempt ends at a report, and it waits until it is released again."""

    trial: int


@dataclass(frozen=True, slots=True)
class TrialChanged:
    """What a paused trial, or one that has yet to be released, starts with next time."""

    config: ConfigRow
    layout: Layout | str
    checkpoint: str | None = None
    """The name under which it has arrived."""
    covered: int = 0
    """With a checkpoint, how many of the trial's reports stay in its history."""

    @property
    def trial(self) -> int:
        return self.config.trial


@dataclass(frozen=True, slots=True)
class TrialStopped:
    trial: int
    outcome: Outcome
    """`COMPLETED` or `STOPPED`."""
    is_pruned: bool


@dataclass(frozen=True, slots=True)
class SearchEnded:
    """No further trial will be suggested, however many were planned."""


# From slots. A slot is named by its lease, and its `generation` rises each time its workers are replaced.


@dataclass(frozen=True, slots=True)
class SlotReady:
    slot: int
    generation: int
    ranks: Sequence[Ready] | None
    """None if the trainable cannot be forked."""


@dataclass(frozen=True, slots=True)
class SlotMessages:
    slot: int
    generation: int
    rank: int
    messages: Sequence[Message]


class Breakage(StrEnum):
    NOT_PLACED = "Ray did not place it"
    """A plain Ray job took the resources first, or the node has just died."""
    ENVIRONMENT = "its runtime environment could not be set up"
    SCRATCH = "its node's scratch folder is full or gone"
    UNREADABLE_CHECKPOINT = "a stored checkpoint could not be read"
    DIED = "its worker died"


@dataclass(frozen=True, slots=True)
class SlotBroke:
    slot: int
    generation: int
    rank: int
    breakage: Breakage
    error: str = ""
    trial: int | None = None
    """Whose checkpoint could not be read."""


@dataclass(frozen=True, slots=True)
class SlotRemoved:
    """Ray has nothing left in a slot that was closed."""

    slot: int


TrialOrder = TrialReleased | TrialPaused | TrialChanged | TrialStopped
SlotEvent = SlotReady | SlotMessages | SlotBroke
Event = (
    Tick
    | ClusterChanged
    | Interrupted
    | ShuttingDown
    | TrialSuggested
    | TrialRecalled
    | Judged
    | TrialOrder
    | SearchEnded
    | SlotEvent
    | SlotRemoved
    | JobUpdate
)
