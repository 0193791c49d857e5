"""Every use of a name that Ray Train does not promise to keep. tests/frameworks/test_train_private.py
covers each.

Train keeps its controller. We replace the parts of it that decide when workers start and where.
"""

import copy
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import ray
from ray.train import Checkpoint, ControllerError, PreemptionError, PreemptionInfo, WorkerGroupError
from ray.train.v2._internal import constants, exceptions
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution import failure_handling, scaling_policy, worker_group
from ray.train.v2._internal.execution.controller import TrainController, state
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from trialyard.interop import train_files
from trialyard.interop.train_mailbox import MAILBOX
from trialyard.model.errors import InvalidRequestError
from trialyard.model.training import NeedsRoom, Note, Room, Standing, WorkersFailed

CONCURRENCY_GROUPS = {"mail": 1, "files": 1}
"""Each has a thread of its own, since Train's code blocks the controller's event loop for long."""
_LOOK_SECONDS = 0.1
_RUN_CONTROLLER: ContextVar[Callable[..., Any]] = ContextVar("run_controller")
"""Not an attribute of the trainer, since Train pickles a trainer whose loop is one of its methods."""


def resources_per_worker(scaling: Any) -> dict[str, float]:
    """With Train's defaults, and with `use_gpu` and `accelerator_type` as resources."""
    return dict(scaling._resources_per_worker_not_none)


def fit_with(trainer: Any, fit: Callable[[Any], Any], run_controller: Callable[..., Any]) -> Any:
    """Calls Train's `fit`, which gives `run_controller` the controller's arguments and expects a `Result`."""
    token = _RUN_CONTROLLER.set(run_controller)
    try:
        return fit(trainer)
    finally:
        _RUN_CONTROLLER.reset(token)


def _run_controller(trainer: Any, **arguments: Any) -> Any:
    ours = _RUN_CONTROLLER.get(None)
    return ours(**arguments) if ours else _trains_run_controller(trainer, **arguments)


_trains_run_controller = DataParallelTrainer._initialize_and_run_controller
DataParallelTrainer._initialize_and_run_controller = _run_controller


def ask_to_exit(controller: Any) -> Any:
    """Unlike `ray.kill`, this lets the actor's exit handlers run. Returns a reference to wait for."""
    return controller.__ray_terminate__.remote()


def storage_of(trainer: Any) -> tuple[Any, str]:
    """The filesystem, and the run's folder in it."""
    storage = trainer.run_config.storage_context
    return storage.storage_filesystem, storage.experiment_fs_path


def controller_variables() -> dict[str, str]:
    """Train's settings, from this process's environment."""
    defaults = {
        constants.RAY_WARN_BLOCKING_GET_INSIDE_ASYNC_ENV_VAR: "0",
        # That actor asks Ray's head which nodes drain, but ours are drained through the manager.
        constants.ENABLE_PREEMPTION_WATCHER_ENV_VAR: "0",
    }
    return defaults | dict(constants.get_env_vars_to_propagate())


class Controller(TrainController):  # type: ignore[misc]
    def __init__(self, marker: str | None, **arguments: Any) -> None:
        """`marker` is for `train_files.filesystem`, or None if the storage is not a local folder."""
        super().__init__(
            **arguments
            | {
                "scaling_policy": _Scaling(arguments["scaling_policy"].scaling_config, self),
                "failure_policy": _Failures(arguments["failure_policy"], self),
                # The cleaner would remove the placement group, which is the lease's or even the trial's.
                "callbacks": [
                    each
                    for each in arguments["callbacks"]
                    if not isinstance(each, PlacementGroupCleanerCallback)
                ],
            }
        )
        self.room: Room | None = None
        self._marker = marker
        self.worker_group_cls = type("WorkerGroup", (_WorkerGroup,), {"controller": self})

    @ray.method(concurrency_group="mail")  # type: ignore[untyped-decorator]
    def exchange(self, standing: Standing, answers: list[Any]) -> list[Note]:
        return MAILBOX.exchange(standing, answers)

    @ray.method(concurrency_group="files")  # type: ignore[untyped-decorator]
    def serve_file(self, *call: Any) -> Any:
        return train_files.serve(*call)

    async def get_all_reported_checkpoints(self, *arguments: Any) -> list[Any]:
        reported = await super().get_all_reported_checkpoints(*arguments)
        return [replace(each, checkpoint=self.for_workers(each.checkpoint)) for each in reported]

    def for_workers(self, stored: Any) -> Any:
        """A checkpoint or a storage context, which a worker can use even if its node lacks the folder."""
        if not (self._marker and stored):
            return stored
        files = train_files.ServedFileSystem(ray.get_runtime_context().current_actor, self._marker)
        if isinstance(stored, Checkpoint):
            return Checkpoint(stored.path, files)
        stored = copy.copy(stored)
        stored.storage_filesystem = files
        return stored

    def drop_workers(self) -> None:
        """Not by Train's shutdown, whose last collective call could wait for a worker that is busy."""
        if self._worker_group:
            # A worker that outlives its peers by a moment would log their end as an error in its training.
            for worker in self._worker_group.get_workers():
                worker.execute_async(logging.disable)
            self._worker_group.abort()
        self._worker_group: Any = None

    async def _step(self) -> Any:
        """Adds one transition to Train's: from running to restarting, once the workers must leave."""
        latest = self._checkpoint_manager.latest_checkpoint_result
        result = await super()._step()
        standing = MAILBOX.standing
        if standing == Standing() or not isinstance(result.next_state, state.RunningState):
            return result
        has_saved = self._checkpoint_manager.latest_checkpoint_result is not latest
        notice = self._worker_group.warn_of_preemption(standing.give_way_by)
        if not (standing.is_lost or has_saved):
            return result
        self.drop_workers()
        return replace(result, next_state=state.RestartingState(PreemptionError(notice)))


