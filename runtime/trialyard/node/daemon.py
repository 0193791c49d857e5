"""A node's daemon: it runs the agent, restarts Ray when that ends, and on the head supervises the manager."""

import logging
import os
import shutil
import signal
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from trialyard import processes
from trialyard.children import Message, Parent
from trialyard.logs import bound_stderr, log_to
from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.model.labels import ACCELERATOR_LABEL, parse_labels
from trialyard.model.quantities import CPU, GPU, MEMORY, STEP
from trialyard.model.specs import INTERFACE_VARIABLE, NodeSpec
from trialyard.node.agent import Agent
from trialyard.node.gpu_sampler import GpuSampler
from trialyard.node.gpus import Gpu, detect_gpus
from trialyard.node.home import HEAD_CLAIM, Home, NodeRecord, this_host
from trialyard.node.lease_cgroups import LeaseCgroups
from trialyard.node.lease_watch import LeaseWatch
from trialyard.node.lifecycle import clear_away, say_goodbye
from trialyard.node.machine import Machine
from trialyard.node.memory_pressure import MemoryPressure
from trialyard.node.ray_node import RayNode
from trialyard.node.settings import NodeSettings, interface_of, is_loopback
from trialyard.node.supervision import SupervisedManager
from trialyard.node.temp_folder import OVERLAYS, TempFolder
from trialyard.node.tls import install_certificate
from trialyard.private_files import RAY_TOKEN_FILE_VARIABLE, ray_tls_variables, write_private
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import UnreachableError
from trialyard.rpc.client import Client
from trialyard.rpc.tokens import parse_token
from trialyard.scheduler.ledger import DEFAULT_MAX_DRIVERS

_MEMORY_SHARE, _OBJECT_STORE_SHARE = 0.7, 0.3
_LARGEST_OBJECT_STORE = 200 * 10**9
_DRIVER_BYTES = 2 * 2**30
"""Of the head's memory, for each of `max_drivers` by default. A sweep's driver takes about 150 MB, but a
script takes whatever its imports and its data do."""
_HEAD_SECONDS = 60
_RETRY_SECONDS = 2

log = logging.getLogger(__name__)


class HeadReplacedError(TrialyardError):
    pass


