"""One attempt, as the trial's own process sees it."""

import os
import resource
import shutil
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, NoReturn

from trialyard.model.errors import TrialyardError
from trialyard.model.messages import (
    Decision,
    GiveWay,
    Instruction,
    Leaving,
    Outcome,
    Reported,
    Setup,
    Stop,
    Taken,
    Task,
    Usage,
)
from trialyard.model.metrics import ITERATION, encode, number_at, plain_metrics
from trialyard.model.param_space import SKIPPED, ParamSpace, SampledValues
from trialyard.trial.channel import Channel
from trialyard.trial.scratch import ScratchFolder, checked_checkpoint, copy_checkpoint

STOP_SIGNAL = signal.SIGURG
"""It follows a `Stop`, for a trial that does not read its channel. Programs hardly use it, and it does no
harm to one that has reset its handler."""
_CHECKPOINTS_IN_SCRATCH = 2


class AttemptOver(BaseException):
    """Unwinds the trial's code. It is no `Exception`, so that `except Exception` lets it pass."""


class _AttemptOverInRay(AttemptOver, KeyboardInterrupt):
    """While Ray waits, as in `ray.get`, it swallows any other exception of a signal handler."""


class AttemptFailedError(TrialyardError):
    """Fails the attempt with this message and no traceback."""


