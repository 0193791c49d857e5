"""Every use of a name that Ray Tune does not promise to keep. tests/frameworks/test_tune_private.py
covers each.
"""

import copy
import importlib
import inspect
import json
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import ray
from ray.air._internal import usage
from ray.train._internal import checkpoint_manager, session
from ray.tune import Checkpoint, ResumeConfig, TuneError, registry
from ray.tune.callback import CallbackList
from ray.tune.execution import experiment_state, tune_controller
from ray.tune.experiment import Trial
from ray.tune.impl.out_of_band_serialize_dataset import out_of_band_serialize_dataset
from ray.tune.logger import TBXLoggerCallback
from ray.tune.result import DEFAULT_METRIC, STDERR_FILE, STDOUT_FILE, TRIAL_INFO
from ray.tune.schedulers import AsyncHyperBandScheduler, HyperBandScheduler, MedianStoppingRule
from ray.tune.utils import flatten_dict, resource_updater, serialization

from trialyard.worker.imports import leaving_out

UNNAMED_METRIC: str = DEFAULT_METRIC
"""The key of a bare number that a trainable returns."""
_COUNTERS = ("training_iteration", "time_total_s", "timesteps_total", "episodes_total")
_WRAPPERS = "ray.tune.trainable.util"

flattened: Callable[[Mapping[str, Any]], dict[str, Any]] = flatten_dict
callback_list: Callable[[list[Any]], Any] = CallbackList
pickling_datasets = out_of_band_serialize_dataset


# Trainables


class Unwrapped(NamedTuple):
    """A function or class from inside Tune's wrappers, and what `with_parameters` and `with_resources`
    added.
    """

    inner: Any
    parameters: dict[str, Any]
    resources: Any


def unwrap(trainable: Any) -> Unwrapped:
    """The parameters come as values: as Ray objects, they would end with this driver and prevent a resume."""
    parameters: dict[str, Any] = {}
    resources = None
    while True:
        is_class = isinstance(trainable, type)
        if is_class and "_trainable_func" in vars(trainable):  # What `wrap_function` makes of a function.
            held = inspect.getclosurevars(trainable._trainable_func).nonlocals
            if "train_func" in held and not hasattr(held["train_func"], "__mixins__"):
                trainable = held["train_func"]
                continue
        if resources is None and not is_class:
            resources = getattr(trainable, "_resources", None)
        if getattr(trainable, "__module__", None) != _WRAPPERS:
            return Unwrapped(trainable, parameters, resources)
        wrapper = trainable
        if is_class:
            wrapper = trainable.setup if "setup" in vars(trainable) else trainable.default_resource_request
        held = inspect.getclosurevars(wrapper).nonlocals
        if resources is None:
            resources = held.get("pgf")
        for key in held.get("keys", ()):
            parameters[key] = _parameter(held["parameter_registry"], held["prefix"] + key)
        trainable = trainable.__base__ if is_class else held["trainable"]


def _parameter(held: Any, key: str) -> Any:
    return held.to_flush[key] if key in held.to_flush else ray.get(held.references[key])


def set_session(ours: object) -> None:
    """`tune.report`, `get_checkpoint` and `get_context` then go to it."""
    session._session = ours
    # One that `unwrap` could not reach may have been pickled before Ray was attached, which Tune never does.
    registry._ParameterRegistry.get = _parameter


def build(
    kind: Any,
    config: dict[str, Any],
    parameters: Mapping[str, Any],
    info: object,
    folder: Path,
    log_files: Sequence[str | None] = (None, None),
) -> Any:
    """An instance of a `Trainable` class, with `folder` as its `logdir` and not one in the user's home."""
    find_address = ray.util.get_node_ip_address
    # Outside an actor, Ray would find this node's address by the route to a public DNS server.
    ray.util.get_node_ip_address = partial(find_address, os.environ.get("RAY_ADDRESS"))
    try:
        instance = kind.__new__(kind)
        instance._setup_logdir = partial(setattr, instance, "_logdir", str(folder))
        if parameters:
            instance.setup = partial(instance.setup, **parameters)
        for_tune = {TRIAL_INFO: info, STDOUT_FILE: log_files[0], STDERR_FILE: log_files[1]}
        instance.__init__(config=config | for_tune)
        del instance._setup_logdir
    finally:
        ray.util.get_node_ip_address = find_address
    return instance


