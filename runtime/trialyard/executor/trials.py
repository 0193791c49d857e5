"""The controller's table of trials: every change of a trial's state, and what is stored for it."""

import heapq
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from trialyard.executor import retries
from trialyard.executor.actions import Action, ShowFailure
from trialyard.executor.events import TrialChanged
from trialyard.executor.needs import Needs
from trialyard.executor.states import StateChanged, TrialState, record_change
from trialyard.executor.trial_records import Shape, Trial
from trialyard.model import limits
from trialyard.model.job_updates import Progress
from trialyard.model.messages import Outcome, Reported, Task
from trialyard.model.resources import Layout, layout_of
from trialyard.model.settings import Settings
from trialyard.search.questions import AttemptEnded, AttemptReported, AttemptStarted, Judge, Learn
from trialyard.storage import records
from trialyard.storage.records import (
    AttemptOutcome,
    AttemptRow,
    Batch,
    ConfigRow,
    ReportRow,
    SweepRow,
    TrialRow,
)
from trialyard.text import OUTPUT_FOLLOWS, error_line, printable

_STORED_STATUS = dict.fromkeys(TrialState, records.PENDING) | {
    TrialState.RUNNING: records.RUNNING,
    TrialState.COMPLETED: records.COMPLETED,
    TrialState.STOPPED: records.STOPPED,
    TrialState.FAILED: records.FAILED,
}
_CAUSE_LENGTH = 500
_PROGRESS_SECONDS = 60
"""An attempt that ran this long and stored a checkpoint clears a trial's record of losses."""


class PolicyNeeds(NamedTuple):
    """What the trial policy must be told, and what it does itself."""

    learns_of_ends: bool = False
    schedules: bool = False
    keeps_checkpoints: bool = False
    """It has copies of its own, so a trial keeps only its latest checkpoint, and only until it ends."""


