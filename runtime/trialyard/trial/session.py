"""One attempt, as the trial's own process sees it."""

import os
import shutil
import signal
import threading
import time
from collections.abc import Mapping
from types import FrameType
from typing import Any, NoReturn

from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.model.messages import Decision, GiveWay, Leaving, Outcome, Reported, Setup, Stop, Taken, Task
from trialyard.model.metrics import ITERATION, encode, number_at, plain_metrics
from trialyard.trial.channel import Channel
from trialyard.trial.scratch import ScratchFolder, copy_checkpoint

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
        self._channel, self._scratch, self._pid = channel, scratch, os.getpid()
        self._attempt, self._lock = task.attempt, threading.RLock()
        self._asked_to_give_way = task.give_way
        self._in_scratch = 0
        self._decision: Decision | None = None
        self.is_interruptible = False
        """The main thread is in the trial's own code, where a `Stop` may unwind it at any point."""
        self.is_stopped = self._is_signalled = False
        """A `Stop` has come; and `STOP_SIGNAL` has, so there may be one to read."""

    def report(
        self, metrics: object, checkpoint: object = None, returned: bool = False, pause: bool = True
    ) -> None:
        """Raises `AttemptOver` if this report ends the attempt, unless the trainable has `returned` it.

        Without `pause`, the caller decides when to give way.
        """
        plain, rules = plain_metrics(metrics), self.setup.rules
        with self._lock:
            self._check()
            if self.setup.rank:
                return
            plain[ITERATION] = self.reports + 1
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
            stops = rules.stops_at(plain, self.reports)
            awaits_decision = rules.judged and score is not None and not stops
            self._decision = None
            final = Outcome.STOPPED if stops else None
            self._channel.send(self._reported(text, score, folder, awaits_decision, final))
            if stops or (awaits_decision and self._is_judged_to_stop()):
                self.leave(Outcome.STOPPED)
            if folder and pause and self.should_checkpoint():
                self.leave(Outcome.PAUSED)

    def would_stop(self, metrics: Mapping[str, Any]) -> bool:
        """Whether reporting this next would end the trial, after which no checkpoint could follow."""
        return self.setup.rules.stops_at(metrics, self.reports + 1)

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
        if not isinstance(checkpoint, str | os.PathLike) or not os.path.isdir(checkpoint):
            raise InvalidRequestError(f"checkpoint must be a folder that exists, but is {checkpoint!r:.200}.")
        while self._in_scratch >= _CHECKPOINTS_IN_SCRATCH:
            self._listen()
        folder = str(self._scratch.path / f"saved-{os.urandom(8).hex()}")
        try:
            copy_checkpoint(checkpoint, folder)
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
    ) -> Reported:
        now = time.time()
        return Reported(self.trial, self._attempt, now, metrics, score, folder, awaits_decision, final)

    def _is_judged_to_stop(self) -> bool:
        # The driver judges no report of a trial that it has stopped.
        while self._decision is None and not self.is_stopped:
            self._listen()
        self._check()
        return bool(self._decision and self._decision.stop)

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
