"""The trial policy of a script that was written for Ray Tune. Tune's own folder is the record of such a run:
its loggers, its checkpoints and its snapshots are there, and `Tuner.restore` goes by them alone.
"""

import json
import os
import re
import shutil
import time
import traceback
from pathlib import Path
from typing import Any

from trialyard.interop import tune_private, tune_storage
from trialyard.interop.tune_algorithms import NoopStopper, are_passive
from trialyard.interop.tune_scripts import (
    COUNTERS,
    TRIAL_INFO,
    counters_file,
    holds_only_counts,
    is_function,
    trial_info,
)
from trialyard.model import given_configs
from trialyard.model.param_space import ParamSpace, SampledValues
from trialyard.model.settings import UNLIMITED
from trialyard.search import questions as ask
from trialyard.search.checkpoint_copies import link_tree
from trialyard.search.scheduling import SchedulingPolicy, log
from trialyard.search.tune_records import PAUSED, PENDING, Record
from trialyard.storage.folder import OUTPUT
from trialyard.storage.trial_files import OWN_OUTPUT, files_folder

RAISE = "RAISE"
_TUNES_OWN = re.compile(
    r"result\.json|progress\.csv|params\.(json|pkl)|error\.(txt|pkl)|checkpoint_\d{6}(/.*)?"
)
"""In a trial's folder."""


