"""Every use of a name that Ray does not promise to keep, but for those in package_cache.py and preload/.

tests/cluster/test_ray_private.py covers each, test_hosts.py those that keep Ray from calling out and
the one for TLS, test_ray_data.py those for Ray Data, test_packages.py the one about pyarrow, and
test_zygotes.py those for a worker's start.
"""

import atexit
import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import ray
from ray._private import (
    accelerators,
    auto_init_hook,
    client_mode_hook,
    ray_constants,
    services,
    state,
    worker,
)
from ray._private.accelerators import tpu
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.runtime_env import packaging
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]
from ray.experimental import internal_kv

from trialyard.engine import worker_launch
from trialyard.model.labels import ACCELERATOR_LABEL

SETUP_HOOK_VARIABLE: str = ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR
"""Names a function that each worker runs as it starts. Unlike the public setting, one actor can set it."""

PING_METHOD = "/ray.rpc.NodeManagerService/GetSystemConfig"
"""A gRPC call with an empty request and a small reply, which the raylet answers from its main loop."""

SYSTEM_CONFIG = {
    # With Ray's defaults, a placement group on capacity that was freed a moment ago waits up to a second.
    "raylet_report_resources_period_milliseconds": 20,
    "gcs_create_placement_group_retry_min_interval_ms": 10,
    "gcs_create_placement_group_retry_max_interval_ms": 50,
    # Ray declares a silent node dead after 15 s, soon after the manager does. Its default is over a minute.
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 2000,
    # A worker for each declared CPU would be wasted, since ours have runtime environments of their own.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # Ray keeps as many idle workers as a node has CPUs outside placement groups, and ends the rest after 1 s.
    # On a full node, Ray Data would then pay for a new process at nearly every step of a shuffle.
    "idle_worker_killing_time_threshold_ms": 15_000,
    # Ray then only counts GPUs, and the agent says which device a worker uses. Ray itself would hand out a
    # device that is lost, and could not be made to follow the manager's choice.
    "predefined_unit_instance_resources": "",
    # The agent watches memory. Ray does not count a worker's children, and so kills the wrong workers.
    "memory_monitor_refresh_ms": 0,
    # Only Ray's dashboard reads these, and it does not run.
    "task_events_report_interval_ms": 0,
    "enable_metrics_collection": False,
}

_context: list[Any] = []
"""What Ray returned when this process last attached."""


class _QuietNode(Node):  # type: ignore[misc]
    def start_api_server(self, **_: Any) -> None:
        """Ray's API server asks cloud metadata addresses where it runs, and no setting stops it."""


def _stop_address_probes(ip: str) -> None:
    """Only to word messages, Ray would find its own address by aiming a socket at a public DNS server."""
    services.get_node_ip_address = lambda address=None: ip


