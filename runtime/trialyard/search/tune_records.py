"""What the policy around Tune's algorithms remembers of each trial."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from trialyard.model.param_space import SampledValues

PENDING, RUNNING, PAUSED, TERMINATED, ERROR = "PENDING", "RUNNING", "PAUSED", "TERMINATED", "ERROR"
"""The statuses of Tune's trials."""
CONTINUE, PAUSE, STOP, NOOP = "CONTINUE", "PAUSE", "STOP", "NOOP"
"""The answers of its schedulers."""


class Repeat(NamedTuple):
    """The last result that an attempt has repeated, and the name of the last checkpoint among those."""

    result: dict[str, Any]
    checkpoint: str | None


@dataclass(eq=False)
class Save:
    """A checkpoint that a trial has been asked for."""

    is_for_scheduler: bool = False
    has_arrived: bool = False
    result: Any = None
    """Tune's record of it, with a checkpoint of None if the trial could not make one."""


@dataclass(eq=False)
class Record:
    """One of Tune's trials, and what the controller knows of it."""

    trial: Any
    number: int
    sampled: SampledValues | None = None
    """None until it has been suggested to the controller."""
    resources: object = None
    checkpoint: Any = None
    """Tune's record of the one that the controller would restart it from."""
    releases: int = 0
    attempt: int | None = None
    """The one whose reports count."""
    step: int = 0
    """How many reports the controller has of it."""
    judged_step: int = 0
    """The last of those that has been passed on since it was released."""
    repeat: Repeat | None = None
    is_waiting: bool = False
    """The trial stands at a report until it gets an instruction."""
    result: dict[str, Any] | None = None
    """The last, as the trial gave it."""
    reported_checkpoint: Any = None
    """The checkpoint that came with that result, until a save has taken it."""
    save: Save | None = None
    decision: str = CONTINUE
    """To carry out once the save has arrived."""
    is_pruned: bool = False


class SaveArrived(NamedTuple):
    record: Record