class Daemon:
    def __init__(self, parent: Parent, cleanup: ExitStack) -> None:
        self._parent, self._cleanup = parent, cleanup
        self._node = NodeSettings(**parent.settings["node"])
        self._home, self._token = Home(Path(parent.settings["home"])), parent.settings["token"]
        self._machine, self._nvidia = Machine(), detect_gpus(self._node.num_gpus)
        self._pressure, self._sampler = MemoryPressure(self._machine), GpuSampler(self._nvidia)
        self._record = self._claim()
        self._cgroups = LeaseCgroups(self._record.family, self._machine.cgroup)
        self._client: Client | None = None
        self._has_joined, self._tls_folder = False, ""

    def run(self) -> NoReturn:
        log_to(self._home.logs / f"agent-{self._node.name}.log")
        bound_stderr(self._home.logs / f"agent-{self._node.name}.err")
        if self._node.address:
            self._connect(self._node.address)
        token, token_file = parse_token(self._token), self._home.secrets_folder(self._node.name) / "ray-token"
        write_private(token_file, token.secret.encode())
        os.environ[RAY_TOKEN_FILE_VARIABLE] = str(token_file)
        if token.prefix:
            if self._client:
                self._find_head()
            self._tls_folder = install_certificate(self._node, self._home, token, self._client)
        manager = None if self._node.address else self._start_manager()
        while True:
            try:
                with closing(TempFolder(self._record.folders)) as temp:
                    self._run_ray_once(manager, temp)
            except HeadReplacedError as error:
                log.warning("%s", error)
            except TrialyardError as error:
                if not self._has_joined:
                    raise
                log.error("%s", error)
                time.sleep(_RETRY_SECONDS)
            except OSError:
                # A full disk may be emptied, and the node should then come back by itself.
                if not self._has_joined:
                    raise
                log.exception("Ray could not be started")
                time.sleep(_RETRY_SECONDS)

    def _leave(self, kind: type[BaseException] | None, *_: object) -> None:
        """A node that was told to stop leaves the manager's list. One whose parent was killed is dead."""
        if kind is SystemExit and not (self._parent.settings["tied"] and os.getppid() != self._parent.pid):
            say_goodbye(self._record, self._token)

    def _claim(self) -> NodeRecord:
        node, home = self._node, self._home
        for name, what in [(node.name, f"A node named {node.name}")] + [(HEAD_CLAIM, "A head")] * (
            not node.address
        ):
            if not (claim := home.claim(name)):
                raise InvalidRequestError(
                    f"{what} is already running under {home.path}. End it with `trialyard stop`, or "
                    + ("choose another --node-name." if node.address else "set another TRIALYARD_HOME.")
                )
            self._cleanup.enter_context(claim)
        # Now that this process holds the name, a record of this host is that of a node which has died.
        if (stale := home.record(node.name)) and stale.is_of_this_host:
            clear_away(home, stale)
        try:
            if node.temp_dir:
                os.makedirs(node.temp_dir, exist_ok=True)
            folder = tempfile.mkdtemp(
                prefix="trialyard-", dir=node.temp_dir and os.path.abspath(node.temp_dir)
            )
        except OSError as error:
            raise InvalidRequestError(f"--temp-dir cannot be {node.temp_dir}: {error.strerror}.") from None
        # A socket's path is limited to 107 bytes, so under a long path the sockets get a second folder.
        folders = [folder] + (
            [tempfile.mkdtemp(prefix="trialyard-", dir="/tmp")] if len(os.fsencode(folder)) > 80 else []
        )
        record = NodeRecord(
            node.name, os.getpid(), processes.new_family(), not node.address, folders, "", *this_host()
        )
        home.write(record)
        self._cleanup.callback(clear_away, home, record)
        self._cleanup.push(self._leave)
        return record

    def _start_manager(self) -> SupervisedManager:
        node = self._node
        manager = SupervisedManager(
            {
                "family": self._record.family + 1,
                "token": self._token,
                "host": node.ip,
                "port": node.port,
                "dashboard_host": node.dashboard_host,
                "dashboard_port": node.dashboard_port,
                "tls_folder": self._tls_folder,
                "authority": str(self._home.authority) if self._tls_folder and not node.tls_ca else None,
                "config_path": node.config_path,
                "queues": node.queues,
                "fair_share_half_life": node.fair_share_half_life,
                "enforce_memory": node.enforce_memory,
                "store": str(self._home.manager_store),
                "storage_path": node.storage_path,
                "packages": os.path.join(self._record.folders[0], OVERLAYS),
                "max_drivers": node.max_drivers,
                "default_max_drivers": max(DEFAULT_MAX_DRIVERS, self._machine.memory // _DRIVER_BYTES),
                "log": str(self._home.logs / "manager.log"),
            }
        )
        self._cleanup.callback(manager.close)
        return manager

    def _connect(self, address: str) -> None:
        self._client = Client(address, self._token)
        self._record = replace(self._record, address=address)

    def _run_ray_once(self, manager: SupervisedManager | None, temp: TempFolder) -> None:
        head_id, ray_address = ("", "") if manager else self._find_head()
        ray = self._start_ray(ray_address, temp)
        try:
            if manager and not self._client:
                self._connect(f"{self._node.ip}:{manager.ready()}")
            assert self._client
            started = ray.ready(lambda: self._check_head(head_id))
            is_nvidia = started["gpu_ids"] is None or any(gpu.card is not None for gpu in self._nvidia.gpus)
            gpus = self._nvidia.gpus if is_nvidia else list(map(Gpu, started["gpu_ids"]))
            spec = self._spec(started, head_id, gpus)
            log.info("Ray node %s has started", spec.ray_id)
            watch = partial(
                LeaseWatch, spec.name, ray.family, gpus, self._sampler, self._pressure, self._cgroups
            )
            Agent(self._client, spec, ray, self._usage, watch).run(self._joined)
        finally:
            ray.close()
            self._cgroups.remove_all()

    def _spec(self, started: Message, head_id: str, gpus: list[Gpu]) -> NodeSpec:
        """With the accelerators that Ray has found."""
        total, labels = started["resources"] | self._total() | {GPU: len(gpus)}, {}
        # Ray's spelling of a model, such as one with `(R)` in its name, may be no valid label.
        with suppress(InvalidRequestError):
            labels = parse_labels({ACCELERATOR_LABEL: started["accelerator_type"]})
        return NodeSpec(
            self._node.name,
            started["ray_id"],
            {name: amount * STEP for name, amount in total.items() if amount},
            labels | self._node.labels,
            self._node.ip,
            os.getpid(),
            head_id or started["ray_id"],
            started["ray_address"],
            tuple(gpu.id for gpu in gpus),
            tuple(self._record.folders),
            self._tls_folder,
            tuple(gpu.model for gpu in gpus),
            tuple(gpu.memory_bytes for gpu in gpus),
            self._nvidia.driver_problem,
        )

    def _usage(self) -> pb.Usage:
        gpus = [
            pb.GpuUsage(id=gpu, percent=reading.percent, memory_bytes=reading.memory_bytes or 0)
            for gpu, reading in self._sampler.latest().items()
            if not reading.problem
        ]
        return pb.Usage(
            cpu_percent=self._machine.cpu_percent(), memory_bytes=self._machine.memory_used(), gpus=gpus
        )

    def _joined(self) -> None:
        if not self._has_joined:
            self._has_joined = True
            # Only a token that the head has accepted replaces the kept one, and never that of a running head.
            if self._record.head or not self._home.address():
                self._home.keep_token(self._token)
            self._home.write(self._record)
            self._parent.send(
                {"address": self._record.address, "driver_problem": self._nvidia.driver_problem}
            )

    def _find_head(self) -> tuple[str, str]:
        assert self._client
        deadline, cause = time.monotonic() + _HEAD_SECONDS, ""
        while self._has_joined or time.monotonic() < deadline:
            try:
                if (cluster := self._client.cluster()).head_id:
                    return cluster.head_id, cluster.ray_address
            except UnreachableError as error:
                cause = f" {error}"
            time.sleep(0.1)
        raise TrialyardError(
            f"The head at {self._client.address} was not ready after {_HEAD_SECONDS} s.{cause}"
        )

    def _check_head(self, head_id: str) -> None:
        """Raises if the head was replaced. Ray would wait for minutes to join the one that has died."""
        assert self._client
        with suppress(UnreachableError):
            if head_id and self._client.cluster().head_id not in ("", head_id):
                raise HeadReplacedError("The head was started again while this node was joining it.")

    def _total(self) -> dict[str, int]:
        node, machine = self._node, self._machine
        return {
            CPU: machine.cpus if node.num_cpus is None else node.num_cpus,
            GPU: len(self._nvidia.gpus),
            MEMORY: int(machine.memory * _MEMORY_SHARE if node.memory is None else node.memory),
            **node.resources,
        }

    def _start_ray(self, head_address: str, temp: TempFolder) -> RayNode:
        node, total = self._node, self._total()
        shared = shutil.disk_usage("/dev/shm").free * 0.9
        default_store = max(
            min(self._machine.memory * _OBJECT_STORE_SHARE, _LARGEST_OBJECT_STORE, shared), 2**28
        )
        parameters = {
            "node_ip_address": node.ip,
            "node_name": node.name,
            "num_cpus": total[CPU],
            # With None, Ray looks for other vendors' GPUs.
            "num_gpus": total[GPU] or node.num_gpus,
            "memory": total[MEMORY],
            "resources": node.resources,
            "labels": node.labels,
            "object_store_memory": node.object_store_memory or int(default_store),
            "temp_dir": self._record.ray_folder,
            "raylet_socket_name": f"{temp.sockets}/raylet",
            "plasma_store_socket_name": f"{temp.sockets}/plasma",
        } | ({"gcs_address": head_address} if head_address else {"gcs_server_port": node.ray_port})
        loopback = is_loopback(node.ip)
        env = {
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(not loopback)),
            "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
            "RAY_ROTATION_MAX_BYTES": str(50 * 2**20),
            "RAY_ROTATION_BACKUP_COUNT": "1",
            # Ray would refuse a runtime environment for ten minutes after it failed, as on a full disk.
            "BAD_RUNTIME_ENV_CACHE_TTL_SECONDS": "1",
            "TRIALYARD_NODE_NAME": node.name,
            INTERFACE_VARIABLE: interface_of(node.ip),
            processes.CGROUPS_VARIABLE: str(self._cgroups.folder),
        } | ray_tls_variables(self._tls_folder)
        if self._nvidia.gpus:
            env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # NVML's order.
        if self._nvidia.gpus and "CUDA_VISIBLE_DEVICES" in os.environ:
            # Ray checks the count against it, and one card in it may stand for several slices.
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.id for gpu in self._nvidia.gpus)
        models = [gpu.model for gpu in self._nvidia.gpus]
        settings = {
            "family": self._record.family,
            "loopback": loopback,
            "gpu_models": models,
            "ray": parameters,
        }
        return RayNode(settings, env, temp, parse_token(self._token).secret)


def main() -> None:
    parent = Parent()

    def leave(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise SystemExit

    signal.signal(signal.SIGTERM, leave)
    if parent.settings["tied"]:
        processes.on_parent_death(parent.pid, lambda: os.kill(os.getpid(), signal.SIGTERM))
    try:
        with parent.reporting_errors(), ExitStack() as cleanup:
            Daemon(parent, cleanup).run()
    finally:
        if parent.settings["owns_home"] and os.getppid() != parent.pid:
            shutil.rmtree(parent.settings["home"], ignore_errors=True)


if __name__ == "__main__":
    main()
