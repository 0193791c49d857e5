"""A node's daemon: it runs the agent, starts Ray again whenever it must, and on the head keeps the
manager up.
"""

import logging
import os
import shutil
import signal
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from trialyard import processes
from trialyard.agent.agent import Agent
from trialyard.agent.gpus import gpu_ids
from trialyard.agent.machine import Machine
from trialyard.agent.ray_node import RayNode
from trialyard.children import Parent
from trialyard.cluster.home import HEAD_CLAIM, Home, NodeRecord
from trialyard.cluster.nodes import clear_away
from trialyard.cluster.settings import NodeSettings, is_loopback
from trialyard.cluster.supervision import SupervisedManager
from trialyard.logs import bound_stderr, log_to
from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.model.quantities import CPU, GPU, MEMORY, STEP
from trialyard.model.specs import NodeSpec
from trialyard.rpc.access import UnreachableError
from trialyard.rpc.client import Client

_MEMORY_SHARE, _OBJECT_STORE_SHARE = 0.7, 0.3
_LARGEST_OBJECT_STORE = 200 * 10**9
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
        self._machine, self._gpu_ids = Machine(), gpu_ids(self._node.num_gpus)
        self._record = self._claim()
        self._client: Client | None = None
        self._has_joined = False

    def run(self) -> NoReturn:
        log_to(self._home.logs / f"agent-{self._node.name}.log")
        bound_stderr(self._home.logs / f"agent-{self._node.name}.err")
        manager = None if self._node.address else self._start_manager()
        if self._node.address:
            self._connect(self._node.address)
        while True:
            try:
                self._live_once(manager)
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
        if stale := home.record(node.name):
            clear_away(home, stale)
        try:
            if node.temp_dir:
                os.makedirs(node.temp_dir, exist_ok=True)
            folder = tempfile.mkdtemp(
                prefix="trialyard-", dir=node.temp_dir and os.path.abspath(node.temp_dir)
            )
        except OSError as error:
            raise InvalidRequestError(f"--temp-dir cannot be {node.temp_dir}: {error.strerror}.") from None
        # A socket's path holds 107 bytes.
        folders = [folder] + (
            [tempfile.mkdtemp(prefix="trialyard-", dir="/tmp")] if len(os.fsencode(folder)) > 80 else []
        )
        record = NodeRecord(node.name, os.getpid(), processes.new_family(), not node.address, folders)
        home.write(record)
        self._cleanup.callback(clear_away, home, record)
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
                "queues": node.queues,
                "store": str(self._home.manager_store),
                "log": str(self._home.logs / "manager.log"),
            }
        )
        self._cleanup.callback(manager.close)
        return manager

    def _connect(self, address: str) -> None:
        self._client = Client(address, self._token)
        self._record = replace(self._record, address=address)

    def _live_once(self, manager: SupervisedManager | None) -> None:
        head_id, ray_address = ("", "") if manager else self._find_head()
        ray = self._start_ray(ray_address)
        try:
            if manager and not self._client:
                self._connect(f"{self._node.ip}:{manager.ready()}")
            assert self._client
            started = ray.ready(lambda: self._check_head(head_id))
            spec = NodeSpec(
                self._node.name,
                started["ray_id"],
                {name: amount * STEP for name, amount in self._total().items() if amount},
                self._node.labels,
                self._node.ip,
                os.getpid(),
                head_id or started["ray_id"],
                started["ray_address"],
                self._gpu_ids,
            )
            log.info("Ray node %s has started", spec.ray_id)
            Agent(self._client, spec, ray, self._machine).run(self._joined)
        finally:
            ray.close()

    def _joined(self) -> None:
        if not self._has_joined:
            self._has_joined = True
            self._home.write(self._record)
            self._parent.send({"address": self._record.address})

    def _find_head(self) -> tuple[str, str]:
        assert self._client
        deadline = time.monotonic() + _HEAD_SECONDS
        while self._has_joined or time.monotonic() < deadline:
            try:
                if (cluster := self._client.cluster()).head_id:
                    return cluster.head_id, cluster.ray_address
            except UnreachableError:
                pass
            time.sleep(0.1)
        raise TrialyardError(f"The head at {self._client.address} was not ready after {_HEAD_SECONDS} s.")

    def _check_head(self, head_id: str) -> None:
        """A Ray node that is told to join a head that has died waits for minutes."""
        assert self._client
        with suppress(UnreachableError):
            if head_id and self._client.cluster().head_id not in ("", head_id):
                raise HeadReplacedError("The head was started again while this node was joining it.")

    def _total(self) -> dict[str, int]:
        node, machine = self._node, self._machine
        return {
            CPU: machine.cpus if node.num_cpus is None else node.num_cpus,
            GPU: len(self._gpu_ids),
            MEMORY: int(machine.memory * _MEMORY_SHARE if node.memory is None else node.memory),
            **node.resources,
        }

    def _start_ray(self, head_address: str) -> RayNode:
        node, total, folders = self._node, self._total(), self._record.folders
        shared = shutil.disk_usage("/dev/shm").free * 0.9
        default_store = max(
            min(self._machine.memory * _OBJECT_STORE_SHARE, _LARGEST_OBJECT_STORE, shared), 2**28
        )
        sockets = tempfile.mkdtemp(prefix="", dir=folders[-1])
        parameters = {
            "node_ip_address": node.ip,
            "node_name": node.name,
            "num_cpus": total[CPU],
            "num_gpus": total[GPU],
            "memory": total[MEMORY],
            "resources": node.resources,
            "labels": node.labels,
            "object_store_memory": node.object_store_memory or int(default_store),
            "temp_dir": self._record.ray_folder,
            "raylet_socket_name": f"{sockets}/raylet",
            "plasma_store_socket_name": f"{sockets}/plasma",
        } | ({"gcs_address": head_address} if head_address else {"gcs_server_port": node.ray_port})
        loopback = is_loopback(node.ip)
        env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self._token,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(not loopback)),
            "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
            "RAY_ROTATION_MAX_BYTES": str(50 * 2**20),
            "TRIALYARD_NODE_NAME": node.name,
        }
        settings = {
            "family": self._record.family,
            "temp_dir": folders[0],
            "loopback": loopback,
            "ray": parameters,
        }
        return RayNode(settings, env)


def main() -> None:
    parent = Parent()

    def leave(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise SystemExit

    signal.signal(signal.SIGTERM, leave)
    if parent.settings["tied"]:
        processes.on_parent_death(parent.pid, lambda: os.kill(os.getpid(), signal.SIGTERM))
    try:
        with parent.told_of_errors(), ExitStack() as cleanup:
            Daemon(parent, cleanup).run()
    finally:
        if parent.settings["owns_home"] and os.getppid() != parent.pid:
            shutil.rmtree(parent.settings["home"], ignore_errors=True)


if __name__ == "__main__":
    main()