class _Scaling(scaling_policy.ScalingPolicy):  # type: ignore[misc]
    """The wait in line is spent here, before Train's timeout for the workers' start begins to run."""

    def __init__(self, scaling_config: Any, controller: Controller) -> None:
        super().__init__(scaling_config)
        self._controller = controller

    def make_decision_for_non_running_worker_group(self) -> Any:
        earlier, room = self._controller.room, MAILBOX.ask(NeedsRoom())
        if room is None:
            return scaling_policy.NoopDecision()
        if earlier and earlier.placement_group.id != room.placement_group.id:
            self._controller.drop_workers()
        self._controller.room = room
        return scaling_policy.ResizeDecision(len(room.bundles), room.resources)

    def make_decision_for_running_worker_group(self, **_: Any) -> Any:
        return scaling_policy.NoopDecision()

    def after_controller_start(self, train_run_context: Any) -> None:
        """Train's would start an actor to ask Ray's autoscaler for nodes."""

    def _get_num_workers_for_resource_request(self) -> int:
        return 0


class _Failures(failure_handling.FailurePolicy):  # type: ignore[misc]
    """Train's own policy, which never hears of a failure that came from the loss of a lease."""

    def __init__(self, policy: Any, controller: Controller) -> None:
        super().__init__(policy.failure_config)
        self._policy, self._controller = policy, controller

    def make_decision(self, training_failed_error: Any) -> Any:
        error = training_failed_error
        has_workers = isinstance(self._controller.get_state(), state.SchedulingState | state.RunningState)
        raised = isinstance(error, WorkerGroupError) and not any(
            isinstance(each, exceptions.WorkerHealthCheckFailedError)
            for each in error.worker_failures.values()
        )
        if has_workers and MAILBOX.ask(WorkersFailed(raised)):
            self._controller.drop_workers()
            return failure_handling.FailureDecision.RETRY
        return self._policy.make_decision(error)


class _Borrowed(worker_group.DefaultPlacementGroupHandle):  # type: ignore[misc]
    """A placement group that has been placed already, and that the caller of `fit` removes."""

    def wait(self, timeout_seconds: float = 0) -> bool:
        return True

    def shutdown(self) -> None:
        pass


class _WorkerGroup(worker_group.WorkerGroup):  # type: ignore[misc]
    controller: Controller
    _notice: Any = None

    @property
    def _room(self) -> Room:
        assert self.controller.room
        return self.controller.room

    def warn_of_preemption(self, deadline: float | None) -> Any:
        """Once for each group. `ray.train.get_preemption_info` then returns the notice."""
        if not self._notice:
            ranks: dict[str, list[int]] = {}
            for rank, worker in enumerate(self.get_workers()):
                ranks.setdefault(worker.metadata.node_id, []).append(rank)
            self._notice = PreemptionInfo(deadline and int(deadline * 1000), ranks)
            for worker in self.get_workers():
                worker.actor.mark_preempt.remote(self._notice)
        return self._notice

    def poll_status(self, timeout: float | None = None) -> Any:
        status = super().poll_status(timeout)
        # Train would restart at the notice's deadline. But a job that only grows has none, and waits.
        for each in status.worker_statuses.values() if self._notice else ():
            each.preemption_info = None
        return status

    def _create_placement_group(self, scaling_config: Any, context: Any) -> Any:
        if context.label_selector != scaling_config._label_selector_per_worker(context.num_workers):
            raise InvalidRequestError(
                "A callback's on_controller_start_worker_group chooses nodes, but the lease has its nodes by "
                "then. Give the labels as ScalingConfig's label_selector."
            )
        return _Borrowed(self._room.placement_group)

    def _get_worker_runtime_env(self, custom_runtime_env: Any) -> dict[str, Any]:
        environment: dict[str, Any] = super()._get_worker_runtime_env(custom_runtime_env)
        environment["env_vars"] = self._room.variables | environment["env_vars"]
        if "py_modules" in environment:  # They would replace the controller's, which hold the user's modules.
            inherited = ray.get_runtime_context().runtime_env.get("py_modules", [])
            environment["py_modules"] = [*environment["py_modules"], *inherited]
        return environment

    def _create_workers(self, num_workers: int, *arguments: Any, **keywords: Any) -> Any:
        """On a thread that can be left behind, since Ray never fails an actor that waits for a placement
        group which has been removed.
        """
        keywords.setdefault("placement_group_bundle_indices", self._room.bundles)
        create, created = super()._create_workers, Future[Any]()

        def work() -> None:
            try:
                created.set_result(create(num_workers, *arguments, **keywords))
            except Exception as error:
                created.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        while not wait([created], _LOOK_SECONDS).done:
            if MAILBOX.standing.is_lost:
                # Train logs a traceback for any error that it has to wrap like this itself.
                raise ControllerError(exceptions.WorkerGroupStartupFailedError("The lease has ended."))
        return created.result()

    def _init_train_context_on_workers(
        self, workers: Any, sync_actor: Any, arguments: dict[str, Any]
    ) -> None:
        self._storage_context: Any = self.controller.for_workers(self._storage_context)
        checkpoints = list(map(self.controller.for_workers, arguments["checkpoint"]))
        super()._init_train_context_on_workers(workers, sync_actor, arguments | {"checkpoint": checkpoints})