def counters_of(result: Mapping[str, Any]) -> dict[str, Any]:
    """The values of a result that `restore` goes on from."""
    return {name: result[name] for name in _COUNTERS if name in result}


def restore(instance: Any, checkpoint: object, counters: Mapping[str, Any]) -> None:
    """Given a bare checkpoint, `restore` would count iterations and time from zero again."""
    instance.restore(training_result(checkpoint, counters))


def registered_env(name: str) -> Callable[..., Any] | None:
    """What `tune.register_env` was given for this name."""
    known = registry._global_registry
    return known.get(registry.ENV_CREATOR, name) if known.contains(registry.ENV_CREATOR, name) else None


def has_registered_for_workers() -> bool:
    """Such as an environment, which only a process that is attached to Ray can look up."""
    return any(kind != registry.TRAINABLE_CLASS for kind, _ in registry._global_registry._registered)


# The place of Tune's controller


def replace_controller(new_run: Callable[..., object]) -> None:
    """It also has Tune's registry hand back the very trainable that it was given. A copy, as Tune makes for
    each trial, is slow, and no longer shares the globals of the script.
    """
    module: Any = importlib.import_module("ray.tune.tune")
    module.TuneController = new_run
    known, originals = registry._global_registry, dict[tuple[str, str], object]()
    register, get = known.register, known.get

    def remember(kind: str, name: str, value: object) -> None:
        register(kind, name, value)
        if kind == registry.TRAINABLE_CLASS:
            originals[kind, name] = value

    known.register, known.get = remember, lambda *key: originals[key] if key in originals else get(*key)


def spare_imports() -> None:
    """Before its first trial, `tune.run` would spend seconds on importing libraries that it does not use."""
    # It imports MLflow, W&B and others to count the script's callbacks for Ray's usage statistics.
    usage.tag_callbacks = lambda callbacks: False
    start_logger = TBXLoggerCallback.__init__

    def start_without_torch(logger: Any) -> None:
        # tensorboardX imports torch, if that is installed, only to name its tensors in type annotations.
        with leaving_out("torch"):
            start_logger(logger)

    TBXLoggerCallback.__init__ = start_without_torch


class RunnerNames:
    """The private names under which `tune.run` reads its controller."""

    storage: Any

    def used_resources(self) -> str:
        raise NotImplementedError

    @property
    def _storage(self) -> Any:
        return self.storage

    def _used_resources_string(self) -> str:
        return self.used_resources()


class ControllerView:
    """What a scheduler is handed as Tune's controller: the names that Tune allows it, and those that Tune's
    own schedulers use.
    """

    def __init__(self, policy: Any, reuse_actors: bool) -> None:
        self._policy, self._reuse_actors, self.search_alg = policy, reuse_actors, policy.search_alg
        self.pause_trial, self.stop_trial = policy.pause_trial, policy.stop_trial
        self.trial_executor = SimpleNamespace(
            has_resources_for_trial=lambda _: True,
            pause_trial=self.pause_trial,
            save=self._schedule_trial_save,
        )

    def get_trials(self) -> Any:
        return self._policy.trials

    def get_live_trials(self) -> Any:
        return self._policy.live_trials

    def get_trial(self, trial_id: str) -> Any:
        return next((each for each in self._policy.trials if each.trial_id == trial_id), None)

    def _schedule_trial_save(self, trial: Any, result: object = None) -> Any:
        return self._policy.save_trial(trial)

    def _set_trial_status(self, trial: Any, status: str) -> None:
        if (trial.status, status) == (Trial.PAUSED, Trial.PENDING):
            self._policy.unpause_trial(trial)
        elif trial.status != status:
            raise TuneError(
                f"A scheduler cannot set a {trial.status} trial to {status} under trialyard. Use pause_trial "
                "or stop_trial."
            )

    @property
    def _resource_updater(self) -> Any:
        return resource_updater._ResourceUpdater(None)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The scheduler uses {name} of Tune's controller, which trialyard's lacks.")


def max_pending(search_alg: Any) -> int:
    """How many trials Tune draws ahead."""
    return int(tune_controller._get_max_pending_trials(search_alg))


