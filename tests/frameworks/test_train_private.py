"""Each private name of Ray Train that we use. A failure here after an upgrade points at
interop/train_private.py. test_train.py runs them all together.
"""

import dataclasses
import inspect
import threading
from pkgutil import resolve_name

import pytest

pytestmark = pytest.mark.slow

INTERNAL = "ray.train.v2._internal"
CONTROLLER = f"{INTERNAL}.execution.controller:TrainController"
GROUP = f"{INTERNAL}.execution.worker_group:WorkerGroup"
SCALING = f"{INTERNAL}.execution.scaling_policy:ScalingPolicy"
HANDLE = f"{INTERNAL}.execution.worker_group:DefaultPlacementGroupHandle"


@pytest.fixture
def private():
    from trialyard.interop import train_private

    return train_private


@pytest.fixture
def trainer(tmp_path):
    from ray.train import RunConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    return DataParallelTrainer(lambda: None, run_config=RunConfig(name="run", storage_path=str(tmp_path)))


@pytest.mark.parametrize(
    ("method", "parameters", "caller"),
    [
        (f"{CONTROLLER}._step", "", f"{CONTROLLER}._run_control_loop_iteration"),
        (f"{CONTROLLER}.get_state", "", f"{CONTROLLER}.run"),
        (f"{GROUP}.abort", "", f"{CONTROLLER}.abort"),
        (f"{GROUP}.get_workers", "", f"{CONTROLLER}._execute_resize_decision"),
        (f"{GROUP}.poll_status", "timeout", f"{CONTROLLER}._poll_workers"),
        (f"{GROUP}._create_placement_group", "scaling_config worker_group_context", f"{GROUP}._start_impl"),
        (f"{GROUP}._get_worker_runtime_env", "custom_runtime_env", f"{GROUP}._create_workers"),
        (
            f"{GROUP}._create_workers",
            "num_workers placement_group resources_per_worker placement_group_bundle_indices",
            f"{GROUP}._start_impl",
        ),
        (
            f"{GROUP}._init_train_context_on_workers",
            "workers sync_actor train_context_args",
            f"{GROUP}._init_train_context",
        ),
        (f"{HANDLE}.wait", "timeout_seconds", f"{GROUP}._start_impl"),
        (f"{HANDLE}.shutdown", "", f"{INTERNAL}.execution.worker_group:WorkerGroupState.shutdown"),
        (f"{SCALING}.make_decision_for_non_running_worker_group", "", CONTROLLER),
        (f"{SCALING}.make_decision_for_running_worker_group", "", f"{CONTROLLER}._step"),
        (f"{SCALING}.after_controller_start", "train_run_context", f"{CONTROLLER}._start"),
        (
            f"{INTERNAL}.execution.failure_handling:FailurePolicy.make_decision",
            "training_failed_error",
            CONTROLLER,
        ),
        (
            f"{CONTROLLER}.get_all_reported_checkpoints",
            "current_report_index",
            f"{INTERNAL}.execution.context:TrainContext",
        ),
        (
            f"{INTERNAL}.execution.worker_group:RayTrainWorker.mark_preempt",
            "info",
            f"{INTERNAL}.execution.preemption",
        ),
        (
            "ray.train:ScalingConfig._label_selector_per_worker",
            "num_workers",
            f"{CONTROLLER}._start_worker_group",
        ),
        (
            "ray.train._internal.session:_TrainSession._get_or_create_inter_actor_queue",
            "",
            "ray.tune.integration.ray_train:TuneReportCallback",
        ),
    ],
    ids=lambda value: value.rpartition(":")[2],
)
def test_train_still_calls_each_method_that_we_replace_or_call(method, parameters, caller):
    found = [name for name in inspect.signature(resolve_name(method)).parameters if name != "self"]
    assert found[: len(parameters.split())] == parameters.split()
    assert method.rpartition(".")[2] in inspect.getsource(resolve_name(caller))


