"""What a process does between two trials with `reuse_actors`, in place of exiting."""

import atexit
import fcntl
import inspect
import os
import stat
import threading
import traceback
from contextlib import suppress
from typing import Any

from trialyard.model.messages import Warned
from trialyard.trial.session import Session
from trialyard.worker import exiting
from trialyard.worker.writes import WriteWatcher

_POOLS = ("concurrent", "joblib", "multiprocessing", "ray", "weakref")
"""The threads and exit handlers of these packages serve a process for as long as it lives."""


class Reuse:
    def __init__(self, writes: WriteWatcher) -> None:
        self._writes, self._our_files = writes, _open_for_writing()
        self._threads, self._has_handler = set(threading.enumerate()), False
        register = atexit.register

        def note(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._has_handler |= _is_for_this_trial()
            return register(function, *args, **kwargs)

        atexit.register = note

    def loaded(self) -> None:
        """The threads that the user's modules have started at import are for all trials."""
        self._threads = set(threading.enumerate())

    def tidy_up(self, session: Session) -> bool:
        """False if the trial has left something that only the exit of its process completes."""
        if left := "registers an exit handler" if self._has_handler else self._thread_left():
            text = f"A trial {left}, so its process exits to let that finish, and is not reused."
            session.send(Warned(text, key="not reused"))
            return False
        # Finding the files takes a look at every object, so two cheaper signs come first.
        if self._writes.has_opened:
            self._writes.has_opened = bool(_open_for_writing() - self._our_files)
            if self._writes.has_opened:
                exiting.flush_files()
        exiting.flush_streams()
        return True

    def _thread_left(self) -> str:
        for thread in threading.enumerate():
            if not thread.daemon and thread not in self._threads:
                module = (
                    getattr(getattr(thread, "_target", None), "__module__", "") or type(thread).__module__
                )
                if module.partition(".")[0] not in _POOLS:
                    return "leaves a thread running"
        return ""


def _is_for_this_trial() -> bool:
    """Whether the handler that is being registered is neither a pool's, nor a module's at its import."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    callers = [str(frame.f_globals.get("__name__")) for frame in frames[2:]]
    return callers[0].partition(".")[0] not in _POOLS and "importlib._bootstrap" not in callers


def _open_for_writing() -> set[int]:
    found = set()
    for number in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE and stat.S_ISREG(os.stat(number).st_mode):
                found.add(number)
    return found