class Session:
    """Safe to use from any thread of the trial."""

    current: "Session | None" = None

    def __init__(self, channel: Channel, scratch: ScratchFolder, setup: Setup, task: Task) -> None:
        self.setup, self.trial, self.reports = setup, task.trial, task.reports
        self.checkpoint = scratch.restored(task.trial) if task.checkpoint else None
        self.outcome: Outcome | None = None
        self.space: ParamSpace | None = None
        self.sampled: SampledValues = {}
        """Both are set once the trainable has been loaded."""
        self.saver: Callable[[], AbstractContextManager[object]] = nullcontext
        """Gives a checkpoint's folder when a scheduler asks for one. Only a `Trainable` class can do that."""
        self._channel, self._scratch, self._pid = channel, scratch, os.getpid()
        self._attempt, self._lock = task.attempt, threading.RLock()
        self._asked_to_give_way = task.give_way
        self._in_scratch = 0
        self._cpu_seconds_before = 0.0
        self._cpu_seconds_before = self.usage().cpu_seconds
        self._decision: Decision | None = None
        self.is_interruptible = False
        """The main thread is in the trial's own code, where a `Stop` may unwind it at any point."""
        self.is_stopped = self._is_signalled = False
        """A `Stop` has come; and `STOP_SIGNAL` has, so there may be one to read."""

    def report(
        self,
        metrics: object,
        checkpoint: object = None,
        returned: bool = False,
        pause: bool = True,
        payload: bytes = b"",
        waits: bool = True,
    ) -> None:
        """Raises `AttemptOver` if this report ends the attempt, unless the trainable has `returned` it.

        Without `pause`, the caller decides when to give way. Without `waits`, it knows that the trial policy
        would only let the trial go on.
        """
        plain, rules = plain_metrics(metrics), self.setup.rules
        with self._lock:
            self._check()
            if self.setup.rank:
                return
            plain[ITERATION] = iteration = self._next_iteration
            text, score = encode(plain), number_at(plain, rules.metric)
            folder = None if checkpoint is None else self._copy(checkpoint)
            self.reports += 1
            if returned:
                # A restart from this checkpoint would take a step too many, so the trial ends with it, unless
                # other ranks may yet fail. Without one it ends later, once its files have been kept.
                final = Outcome.COMPLETED if folder and self.setup.world_size == 1 else None
                send = self._channel.send if folder else self._channel.send_with_next
                send(self._reported(text, score, folder, final=final))
                return
            stops = rules.stops_at(plain, iteration)
            awaits_decision = (
                waits and not stops and (rules.scheduled or (rules.judged and score is not None))
            )
            final = Outcome.STOPPED if stops else None
            self._channel.send(self._reported(text, score, folder, awaits_decision, final, payload))
            if stops:
                self.leave(Outcome.STOPPED)
            if awaits_decision:
                folder = self._follow_decisions() or folder
            if folder and pause and self.should_checkpoint():
                self.leave(Outcome.PAUSED)

    def would_stop(self, metrics: Mapping[str, Any]) -> bool:
        """Whether reporting this next would end the trial, after which no checkpoint could follow."""
        return self.setup.rules.stops_at(metrics, self._next_iteration)

    @property
    def _next_iteration(self) -> int:
        return self.reports + 1 + int(self.sampled.get(SKIPPED, 0))

    def tell_policy(self, payload: bytes) -> None:
        self.send(self._reported(None, None, None, payload=payload))

    def save(self, checkpoint: object) -> None:
        """Stores a checkpoint that belongs to no report."""
        with self._lock:
            self._check()
            if not self.setup.rank:
                self._channel.send(self._reported(None, None, self._copy(checkpoint)))

    def should_checkpoint(self) -> bool:
        with self._lock:
            self._catch_up()
            return self._asked_to_give_way

    def on_stop_signal(self, frame: FrameType | None) -> None:
        """Runs in the main thread, between any two of its instructions."""
        self._is_signalled = True
        # An exception in the middle of one of our own calls could cut a message in two.
        is_in_our_call = self._lock._is_owned()  # type: ignore[attr-defined]
        if is_in_our_call or not self.is_interruptible or os.getpid() != self._pid:
            return
        with self._lock:
            self._catch_up()
            if self.outcome or not self.is_stopped:
                return
            self._announce(Outcome.STOPPED)
        is_in_ray = frame and str(frame.f_globals.get("__name__")).startswith("ray.")
        raise _AttemptOverInRay if is_in_ray else AttemptOver

    def leave(self, outcome: Outcome, error: str = "") -> NoReturn:
        with self._lock:
            if not self.outcome:
                self._announce(outcome, error)
        raise AttemptOver

    def send(self, message: object) -> None:
        """To the supervisor."""
        with self._lock:
            self._channel.send(message)

    def usage(self) -> Usage:
        """As far as this process knows it: its own, and that of the children it has waited for.

        Its peak includes what it was forked with, and with reuse is that of all its attempts.
        """
        own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        seconds = own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
        return Usage(max(own.ru_maxrss, children.ru_maxrss) * 1024, seconds - self._cpu_seconds_before)

    def close(self, outcome: Outcome) -> Outcome:
        """After this, a thread that the trial left behind cannot report for the next one."""
        with self._lock:
            self.outcome = self.outcome or outcome
            return self.outcome

    def _check(self) -> None:
        if os.getpid() != self._pid:
            raise TrialyardError("Only the trial's own process can report. Pass the values back to it.")
        if self._is_signalled:
            self._catch_up()
        if self.is_stopped and threading.current_thread() is threading.main_thread():
            self.leave(Outcome.STOPPED)
        # Another thread leaves the outcome open, so that the next signal still unwinds the main one.
        if self.outcome or self.is_stopped:
            raise AttemptOver

    def _announce(self, outcome: Outcome, error: str = "") -> None:
        self.outcome = outcome
        self._channel.send(Leaving(outcome, error))

    def _copy(self, checkpoint: object) -> str:
        source = checked_checkpoint(checkpoint)
        while self._in_scratch >= _CHECKPOINTS_IN_SCRATCH:
            self._listen()
        folder = str(self._scratch.path / f"saved-{os.urandom(8).hex()}")
        try:
            copy_checkpoint(source, folder)
        except OSError as error:
            # Asked before the partial copy is removed, while a disk that it has filled is still full.
            problem = self._scratch.problem()
            shutil.rmtree(folder, ignore_errors=True)
            if problem:
                self.leave(Outcome.NODE_FAULT, problem)
            raise TrialyardError(f"The checkpoint could not be copied to {folder}: {error!s:.500}") from None
        self._in_scratch += 1
        return folder

    def _reported(
        self,
        metrics: str | None,
        score: float | None,
        folder: str | None,
        awaits_decision: bool = False,
        final: Outcome | None = None,
        payload: bytes = b"",
    ) -> Reported:
        about = self.trial, self._attempt, time.time()
        return Reported(
            *about, metrics, score, folder, awaits_decision, final, payload, self.usage() if final else None
        )

    def _follow_decisions(self) -> str | None:
        """Returns if the trial is to go on, with the checkpoint that it has saved meanwhile, if any."""
        folder = None
        while (instruction := self._next_instruction()) == Instruction.SAVE:
            with self.saver() as saved:
                folder = None if saved is None else self._copy(saved)
            self._channel.send(self._reported(None, None, folder, awaits_decision=True))
        if instruction != Instruction.GO_ON:
            self.leave(Outcome.PAUSED if instruction == Instruction.PAUSE else Outcome.STOPPED)
        return folder

    def _next_instruction(self) -> Instruction:
        # The driver judges no report of a trial that it has stopped.
        while self._decision is None and not self.is_stopped:
            self._listen()
        self._check()
        decision, self._decision = self._decision, None
        return decision.instruction if decision else Instruction.GO_ON

    def _catch_up(self) -> None:
        while os.getpid() == self._pid and not self.outcome and self._channel.poll():
            self._listen()

    def _listen(self) -> None:
        match self._channel.recv():
            case GiveWay():
                self._asked_to_give_way = True
            case Stop():
                self.is_stopped = True
            case Taken():
                self._in_scratch -= 1
            case Decision() as decision:
                self._decision = decision
