"""What Ray Tune's `tune.run` builds in place of its own controller, once `patch_tune` has been called.

`tune.run` calls `step` until `is_finished`, on the script's thread. The trial policy takes its steps there,
so that searchers, schedulers and callbacks run where they always have. The driver runs on a thread beside it.
"""

import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from trialyard.client import connection
from trialyard.executor import api, events
from trialyard.executor.code import Plan
from trialyard.executor.experiment import Experiment, store_new
from trialyard.executor.packing import pack
from trialyard.interop import tune_private, tune_storage
from trialyard.interop.adapt import with_tune_session
from trialyard.interop.tune_objects import script_trainables
from trialyard.interop.tune_resources import from_factory
from trialyard.interop.tune_scripts import ScriptTrainable
from trialyard.model import limits
from trialyard.model.errors import TrialyardError
from trialyard.model.quantities import describe, total_of
from trialyard.model.resources import layout_of
from trialyard.model.runtime_env import RuntimeEnv
from trialyard.model.script import Folders
from trialyard.model.settings import checked_settings
from trialyard.search.policy import OfTuneScript
from trialyard.search.scheduling import ControllerGoneError
from trialyard.search.script_policy import ScriptPolicy
from trialyard.storage import folder
from trialyard.storage.store import Store


class TuneRun(tune_private.RunnerNames):
    """Its methods are those that `tune.run` calls, in their order."""

    def __init__(
        self,
        adaptive: bool,
        options: Mapping[str, Any],
        *,
        resume_config: Any,
        trial_checkpoint_config: Any,
        _trainer_api: bool,
        **given: Any,
    ) -> None:
        self._given = {"adaptive": adaptive, "options": options, "reuse_actors": bool(given["reuse_actors"])}
        self._metric, self.storage = given["metric"], given["storage"]
        self._policy = policy = ScriptPolicy(**given)
        self.search_alg, self.scheduler_alg = policy.search_alg, policy.scheduler
        self.experiment_path: str = self.storage.experiment_fs_path
        self._driver: threading.Thread | None = None
        self._error: BaseException | None = None
        self._is_closed = False
        self.resumed = bool(resume_config) and self._restore(resume_config)
        self.update_max_pending_trials()

    def update_max_pending_trials(self) -> None:
        self._policy.max_pending = tune_private.max_pending(self.search_alg)

    def update_pending_trial_resources(self, resources: Any) -> None:
        for trial in self._policy.unfinished:
            trial.update_resources(resources)

    def setup_experiments(self, experiments: list[Any], total_num_samples: int) -> None:
        self._experiments, self._planned = experiments, total_num_samples
        self._policy.callbacks.setup(**experiments[0].public_spec | {"total_num_samples": total_num_samples})

    def is_finished(self) -> bool:
        return not self._policy.live_trials and self.search_alg.is_finished()

    def step(self) -> None:
        try:
            if not self._driver:
                self._start()
            self._policy.step()
            self.checkpoint()
        except BaseException as error:
            # Tune takes no snapshot of a run that ends with an error, which would lose its last results.
            with suppress(Exception):
                self.checkpoint(force=bool(self._driver))
            self._close(error)
            if isinstance(error, ControllerGoneError) and self._error:
                raise self._error from None
            raise

    def get_trials(self) -> list[Any]:
        return self._policy.trials

    def used_resources(self) -> str:
        controller = self._executor.controller if self._driver else None
        slots = list(controller.slots.open.values()) if controller else []
        used = total_of(bundle for slot in slots for bundle in slot.layout.request.bundles)
        return f"Logical resource usage: {describe(used) if used else 'none'}"

    def checkpoint(self, force: bool = False, wait: bool = False) -> None:
        policy = self._policy
        if force or policy.snapshots.is_due:
            algorithms = [self.search_alg, policy.callbacks]
            policy.snapshots.take(policy.unfinished, policy.stopper, policy.iteration, algorithms)

    def cleanup(self) -> None:
        self._close(None)
        self._policy.callbacks.on_experiment_end(trials=self._policy.trials)
        self._policy.snapshots.copy_files()

    def _restore(self, resume_config: Any) -> bool:
        """As under Tune, a run with no snapshot starts afresh."""
        policy = self._policy
        if not (found := policy.snapshots.restore()):
            print(f"{self.experiment_path} has no snapshot to restore, so it starts afresh.", file=sys.stderr)
            return False
        trials, policy.stopper, policy.iteration = found
        staging = self.storage.experiment_driver_staging_path
        if self.search_alg.has_checkpoint(staging):
            self.search_alg.restore_from_dir(staging)
        if policy.callbacks.can_restore(staging):
            policy.callbacks.restore_from_dir(staging)
        for trial in tune_private.to_resume(trials, resume_config):
            policy.add(trial)
        return True

    def _start(self) -> None:
        """Refuses whatever cannot run, and only then stores the sweep and submits its job."""
        policy, storage = self._policy, Path(self.storage.storage_fs_path)
        policy.draw()
        policy.snapshots.put_off_first(len(policy.unfinished))
        names = [each.run_identifier for each in self._experiments]
        by_name, needs_ray = script_trainables([*names, *(each.trainable_name for each in policy.unfinished)])
        ended = len(policy.trials) - len(policy.unfinished)
        mode = self._mode() if self._metric else None
        settings = checked_settings(
            (api.run.__kwdefaults__ or {})
            | self._given
            | {"name": self.storage.experiment_dir_name, "metric": mode and self._metric, "mode": mode}
            | {"num_samples": min(max(self._planned - ended, 1), limits.TRIALS), "verbose": 0}
        )
        plan = Plan(None, OfTuneScript(self.experiment_path), None)
        trainable, origin = with_tune_session(ScriptTrainable(by_name)), by_name[names[0]][0]
        code = pack(trainable, origin, policy.space, plan, RuntimeEnv(), Folders(), storage, is_for_tune=True)
        experiment = Experiment(settings, code, policy.space, plan, policy, may_fork=not needs_ray)
        experiment.validate()
        for trial in policy.unfinished[:1]:
            request = layout_of(from_factory(trial.placement_group_factory)).request
            connection.current().client.validate(request, settings.adaptive, experiment.settings.options)
        with ExitStack() as cleanup:
            store = cleanup.enter_context(closing(Store(self._new_folder())))
            store_new(store, experiment.settings, experiment.code)
            self._executor = experiment.executor(store)
            self._store = cleanup.pop_all()
        self._driver = threading.Thread(target=self._drive, args=[experiment], name="trialyard", daemon=True)
        self._driver.start()

    def _mode(self) -> str | None:
        """Tune keeps it from its controller, but has given it to its scheduler or its reporter."""
        found = map(tune_private.mode_of, [*self._policy.callbacks, self.scheduler_alg])
        return next((mode for mode in found if mode in ("min", "max")), None)

    def _new_folder(self) -> Path:
        """Tune lets runs share a name, and each restore is a run too."""
        if tune_storage.is_local(self.storage.storage_filesystem):
            parent = Path(self.experiment_path, folder.TUNE_RUNS)
        else:
            parent = Path(self.storage.experiment_driver_staging_path).with_name(folder.TUNE_RUNS)
        return folder.make_folder(parent.absolute(), self._policy.snapshots.session, numbered=True)

    def _drive(self, experiment: Experiment) -> None:
        try:
            experiment.drive(self._executor)
        except BaseException as error:
            self._error = error
        finally:
            self._executor.questions.put(None)

    def _close(self, error: BaseException | None) -> None:
        """Returns once the cluster has its resources back."""
        if not self._driver or self._is_closed:
            return
        self._is_closed = True
        if isinstance(error, Exception):
            self._executor.post(TrialyardError(f"Its script raised {error!r:.300}"))
        elif error or not self.is_finished():
            self._executor.post(events.Interrupted())
        with self._store:
            self._policy.interrupt()
            self._driver.join()
            self._policy.tidy_up()
