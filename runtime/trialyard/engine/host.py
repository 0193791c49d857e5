"""The actors of a slot: for each rank a host, which supervises, and on the actor path its runners."""

import os
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray

from trialyard import processes
from trialyard.engine import inside
from trialyard.engine.group import Group
from trialyard.trial.launching import Exit, Forker, NeedsActorError, kill_trial_processes
from trialyard.trial.messages import Command, Event, Setup
from trialyard.trial.runner import Runner
from trialyard.trial.spool import Spool
from trialyard.trial.supervisor import Supervisor

_EXIT_SECONDS = 2


class Ready(NamedTuple):
    devices: list[str]
    ip: str
    interface: str
    port: int
    """Kept free for the rendezvous of this slot's replicas."""


@ray.remote(max_concurrency=2)
class Host:
    """The executor has at most one `poll` and one other call in flight, which keeps both in order."""

    def start(self, setup: Setup, trainable: bytes, space: bytes, forked: bool) -> Ready | None:
        """None if `forked` was asked for, but the trainable needs an actor."""
        # Whatever the trial's subprocesses do with Ray, they must not start a head of their own.
        os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
        folder = Path(os.environ["TRIALYARD_SPOOL"], str(setup.lease))
        folder.mkdir(exist_ok=True)
        spool = Spool(tempfile.mkdtemp(prefix="", dir=folder))
        spool.fill(setup, trainable, space)
        forker = Forker("trialyard.engine.template_main", spool, setup.rank)
        self._supervisor = Supervisor(spool, forker if forked else _ActorLauncher(spool, setup))
        try:
            devices = self._supervisor.start()
        except NeedsActorError:
            return None
        ip = ray.util.get_node_ip_address()
        # Set after the bind, the option lets torch bind the port too, while the kernel gives it to nobody.
        self._port = socket.socket()
        self._port.bind((ip, 0))
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        interfaces = [
            name for name, its in psutil.net_if_addrs().items() if any(a.address == ip for a in its)
        ]
        return Ready(devices, ip, next(iter(interfaces), "lo"), self._port.getsockname()[1])

    def obey(self, commands: list[Command]) -> None:
        self._supervisor.obey(commands)

    def poll(self) -> list[Event]:
        return self._supervisor.outbox.take()


@ray.remote
class Trial:
    def serve(self, folder: str) -> None:
        runner = Runner(Spool(folder))
        inside.refuse_work_without_room(runner.setup)
        with suppress(EOFError, ConnectionError):
            runner.serve(after_each=inside.end_roles)


class _ActorLauncher:
    def __init__(self, spool: Spool, setup: Setup) -> None:
        self._spool, self._rank = spool, setup.rank
        self._group = Group.current(setup.lease, setup.bundles)

    def launch(self) -> None:
        actor = self._group.start(Trial, (), {}, self._rank, {}, part=self._rank + 1)
        self._serving: Any = actor.serve.remote(str(self._spool.path))

    def has_exited(self) -> bool:
        return bool(ray.wait([self._serving], timeout=0)[0])

    def kill(self, pid: int) -> None:
        # Through Ray, which otherwise prints the death of its worker as an error.
        if processes.is_running(pid):
            self._group.kill_actors()
            self._await_exit(pid)
            kill_trial_processes(self._rank)

    def finish(self, pid: int | None) -> Exit:
        out_of_memory = False
        try:
            ray.get(self._serving, timeout=_EXIT_SECONDS)
        except ray.exceptions.RayError as error:
            out_of_memory = isinstance(error, ray.exceptions.OutOfMemoryError)
        self._group.kill_actors()
        self._await_exit(pid)
        kill_trial_processes(self._rank)
        return Exit(None, out_of_memory=out_of_memory)

    def _await_exit(self, pid: int | None) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        while pid and processes.is_running(pid) and time.monotonic() < deadline:
            time.sleep(0.002)
