"""The states of a trial and of a slot, and the one table of legal changes for each."""

from collections.abc import Mapping, Set
from enum import StrEnum
from typing import NamedTuple

from trialyard.model.messages import trial_id


class TrialState(StrEnum):
    PENDING = "pending"
    """Waits for a slot."""
    ASSIGNED = "assigned"
    """Sent to a slot, which has not started it yet."""
    RUNNING = "running"
    PAUSED = "paused"
    """Gave way to other work, and waits for a slot in which to go on from its checkpoint."""
    HELD = "held"
    """A trial policy that schedules has paused it, or has yet to let it start. It waits for that policy."""
    BACKOFF = "backoff"
    """Failed more than once in a row, and waits a while before it is retried."""
    COMPLETED = "completed"
    STOPPED = "stopped"
    FAILED = "failed"


class SlotState(StrEnum):
    STARTING = "starting"
    IDLE = "idle"
    BUSY = "busy"
    WITHDRAWING = "withdrawing"
    """Busy, and asked to give back the trials that it has not started. It gets no more until it is idle."""
    CRASHED = "crashed"
    """Something in it died. It waits in case the manager says that the cause was a lost node."""
    RECOVERING = "recovering"
    """Its lease ended while the driver was away. It waits for the messages that its workers left behind."""
    CLOSED = "closed"


_T, _S = TrialState, SlotState
_LEGAL_TRIAL_CHANGES: Mapping[TrialState, Set[TrialState]] = {
    _T.PENDING: {_T.ASSIGNED, _T.HELD, _T.STOPPED, _T.FAILED},
    _T.PAUSED: {_T.ASSIGNED, _T.HELD, _T.STOPPED, _T.FAILED},
    _T.HELD: {_T.PENDING, _T.STOPPED},
    _T.ASSIGNED: {_T.RUNNING, _T.PENDING, _T.HELD, _T.STOPPED},
    _T.RUNNING: {_T.PENDING, _T.PAUSED, _T.HELD, _T.BACKOFF, _T.COMPLETED, _T.STOPPED, _T.FAILED},
    _T.BACKOFF: {_T.PENDING, _T.HELD, _T.STOPPED},
    _T.COMPLETED: set(),
    _T.STOPPED: set(),
    _T.FAILED: set(),
}
_LEGAL_SLOT_CHANGES: Mapping[SlotState, Set[SlotState]] = {
    _S.STARTING: {_S.STARTING, _S.IDLE, _S.CRASHED, _S.CLOSED},
    _S.IDLE: {_S.STARTING, _S.BUSY, _S.CRASHED, _S.CLOSED},
    _S.BUSY: {_S.STARTING, _S.IDLE, _S.WITHDRAWING, _S.CRASHED, _S.RECOVERING, _S.CLOSED},
    _S.WITHDRAWING: {_S.STARTING, _S.IDLE, _S.CRASHED, _S.RECOVERING, _S.CLOSED},
    _S.CRASHED: {_S.IDLE, _S.RECOVERING, _S.CLOSED},
    _S.RECOVERING: {_S.CLOSED},
    _S.CLOSED: set(),
}
_REMEMBERED_CHANGES = 20


class StateChanged(NamedTuple):
    """One decision of the controller. It is also the action that puts it in the driver's log."""

    number: int
    """Of the trial, or of the slot's lease."""
    before: TrialState | SlotState
    after: TrialState | SlotState
    reason: str

    def __str__(self) -> str:
        subject = trial_id(self.number) if isinstance(self.after, TrialState) else f"slot {self.number}"
        if self.before is self.after is SlotState.STARTING:
            return f"{subject}: {self.after}: {self.reason}"
        return f"{subject}: {self.before} -> {self.after}: {self.reason}"


class IllegalChangeError(AssertionError):
    """A bug in the controller. Its message has the recent history of the trial or slot."""


def record_change(change: StateChanged, history: list[StateChanged]) -> None:
    history.append(change)
    before = change.before
    legal = _LEGAL_TRIAL_CHANGES[before] if isinstance(before, TrialState) else _LEGAL_SLOT_CHANGES[before]
    if change.after not in legal:
        raise IllegalChangeError("\n  ".join(["The last of these changes is not legal:", *map(str, history)]))
    if len(history) > _REMEMBERED_CHANGES:
        del history[0]
