"""Ends a sweep early, once it has used its `time_budget_s` or has `max_failed_trials` failed trials."""

from trialyard.executor import actions as act
from trialyard.executor.slots import SlotTable
from trialyard.executor.states import TrialState
from trialyard.executor.trials import Trials
from trialyard.storage.records import FAILED
from trialyard.text import counted

_STORE_SECONDS = 1
"""A driver that is killed forgets at most this much of the time that it has used."""
_REASON = "the sweep has reached a bound"


class Bounds:
    def __init__(self, trials: Trials, slots: SlotTable, actions: list[act.Action]) -> None:
        self._trials, self._slots, self._actions = trials, slots, actions
        self._seconds_used = trials.sweep.seconds_used
        self._holding_since: float | None = None
        """The time of the last tick, if the sweep has held a slot since then."""

    def enforce(self, now: float) -> None:
        """Call it in each tick, before any trial is assigned."""
        trials = self._trials
        if trials.settings.time_budget_s:
            self._count_time(now)
        if not trials.sweep.ended_by and trials.done < trials.total and (reason := self._reached()):
            trials.change_sweep(ended_by=reason, seconds_used=self._seconds_used)
            self._slots.withdraw_all(_REASON)
            self._actions.append(act.ShowBound(reason))
        if trials.sweep.ended_by:
            self._wind_down()

    def note_slots(self, now: float) -> None:
        """Call it in each tick, once the spare slots are closed."""
        trials = self._trials
        self._holding_since = now if self._slots.open else None
        unstored = self._seconds_used - trials.sweep.seconds_used
        if unstored >= _STORE_SECONDS or (unstored and not self._slots.open):
            trials.change_sweep(seconds_used=self._seconds_used)

    def _count_time(self, now: float) -> None:
        if self._holding_since is not None:
            self._seconds_used += now - self._holding_since

    def _reached(self) -> str:
        trials, settings = self._trials, self._trials.settings
        if settings.time_budget_s and self._seconds_used >= settings.time_budget_s:
            budget = f"time_budget_s={settings.time_budget_s:g}"
            return f"The sweep ended early: its time budget is used up ({budget})."
        failed = trials.ended[FAILED] - trials.sweep.failed_before
        if settings.max_failed_trials and failed >= settings.max_failed_trials:
            return (
                f"The sweep ended early: {counted(failed, 'trial')} failed "
                f"(max_failed_trials={settings.max_failed_trials})."
            )
        return ""

    def _wind_down(self) -> None:
        """Trials that never started are dropped, as if they had not been drawn. That has to wait until each
        that was sent to a slot has either come back or started after all.
        """
        trials = self._trials
        for trial in [each for each in trials.unfinished.values() if each.attempts]:
            self._slots.stop(trial, _REASON)
        if not any(each.state == TrialState.ASSIGNED for each in trials.unfinished.values()):
            trials.drop_unstarted()
            # Trials are numbered without gaps, so one that a later trial has overtaken must stay.
            for trial in list(trials.unfinished.values()):
                self._slots.stop(trial, _REASON)
