"""The trial policy around a search algorithm and a trial scheduler of Ray Tune.

Tune's schedulers, searchers, stoppers and callbacks read Tune's own `Trial` objects, and rely on the order in
which they are called. This keeps such an object for each trial, makes those calls in Tune's order, and turns
the answers into orders for the controller, which runs the trials.

They never learn of a preemption or a lost node. To them the trial stays `RUNNING`, and is only slow: the
results that it repeats after its checkpoint are not passed on again.
"""

import logging
import queue
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from trialyard.interop import tune_private
from trialyard.model.messages import Instruction, Outcome
from trialyard.model.metrics import ITERATION
from trialyard.model.param_space import SKIPPED, SampledValues
from trialyard.search import questions as ask
from trialyard.search.checkpoint_copies import CheckpointCopies
from trialyard.search.tune_records import (
    CONTINUE,
    ERROR,
    NOOP,
    PAUSE,
    PAUSED,
    PENDING,
    RUNNING,
    STOP,
    TERMINATED,
    Record,
    Repeat,
    Save,
    SaveArrived,
)
from trialyard.storage.records import COMPLETED, FAILED, TrialRow
from trialyard.storage.store import StoredTrial

_STEP_SECONDS = 0.1
"""The longest wait for a question, as in Tune, whose reporters and stoppers run between two steps."""
_STUCK_SECONDS = 10

log = logging.getLogger("ray.tune.trialyard")
"""Below Tune's own, so that it is shown as that is."""


class ControllerGoneError(Exception):
    """No further question will come."""


