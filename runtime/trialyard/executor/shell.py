"""Carries out what the controller decides, through the interfaces that the fault simulation replaces."""

from collections.abc import Callable, Iterable
from typing import Protocol

from trialyard.executor import actions as act
from trialyard.executor.controller import Controller
from trialyard.executor.events import Event, Tick
from trialyard.model.job_updates import JobState
from trialyard.search.questions import AttemptReported, Question
from trialyard.storage.records import Storage


class Slots(Protocol):
    """No call blocks, and each states what should be true, so it can be made twice.

    What comes of a call is posted as an event: `SlotReady`, `SlotMessages` in their order, `SlotBroke`, and
    after `close` always `SlotRemoved`.
    """

    def open(self, action: act.OpenSlot) -> None: ...

    def assign(self, action: act.Assign) -> None: ...

    def send(self, action: act.Send) -> None: ...

    def close(self, slot: int) -> None: ...


class Job(Protocol):
    """The sending side of the job protocol. No call blocks."""

    def update(self, state: JobState) -> None: ...

    def release(self, lease: int) -> None: ...

    def report_fault(self, ray_id: str, problem: str) -> None: ...


class Shell:
    """`ask_policy` must not block: it has the trial policy's answers posted as events."""

    def __init__(
        self,
        controller: Controller,
        storage: Storage,
        slots: Slots,
        job: Job,
        ask_policy: Callable[[Question], None],
        show: Callable[[list[act.Notice]], None],
    ) -> None:
        self._controller, self._storage, self._slots, self._job = controller, storage, slots, job
        self._ask_policy, self._show = ask_policy, show
        self._is_cut_short = False

    def tick(self, events: Iterable[Event], now: float) -> act.Exit | None:
        """Hands the events to the controller, commits, and only then lets anyone see what was decided."""
        # After a tick that raised, as a signal handler of the user's can make it, the controller counts
        # reports that were never stored. Committing more of its state would make the store inconsistent.
        if self._is_cut_short:
            return None
        self._is_cut_short = True
        handle, rest, notices = self._controller.handle, list[act.Action](), list[act.Notice]()
        after_commit: list[Question] = []
        for event in (*events, Tick()):
            for action in handle(event, now):
                if isinstance(action, act.Notice):
                    notices.append(action)
                elif isinstance(action, Question):
                    # A policy is rebuilt from the store on a resume, so it can think during the commit. But
                    # it is the commit that gives a checkpoint its name.
                    if after_commit or (isinstance(action, AttemptReported) and action.report.checkpoint):
                        after_commit.append(action)
                    else:
                        self._ask_policy(action)
                elif isinstance(action, act.Commit):
                    self._storage.commit(action.batch)
                else:
                    rest.append(action)
        self._is_cut_short = False
        for question in after_commit:
            self._ask_policy(question)
        for action in rest:
            self._carry_out(action)
        self._show(notices)
        return next((action for action in rest if isinstance(action, act.Exit)), None)

    def _carry_out(self, action: act.Action) -> None:
        match action:
            case act.Assign():
                self._slots.assign(action)
            case act.Send():
                self._slots.send(action)
            case act.OpenSlot():
                self._slots.open(action)
            case act.CloseSlot(slot):
                self._slots.close(slot)
            case act.UpdateJob(state):
                self._job.update(state)
            case act.ReleaseLease(lease):
                self._job.release(lease)
            case act.ReportFault(place, problem):
                self._job.report_fault(place.ray_id, problem)
