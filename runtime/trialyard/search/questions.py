"""What the controller tells a trial policy, in the order in which it happened."""

from dataclasses import dataclass
from typing import Protocol

from trialyard.model.messages import Instruction, Outcome, Reported
from trialyard.model.param_space import SampledValues
from trialyard.storage.records import TrialRow


@dataclass(frozen=True, slots=True)
class Suggest:
    """A policy that schedules takes it as permission to draw these trials, whenever it sees fit."""

    numbers: range


@dataclass(frozen=True, slots=True)
class Judge:
    trial: int
    attempt: int
    step: int
    score: float


@dataclass(frozen=True, slots=True)
class Learn:
    """A trial has ended."""

    row: TrialRow


# Only for a policy that schedules


@dataclass(frozen=True, slots=True)
class AttemptStarted:
    trial: int
    attempt: int
    node: str
    time: float
    step: int
    """How many reports its checkpoint covers."""
    release: int
    """The number of the `TrialReleased` that it follows. After a preemption it is the same as before."""


@dataclass(frozen=True, slots=True)
class AttemptReported:
    """In place of `Judge`, and also for a report with no score, or one that waits for no decision."""

    trial: int
    step: int
    report: Reported
    """Its checkpoint has the name under which it is stored."""


@dataclass(frozen=True, slots=True)
class AttemptEnded:
    """Its files have arrived, unless its node was lost."""

    trial: int
    attempt: int
    error: str | None = None
    """If it failed and has a retry left. The trial then waits until the policy releases it again."""
    release: int = 0
    """With an error, the number of the last `TrialReleased` that had come by then."""


@dataclass(frozen=True, slots=True)
class DiscardCheckpoints:
    """The store no longer names them. They are removed only now, since an earlier question may name one."""

    names: list[str]


Question = Suggest | Judge | Learn | AttemptStarted | AttemptReported | AttemptEnded | DiscardCheckpoints


@dataclass(frozen=True)
class Impossible:
    """In place of a trial's resources: why it cannot start, which fails it."""

    reason: str


class Orders(Protocol):
    """How a policy that schedules answers. No call blocks. executor/events.py describes each.

    `resources` are those of a Tune script's trial, or None for the sweep's own.
    """

    def suggest(self, number: int, sampled: SampledValues, resources: object) -> None: ...

    def change(
        self, number: int, sampled: SampledValues, resources: object, checkpoint: str | None, covered: int
    ) -> None: ...

    def release(self, number: int, release: int, max_failures: int | None) -> None: ...

    def instruct(self, number: int, attempt: int, instruction: Instruction) -> None: ...

    def pause(self, number: int) -> None: ...

    def stop(self, number: int, outcome: Outcome, is_pruned: bool) -> None: ...

    def end_search(self) -> None: ...

    def discard(self, checkpoints: list[str]) -> None: ...
