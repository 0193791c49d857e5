"""The process that runs the user's code: a forked child or a Ray actor, which behave alike."""

import gc
import inspect
import io
import os
import re
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from multiprocessing.connection import Connection
from numbers import Real
from pathlib import Path
from types import FrameType
from typing import Any

from trialyard import pickles, processes
from trialyard.model.errors import InvalidRequestError
from trialyard.model.messages import Ended, Exit, Leaving, Loaded, Outcome, Task, Warned, trial_id
from trialyard.trial.api import context_env
from trialyard.trial.channel import Channel
from trialyard.trial.folder import TRIAL_DIR_VARIABLE, trial_dir_of
from trialyard.trial.scratch import ScratchFolder
from trialyard.trial.session import STOP_SIGNAL, AttemptFailedError, AttemptOver, Session
from trialyard.worker import exiting, script
from trialyard.worker.loading import reporting_progress
from trialyard.worker.reuse import Reuse
from trialyard.worker.trial_files import lay_out
from trialyard.worker.writes import JOURNAL, WriteWatcher

_ERROR_LENGTH = 20_000
_REUSABLE_AFTER = (Outcome.COMPLETED, Outcome.STOPPED, Outcome.PAUSED)
_OUR_CALLERS = (__file__, script.__file__, pickles.__file__, str(Path(pickles.__file__).with_name("interop")))
_PARSERS = re.compile(
    r"(argparse|optparse|getopt|click|typer|fire|docopt|tyro|jsonargparse|absl)\b|.*hf_argparser"
)
"""The modules that raise when they refuse a command line."""


class Runner:
    def __init__(self, scratch: ScratchFolder) -> None:
        self.scratch, self.setup = scratch, scratch.setup()
        self.channel: Channel | None = None
        self.may_need_ray = False
        _reset_signals()
        _open_streams()
        os.environ.update(self.setup.env)
        with suppress(OSError):
            os.chdir(self.setup.cwd)
        self._loader, self._starting_folder = script.ScriptLoader(scratch), os.getcwd()
        package = self._loader.package
        self._writes = WriteWatcher(
            scratch.path / JOURNAL, self._starting_folder, package.path if package else None
        )
        self._has_libraries = False

    def load_ahead(self, supervisor: Connection) -> None:
        if not self._has_libraries:
            gc.disable()  # Imports make many objects and little garbage, so collections would only slow them.
            with self._reporting_progress(supervisor):
                self._loader.load_ahead()
            exiting.freeze()
            gc.enable()
            self._has_libraries = True

    def serve(self, after_each: Callable[[], None] = lambda: None) -> None:
        """Runs one task or, when processes are reused, tasks until one needs its process to exit."""
        channel = self.channel = self._connect()
        # A fork shares these pages with its fork server, and is not charged for them.
        channel.send(processes.anonymous_bytes(os.getpid()) if self._has_libraries else 0)
        self._pid, self._reuse = os.getpid(), Reuse(self._writes) if self.setup.rules.reuse else None
        self._writes.start()
        while not isinstance(task := channel.recv(), Exit):
            if not isinstance(task, Task):
                continue  # It was meant for the trial before.
            ended = self._attempt(channel, task)
            after_each()
            channel.send(ended)
            if not ended.reusable:
                return
        exiting.finish(self._loader.own_modules)
        channel.send(Exit())

    def _connect(self) -> Channel:
        link = socket.socket(socket.AF_UNIX)
        link.connect(self.scratch.socket)
        _, (output,), _, _ = socket.recv_fds(link, 1, 1)
        for number in (1, 2):
            os.dup2(output, number)
        os.close(output)
        return Channel(link.detach())

    def _attempt(self, channel: Channel, task: Task) -> Ended:
        setup, folder = self.setup, trial_dir_of(self.setup, task.trial, task.attempt)
        context = context_env(trial_id(task.trial), setup.rank, setup.world_size)
        os.environ.update(task.env | context | {TRIAL_DIR_VARIABLE: folder})
        session = Session.current = Session(channel, self.scratch, setup, task)
        outcome, error = self._run(session, task, folder)
        if outcome != Outcome.COMPLETED or session.outcome:
            outcome = session.close(outcome)
        if outcome == Outcome.FAILED and self.may_need_ray:
            outcome = Outcome.NEEDS_ACTOR
        error = error if outcome == Outcome.FAILED else ""
        # A `Stop` unwinds the code from any point, which may leave its modules in any state.
        is_intact = outcome in _REUSABLE_AFTER and not session.is_stopped
        reusable = bool(self._reuse and is_intact and self._reuse.tidy_up(session))
        if not reusable:
            session.send(Leaving(outcome, error))
            # Until then, the threads of a trainable that has returned may still report.
            exiting.finish(self._loader.own_modules, after_threads=lambda: session.close(outcome))
        session.close(outcome)
        return Ended(
            task.trial, task.attempt, time.time(), outcome, error, reusable=reusable, usage=session.usage()
        )

    def _run(self, session: Session, task: Task, folder: str) -> tuple[Outcome, str]:
        try:
            self._enter(folder)
            try:
                session.is_interruptible = True
                self._load(session)
                self._call_with_fitting_arguments(session, task)
            finally:
                session.is_interruptible = False
        except BaseException as raised:
            if os.getpid() != self._pid:
                exiting.exit_as_python_does(raised, self._loader.own_modules)
            if isinstance(raised, AttemptFailedError):
                return Outcome.FAILED, str(raised)
            if not (isinstance(raised, AttemptOver) or (isinstance(raised, SystemExit) and not raised.code)):
                return Outcome.FAILED, _traceback(raised)
        if os.getpid() != self._pid:
            exiting.exit_as_python_does(None, self._loader.own_modules)
        return Outcome.COMPLETED, ""

    def _enter(self, folder: str) -> None:
        folders = self.setup.folders
        self._writes.next_attempt()
        if folders.start_in_trial_dir or folders.links:
            lay_out(Path(folder), self._loader.package, folders)
        start = folder if folders.start_in_trial_dir else self._starting_folder
        with suppress(FileNotFoundError):
            os.chdir(start)
        if os.environ.get("PWD") != start:
            os.environ["PWD"] = start

    def _load(self, session: Session) -> None:
        if not self._loader.loaded:
            assert self.channel
            self.load_ahead(self.channel)
            with self._reporting_progress(self.channel):
                self._loader.load(lambda text: session.send(Warned(text, key=text[:60])))
            if self._reuse:
                self._reuse.loaded()
        if self.setup.rules.timeout:
            session.send(Loaded())

    def _call_with_fitting_arguments(self, session: Session, task: Task) -> None:
        """A trainable whose parser refuses the script's arguments gets none, as in the first release."""
        try:
            return self._call(session, task)
        except (Exception, SystemExit) as raised:
            has_scripts_arguments = len(sys.argv) > 1 and sys.argv == self.setup.script.argv
            may_start_again = session.reports == task.reports and os.getpid() == self._pid
            if not (has_scripts_arguments and may_start_again and _is_from_parser(raised)):
                raise
        del sys.argv[1:]
        text = "The trainable's parser refuses the script's arguments, so it is called again without them."
        session.send(Warned(text, key=text))
        self._call(session, task)

    def _call(self, session: Session, task: Task) -> None:
        assert self._loader.loaded
        trainable, space = self._loader.loaded
        session.space, session.sampled = space, pickles.load_sampled(task.sampled)
        returned = trainable(space.config(session.sampled))
        returned = _awaited(returned) if inspect.iscoroutine(returned) else returned
        if os.getpid() == self._pid:
            _report_returned(session, returned)

    def _reporting_progress(self, supervisor: Connection) -> AbstractContextManager[None]:
        return reporting_progress(supervisor.send) if self.setup.rules.timeout else nullcontext()