class Trials:
    """It holds the unfinished trials, and of the others only counts and the best."""

    def __init__(
        self,
        settings: Settings,
        total: int,
        layout: Layout | None,
        policy: PolicyNeeds,
        sweep: SweepRow,
        actions: list[Action],
    ) -> None:
        self.settings, self.total, self.sweep = settings, total, sweep
        self.cancelled = set(sweep.cancelled)
        self.drawn = 0
        self.unfinished: dict[int, Trial] = {}
        self.ended: Counter[str] = Counter()
        self.best: Trial | None = None
        self._started: set[Trial] = set()
        """The unfinished trials that have had an attempt."""
        self.first_report = ""
        self.unranked = 0
        """How many have completed without a score."""
        self.lost_before: set[int] = set()
        """Unfinished trials that have been lost with a node."""
        self.backing_off: list[tuple[float, int, bool]] = []
        """A heap of when each is retried, its number, and whether its delay is short."""
        self.shapes: dict[Layout, Shape] = {}
        self.needs: dict[Layout, Needs] = {}
        """What the attempts of each request have used."""
        self.policy, self._actions = policy, actions
        self._next_shape = self._turns = 0
        self._batch, self._changed = Batch(), dict[Trial, None]()
        self._attempts: dict[int, AttemptRow] = {}
        """The attempts that have started since the last commit and still run, by trial."""
        self.only_shape = self._shape(layout) if layout else None
        """Set unless `resources` is a function."""

    @property
    def done(self) -> int:
        return self.drawn - len(self.unfinished)

    def progress(self) -> Progress:
        best = self.best
        for trial in self._started:
            if self.settings.is_better(trial.score, best.score if best else None):
                best = trial
        score, metric = best.score if best else None, self.settings.metric or ""
        return Progress(
            self.total, self.done, self.ended[records.FAILED], metric, score, best is not self.best
        )

    def add(self, row: TrialRow, config: ConfigRow, layout: Layout | str | None, is_new: bool) -> None:
        trial = Trial(config, *row)
        self.drawn += 1
        if layout is None:
            return self._count(trial)
        if is_new:
            self._batch.configs.append(config)
        trial.status, self.unfinished[trial.number], self._changed[trial] = records.PENDING, trial, None
        self._set_shape(trial, layout)
        if trial.attempts:
            self._started.add(trial)
        if trial.number in self.cancelled:
            self._cut_short(trial, "a user stopped it before it was drawn")
        elif self.policy.schedules:
            trial.is_held, trial.state = True, TrialState.HELD
        else:
            self._enqueue(trial)

    def release(self, trial: Trial, number: int, max_failures: int | None) -> None:
        self._turns += 1
        trial.release, trial.max_failures = number, max_failures
        if trial.is_held:
            trial.is_held, trial.turn = False, self._turns
        if trial.state == TrialState.HELD:
            self._requeue(trial, TrialState.PENDING, "the trial policy has chosen it")

    def hold(self, trial: Trial) -> None:
        """One that is in a slot, or waits for a retry, is held when that is over."""
        if trial.state in (TrialState.PENDING, TrialState.PAUSED):
            self._leave_queue(trial)
            self._change(trial, TrialState.HELD, "the trial policy has paused it")
        trial.is_held, trial.is_leaving = True, trial.state in (TrialState.ASSIGNED, TrialState.RUNNING)

    def change(self, trial: Trial, changed: TrialChanged) -> None:
        assert trial.is_held
        if trial.config != changed.config:
            trial.config = changed.config
            self._batch.changed_configs.append(changed.config)
        if changed.layout != trial.shape.layout or trial.shape.refusal:
            is_soon = any(number == trial.number and is_short for _, number, is_short in self.backing_off)
            trial.shape.unfinished -= 1
            trial.shape.retrying_soon -= is_soon
            self._set_shape(trial, changed.layout)
            trial.shape.retrying_soon += is_soon
            trial.meter = None
        if changed.checkpoint:
            self._keep_checkpoint(trial, changed.checkpoint, None)
            trial.covered = min(changed.covered, trial.reports)
        self._changed[trial] = None

    def change_settings(self, options: dict[str, Any] | None = None, **changed: Any) -> None:
        self._batch.settings |= changed
        self._batch.options |= options or {}
        self.settings = replace(
            self.settings, options=replace(self.settings.options, **options or {}), **changed
        )

    def change_sweep(self, **changed: Any) -> None:
        self.sweep = self._batch.sweep = self.sweep._replace(**changed)

    def cancel(self, numbers: Collection[int]) -> None:
        """Records that users have stopped these. `add` stops those that have yet to be drawn."""
        if numbers:
            self.cancelled.update(numbers)
            self.change_sweep(cancelled=tuple(sorted(self.cancelled)))

    def refuse(self, shape: Shape, reason: str) -> None:
        """Fails the shape's waiting trials, and those that come to wait before it is forgotten."""
        shape.refusal, queue, shape.queue = reason, shape.queue, []
        for _, number in sorted(queue):
            self._enqueue(self.unfinished[number])

    def assign_next(self, shape: Shape, slot: int, preferred: int | None = None) -> Task:
        """The first in line, unless the trial with the number `preferred` is in line too."""
        trial = None if preferred is None else self.unfinished.get(preferred)
        if trial and (trial.turn, trial.number) in shape.queue:
            self._leave_queue(trial)
        else:
            trial = self.unfinished[heapq.heappop(shape.queue)[1]]
        trial.slot = slot
        self._change(trial, TrialState.ASSIGNED, f"to slot {slot}")
        return Task(
            trial.number, trial.attempts + 1, trial.config.sampled, trial.covered, trial.checkpoint, {}
        )

    def start(self, trial: Trial, node: str, resources: str, time: float) -> None:
        """The new attempt goes on from the checkpoint, so it replaces the reports that came after that."""
        if trial.reports > trial.covered:
            batch = self._batch
            batch.reports = [r for r in batch.reports if r.trial != trial.number or r.step <= trial.covered]
            batch.rewinds.append((trial.number, trial.covered))
            trial.reports, trial.score = trial.covered, trial.covered_score
        self.open_attempt(trial, node, resources, time)

    def open_attempt(self, trial: Trial, node: str, resources: str, time: float) -> None:
        trial.attempts, trial.last_heard, trial.has_saved = trial.attempts + 1, time, False
        trial.attempt = AttemptRow(
            trial.number, trial.attempts, node, time, None, AttemptOutcome.RUNNING.value, resources=resources
        )
        self._started.add(trial)
        self._attempts[trial.number] = trial.attempt
        self._change(trial, TrialState.RUNNING, f"attempt {trial.attempts} on {node}")
        if self.policy.schedules and not trial.is_leaving:
            self._actions.append(
                AttemptStarted(trial.number, trial.attempts, node, time, trial.covered, trial.release)
            )

    def report(self, trial: Trial, report: Reported) -> None:
        trial.last_heard, self._changed[trial] = report.time, None
        if report.metrics is not None:
            self.first_report = self.first_report or report.metrics
            trial.reports += 1
            trial.score = self.settings.score_after(trial.score, report.score)
            self._batch.reports.append(
                ReportRow(trial.number, trial.reports, report.time, report.score, report.metrics)
            )
        if report.checkpoint:
            self._keep_checkpoint(trial, report.checkpoint, None if report.metrics is None else report.score)
        trial.awaits_decision = report.awaits_decision
        if self.policy.schedules:
            stored = report._replace(checkpoint=report.checkpoint and trial.checkpoint)
            self._actions.append(AttemptReported(trial.number, trial.reports, stored))
        elif report.awaits_decision and report.score is not None:
            self._actions.append(Judge(trial.number, report.attempt, trial.reports, report.score))
        if report.final:
            self.finish(trial, report.final, report.time)

    def discard_checkpoint(self, name: str) -> None:
        self._batch.outdated_checkpoints.append(name)

    def finish(self, trial: Trial, outcome: Outcome, time: float) -> None:
        """For `COMPLETED` and `STOPPED`."""
        if outcome == Outcome.COMPLETED:
            self._close_attempt(trial, AttemptOutcome.COMPLETED, time)
            self._finish(trial, TrialState.COMPLETED, "the trainable returned")
        else:
            self._close_attempt(trial, AttemptOutcome.STOPPED, time)
            self._finish(trial, TrialState.STOPPED, "stopped early" if trial.pruned else "it met `stop`")

    def stop(self, trial: Trial, reason: str, now: float, is_pruned: bool = False) -> None:
        """Ends a trial from outside, in any state. Go through `SlotTable.stop`, which also ends its code."""
        if trial.state == TrialState.RUNNING:
            self._close_attempt(trial, AttemptOutcome.STOPPED, now, reason)
        elif trial.state == TrialState.BACKOFF:
            entry = next(each for each in self.backing_off if each[1] == trial.number)
            trial.shape.retrying_soon -= entry[2]
            _remove(self.backing_off, entry)
        elif trial.state != TrialState.ASSIGNED:
            self._leave_queue(trial)
        self._cut_short(trial, reason, is_pruned)

    def drop_unstarted(self) -> None:
        """Ends the sweep after the last trial that has started or ended. The later ones leave the store."""
        while (trial := self.unfinished.get(self.drawn - 1)) and not trial.attempts:
            self._leave_queue(trial)
            trial.shape.unfinished -= 1
            del self.unfinished[trial.number]
            self.drawn = self._batch.dropped_from = trial.number
        self.total = self.drawn

    def fail(self, trial: Trial, error: str, time: float, now: float) -> None:
        """The attempt failed through the trial's own fault, which spends a retry."""
        trial.failures += 1
        trial.failures_in_a_row = retries.failures_in_a_row(trial.failures_in_a_row, trial.has_saved)
        self._close_attempt(
            trial, AttemptOutcome.FAILED, time, error_line(error.partition(OUTPUT_FOLLOWS)[0])
        )
        cause = error_line(error)[:200]
        allowed = self.settings.max_failures if trial.max_failures is None else trial.max_failures
        if not retries.may_retry(trial.failures, allowed):
            return self._finish(trial, TrialState.FAILED, f"no retry is left after: {cause}", error)
        self._actions.append(ShowFailure(trial.number, trial.config.config, error, is_retried=True))
        if self.policy.schedules:
            trial.is_held = True
            self._actions.append(AttemptEnded(trial.number, trial.attempts, error, trial.release))
        if not (delay := retries.retry_delay(trial.failures_in_a_row)):
            return self._requeue(trial, TrialState.PENDING, f"retried after: {cause}")
        self._change(trial, TrialState.BACKOFF, f"retried in {delay:g} s after: {cause}")
        is_short = delay <= retries.SHORT_DELAY_SECONDS
        trial.shape.retrying_soon += is_short
        heapq.heappush(self.backing_off, (now + delay, trial.number, is_short))

    def retry_due(self, now: float) -> None:
        while self.backing_off and self.backing_off[0][0] <= now:
            _, number, is_short = heapq.heappop(self.backing_off)
            trial = self.unfinished[number]
            trial.shape.retrying_soon -= is_short
            self._requeue(trial, TrialState.PENDING, "its delay is over")

    def lose(self, trial: Trial, loss: retries.Loss, cause: str, nodes_in_cluster: int, time: float) -> None:
        """The attempt went down with its node, which spends no retry."""
        assert trial.attempt
        made_progress = trial.has_saved and time - trial.attempt.started > _PROGRESS_SECONDS
        trial.losses = (loss,) if made_progress else (*trial.losses, loss)
        self.lost_before.add(trial.number)
        self._close_attempt(trial, AttemptOutcome.LOST, time, cause)
        if not retries.is_likely_cause(trial.losses, nodes_in_cluster):
            return self._requeue(trial, TrialState.PENDING, f"it was lost on {loss.node}")
        trial.failures += 1
        reason = f"it was lost {len(trial.losses)} times in a row, and may be the cause"
        self._finish(
            trial, TrialState.FAILED, reason, f"The trial was given up: {reason}. The last time, {cause}"
        )

    def take_back(self, trial: Trial, outcome: AttemptOutcome, reason: str, time: float) -> None:
        """The trial leaves its slot through no fault of its own or its node's, started or not."""
        if trial.state == TrialState.ASSIGNED:
            return self._requeue(trial, TrialState.PENDING, reason)
        self._close_attempt(trial, outcome, time, reason)
        is_preempted = outcome == AttemptOutcome.PREEMPTED
        trial.preemptions += is_preempted
        self._requeue(trial, TrialState.PAUSED if is_preempted else TrialState.PENDING, reason)

    def forget_shapes(self, in_use: set[Shape]) -> None:
        """One that comes back gets a new number, so the manager judges it anew."""
        self.shapes = {
            layout: shape
            for layout, shape in self.shapes.items()
            if shape.unfinished or shape in in_use or shape is self.only_shape
        }

    def take_batch(self) -> Batch | None:
        """What has changed since the last call."""
        batch = self._batch
        changes_sweep = batch.sweep or batch.settings or batch.options or batch.dropped_from is not None
        if not (self._changed or batch.outdated_checkpoints or changes_sweep):
            return None
        batch.trials = [trial.row() for trial in self._changed]
        batch.attempts += self._attempts.values()
        self._batch, self._changed, self._attempts = Batch(), {}, {}
        return batch

    def _change(self, trial: Trial, state: TrialState, reason: str) -> None:
        """Every change of a trial's state goes through here."""
        change = StateChanged(trial.number, trial.state, state, reason)
        record_change(change, trial.history)
        self._actions.append(change)
        trial.state = state
        if trial.status != (status := _STORED_STATUS[state]):
            trial.status, self._changed[trial] = status, None

    def _requeue(self, trial: Trial, state: TrialState, reason: str) -> None:
        trial.is_leaving = False
        self._change(trial, TrialState.HELD if trial.is_held else state, reason)
        if not trial.is_held:
            self._enqueue(trial)

    def _enqueue(self, trial: Trial) -> None:
        if trial.shape.refusal:
            self._finish(trial, TrialState.FAILED, "its resources cannot be had", trial.shape.refusal)
        else:
            heapq.heappush(trial.shape.queue, (trial.turn, trial.number))

    def _leave_queue(self, trial: Trial) -> None:
        if trial.state != TrialState.HELD:
            _remove(trial.shape.queue, (trial.turn, trial.number))

    def _set_shape(self, trial: Trial, layout: Layout | str) -> None:
        if isinstance(layout, str):
            # A `resources` function that fails is treated as a request that was refused.
            trial.shape = Shape(-1, layout_of(None), refusal=layout)
        else:
            trial.shape = self.only_shape or self._shape(layout)
        trial.shape.unfinished += 1

    def _keep_checkpoint(self, trial: Trial, arrived: str, reported: float | None) -> None:
        """A trial keeps its latest checkpoint, and the one that was reported with the best value."""
        before = dict.fromkeys([trial.checkpoint, trial.best_checkpoint])
        trial.checkpoints, trial.has_saved = trial.checkpoints + 1, True
        trial.checkpoint = records.checkpoint_name(trial.number, trial.checkpoints)
        trial.covered, trial.covered_score = trial.reports, trial.score
        if self.settings.is_better(reported, trial.best_score) and not self.policy.keeps_checkpoints:
            trial.best_checkpoint, trial.best_score = trial.checkpoint, reported
        self._batch.kept_checkpoints.append((arrived, trial.checkpoint))
        self._batch.outdated_checkpoints += [
            name for name in before if name and name != trial.best_checkpoint
        ]

    def _close_attempt(self, trial: Trial, outcome: AttemptOutcome, time: float, cause: str = "") -> None:
        """`time` may be by the driver's clock, which must not put the end before what the node has said."""
        assert trial.attempt
        ended, usage, trial.usage = max(time, trial.last_heard), trial.usage, None
        row = AttemptRow(*trial.attempt[:4], ended, outcome.value, *usage or ())
        shown_cause = printable(cause[:_CAUSE_LENGTH]) or None
        self._batch.attempts.append(row._replace(resources=trial.attempt.resources, cause=shown_cause))
        if usage:
            trial.shape.needs.add(usage, ended - trial.attempt.started, outcome)
        self._attempts.pop(trial.number, None)
        trial.attempt, trial.awaits_decision = None, False

    def _cut_short(self, trial: Trial, reason: str, is_pruned: bool = False) -> None:
        trial.pruned = records.PRUNED if is_pruned else records.CUT_SHORT
        self._finish(trial, TrialState.STOPPED, reason)

    def _finish(self, trial: Trial, state: TrialState, reason: str, error: str | None = None) -> None:
        self._change(trial, state, reason)
        del self.unfinished[trial.number]
        self.lost_before.discard(trial.number)
        self._started.discard(trial)
        trial.shape.unfinished -= 1
        if error is not None:
            trial.error = error.encode(errors="backslashreplace").decode()
            self._actions.append(
                ShowFailure(trial.number, trial.config.config, trial.error, is_retried=False)
            )
        if self.policy.keeps_checkpoints and trial.checkpoint:
            self.discard_checkpoint(trial.checkpoint)
            trial.checkpoint = None
        if self.policy.learns_of_ends:
            self._actions.append(Learn(trial.row()))
        self._count(trial)

    def _count(self, trial: Trial) -> None:
        self.ended[trial.status] += 1
        self.unranked += trial.status == records.COMPLETED and trial.score is None
        best = self.best
        # Of equal trials the one that was drawn first is best, as in `Results`, whichever ended first.
        wins_tie = best is not None and trial.score == best.score and trial.number < best.number
        is_better = self.settings.is_better(trial.score, best.score if best else None)
        if trial.status != records.FAILED and (is_better or wins_tie):
            self.best = trial

    def _shape(self, layout: Layout) -> Shape:
        if layout not in self.shapes:
            shape = self.shapes[layout] = Shape(self._next_shape, layout)
            if len(self.needs) < limits.SHAPES_PER_JOB or layout in self.needs:
                shape.needs = self.needs.setdefault(layout, shape.needs)
            self._next_shape += 1
        return self.shapes[layout]


def _remove(heap: list[Any], item: object) -> None:
    heap.remove(item)
    heapq.heapify(heap)
