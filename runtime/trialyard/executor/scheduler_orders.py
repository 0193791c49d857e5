"""Applies the orders of a trial policy that schedules, such as one around a scheduler of Ray Tune.

The policy runs on another thread, so an order may find its trial in any state: preempted since the report
that led to the order, started again, or ended.
"""

from trialyard.executor import actions as act
from trialyard.executor import events
from trialyard.executor.slots import SlotTable
from trialyard.executor.trial_records import Trial
from trialyard.executor.trials import Trials
from trialyard.model.messages import Decision, Instruction, Outcome
from trialyard.storage.records import PRUNED

_REASON = "the trial policy has ended it"


class SchedulerOrders:
    def __init__(self, trials: Trials, slots: SlotTable, actions: list[act.Action]) -> None:
        self._trials, self._slots, self._actions = trials, slots, actions

    def apply(self, order: events.TrialOrder, now: float) -> None:
        trials = self._trials
        if not (trial := trials.unfinished.get(order.trial)):
            if isinstance(order, events.TrialChanged) and order.checkpoint:
                trials.discard_checkpoint(order.checkpoint)
            return
        match order:
            case events.TrialReleased(_, number, max_failures):
                trials.release(trial, number, max_failures)
            case events.TrialPaused():
                trials.hold(trial)
                # One that is between two reports gets this answer to its next.
                self.answer(trial, Instruction.PAUSE)
            case events.TrialChanged():
                trials.change(trial, order)
            case events.TrialStopped(_, outcome, is_pruned):
                if trial.awaits_decision:
                    self.answer(trial, Instruction.STOP)
                    trial.pruned = PRUNED if is_pruned else 0
                    trials.finish(trial, outcome, now)
                else:
                    self._slots.stop(trial, _REASON, is_pruned)

    def judged(self, judged: events.Judged, now: float) -> None:
        """An attempt that has ended meanwhile needs no answer. The next one's reports are judged again."""
        trial = self._trials.unfinished.get(judged.trial)
        if trial and trial.attempt and trial.attempt.number == judged.attempt:
            if judged.instruction == Instruction.STOP:
                return self.apply(events.TrialStopped(trial.number, Outcome.STOPPED, is_pruned=True), now)
            self.answer(trial, judged.instruction)

    def answer(self, trial: Trial, instruction: Instruction) -> None:
        if trial.awaits_decision:
            trial.awaits_decision = False
            self._actions.append(act.Send(trial.slot, [Decision(trial.number, trial.attempts, instruction)]))