def _wrap_runtime_env_agent() -> None:
    """Starts that agent through package_cache.py, and with the variable that stops its own address probe."""
    python_command = services._build_python_executable_command_memory_profileable

    def command(component: str, *arguments: Any, **keywords: Any) -> list[str]:
        python: list[str] = python_command(component, *arguments, **keywords)
        if component != ray_constants.PROCESS_TYPE_RUNTIME_ENV_AGENT:
            return python
        wrapper = ["-P", "-m", "trialyard.engine.package_cache"]
        return ["env", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0", *python, *wrapper]

    services._build_python_executable_command_memory_profileable = command


def _leave_nvidia_to_us(models: Sequence[str]) -> None:
    """Ray's own reading of NVML knows no MIG slice, and raises if the first device is lost. And it labels a
    node by its first device, which would send a request for that model to a node's other cards too.
    """
    nvidia = accelerators.NvidiaGPUAcceleratorManager
    types = {nvidia._gpu_name_to_accelerator_type(each) for each in models if each}
    nvidia.get_current_node_num_accelerators = lambda: 0
    nvidia.get_current_node_accelerator_type = lambda: next(iter(types)) if len(types) == 1 else None


def _accelerators_of(node: Any) -> dict[str, Any]:
    """Those that Ray has found or was told of. `gpu_ids` is None if the GPUs are NVIDIA's."""
    spec, names = node.get_resource_and_label_spec(), accelerators.get_all_accelerator_resource_names()
    vendor, gpu_ids = accelerators.get_accelerator_manager_for_resource("GPU"), None
    if vendor is not accelerators.NvidiaGPUAcceleratorManager:
        visible = vendor.get_current_process_visible_accelerator_ids() or map(str, range(spec.num_gpus))
        gpu_ids = list(visible)[: spec.num_gpus]
    return {
        "gpu_ids": gpu_ids,
        "resources": {name: int(amount) for name, amount in spec.resources.items() if name in names},
        "accelerator_type": spec.labels.get(ACCELERATOR_LABEL),
    }


def gpu_variable() -> str:
    """The one that names a process's GPUs, for this node's vendor."""
    vendor = accelerators.get_accelerator_manager_for_resource("GPU")
    return str(vendor.get_visible_accelerator_ids_env_var() or "CUDA_VISIBLE_DEVICES")


def start_node(head: bool, gpu_models: Sequence[str], **parameters: Any) -> tuple[dict[str, Any], set[int]]:
    """Returns what the agent needs to know of the node, and the pids without which the node is dead.

    Call it in the main thread: Ray's processes die with the thread that started them.
    """
    _stop_address_probes(parameters["node_ip_address"])
    _wrap_runtime_env_agent()
    _leave_nvidia_to_us(gpu_models)
    # On a node with TPUs, Ray would ask Google's metadata server for their type.
    tpu._get_tpu_metadata = lambda key: None
    params = RayParams(
        no_monitor=True,
        setup_worker_path=worker_launch.__file__,
        include_dashboard=False,
        dashboard_agent_listen_port=0,
        _system_config=SYSTEM_CONFIG if head else {},
        **parameters,
    )
    node = _QuietNode(params, head=head, shutdown_at_exit=False, spawn_reaper=True)
    vital = (ray_constants.PROCESS_TYPE_RAYLET, ray_constants.PROCESS_TYPE_GCS_SERVER)
    pids = {each.process.pid for kind in vital for each in node.all_processes.get(kind, [])}
    started = {
        "ray_id": node.node_id,
        "ray_address": node.gcs_address,
        "raylet_address": f"{node.node_ip_address}:{node.node_manager_port}",
        "ping_method": PING_METHOD,
        "session_folder": node.get_session_dir_path(),
    }
    return started | _accelerators_of(node), pids


def connect(
    address: str, node_ip: str, loopback: bool, temp_dir: str | None = None, **arguments: Any
) -> None:
    """Attaches this process as a driver, with the token that is in the environment now.

    Of this machine's nodes it goes through the one with `temp_dir`; without, through the head or any.
    """
    AuthenticationTokenLoader.instance().reset_cache()
    # Otherwise Ray swaps a loopback address for the machine's LAN address.
    ray_constants.ENABLE_RAY_CLUSTER = not loopback
    # Not as `ray.init`, which `instead_of_init` may have replaced.
    _context[:] = [worker.init(address, _node_ip_address=node_ip, _temp_dir=temp_dir, **arguments)]
    # Ray's hook sends an error to its head before printing it, and hangs or aborts if the head has died.
    if sys.excepthook is worker.custom_excepthook:
        sys.excepthook = worker.normal_excepthook


def reread_variables() -> None:
    """Ray reads its settings as it is imported. If those for TLS are set later, `ray.init` hangs."""
    Config.initialize("")


def load_worker_script() -> Callable[[], None]:
    """Does the imports of Ray's script for a worker, and returns the rest of that script."""
    script: Any = importlib.import_module("ray._private.workers.default_worker")
    importlib.import_module("ray._common.usage.usage_lib")

    def serve() -> None:
        reread_variables()
        script.initialize_default_worker()[1].main_loop()

    return serve


def instead_of_init(attach: Callable[[str | None, dict[str, Any]], None]) -> None:
    """Has `ray.init`, also where Ray calls it by itself, call `attach` with the address and with those other
    arguments that differ from their defaults.
    """
    defaults = worker.init.__wrapped__.__kwdefaults__

    @functools.wraps(worker.init)
    def init(address: str | None = None, *, ignore_reinit_error: bool = False, **given: Any) -> Any:
        if not (ignore_reinit_error and ray.is_initialized()):
            attach(address, {name: value for name, value in given.items() if value != defaults.get(name)})
        return next(iter(_context), None)

    ray.init = init


def resources_by_node() -> tuple[dict[str, dict[str, float]], dict[str, dict[str, float]]]:
    """Total and available, the names of placement groups' shares included. The two reads are not atomic."""
    return state.total_resources_per_node(), state.available_resources_per_node()


def publish_package(uri: str, archive: bytes) -> None:
    """Ray drops a package that nothing uses, so call this before each use."""
    packaging.pin_runtime_env_uri(uri)
    if not packaging.package_exists(uri):
        packaging.upload_package_to_gcs(uri, archive)


def before_scheduling_in_group(check: Callable[[Any, Mapping[str, float]], None]) -> None:
    """Has `check` see the group and the resources of every task and actor that this process starts in one."""
    module: Any = importlib.import_module("ray.util.placement_group")
    validate = module._validate_resource_shape

    def checked(group: Any, resources: Any, placement_resources: Any, what: str) -> None:
        check(group, placement_resources or resources)
        validate(group, resources, placement_resources, what)

    module._validate_resource_shape = checked


def instead_of_connecting(leave: Callable[..., NoReturn], is_initialized: Callable[[], bool]) -> None:
    """Has every call that would connect to Ray, or start it, call `leave`."""
    auto_init_hook.auto_init_ray = client_mode_hook.auto_init_ray = leave
    ray.init = worker.init = worker.Worker.check_connected = leave
    state.GlobalState._connect_and_get_accessor = services.node_ip_address_from_perspective = leave
    ray.is_initialized = is_initialized


def drop_exit_handler() -> None:
    """A trial runs its exit handlers while its process still has work to do, which Ray's would cut short."""
    atexit.unregister(worker.shutdown)


def survive_broken_pyarrow() -> None:
    """A Ray worker imports pyarrow if that is installed, and dies if the import fails. It does fail over an
    older numpy of a job's own, which should matter only to a trial that uses pyarrow itself.
    """
    module: Any = importlib.import_module("ray._private.arrow_serialization")
    register = module._register_custom_datasets_serializers

    def register_if_possible(context: Any) -> None:
        with suppress(ImportError):
            register(context)

    module._register_custom_datasets_serializers = register_if_possible


def skip_library_serializers() -> None:
    """For a worker that sends only plain data. Ray would import pyarrow, numpy and pydantic to be ready for
    their objects, which takes longer than all the rest of its start.
    """
    module: Any = importlib.import_module("ray.util.serialization_addons")
    module.apply = lambda context: None


def store_in_head(key: str, value: bytes, namespace: str) -> None:
    """In Ray's key-value store, where it outlives the process that put it."""
    internal_kv._internal_kv_put(key, value, namespace=namespace)


def read_from_head(key: str, namespace: str) -> bytes | None:
    value: bytes | None = internal_kv._internal_kv_get(key, namespace=namespace)
    return value


def take_from_head(key: str, namespace: str) -> bytes | None:
    if (value := read_from_head(key, namespace)) is not None:
        internal_kv._internal_kv_del(key, namespace=namespace)
    return value


def keys_in_head(namespace: str) -> list[str]:
    return [key.decode() for key in internal_kv._internal_kv_list("", namespace=namespace)]


def forget_dead_drivers(namespace: str) -> None:
    """For a namespace whose keys start with Ray's id of their driver, and a slash."""
    if keys := keys_in_head(namespace):
        living = living_jobs()
        for key in keys:
            if key.partition("/")[0] not in living:
                take_from_head(key, namespace)


def living_jobs() -> set[str]:
    """Ray's ids of the drivers that are attached."""
    return {job["JobID"] for job in state.jobs() if not job["IsDead"]}


def take_keys_from_head(namespace: str) -> list[str]:
    """A key that is stored meanwhile may be lost."""
    if keys := keys_in_head(namespace):
        internal_kv._internal_kv_del("", del_by_prefix=True, namespace=namespace)
    return keys


def around_remote_calls(wrapper: Callable[[str, bool, dict[str, Any], Callable[..., Any]], Any]) -> None:
    """Has `wrapper` start each task and actor of this process. It gets the module of the function or class,
    whether that is an actor's, its options, and a function that starts it with some of those replaced.
    """

    def wrap(kind: Any, is_actor: bool) -> None:
        remote = kind._remote

        def wrapped(self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
            code = self.__ray_metadata__.modified_class if is_actor else self._function
            return wrapper(
                str(code.__module__),
                is_actor,
                options,
                lambda **new: remote(self, args, kwargs, **options | new),
            )

        kind._remote = wrapped

    wrap(ray.remote_function.RemoteFunction, False)
    wrap(ray.actor.ActorClass, True)


def before_each_data_execution(budget: Callable[[], Mapping[str, float] | None]) -> None:
    """If `budget` returns resources, Ray Data plans that execution for them and not for the cluster."""
    executor: Any = importlib.import_module("ray.data._internal.execution.streaming_executor")
    create = executor.create_cluster_autoscaler

    class Fixed:
        def __init__(self, amounts: Mapping[str, float]) -> None:
            self._total = ray.data.ExecutionResources.from_resource_dict(amounts)

        def get_total_resources(self) -> Any:
            return self._total

        def try_trigger_scaling(self) -> None:
            """A lease does not grow."""

        def on_executor_shutdown(self) -> None:
            """Nothing was asked of Ray's autoscaler, so there is nothing to take back."""

    def create_or_fix(*arguments: Any, **keywords: Any) -> Any:
        return Fixed(amounts) if (amounts := budget()) else create(*arguments, **keywords)

    executor.create_cluster_autoscaler = create_or_fix


def actors_of_this_job() -> list[tuple[str, dict[str, float]]]:
    """The module and the resources of each that is alive or starting. In a placement group, resources go by
    the names of the group's shares, which tell the bundle once Ray has chosen it.
    """
    accessor, job = state.state._connect_and_get_accessor(), worker.global_worker.current_job_id
    rows = (row for each in ("PENDING_CREATION", "ALIVE") for row in accessor.get_actor_table(job, each))
    actors = {each.actor_id: each for each in map(state.gcs_pb2.ActorTableData.FromString, rows)}
    return [
        (
            each.function_descriptor.python_function_descriptor.module_name,
            {held.name: sum(part.quantity for part in held.resource_ids) for held in each.resource_mapping}
            | dict(each.required_resources),
        )
        for each in actors.values()
    ]


def is_of_data_operator(module: str) -> bool:
    """For a module of Ray Data: whether its actors serve one step of one dataset."""
    return ".operators." in module


def held_by_this_worker() -> dict[str, float]:
    """For any thread. Empty between tasks. In a placement group, by the names of the group's shares."""
    own, waiting = worker.global_worker, worker.Worker.main_loop.__code__
    if own.actor_id.is_nil() and any(frame.f_code is waiting for frame in sys._current_frames().values()):
        return {}
    return {name: sum(part for _, part in parts) for name, parts in own.core_worker.resource_ids().items()}