class SchedulingPolicy:
    """Its subclasses say what a trial, a result and a checkpoint are, for `ty.run` and for a Tune script.

    All its methods are called on one thread.
    """

    learns = prunes = False
    schedules: Literal[True] = True

    def __init__(self, search_alg: Any, scheduler: Any, callbacks: Any, reuse_actors: bool) -> None:
        self.search_alg, self.scheduler, self.callbacks = search_alg, scheduler, callbacks
        self.trials: list[Any] = []
        self.live_trials: set[Any] = set()
        self.iteration, self.max_pending = 0, 1
        self.view = tune_private.ControllerView(self, reuse_actors)
        self._records: dict[Any, Record] = {}
        self._numbered: list[Record] = []
        self._suggested = 0
        self._pending: set[Record] = set()
        self._unreleased: dict[Record, None] = {}
        """The pending trials that the controller still holds back, in order."""
        self._paused: dict[Record, None] = {}
        self._backlog: deque[ask.Question | SaveArrived | None] = deque()
        """What comes before the next question: the trials whose save has arrived, and questions that were
        taken while the scheduler waited for one."""
        self._choose_at = self._busy_at = 0.0
        self._has_ended_search = False

    def attach(
        self, experiment: Path, questions: queue.SimpleQueue[ask.Question | None], orders: ask.Orders
    ) -> None:
        self._experiment, self._questions, self._orders = experiment, questions, orders
        self._copies = CheckpointCopies(experiment)

    def step(self) -> None:
        """Draws and releases what trials it can, and then deals with one question, if one comes."""
        self.callbacks.on_step_begin(**self._callback_context)
        self.draw()
        self._release()
        try:
            question = (
                self._backlog.popleft() if self._backlog else self._questions.get(timeout=_STEP_SECONDS)
            )
        except queue.Empty:
            pass
        else:
            self._answer(question)
        self._after_answer()
        self.iteration += 1
        self.callbacks.on_step_end(**self._callback_context)

    def serve(self) -> None:
        """Until the controller has no further question."""
        with suppress(ControllerGoneError):
            while True:
                self.step()

    def recall(self, stored: StoredTrial, sampled: SampledValues) -> None:
        """On a resume, called first of all for each stored trial."""
        raise NotImplementedError

    def draw(self) -> None:
        search = self.search_alg
        while len(self._pending) < self.max_pending and not search.is_finished():
            if not (trial := search.next_trial()):
                break
            self.add(trial)

    def add(self, trial: Any) -> None:
        """Also for one that an earlier driver began or ended."""
        self.trials.append(trial)
        if not trial.is_finished():
            self._records[trial] = record = self._new_record(trial)
            self._numbered.append(record)
            self.live_trials.add(trial)
            self._set_status(record, PENDING)
        # HyperBand would wait for ever for the next result of a trial that has ended.
        if not (trial.is_finished() and tune_private.is_hyperband(self.scheduler)):
            self.scheduler.on_trial_add(self.view, trial)
        self._note_change(trial)

    def stop_everything(self) -> None:
        """As when Tune ends an experiment, neither the scheduler nor the callbacks hear of each trial."""
        self.search_alg.set_finished()
        for record in self._numbered:
            if not record.trial.is_finished():
                self._end(record, TERMINATED)
        self._end_search()

    # What a scheduler may call

    def stop_trial(self, trial: Any) -> None:
        if trial.is_finished():
            return
        record = self._records[trial]
        record.is_pruned |= trial.status != RUNNING or trial.is_saving
        if trial.status == RUNNING:
            result = self._final_result(record)
            self.scheduler.on_trial_complete(self.view, trial, result)
            self.search_alg.on_trial_complete(trial.trial_id, result=dict(result))
        else:
            self.scheduler.on_trial_remove(self.view, trial)
            self.search_alg.on_trial_complete(trial.trial_id)
        self.callbacks.on_trial_complete(**self._callback_context, trial=trial)
        self._end(record, TERMINATED)

    def pause_trial(self, trial: Any, should_checkpoint: bool = True) -> None:
        if trial.status != RUNNING:
            return
        record = self._records[trial]
        if should_checkpoint:
            record.decision = PAUSE
            self._ask_for_save(record)
        else:
            self._set_status(record, PAUSED)
            self._orders.pause(record.number)

    def unpause_trial(self, trial: Any) -> None:
        if trial.status == PAUSED:
            self._set_status(self._records[trial], PENDING)

    def save_trial(self, trial: Any) -> Any:
        """Returns Tune's future of the checkpoint, which stays usable until this trial is asked again."""
        if trial.status != RUNNING:
            return None
        self._ask_for_save(self._records[trial]).is_for_scheduler = True
        return tune_private.future_save_of(trial)

    # Releasing trials

    def _release(self) -> None:
        """The scheduler's choice goes first, and then the other pending trials in the order of their draw."""
        if (now := time.monotonic()) < self._choose_at:
            return
        self._suggest()
        if self.search_alg.is_finished():
            self._end_search()
        # At once, since the checkpoint that a paused trial has been given may be gone when its turn comes.
        for record in self._paused:
            if record.trial.latest_checkpoint_result is not record.checkpoint:
                self._pass_on_changes(record)
        while True:
            if chosen := self.scheduler.choose_trial_to_run(self.view):
                self.unpause_trial(chosen)
            first = [self._records[chosen]] if self._records.get(chosen) in self._unreleased else []
            if not (due := dict.fromkeys([*first, *self._unreleased])):
                break
            self._unreleased = {}
            for record in due:
                self._pass_on_changes(record)
                record.releases += 1
                self._orders.release(record.number, record.releases, self._max_failures_of(record))
        self._choose_at = now + _STEP_SECONDS
        self._break_deadlock(now)

    def _suggest(self) -> None:
        """Also those that have ended already, since the controller numbers its trials without gaps."""
        for record in self._numbered[self._suggested :]:
            if record.sampled is None:
                record.sampled, record.resources = self._start_of(record)
                self._orders.suggest(record.number, record.sampled, record.resources)
                if record.trial.is_finished():
                    self._orders.stop(record.number, Outcome.STOPPED, record.is_pruned)
        self._suggested = len(self._numbered)

    def _pass_on_changes(self, record: Record) -> None:
        trial, checkpoint = record.trial, None
        start: tuple[SampledValues, object] = self._start_of(record)
        if (latest := trial.latest_checkpoint_result) is not record.checkpoint and latest:
            try:
                checkpoint = self._copy_for_restart(latest)
            except OSError as error:
                reason = f"The checkpoint that it is to start from cannot be read: {error}"
                start = start[0], ask.Impossible(reason)
            iteration = (latest.metrics or {}).get(ITERATION)
            skipped = iteration - record.step if isinstance(iteration, int) else 0
            start = start[0] | {SKIPPED: skipped}, start[1]
        record.checkpoint = latest
        if checkpoint or start != (record.sampled, record.resources):
            record.sampled, record.resources = start
            self._orders.change(record.number, *start, checkpoint, record.step)
            self._note_change(trial)

    def _break_deadlock(self, now: float) -> None:
        """HyperBand, for one, never looks at a bracket again if the trial that it waits for fails."""
        if len(self._paused) < len(self.live_trials) or not self._paused:
            self._busy_at = now
        elif now > self._busy_at + _STUCK_SECONDS:
            trial = next(iter(self._paused)).trial
            log.warning(
                f"Every trial is paused, and {type(self.scheduler).__name__} has chosen none for "
                f"{_STUCK_SECONDS} s. So that it does not wait for ever, {trial} runs on."
            )
            self.unpause_trial(trial)

    def _end_search(self) -> None:
        if not self._has_ended_search:
            self._has_ended_search = True
            self._suggest()
            self._orders.end_search()

    # Questions

    def _answer(self, question: ask.Question | SaveArrived | None) -> None:
        match question:
            case None:
                self._backlog.append(None)
                raise ControllerGoneError
            case SaveArrived(record):
                self._saved(record)
            case ask.DiscardCheckpoints(names):
                self._orders.discard(names)
            case ask.AttemptStarted():
                self._started(self._record_of(question.trial), question)
            case ask.AttemptReported():
                self._reported(self._record_of(question.trial), question)
            case ask.AttemptEnded():
                self._attempt_ended(self._record_of(question.trial), question)
            case ask.Learn(row):
                self._ended(self._record_of(row.number), row)

    def _started(self, record: Record, started: ask.AttemptStarted) -> None:
        trial = record.trial
        if started.release != record.releases or record in self._unreleased:
            return  # The trial was paused before the controller had heard of that.
        if trial.status == PENDING:
            record.judged_step = 0
            self._before_start(record, started.node)
            self.callbacks.on_trial_start(**self._callback_context, trial=trial)
            self._set_status(record, RUNNING)
            tune_private.note_restore(trial)
        if trial.status == RUNNING:
            record.attempt, record.step, record.repeat = started.attempt, started.step, None

    def _reported(self, record: Record, question: ask.AttemptReported) -> None:
        report = question.report
        if report.attempt != record.attempt:
            return
        record.step, record.is_waiting = question.step, report.awaits_decision
        if report.metrics is None and report.awaits_decision:
            self._take_save(record, report.checkpoint)
            return self._saved(record)
        if report.metrics is None:
            return self._note_other_report(record, question)
        result = self._result_of(record, question)
        if question.step > record.judged_step or result.get("done"):
            self._judge(record, result, report.checkpoint, is_last=bool(report.final))
        elif record.save and question.step == record.judged_step:
            self._send_save(record)  # The attempt that was asked for it was lost.
        else:
            record.repeat = Repeat(
                result, report.checkpoint or (record.repeat and record.repeat.checkpoint) or None
            )
            self._note_other_report(record, question)
            self._instruct(record, Instruction.GO_ON)

    def _judge(self, record: Record, result: dict[str, Any], stored: str | None, is_last: bool) -> None:
        record.judged_step, record.repeat = record.step, None
        record.reported_checkpoint = stored and self._keep_reported(record, stored, result)
        record.result = dict(result)
        trial, flat = record.trial, tune_private.flattened(result)
        # Read first, since the scheduler may ask for a save itself.
        was_asked, waits = record.save, record.is_waiting
        if is_last or self._meets_stop(record, result, flat):
            decision = STOP
        else:
            decision = self._schedulers_decision(record, flat)
            record.is_pruned |= decision == STOP
        if decision not in (CONTINUE, PAUSE, STOP, NOOP):
            raise ValueError(f"{type(self.scheduler).__name__} answered a result with {decision!r}.")
        if decision == STOP:
            result["done"] = True
        else:
            self.search_alg.on_trial_result(trial.trial_id, flat)
        self.callbacks.on_trial_result(**self._callback_context, trial=trial, result=result)
        trial.update_last_result(result)
        self._note_change(trial)
        if trial.status != RUNNING:
            return
        if decision == STOP or (decision == PAUSE and record.decision != STOP):
            # A trial that does not wait has returned this result, and is about to end by itself.
            record.decision = decision if waits or is_last else CONTINUE
        if was_asked:
            self._send_save(record)
        elif record.reported_checkpoint or self._is_save_due(record, result) or record.decision == PAUSE:
            self._ask_for_save(record)
        elif not record.save:
            self._carry_out(record)

    def _carry_out(self, record: Record) -> None:
        decision, record.decision = record.decision, CONTINUE
        if decision == STOP:
            self.stop_trial(record.trial)
        elif decision == PAUSE:
            self.pause_trial(record.trial, should_checkpoint=False)
        else:
            self._instruct(record, Instruction.GO_ON)

    def _instruct(self, record: Record, instruction: Instruction) -> None:
        if record.is_waiting and record.attempt:
            record.is_waiting = False
            self._orders.instruct(record.number, record.attempt, instruction)

    def _attempt_ended(self, record: Record, ended: ask.AttemptEnded) -> None:
        trial = record.trial
        if ended.attempt == record.attempt:
            record.attempt, record.is_waiting = None, False
        if ended.error is None or trial.is_finished():
            return
        self._note_error(record, ended.error)
        if trial.status == RUNNING:
            self._set_status(record, ERROR)
            self.scheduler.on_trial_error(self.view, trial)
            self._set_status(record, PENDING)
            self.trials.remove(trial)
            self.trials.append(trial)
            self.scheduler.on_trial_add(self.view, trial)
            self.callbacks.on_trial_recover(**self._callback_context, trial=trial)
        elif trial.status == PENDING and ended.release == record.releases:
            # The controller holds it again. A release that it had yet to hear of would have ended that.
            self._set_status(record, PENDING)

    def _ended(self, record: Record, row: TrialRow) -> None:
        """Nothing is left to do for a trial that this policy has ended itself."""
        trial = record.trial
        if trial.is_finished():
            return
        if row.status == FAILED:
            return self._fail(record, row.error or "")
        has_returned, repeat = row.status == COMPLETED and trial.status == RUNNING, record.repeat
        if has_returned and repeat and (record.step < record.judged_step or repeat.checkpoint):
            # This attempt took another course than the one that was lost, so its end is no repeat after all.
            self._judge(record, repeat.result, repeat.checkpoint, is_last=True)
            self._saved(record)
        elif has_returned:
            # Tune takes the end of a function for one more result, which only its stopper sees.
            (result := trial.last_result)["done"] = True
            self._meets_stop(record, result, tune_private.flattened(result))
        self.stop_trial(trial)

    def _fail(self, record: Record, error: str) -> None:
        trial = record.trial
        self._note_error(record, error)
        self.scheduler.on_trial_error(self.view, trial)
        self.search_alg.on_trial_complete(trial.trial_id, error=True)
        self._end(record, ERROR)
        self.callbacks.on_trial_error(**self._callback_context, trial=trial)

    # Checkpoints

    def _ask_for_save(self, record: Record) -> Save:
        if not (save := record.save):
            save = record.save = Save()
            tune_private.set_future_save(record.trial, lambda: self._await_save(record, save))
            self._send_save(record)
        return save

    def _send_save(self, record: Record) -> None:
        """A trial that can save, and is between two reports, is asked at its next."""
        if record.reported_checkpoint or not self._saves_when_asked(record):
            self._take_save(record, None)
            self._backlog.appendleft(SaveArrived(record))
        else:
            self._instruct(record, Instruction.SAVE)

    def _take_save(self, record: Record, stored: str | None) -> None:
        if (save := record.save) and not save.has_arrived:
            checkpoint = self._keep(record, stored) if stored else record.reported_checkpoint
            save.has_arrived, record.reported_checkpoint = True, None
            save.result = tune_private.training_result(checkpoint, record.result or {})

    def _await_save(self, record: Record, save: Save) -> Any:
        """A scheduler waits for it in the middle of another trial's result, so nothing else is answered."""
        looked_at = 0
        while record.save is save and record.attempt and not save.has_arrived:
            if looked_at == len(self._backlog):
                self._backlog.append(self._questions.get(timeout=None))
            question, looked_at = self._backlog[looked_at], looked_at + 1
            if question is None or (isinstance(question, ask.Learn) and question.row.number == record.number):
                break
            if (
                isinstance(question, ask.AttemptReported | ask.AttemptEnded)
                and question.trial == record.number
            ):
                if isinstance(question, ask.AttemptEnded) or question.report.metrics is not None:
                    break
                self._take_save(record, question.report.checkpoint)
        return save.result

    def _saved(self, record: Record) -> None:
        trial = record.trial
        if not ((save := record.save) and save.has_arrived):
            return
        if checkpoint := save.result.checkpoint:
            if save.is_for_scheduler:
                self._copies.pin(record.number, checkpoint)
            self._register(record, save.result)
            record.checkpoint = trial.latest_checkpoint_result
            self._note_change(trial)
        record.save = None
        tune_private.set_future_save(trial, None)
        self.callbacks.on_trial_save(**self._callback_context, trial=trial)
        self._carry_out(record)

    def _copy_for_restart(self, latest: Any) -> str:
        return self._copies.arrive(latest.checkpoint)

    # The states of Tune's trials

    def _end(self, record: Record, status: str) -> None:
        self._set_status(record, status)
        self.live_trials.discard(record.trial)
        self._copies.unpin(record.number)
        if record.sampled is not None:
            is_done = bool(record.result and record.result.get("done"))
            self._orders.stop(
                record.number, Outcome.COMPLETED if is_done else Outcome.STOPPED, record.is_pruned
            )

    def _set_status(self, record: Record, status: str) -> None:
        self._pending.discard(record)
        self._unreleased.pop(record, None)
        self._paused.pop(record, None)
        if status == PENDING:
            self._pending.add(record)
            self._unreleased[record] = None
        elif status == PAUSED:
            self._paused[record] = None
        if status != RUNNING:
            record.attempt, record.is_waiting, record.save, record.decision = None, False, None, CONTINUE
            record.reported_checkpoint = None
            tune_private.set_future_save(record.trial, None)
        record.trial.set_status(status)
        self._note_change(record.trial)
        self._choose_at = 0

    @property
    def _callback_context(self) -> dict[str, Any]:
        """What each call of a callback is told."""
        return {"iteration": self.iteration, "trials": self.trials}

    # For subclasses

    def _new_record(self, trial: Any) -> Record:
        return Record(trial, len(self._numbered))

    def _record_of(self, number: int) -> Record:
        return self._numbered[number]

    def _start_of(self, record: Record) -> tuple[SampledValues, object]:
        """The sampled values and the resources that the trial would start with now."""
        raise NotImplementedError

    def _result_of(self, record: Record, question: ask.AttemptReported) -> dict[str, Any]:
        raise NotImplementedError

    def _meets_stop(self, record: Record, result: dict[str, Any], flat: dict[str, Any]) -> bool:
        raise NotImplementedError

    def _keep(self, record: Record, stored: str) -> Any:
        """Returns Tune's `Checkpoint` for the one that the experiment has under this name."""
        raise NotImplementedError

    def _register(self, record: Record, saved: Any) -> None:
        """Makes it the trial's latest checkpoint."""
        raise NotImplementedError

    def _keep_reported(self, record: Record, stored: str, result: dict[str, Any]) -> Any:
        return self._keep(record, stored)

    def _schedulers_decision(self, record: Record, flat: dict[str, Any]) -> Any:
        return self.scheduler.on_trial_result(self.view, record.trial, flat)

    def _final_result(self, record: Record) -> dict[str, Any]:
        return tune_private.flattened(record.trial.last_result)

    def _saves_when_asked(self, record: Record) -> bool:
        return True

    def _is_save_due(self, record: Record, result: dict[str, Any]) -> bool:
        return False

    def _max_failures_of(self, record: Record) -> int | None:
        return None

    def _before_start(self, record: Record, node: str) -> None:
        pass

    def _note_other_report(self, record: Record, question: ask.AttemptReported) -> None:
        """For a report that is no new result."""

    def _note_error(self, record: Record, error: str) -> None:
        pass

    def _note_change(self, trial: Any) -> None:
        pass

    def _after_answer(self) -> None:
        pass
