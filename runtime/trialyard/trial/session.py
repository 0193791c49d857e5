"""One attempt, as the trial's own process sees it."""

import os
import shutil
import tempfile
import threading
from multiprocessing.connection import Connection
from typing import NoReturn

from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.trial.messages import GiveWay, Leaving, Outcome, Reported, Setup, Taken, Task, Verdict
from trialyard.trial.metrics import ITERATION, encode, number_at, plain_metrics
from trialyard.trial.spool import Spool

_CHECKPOINTS_IN_SPOOL = 2


class AttemptOver(BaseException):
    """Unwinds the trial's code. It is no `Exception`, so that `except Exception` lets it pass."""


class AttemptFailedError(TrialyardError):
    """Fails the attempt with this message and no traceback."""


class Session:
    """Safe to use from any thread of the trial."""

    current: "Session | None" = None

    def __init__(self, channel: Connection, spool: Spool, setup: Setup, task: Task) -> None:
        self.setup, self.trial, self.reports = setup, task.trial, task.reports
        self.checkpoint = spool.restored(task.trial) if task.restore else None
        self.scratch = spool.path
        """A folder that is removed with the lease."""
        self.outcome: Outcome | None = None
        self._channel, self._spool, self._pid = channel, spool, os.getpid()
        self._lock = threading.RLock()
        self._asked_to_give_way = False
        self._in_spool = 0
        self._verdict: Verdict | None = None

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
            met = any((v := number_at(plain, name)) is not None and v >= n for name, n in rules.stop.items())
            if returned:
                # The other ranks may yet fail.
                final = Outcome.COMPLETED if self.setup.world_size == 1 else None
                self._channel.send(Reported(self.trial, text, score, folder, False, final))
                return
            asks = rules.verdicts and score is not None and not met
            self._verdict = None
            self._channel.send(
                Reported(self.trial, text, score, folder, asks, Outcome.STOPPED if met else None)
            )
            if met or (asks and self._await_verdict()):
                self.leave(Outcome.STOPPED)
            if folder and pause and self.should_checkpoint():
                self.leave(Outcome.PAUSED)

    def save(self, checkpoint: object) -> None:
        """Stores a checkpoint that belongs to no report."""
        with self._lock:
            self._check()
            if not self.setup.rank:
                self._channel.send(Reported(self.trial, None, None, self._copy(checkpoint)))

    def should_checkpoint(self) -> bool:
        with self._lock:
            while os.getpid() == self._pid and not self.outcome and self._channel.poll():
                self._listen()
            return self._asked_to_give_way

    def leave(self, outcome: Outcome) -> NoReturn:
        with self._lock:
            if not self.outcome:
                self.outcome = outcome
                self._channel.send(Leaving(outcome))
        raise AttemptOver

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
        while self._in_spool >= _CHECKPOINTS_IN_SPOOL:
            self._listen()
        folder = tempfile.mkdtemp(prefix="saved-", dir=self._spool.path)
        try:
            shutil.copytree(checkpoint, folder, dirs_exist_ok=True, copy_function=shutil.copy)
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise TrialyardError(f"The checkpoint could not be copied to {folder}: {error!s:.500}") from None
        self._in_spool += 1
        return folder

    def _await_verdict(self) -> bool:
        while self._verdict is None:
            self._listen()
        return self._verdict.stop

    def _listen(self) -> None:
        match self._channel.recv():
            case GiveWay():
                self._asked_to_give_way = True
            case Taken():
                self._in_spool -= 1
            case Verdict() as verdict:
                self._verdict = verdict
