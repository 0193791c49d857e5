"""The warm process that has imported the trainable's libraries, and forks a fresh child for each trial."""

import os
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from trialyard import processes
from trialyard.model.messages import Leaving, Outcome
from trialyard.trial.scratch import ScratchFolder
from trialyard.worker.exiting import flush_streams
from trialyard.worker.launching import Exit, kill_trial_processes
from trialyard.worker.library_folders import LibraryFolders
from trialyard.worker.runner import Runner

_HARMLESS_THREADS = ("jemalloc_bg_thd",)


class ForkServer:
    def __init__(self, scratch: ScratchFolder, supervisor: Connection) -> None:
        processes.become_subreaper()
        self._runner, self._supervisor = Runner(scratch), supervisor
        self._library_folders = LibraryFolders(scratch.path)

    def leave_for_actor(self, *_: object, **__: object) -> NoReturn:
        """For code that turns out to need Ray. In the fork server itself, leaving is the whole message."""
        if self._runner.channel:
            self._runner.channel.send(Leaving(Outcome.NEEDS_ACTOR))
        os._exit(0)

    def is_ray_initialized(self) -> bool:
        """As in a plain script it is not. A trial that then fails may have needed it, and gets an actor."""
        self._runner.may_need_ray = True
        return False

    def serve(self) -> None:
        with self._library_folders.watching():
            self._runner.load_ahead(self._supervisor)
        if not _can_fork():
            self.leave_for_actor()
        flush_streams()
        self._supervisor.send(None)
        with suppress(EOFError, ConnectionError):
            while True:
                self._supervisor.recv()
                self._library_folders.restore()
                self._supervisor.send(self._wait_for(os.fork() or self._be_child()))

    def _be_child(self) -> NoReturn:
        try:
            processes.die_with_parent_thread()
            processes.join_lease(self._runner.setup.lease, self._runner.setup.rank + 1)
            self._supervisor.close()
            # As a shell does for a program, so that a signal to its group reaches none of our processes.
            os.setpgid(0, 0)
            _reseed()
            self._runner.serve()
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def _wait_for(self, child: int) -> Exit:
        pid = None
        while pid != child:
            pid, status, usage = os.wait4(-1, 0)
        # Orphans become our children, so when we have none, the trial has left nothing behind.
        with suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
            kill_trial_processes(self._runner.setup.rank)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        return Exit(os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024)


def _can_fork() -> bool:
    """A child has none of its parent's threads, and cannot use a CUDA context that it inherits."""
    if threading.active_count() > 1:
        return False
    # Libraries that can survive a fork, such as OpenBLAS, end their threads at one.
    os.waitpid(os.fork() or os._exit(0), 0)
    others = [task for task in Path("/proc/self/task").iterdir() if task.name != str(os.getpid())]
    for task in others:
        with suppress(FileNotFoundError, ProcessLookupError):
            if (task / "comm").read_text().strip() not in _HARMLESS_THREADS:
                return False
    return not any(os.path.realpath(fd).startswith("/dev/nvidia") for fd in Path("/proc/self/fd").iterdir())


def _reseed() -> None:
    """Python's own `random` does this by itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
