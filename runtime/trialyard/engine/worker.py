"""The actors of a slot: a worker for each rank, and the runners of trials that cannot be forked."""

import os
import pkgutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray

from trialyard import processes
from trialyard.engine import inside, ray_private, spare, undelivered, worker_setup
from trialyard.engine.group import Group
from trialyard.interpreter_settings import READ_AT_START
from trialyard.model.messages import Command, Message, Ready, Setup
from trialyard.trial.scratch import ScratchError, ScratchFolder
from trialyard.worker.imports import after_import
from trialyard.worker.launching import Exit, Forker, NeedsActorError, kill_trial_processes
from trialyard.worker.overlay import InstallError, Overlay
from trialyard.worker.package import Package
from trialyard.worker.process import RunnerDiedError
from trialyard.worker.runner import Runner
from trialyard.worker.supervisor import Supervisor

_EXIT_SECONDS = 2
_SPARES_CHILDREN = {"RAY_kill_child_processes_on_worker_exit": "false"}
"""A trial's processes are ended by their marks, which gives their resource trackers the time to empty
/dev/shm. Ray would kill those together with the actor."""
_PATCH_TRAIN = "trialyard.executor.train_jobs:patch_train"
"""A trial that runs a trainer is the driver of that trainer's job, so it loads a driver's code."""
_UNATTENDED_SECONDS = 3
"""A driver that is awake polls again at once, so one that has not for this long is probably suspended."""


@ray.remote(max_concurrency=2)
class Worker:
    """The driver has at most one `poll` and one other call in flight, which keeps both in order."""

    def __init__(self) -> None:
        self._overlay: Overlay | None = None

    def install(self, lease: int, package_name: str) -> None:
        """Before `start`, for a job that has packages of its own. They stay while this worker lives."""
        package = Package.named(package_name)
        assert package
        overlay = worker_setup.install_packages(package)
        try:
            overlay.note_for_lease(lease)
        except OSError as error:
            raise ScratchError(f"a slot's scratch folder cannot be made: {error}") from None
        overlay.put_programs_on_path()
        self._overlay = overlay

    def start(self, setup: Setup, trainable: bytes, space: bytes, forked: bool) -> Ready | None:
        """None if `forked` was asked for, but the trainable needs an actor."""
        # Whatever the trial's subprocesses do with Ray, they must not start a head of their own.
        os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
        if setup.folders.falls_back_to_trial_dir and not os.path.isdir(setup.cwd):
            setup = replace(setup, folders=replace(setup.folders, start_in_trial_dir=True))
        if setup.gpus:
            setup = replace(setup, env=setup.env | {ray_private.gpu_variable(): ",".join(setup.gpus)})
        try:
            scratch = ScratchFolder.create(setup, trainable, space)
        except OSError as error:
            raise ScratchError(f"a slot's scratch folder cannot be made: {error}") from None
        python = self._overlay.python if self._overlay else sys.executable
        forker = Forker("trialyard.engine.fork_server_main", scratch, setup, python)
        self._supervisor = Supervisor(scratch, forker if forked else _ActorLauncher(scratch, setup))
        try:
            self._supervisor.start()
        except NeedsActorError:
            return None
        except RunnerDiedError:
            if not (self._overlay and self._overlay.replaced):
                raise
            # If the node or the lease is what has ended, this process goes too meanwhile, and blames nobody.
            time.sleep(_EXIT_SECONDS)
            raise InstallError(
                f"With the job's packages, a trial's process dies as it starts on "
                f"{os.environ['TRIALYARD_NODE_NAME']}. They replace the node's "
                f"{', '.join(self._overlay.replaced)}, one of which Ray may need. Allow the node's versions."
            ) from None
        threading.Thread(target=self._watch_driver, args=[setup], daemon=True).start()
        ip = ray.util.get_node_ip_address()
        # Set after the bind, the option lets torch bind the port too, while the kernel gives it to nobody.
        self._port = socket.socket()
        self._port.bind((ip, 0))
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return Ready(ip, self._port.getsockname()[1])

    def obey(self, commands: list[Command]) -> None:
        self._supervisor.obey(commands)

    def poll(self) -> list[Message]:
        return self._supervisor.outbox.take()

    def close(self) -> list[Message]:
        return self._supervisor.close()

    def _watch_driver(self, setup: Setup) -> None:
        left = seen = None
        while True:
            time.sleep(_UNATTENDED_SECONDS / 6)
            supervisor = self._supervisor
            due = supervisor.outbox.undelivered(_UNATTENDED_SECONDS) if supervisor.is_idle else None
            # Only when two looks agree, since a supervisor is idle just before it posts its last message.
            if due and due == seen and due != left:
                undelivered.leave(setup, left := due)
            elif left and not due:
                undelivered.collect(setup)
                left = None
            seen = due


@ray.remote
class Trial:
    def serve(self, folder: str) -> None:
        _leave_process_group()
        runner = Runner(ScratchFolder(folder))
        inside.refuse_work_without_room(runner.setup)
        after_import("ray.train", lambda: pkgutil.resolve_name(_PATCH_TRAIN)(False, None))
        ray_private.drop_exit_handler()
        with suppress(EOFError, ConnectionError):
            runner.serve(after_each=inside.end_roles)


def _leave_process_group() -> None:
    """Ray kills a worker's process group within 0.2 s of the worker's end. That would hit the trial's
    resource trackers before they have emptied /dev/shm.

    The leader of a group cannot make another, so a child does, and waits on its input until we have joined.
    """
    with subprocess.Popen(["/bin/sh"], stdin=subprocess.PIPE, env={}, process_group=0) as founder:
        os.setpgid(0, founder.pid)


class _ActorLauncher:
    def __init__(self, scratch: ScratchFolder, setup: Setup) -> None:
        self._scratch, self._rank = scratch, setup.rank
        self._group = Group.current(setup.lease, setup.bundles)
        self._env = _SPARES_CHILDREN | spare.variable(setup)

    def launch(self) -> None:
        # The actor takes up the driver's variables once it runs, which is too late for these.
        of_job = os.environ.items() - processes.variables_at_start().items()
        env = {name: value for name, value in of_job if READ_AT_START.fullmatch(name)}
        actor = self._group.start(Trial, (), {}, self._rank, env | self._env, part=self._rank + 1)
        self._serving: Any = actor.serve.remote(str(self._scratch.path))

    def has_exited(self) -> bool:
        return bool(ray.wait([self._serving], timeout=0)[0])

    def kill(self, pid: int) -> None:
        # Through Ray, which otherwise prints the death of its worker as an error.
        if processes.is_running(pid):
            self._group.kill_actors()
            self._await_exit(pid)
            kill_trial_processes(self._rank)

    def finish(self, pid: int | None) -> Exit:
        with suppress(ray.exceptions.RayError):
            ray.get(self._serving, timeout=_EXIT_SECONDS)
        self._group.kill_actors()
        self._await_exit(pid)
        kill_trial_processes(self._rank)
        return Exit(None)

    def _await_exit(self, pid: int | None) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        while pid and processes.is_running(pid) and time.monotonic() < deadline:
            time.sleep(0.002)