def _reset_signals() -> None:
    """To what a program gets from a shell. Ray blocks, ignores or handles several, and we inherit that."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(STOP_SIGNAL, _on_stop_signal)


def _on_stop_signal(_: int, frame: FrameType | None) -> None:
    if Session.current:
        Session.current.on_stop_signal(frame)


def _open_streams() -> None:
    """Before any import, since libraries and pickles hold on to the streams that they first see."""
    exiting.flush_streams()
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__ = tuple(  # type: ignore[misc]
        io.TextIOWrapper(open(n, "wb", closefd=False), "utf-8", "backslashreplace", line_buffering=True)  # noqa: SIM115
        for n in (1, 2)
    )


def _is_from_parser(raised: BaseException) -> bool:
    *_, (frame, _line) = traceback.walk_tb(raised.__traceback__)
    is_success = isinstance(raised, SystemExit) and not raised.code
    return not is_success and bool(_PARSERS.match(str(frame.f_globals.get("__name__"))))


def _awaited(coroutine: Any) -> object:
    import asyncio  # It is slow to import, and few trainables need it.

    return asyncio.run(coroutine)


def _report_returned(session: Session, returned: object) -> None:
    if inspect.isgenerator(returned):
        for metrics in returned:
            session.report(metrics)
    elif isinstance(returned, Mapping):
        session.report(returned, returned=True)
    elif returned is not None and not session.reports and not session.setup.rank:
        if not (isinstance(returned, Real) and session.setup.rules.metric):
            raise InvalidRequestError(
                f"The trainable returned {returned!r:.200} and reported nothing. Return a dict such as "
                "{'loss': 0.1}, or call ty.report."
            )
        session.report({session.setup.rules.metric: returned}, returned=True)


def _traceback(error: BaseException) -> str:
    """From the user's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OUR_CALLERS):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if len(text) > _ERROR_LENGTH:
        text = f"{text[: _ERROR_LENGTH // 2]}\n[...]\n{text[-_ERROR_LENGTH // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
