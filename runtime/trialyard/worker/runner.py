"""The process that runs the user's code: a forked child or a Ray actor, which behave alike."""

import inspect
import io
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection
from numbers import Real
from typing import Any

from trialyard import pickles
from trialyard.model.errors import InvalidRequestError
from trialyard.model.messages import Ended, Loaded, Outcome, Task, trial_id
from trialyard.model.param_space import ParamSpace
from trialyard.trial.api import context_env
from trialyard.trial.scratch import ScratchFolder
from trialyard.trial.session import AttemptFailedError, AttemptOver, Session
from trialyard.worker.channel import Channel
from trialyard.worker.loading import reporting_progress

_ERROR_LENGTH = 20_000


class Runner:
    def __init__(self, scratch: ScratchFolder) -> None:
        self.scratch, self.setup = scratch, scratch.setup()
        self.channel: Connection | None = None
        self._code: tuple[Any, ParamSpace] | None = None
        shipped = [path for path in sys.path if self.setup.package and path.endswith(self.setup.package)]
        # The driver's own path is a last resort, for nodes that share its disk.
        sys.path[:] = dict.fromkeys([*shipped, *sys.path, *self.setup.sys_path])
        with suppress(OSError):
            os.chdir(self.setup.cwd)

    def load(self, supervisor: Connection) -> tuple[Callable[[dict[str, Any]], object], ParamSpace]:
        """The trainable and the search space. Only the first call that succeeds reads them."""
        if self._code is None:
            progress = reporting_progress(supervisor.send) if self.setup.rules.timeout else nullcontext()
            with (
                progress,
                self.scratch.trainable.open("rb") as trainable,
                self.scratch.space.open("rb") as space,
            ):
                self._code = pickles.load(trainable), pickles.load(space)
        return self._code

    def serve(self, after_each: Callable[[], None] = lambda: None) -> None:
        """Runs one task or, when processes are reused, tasks until one fails."""
        channel = self.channel = self._connect()
        channel.send(visible_devices())
        while True:
            if not isinstance(task := channel.recv(), Task):
                continue  # It was meant for the trial before.
            ended = self._attempt(channel, task)
            after_each()
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError):
                    stream.flush()
            channel.send(ended)
            if not self.setup.rules.reuse or ended.outcome == Outcome.FAILED:
                return

    def _connect(self) -> Connection:
        link = socket.socket(socket.AF_UNIX)
        link.connect(self.scratch.socket)
        _, (output,), _, _ = socket.recv_fds(link, 1, 1)
        for number in (1, 2):
            os.dup2(output, number)
        os.close(output)
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(open(n, "wb", closefd=False), "utf-8", "backslashreplace", line_buffering=True)  # noqa: SIM115
            for n in (1, 2)
        )
        return Channel(link.detach())

    def _attempt(self, channel: Connection, task: Task) -> Ended:
        setup = self.setup
        os.environ.update(task.env | context_env(trial_id(task.trial), setup.rank, setup.world_size))
        session = Session.current = Session(channel, self.scratch, setup, task)
        outcome, error = Outcome.COMPLETED, ""
        try:
            trainable, space = self.load(channel)
            if setup.rules.timeout:
                channel.send(Loaded())
            returned = trainable(space.config(pickles.load_sampled(task.sampled)))
            _report_returned(session, _awaited(returned) if inspect.iscoroutine(returned) else returned)
        except AttemptOver:
            pass
        except AttemptFailedError as failure:
            outcome, error = Outcome.FAILED, str(failure)
        except BaseException as raised:
            if not (isinstance(raised, SystemExit) and not raised.code):
                outcome, error = Outcome.FAILED, _traceback(raised)
        outcome = session.close(outcome)
        return Ended(
            task.trial, task.attempt, time.time(), outcome, error if outcome == Outcome.FAILED else ""
        )


def visible_devices() -> list[str]:
    return [each for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if each]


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
    while frames and frames.tb_frame.f_code.co_filename in (__file__, pickles.__file__):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if len(text) > _ERROR_LENGTH:
        text = f"{text[: _ERROR_LENGTH // 2]}\n[...]\n{text[-_ERROR_LENGTH // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
