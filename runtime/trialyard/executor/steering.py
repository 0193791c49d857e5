"""Applies what users have changed of a job while it runs. The same `Controls` twice change nothing."""

from dataclasses import replace
from typing import Any

from trialyard.executor import actions as act
from trialyard.executor.slots import SlotTable
from trialyard.executor.trials import Trials
from trialyard.model import limits
from trialyard.model.job_updates import Steered
from trialyard.model.options import Options


class Steering:
    def __init__(self, trials: Trials, slots: SlotTable, grid_size: int, actions: list[act.Action]) -> None:
        self.applied = 0
        self.ended_unstopped: tuple[int, ...] = ()
        """Both as in `JobState`."""
        self._trials, self._slots, self._grid_size, self._actions = trials, slots, grid_size, actions

    def apply(self, steered: Steered) -> None:
        controls = steered.controls
        if controls.revision < self.applied:
            return
        self.applied = controls.revision
        if controls.paused != self._slots.is_paused:
            self._slots.pause(controls.paused)
            self._actions.append(act.ShowPaused(controls.paused))
        changed = self._take_options(steered.options) | self._raise_samples(controls.num_samples)
        if controls.max_concurrent_trials is not None:
            changed |= self._limit_concurrency(controls.max_concurrent_trials or None)
        stopped = self._stop(controls.stopped)
        if changed or stopped:
            self._actions.append(act.ShowSteered(changed, stopped))

    def _take_options(self, options: Options) -> dict[str, Any]:
        """All but `node_wait_timeout`, which a resumed driver raises for its own job alone."""
        before = self._trials.settings.options
        after = replace(options, node_wait_timeout=before.node_wait_timeout)
        changed = {name: value for name, value in after.as_dict().items() if value != getattr(before, name)}
        self._trials.change_settings(options=changed)
        return changed

    def _raise_samples(self, num_samples: int) -> dict[str, Any]:
        trials = self._trials
        if (added := num_samples - trials.settings.num_samples) <= 0:
            return {}
        if (total := trials.total + added * self._grid_size) > limits.TRIALS:
            text = (
                f"num_samples stays {trials.settings.num_samples:,}: {num_samples:,} would make {total:,} "
                f"trials, and a sweep has at most {limits.TRIALS:,}. Start another sweep for the rest."
            )
            self._actions.append(act.ShowWarning(text))
            return {}
        trials.total = total
        trials.change_settings(num_samples=num_samples)
        return {"num_samples": num_samples}

    def _limit_concurrency(self, cap: int | None) -> dict[str, Any]:
        if cap == self._trials.settings.max_concurrent_trials:
            return {}
        self._trials.change_settings(max_concurrent_trials=cap)
        if cap and sum(bool(slot.tasks) for slot in self._slots.open.values()) > cap:
            self._slots.withdraw_all("max_concurrent_trials was lowered")
        return {"max_concurrent_trials": cap}

    def _stop(self, numbers: tuple[int, ...]) -> list[int]:
        """Returns those that this call has stopped, or marked to be stopped when they are drawn."""
        trials = self._trials
        asked = sorted(set(numbers) - trials.cancelled)
        stopped = [number for number in asked if number in trials.unfinished or number >= trials.drawn]
        trials.cancel(stopped)
        for number in stopped:
            if trial := trials.unfinished.get(number):
                self._slots.stop(trial, "a user stopped it")
        self.ended_unstopped = tuple(number for number in asked if number not in trials.cancelled)
        return stopped