class ScriptPolicy(SchedulingPolicy):
    """It takes the arguments that Tune has for its own controller."""

    def __init__(
        self,
        *,
        search_alg: Any,
        scheduler: Any,
        callbacks: list[Any],
        stopper: Any,
        placeholder_resolvers: Any,
        fail_fast: bool | str,
        metric: str | None,
        reuse_actors: bool,
        storage: Any,
    ) -> None:
        super().__init__(search_alg, scheduler, tune_private.callback_list(callbacks), reuse_actors)
        self.fail_fast = fail_fast.upper() if isinstance(fail_fast, str) else fail_fast
        if isinstance(self.fail_fast, str) and self.fail_fast != RAISE:
            raise ValueError(f"fail_fast must be True, False or 'raise', but is {fail_fast!r}.")
        self.stopper, self.is_stopping = stopper or NoopStopper(), False
        self.snapshots = tune_storage.Snapshots(storage)
        objects = tune_private.placeholder_objects(placeholder_resolvers)
        self.space = ParamSpace(None).with_root(dict(enumerate(objects)), {})
        self._resolvers, self._metric = placeholder_resolvers, metric
        self._errors: dict[int, bytes] = {}
        """By trial, the exception with which its attempt is about to fail."""
        self._earlier_failures: dict[int, int] = {}
        self._has_set_aside = False

    @property
    def unfinished(self) -> list[Any]:
        return [record.trial for record in self._numbered if not record.trial.is_finished()]

    def add(self, trial: Any) -> None:
        self.snapshots.adopt(trial)
        if self._resolvers:
            trial.resolve_config_placeholders(self._resolvers)
        trial.create_placement_group_factory()
        self._earlier_failures[len(self._numbered)] = trial.num_failures
        super().add(trial)

    def interrupt(self) -> None:
        """Ends every trial. As under Tune, those that were not running keep their status."""
        waiting = {trial: trial.status for trial in self.live_trials if trial.status in (PENDING, PAUSED)}
        self.stop_everything()
        for trial, status in waiting.items():
            trial.set_status(status)

    def stop_trial(self, trial: Any) -> None:
        """As under Tune, an error of a callback or an algorithm here fails this trial alone."""
        try:
            super().stop_trial(trial)
        except Exception:
            if self.fail_fast == RAISE:
                raise
            self._fail(self._records[trial], traceback.format_exc())

    def tidy_up(self) -> None:
        """Once the controller has ended: for the files and the questions that came after the last step."""
        while not self._questions.empty():
            self._backlog.append(self._questions.get())
        for question in self._backlog:
            if isinstance(question, ask.DiscardCheckpoints):
                self._orders.discard(question.names)
        for record in self._numbered:
            self._move_files(record)

    def _answer(self, question: Any) -> None:
        if question is None and self.search_alg.is_finished() and not self.live_trials:
            return  # The search turned out to have ended in this very step.
        if isinstance(question, ask.AttemptEnded):
            self._move_files(self._record_of(question.trial))
        with tune_private.as_tune_error(
            isinstance(question, ask.AttemptReported | ask.Learn) and self.fail_fast != RAISE
        ):
            super()._answer(question)

    def _after_answer(self) -> None:
        if self.stopper.stop_all() or self.is_stopping:
            self.stop_everything()

    def _start_of(self, record: Record) -> tuple[SampledValues, object]:
        trial = record.trial
        if not record.releases:
            trial.init_local_path()
        info = trial_info(trial, are_passive(self.scheduler, self.stopper, self.callbacks))
        sampled = (record.sampled or {}) | self.space.given(trial.config) | {TRIAL_INFO: info}
        return sampled, trial.placement_group_factory

    def _max_failures_of(self, record: Record) -> int | None:
        allowed: int = record.trial.max_failures
        return UNLIMITED if allowed < 0 else max(0, allowed - self._earlier_failures[record.number])

    def _before_start(self, record: Record, node: str) -> None:
        trial, date = record.trial, time.strftime("%Y-%m-%d_%H-%M-%S")
        if trial.checkpoint:
            # Tune's loggers now replace their files with those of the experiment's folder.
            self.snapshots.copy_files(trial.local_path)
        # It stands for the last result of a trial that has none.
        known = {"trial_id": trial.trial_id, "date": date, "timestamp": int(time.time()), "hostname": node}
        tune_private.set_default_result(trial, known | {"config": trial.config})

    def _result_of(self, record: Record, question: ask.AttemptReported) -> dict[str, Any]:
        report, trial = question.report, record.trial
        if not report.payload:  # It comes from `ty.report`.
            added = {"trial_id": trial.trial_id, "config": trial.config}
            return {**added, **json.loads(report.metrics or "{}")}
        result: dict[str, Any] = given_configs.loads(report.payload, self.space.objects)
        return result

    def _meets_stop(self, record: Record, result: dict[str, Any], flat: dict[str, Any]) -> bool:
        trial = record.trial
        tune_private.check_metrics(flat, self._metric, self.scheduler, self.search_alg)
        return bool(self.stopper(trial.trial_id, result) or trial.should_stop(flat))

    def _saves_when_asked(self, record: Record) -> bool:
        return not is_function(record.trial.get_trainable_cls())

    def _is_save_due(self, record: Record, result: dict[str, Any]) -> bool:
        return bool(result.get("should_checkpoint") or record.trial.should_checkpoint())

    def _keep_reported(self, record: Record, stored: str, result: dict[str, Any]) -> Any:
        if holds_only_counts(self._experiment / stored):
            return None
        if checkpoint := self._keep(record, stored):
            result["checkpoint_dir_name"] = Path(checkpoint.path).name
        return checkpoint

    def _keep(self, record: Record, stored: str) -> Any:
        storage, source = record.trial.storage, self._experiment / stored
        checkpoint = tune_private.next_checkpoint(storage, record.result or {})
        try:
            # One of this name may be left from after the snapshot that a restore has gone back to.
            self.snapshots.make_room(checkpoint)
            if tune_storage.is_local(checkpoint.filesystem):
                link_tree(source, Path(checkpoint.path), without=[COUNTERS])
            else:
                tune_storage.upload_tree(source, checkpoint.filesystem, checkpoint.path, without=COUNTERS)
        except OSError as error:
            return log.error(
                f"{checkpoint.path} cannot be written, so {record.trial} goes on without: {error}"
            )
        return checkpoint

    def _register(self, record: Record, saved: Any) -> None:
        trial = record.trial
        try:
            self.callbacks.on_checkpoint(**self._callback_context, trial=trial, checkpoint=saved.checkpoint)
            tune_private.register_checkpoint(trial, saved, self.snapshots.delete_later)
        except Exception:
            log.exception(f"As under Tune, this error leaves {saved.checkpoint.path} out of the results.")

    def _copy_for_restart(self, latest: Any) -> str:
        return self._copies.arrive(latest.checkpoint, {COUNTERS: counters_file(latest.metrics)})

    def _note_other_report(self, record: Record, question: ask.AttemptReported) -> None:
        if question.report.metrics is None and question.report.payload:
            self._errors[record.number] = question.report.payload

    def _note_error(self, record: Record, error: str) -> None:
        trial, cause = record.trial, None
        if pickled := self._errors.pop(record.number, None):
            try:
                cause = given_configs.loads(pickled, self.space.objects)
            except Exception:
                cause = None  # As for an exception whose class needs further arguments. The text remains.
        exception = tune_private.task_error(trial.trainable_name, error, cause)
        if self.fail_fast == RAISE:
            raise exception
        if os.environ.get("TUNE_PRINT_ALL_TRIAL_ERRORS") != "0":
            log.error(f"Trial {trial} has failed:\n{error}")
        trial.init_local_path()
        trial.handle_error(exception)
        self.is_stopping |= bool(self.fail_fast)

    def _note_change(self, trial: Any) -> None:
        self.snapshots.note_change(trial)

    def _move_files(self, record: Record) -> None:
        """What the trial has written goes to its folder of Tune's, but for our own log of its output."""
        trial, source = record.trial, files_folder(self._experiment, record.number)
        found = [each for each in source.rglob("*") if each != source / OUTPUT and not _is_folder(each)]
        for path in found:
            name = OUTPUT if path == source / OWN_OUTPUT else str(path.relative_to(source))
            if _TUNES_OWN.fullmatch(name):
                name = self._set_aside(name)
            target = Path(trial.local_path, name)
            if name in trial.log_to_file and target.exists():
                # Each attempt has a folder of its own, where Tune's would have gone on in one file.
                with target.open("ab") as whole, path.open("rb") as part:
                    shutil.copyfileobj(part, whole)
                path.unlink()
            elif name in trial.log_to_file:
                os.makedirs(target.parent, exist_ok=True)
                shutil.move(path, target)
            else:
                tune_storage.move_file(path, trial.storage.storage_filesystem, f"{trial.path}/{name}")

    def _set_aside(self, name: str) -> str:
        if not self._has_set_aside:
            self._has_set_aside = True
            log.warning(f"A trial has written {name}, a name that Tune uses, so it is kept as files/{name}.")
        return f"files/{name}"


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