def check_metrics(flat_result: dict[str, Any], metric: str | None, scheduler: Any, search_alg: Any) -> None:
    asking = SimpleNamespace(_metric=metric, _scheduler_alg=scheduler, _search_alg=search_alg)
    tune_controller.TuneController._validate_result_metrics(asking, flat_result)


def placeholder_objects(resolvers: Mapping[Any, list[Any]] | None) -> list[object]:
    """The objects and the `sample_from` functions that Tune has taken out of a `param_space`."""
    found = [each for its in (resolvers or {}).values() for each in its]
    return [each._value if hasattr(each, "_value") else each._fn for each in found]


# Schedulers and searchers


def mode_of(algorithm: Any) -> Any:
    return getattr(algorithm, "_mode", None)


def needs_mode(scheduler: Any) -> bool:
    return hasattr(scheduler, "_mode")


def is_hyperband(scheduler: Any) -> bool:
    return isinstance(getattr(scheduler, "_base_scheduler", scheduler), HyperBandScheduler)


def replay_results(scheduler: Any, view: ControllerView, trial: Any, results: list[dict[str, Any]]) -> None:
    """Gives a new scheduler a trial's earlier results, if it is of a kind that only compares with them."""
    if isinstance(scheduler, MedianStoppingRule) and results:
        # Asked again, it might now stop a trial that went on, and would then raise at its next result.
        scheduler._results[trial] += results
    elif isinstance(scheduler, AsyncHyperBandScheduler):
        for result in results:
            scheduler.on_trial_result(view, trial, result)


def settings_of_random_search(generator: Any) -> dict[str, Any]:
    """What a `BasicVariantGenerator` was given. A seed has become a generator, so it is drawn from that."""
    random = copy.deepcopy(generator._random_state)
    return {
        "points_to_evaluate": generator._points_to_evaluate or None,
        "max_concurrent_trials": generator.max_concurrent or None,
        "seed": None if random._rng is None else int(random.integers(2**31)),
        "constant_grid_search": generator._constant_grid_search or None,
    }


# Trials and their checkpoints


def stub_trial(trial_id: str, config: dict[str, Any], folder: Path) -> Any:
    """For `ty.run`, which has no trainable or folder of Tune's. PBT writes its logs to `folder`."""
    paths = (
        "experiment_driver_staging_path",
        "experiment_fs_path",
        "trial_driver_staging_path",
        "trial_fs_path",
    )
    storage = SimpleNamespace(**dict.fromkeys(paths, str(folder)), experiment_dir_name=folder.name)
    return Trial(
        "trial", config=config, trial_id=trial_id, experiment_tag=trial_id, storage=storage, stub=True
    )


def training_result(checkpoint: object, metrics: Mapping[str, Any]) -> Any:
    return session._TrainingResult(checkpoint=checkpoint, metrics=dict(metrics))


def set_latest_checkpoint(trial: Any, saved: Any) -> None:
    trial.run_metadata.checkpoint_manager._latest_checkpoint_result = saved


class _Future(session._FutureTrainingResult):  # type: ignore[misc]
    """PBT knows one by this class."""

    def resolve(self, block: bool = True) -> Any:
        return self.future()


def set_future_save(trial: Any, wait: Callable[[], object] | None) -> None:
    """While it has one, `trial.is_saving`."""
    trial.temporary_state.saving_to = wait and _Future(wait)


def future_save_of(trial: Any) -> Any:
    return trial.temporary_state.saving_to


def note_restore(trial: Any) -> None:
    """If it has a checkpoint, the result that came with that becomes its last."""
    if latest := trial.latest_checkpoint_result:
        trial.temporary_state.restoring_from = training_result(latest.checkpoint, latest.metrics or {})
        trial.on_restore()


def set_default_result(trial: Any, result: dict[str, Any]) -> None:
    trial._default_result_or_future = result


def next_checkpoint(storage: Any, result: dict[str, Any]) -> Any:
    """Where the trial's next one belongs. Only `register_checkpoint` uses that place up."""
    (after := copy.copy(storage))._update_checkpoint_index(result)
    return Checkpoint(after.checkpoint_fs_path, after.storage_filesystem)


