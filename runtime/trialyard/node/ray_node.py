"""One start of a node's Ray. It runs under a launcher process, so that it can be restarted."""

import logging
import os
import queue
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import grpc

from trialyard import processes
from trialyard.children import Child, Message
from trialyard.model.samples import AGENT_VARIABLE
from trialyard.node import ray_logs
from trialyard.node.health import Check
from trialyard.node.temp_folder import TempFolder
from trialyard.rpc.access import HEADER, bearer
from trialyard.worker import zygote_client

_START_SECONDS = 120
_PRUNE_SECONDS = 15
_RAYLET_HANG_ROUNDS = 4
_DISK_HANG_ROUNDS = 20
"""A sound disk can stall for several seconds while it writes large checkpoints."""
RESTART_AFTER_SECONDS = 60
"""Ray's head declares a silent raylet dead after 15 s, so by now a restart of a worker node loses nothing."""
_RAYLET_HANGS = "Ray's raylet does not answer"

log = logging.getLogger(__name__)


class RayNode:
    def __init__(self, settings: Message, env: dict[str, str], temp: TempFolder, token: str) -> None:
        self.family: int = settings["family"]
        self.temp = temp
        self._is_head = "gcs_address" not in settings["ray"]
        self._metadata = ((HEADER, bearer(token)),)
        self._channel: grpc.Channel | None = None
        self._closed = threading.Event()
        self._to_launcher: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self.agent_socket = f"trialyard-agent-{secrets.token_hex(8)}"
        ours = {
            AGENT_VARIABLE: self.agent_socket,
            zygote_client.FOLDER_VARIABLE: str(temp.sockets),
            "TRIALYARD_SCRATCH": str(temp.scratch),
            "TRIALYARD_OVERLAYS": str(temp.overlays),
            "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
        }
        self._env = os.environ | env | ours
        self.launcher = Child("trialyard.engine.launcher", settings, self._env)
        threading.Thread(target=self._write_to_launcher, name="launcher-writer", daemon=True).start()

    def ready(self, check: Callable[[], None]) -> Message:
        """Holds `ray_id` and `ray_address`. `check` may raise to end the wait."""
        started = self.launcher.ready("Ray", _START_SECONDS, check)
        session = Path(started["session_folder"])
        self.temp.remember_layout(session)
        self._channel = _raylet_channel(started["raylet_address"], self._env)
        self._ping: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(
            started["ping_method"]
        )
        threading.Thread(target=self._prune_logs, args=[session / "logs"], name="prune", daemon=True).start()
        return started

    def health_checks(self) -> list[Check]:
        return [
            Check(self._check_raylet, _RAYLET_HANG_ROUNDS, _RAYLET_HANGS),
            Check(self.temp.check, _DISK_HANG_ROUNDS, f"the disk of {self.temp.path} does not answer"),
        ]

    def remove_groups(self, leases: Iterable[int]) -> None:
        """For the head. It never blocks, even if the launcher has stopped reading."""
        self._to_launcher.put({"remove_groups": list(leases)})

    def close(self) -> None:
        self._closed.set()
        self._to_launcher.put(None)
        self.launcher.stop(patience=5)
        processes.kill_until_gone(lambda mark: mark.family == self.family)
        if self._channel:
            self._channel.close()

    def _check_raylet(self) -> str:
        try:
            # Without `wait_for_ready`, gRPC gives up on connecting to a stopped raylet before the deadline.
            self._ping(b"", RESTART_AFTER_SECONDS, self._metadata, wait_for_ready=True)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                return f"{_RAYLET_HANGS}: {error.code().name}"
            # A restart of the head's Ray would end every job, those whose drivers are on sound nodes too.
            if not self._is_head:
                log.warning(
                    "The raylet has not answered for %g s, so Ray is restarted", RESTART_AFTER_SECONDS
                )
                self.launcher.stop(patience=5)
            return _RAYLET_HANGS
        return ""

    def _write_to_launcher(self) -> None:
        for message in iter(self._to_launcher.get, None):
            self.launcher.send(message)

    def _prune_logs(self, logs: Path) -> None:
        while not self._closed.wait(_PRUNE_SECONDS):
            ray_logs.prune(logs)


def _raylet_channel(address: str, env: Mapping[str, str]) -> grpc.Channel:
    """`env` is Ray's. Its variables for TLS are ours, or those of whoever started the node."""
    options = [("grpc.enable_http_proxy", 0)]
    if env.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        return grpc.insecure_channel(address, options)
    files = (env[f"RAY_TLS_{name}"] for name in ("CA_CERT", "SERVER_KEY", "SERVER_CERT"))
    credentials = grpc.ssl_channel_credentials(*(Path(file).read_bytes() for file in files))
    return grpc.secure_channel(address, credentials, options)