@pytest.mark.parametrize(
    ("user", "attribute"),
    [
        (f"{CONTROLLER}._start_worker_group", "self._worker_group = self.worker_group_cls.create"),
        (f"{CONTROLLER}._build_result", "self._checkpoint_manager.latest_checkpoint_result"),
        (f"{GROUP}._init_train_context_on_workers", "storage_context=self._storage_context"),
        (
            f"{INTERNAL}.execution.storage:StorageContext.persist_current_checkpoint",
            "self.storage_filesystem",
        ),
        (
            f"{INTERNAL}.execution.checkpoint.checkpoint_manager:CheckpointManager.before_init_train_context",
            '"checkpoint":',
        ),
    ],
    ids=lambda value: value.rpartition(":")[2],
)
def test_train_still_reads_each_attribute_that_we_set_or_read(user, attribute):
    assert attribute in inspect.getsource(resolve_name(user))


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        ("worker_group:Worker", {"actor", "execute_async", "metadata", "placement_group_bundle_index"}),
        ("worker_group:ActorMetadata", {"node_id", "gpu_ids"}),
        ("worker_group:WorkerStatus", {"preemption_info"}),
        ("worker_group:WorkerGroupPollStatus", {"worker_statuses"}),
        ("worker_group:WorkerGroupContext", {"label_selector", "num_workers"}),
        ("controller.controller:TrainControllerLoopIterationResult", {"next_state"}),
        ("scaling_policy:ResizeDecision", {"num_workers", "resources_per_worker"}),
    ],
)
def test_trains_records_have_the_fields_that_we_use(record, fields):
    kind = resolve_name(f"{INTERNAL}.execution.{record}")
    assert fields <= {*dir(kind), *(each.name for each in dataclasses.fields(kind))}


def test_trains_states_decisions_and_errors_are_where_we_look_for_them(private):
    for name in ("RunningState", "SchedulingState", "RestartingState"):
        assert issubclass(getattr(private.state, name), private.state.TrainControllerState)
    assert private.failure_handling.FailureDecision.RETRY and private.scaling_policy.NoopDecision()
    assert issubclass(private.exceptions.WorkerHealthCheckFailedError, Exception)
    assert issubclass(private.exceptions.WorkerGroupStartupFailedError, Exception)
    assert not inspect.isabstract(private._Scaling) and not inspect.isabstract(private._Failures)


def test_fit_hands_us_the_arguments_of_its_controller(private, trainer, monkeypatch):
    from ray.train import Result

    monkeypatch.setattr("ray.put", lambda value: value)
    given, result = {}, Result(metrics=None, checkpoint=None, error=None, path="")
    fit = inspect.unwrap(type(trainer).fit)

    assert private.fit_with(trainer, fit, lambda **arguments: given.update(arguments) or result) is result
    inspect.signature(private.TrainController).bind(**given)
    assert given["scaling_policy"].scaling_config is trainer.scaling_config
    assert given["failure_policy"].failure_config is trainer.run_config.failure_config
    assert any(isinstance(each, private.PlacementGroupCleanerCallback) for each in given["callbacks"])


def test_a_trainers_storage_and_resources_are_found(private, trainer, tmp_path):
    filesystem, folder = private.storage_of(trainer)
    assert (filesystem.type_name, folder) == ("local", str(tmp_path / "run"))
    assert private.resources_per_worker(trainer.scaling_config) == {"CPU": 1}


def test_the_controller_gets_trains_settings(private, monkeypatch):
    monkeypatch.setenv("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "7")
    variables = private.controller_variables()
    assert variables["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] == "7"
    assert variables["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] == "0"


def test_a_trainer_can_be_pickled_during_fit_as_it_is_if_its_loop_is_its_own_method(private, trainer):
    from ray import cloudpickle

    lock = threading.Lock()  # Like our client, it cannot be pickled.
    copy = cloudpickle.loads(private.fit_with(trainer, cloudpickle.dumps, lambda **_: lock))
    assert copy.run_config.name == "run"