def register_checkpoint(trial: Any, saved: Any, delete: Callable[[str], None]) -> None:
    """Those that `CheckpointConfig` no longer keeps go to `delete`."""
    original = checkpoint_manager._delete_fs_path
    checkpoint_manager._delete_fs_path = lambda fs, fs_path: delete(fs_path)
    try:
        trial.on_checkpoint(saved)
    finally:
        checkpoint_manager._delete_fs_path = original


def task_error(trainable: str, text: str, cause: BaseException | None) -> Exception:
    """What `Result.error` is under Tune: both Ray's error and of the class that the trial raised."""
    error: Exception = ray.exceptions.RayTaskError(
        trainable, text, cause or TuneError(text), trainable, 0, "-"
    )
    return error.as_instanceof_cause()  # type: ignore[attr-defined,no-any-return]


# Snapshots


def snapshot_name(session_name: str) -> str:
    return str(tune_controller.TuneController.CKPT_FILE_TMPL.format(session_name))


def state_of(trial: Any) -> Any:
    # PBT changes a paused trial without telling it.
    trial.run_metadata.invalidate_cache()
    return trial.get_json_state()


def snapshot_text(states: list[Any], stopper: Any, iteration: int, session_name: str, started: float) -> str:
    """Tune itself can restore it too."""
    own = {"_stopper": stopper, "_iteration": iteration, "_session_str": session_name, "_start_time": started}
    whole = {"trial_data": states, "runner_data": own, "stats": {"start_time": started}}
    return json.dumps(whole, cls=serialization.TuneFunctionEncoder)


class Snapshot(NamedTuple):
    trials: list[Any]
    stopper: Any
    iteration: int


def read_snapshot(storage: Any) -> Snapshot | None:
    """The latest, which Tune itself may have written."""
    filesystem = storage.storage_filesystem
    if not (
        path := experiment_state._find_newest_experiment_checkpoint(storage.experiment_fs_path, filesystem)
    ):
        return None
    with filesystem.open_input_stream(path) as stream:
        whole = serialization._loads_with_cloudpickle(stream.readall())
    trials = []
    for fields, run in whole["trial_data"]:
        trials.append(trial := Trial.from_json_state(fields))
        trial.restore_run_metadata(run)
    return Snapshot(trials, whole["runner_data"]["_stopper"], whole["runner_data"]["_iteration"])


def move_to(trial: Any, storage: Any) -> None:
    """Gives a restored trial this run's staging folder, and the experiment's, which may have been moved."""
    moved, old = copy.copy(storage), trial.storage
    moved.trial_dir_name, moved.current_checkpoint_index = old.trial_dir_name, old.current_checkpoint_index
    if moved.trial_dir_name:
        trial.set_storage(moved)
    trial.storage, before, now = moved, old.experiment_fs_path, moved.experiment_fs_path
    # Tune moves only the trial's own checkpoints, and PBT may have given it another's.
    if before != now and trial.checkpoint and trial.checkpoint.path.startswith(f"{before}/"):
        path = now + trial.checkpoint.path.removeprefix(before)
        trial.latest_checkpoint_result.checkpoint = Checkpoint(path, storage.storage_filesystem)


def to_resume(trials: list[Any], config: Any) -> Iterator[Any]:
    """Each as `ResumeConfig` wants it: pending, begun anew, or ended. The last to report comes first."""
    kinds = ResumeConfig.ResumeType
    for trial in sorted(trials, key=lambda each: -each.run_metadata.last_result_time):
        wanted = {Trial.ERROR: config.errored, Trial.TERMINATED: config.finished}.get(
            trial.status, config.unfinished
        )
        if wanted == kinds.RESTART:
            trial = trial.reset()
            trial.restore_path = None
        elif wanted == kinds.RESUME:
            trial.run_metadata.error_filename = trial.run_metadata.pickled_error_filename = None
            trial.set_status(Trial.PENDING)
        elif trial.status != Trial.ERROR:
            trial.set_status(Trial.TERMINATED)
        yield trial


@contextmanager
def as_tune_error(is_wanted: bool) -> Iterator[None]:
    """Tune raises this for whatever goes wrong while it deals with a result, and scripts catch it."""
    try:
        yield
    except Exception as error:
        if not is_wanted:
            raise
        raise TuneError("".join(traceback.format_exception(error))) from error
