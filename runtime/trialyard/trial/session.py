"""One attempt, as the trial's own process sees it."""

import os
import shutil
import threading
import time
from collections.abc import Mapping
from typing import Any, NoReturn

from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.model.messages import Decision, GiveWay, Leaving, Outcome, Reported, Setup, Taken, Task
from trialyard.model.metrics import ITERATION, encode, number_at, plain_metrics
from trialyard.trial.channel import Channel
from trialyard.trial.scratch import ScratchFolder, copy_checkpoint

_CHECKPOINTS_IN_SCRATCH = 2


class AttemptOver(BaseException):
    """Unwinds the trial's code. It is no `Exception`, so that `except Exception` lets it pass."""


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
            if stops or (awaits_decision and self._await_decision().stop):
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
            while os.getpid() == self._pid and not self.outcome and self._channel.poll():
                self._listen()
            return self._asked_to_give_way

    def leave(self, outcome: Outcome, error: str = "") -> NoReturn:
        with self._lock:
            if not self.outcome:
                self.outcome = outcome
                self._channel.send(Leaving(outcome, error))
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
        if self.outcome:
            raise AttemptOver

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

    def _await_decision(self) -> Decision:
        while self._decision is None:
            self._listen()
        return self._decision

    def _listen(self) -> None:
        match self._channel.recv():
            case GiveWay():
                self._asked_to_give_way = True
            case Taken():
                self._in_scratch -= 1
            case Decision() as decision:
                self._decision = decision
