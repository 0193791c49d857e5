"""Every use of a name that Ray does not promise to keep.

tests/cluster/test_ray_private.py covers each, and test_hosts.py those that keep Ray from calling out.
"""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import ray
from ray._private import auto_init_hook, client_mode_hook, ray_constants, services, state, worker
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.runtime_env import packaging
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from trialyard.engine import worker_launch

SETUP_HOOK_VARIABLE: str = ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR
"""Names a function that each worker runs as it starts. Unlike the public setting, one actor can set it."""

SYSTEM_CONFIG = {
    # With Ray's defaults, a placement group on capacity that was freed a moment ago waits up to a second.
    "raylet_report_resources_period_milliseconds": 20,
    "gcs_create_placement_group_retry_min_interval_ms": 10,
    "gcs_create_placement_group_retry_max_interval_ms": 50,
    # Ray would go on counting on a silent node for over a minute. This is 15 s, soon after the manager.
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 2000,
    # A worker for each declared CPU would be wasted, since ours have runtime environments of their own.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # Only Ray's dashboard reads these, and it does not run.
    "task_events_report_interval_ms": 0,
    "enable_metrics_collection": False,
}


class _QuietNode(Node):  # type: ignore[misc]
    def start_api_server(self, **_: Any) -> None:
        """Ray's API server asks cloud metadata addresses where it runs, and no setting stops it."""


def _stop_address_probes(ip: str) -> None:
    """Only to word messages, Ray would find its own address by aiming a socket at a public DNS server."""
    python_command = services._build_python_executable_command_memory_profileable

    def command(component: str, *arguments: Any, **keywords: Any) -> list[str]:
        probes = component == ray_constants.PROCESS_TYPE_RUNTIME_ENV_AGENT
        prefix = ["env", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0"] if probes else []
        return [*prefix, *python_command(component, *arguments, **keywords)]

    services._build_python_executable_command_memory_profileable = command
    services.get_node_ip_address = lambda address=None: ip


def start_node(head: bool, **parameters: Any) -> tuple[str, str, set[int]]:
    """Call it in the main thread. Returns the node's id, the head's address, and the pids that it
    needs alive.
    """
    _stop_address_probes(parameters["node_ip_address"])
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
    return node.node_id, node.gcs_address, pids


def connect(
    address: str, node_ip: str, loopback: bool, temp_dir: str | None = None, **arguments: Any
) -> None:
    """Attaches this process as a driver, with the token that is in the environment now.

    Of this machine's nodes it goes through the one with `temp_dir`; without, through the head or any.
    """
    AuthenticationTokenLoader.instance().reset_cache()
    # Otherwise Ray swaps a loopback address for the machine's LAN address.
    ray_constants.ENABLE_RAY_CLUSTER = not loopback
    ray.init(address, _node_ip_address=node_ip, _temp_dir=temp_dir, **arguments)
    # Ray's hook tells its head of an error before printing it, and hangs or aborts if the head has died.
    if sys.excepthook is worker.custom_excepthook:
        sys.excepthook = worker.normal_excepthook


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


def instead_of_connecting(leave: Callable[..., NoReturn]) -> None:
    """Has every call that would connect to Ray, start it, or ask whether it is there, call `leave`."""
    auto_init_hook.auto_init_ray = client_mode_hook.auto_init_ray = leave
    ray.init = worker.init = ray.is_initialized = worker.Worker.check_connected = leave
    state.GlobalState._connect_and_get_accessor = services.node_ip_address_from_perspective = leave
