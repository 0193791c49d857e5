"""Runs a slot's tasks one after another, each in a runner, and passes on what they say."""

import math
import shutil
import socket
import threading
import time
import traceback
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from trialyard.trial import messages as m
from trialyard.trial.folders import pieces_of, size_of, write_pieces
from trialyard.trial.launching import Exit, Launcher, NeedsActorError, describe_death
from trialyard.trial.messages import Outcome
from trialyard.trial.outbox import Outbox
from trialyard.trial.process import RunnerDiedError, RunnerProcess
from trialyard.trial.spool import Spool

_UNWIND_SECONDS = 5.0
_WEIGH_SECONDS = 0.2
_LAST_WORDS_SECONDS = 0.3
"""When a whole node is killed, we should be gone before we can blame the trial."""


@dataclass
class _Attempt:
    trial: int
    sent: bool = False
    give_way: bool = False
    aborted: bool = False
    leaving: Outcome | None = None
    deadline: float = math.inf
    peak: int = 0


class Supervisor:
    def __init__(self, spool: Spool, launcher: Launcher) -> None:
        self.outbox = Outbox()
        self._spool, self._setup, self._launcher = spool, spool.setup(), launcher
        self._listener = socket.create_server(spool.socket, family=socket.AF_UNIX)
        self._changed = threading.Condition()
        self._tasks: deque[m.Task] = deque()
        self._attempt = _Attempt(-1)
        self._runner: RunnerProcess | None = None

    def start(self) -> list[str]:
        """Launches the first runner, and returns its GPUs. May raise `NeedsActorError`."""
        self._runner = RunnerProcess(self._listener, self._launcher, self._show)
        threading.Thread(target=self._work, name="supervisor", daemon=True).start()
        return self._runner.devices

    def obey(self, commands: list[m.Command]) -> None:
        withdrawn: list[m.Task] = []
        with self._changed:
            for command in commands:
                attempt = self._attempt
                if isinstance(command, m.Task):
                    self._tasks.append(command)
                elif isinstance(command, m.Piece):
                    write_pieces(self._spool.restored(command.trial), [command])
                elif isinstance(command, m.Withdraw) or (isinstance(command, m.Abort) and self._tasks):
                    withdrawn += self._tasks
                    self._tasks.clear()
                elif command.trial == attempt.trial:
                    attempt.aborted |= isinstance(command, m.Abort)
                    attempt.give_way |= isinstance(command, m.GiveWay)
                    if attempt.sent and self._runner and not attempt.aborted:
                        self._runner.send(command)
            self._changed.notify()
        outcome = Outcome.ABORTED if any(isinstance(c, m.Abort) for c in commands) else Outcome.WITHDRAWN
        for task in withdrawn:
            self._end(task, m.Ended(task.trial, outcome))

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._tasks)
                task = self._tasks.popleft()
                attempt = self._attempt = _Attempt(task.trial)
            self.outbox.put(m.Started(task.trial))
            began = time.monotonic()
            try:
                outcome, error = self._run(task, attempt)
            except NeedsActorError:
                outcome, error = Outcome.NEEDS_ACTOR, ""
            except RunnerDiedError:
                time.sleep(_LAST_WORDS_SECONDS)
                outcome, error = Outcome.FAILED, "The trial's process died as it started."
            except Exception:
                outcome, error = (
                    Outcome.FAILED,
                    f"The trial's node could not run it:\n{traceback.format_exc()}",
                )
                if self._runner:
                    self._runner.kill()
                    self._finish_runner()
            self._end(task, m.Ended(task.trial, outcome, error, time.monotonic() - began))
            if outcome == Outcome.NEEDS_ACTOR:
                return

    def _end(self, task: m.Task, ended: m.Ended) -> None:
        if task.restore:
            shutil.rmtree(self._spool.restored(task.trial), ignore_errors=True)
        self.outbox.put(ended, len(ended.error), urgent=not self._tasks)

    def _run(self, task: m.Task, attempt: _Attempt) -> tuple[Outcome, str]:
        runner = self._runner or RunnerProcess(self._listener, self._launcher, self._show)
        with self._changed:
            self._runner, attempt.sent = runner, True
            runner.send(task)
            if attempt.give_way:
                runner.send(m.GiveWay(task.trial))
        killed, weigh_at = False, time.monotonic() + _WEIGH_SECONDS
        try:
            while not isinstance(message := runner.receive(), m.Ended):
                self._hear(runner, attempt, message)
                now = time.monotonic()
                if not killed and ((attempt.aborted and not attempt.leaving) or now > attempt.deadline):
                    killed = True
                    runner.kill()
                if now > weigh_at:
                    weigh_at = now + _WEIGH_SECONDS
                    self._weigh(runner, attempt)
        except RunnerDiedError:
            runner.kill()
            return self._explain(attempt, self._finish_runner(), killed)
        if self._setup.rules.reuse and message.outcome != Outcome.FAILED and not killed:
            runner.flush_output()
        else:
            self._finish_runner()
        return message.outcome, message.error

    def _hear(self, runner: RunnerProcess, attempt: _Attempt, message: object) -> None:
        if isinstance(message, m.Reported):
            if message.checkpoint:
                for piece in pieces_of(message.trial, Path(message.checkpoint)):
                    self.outbox.put(piece, size_of(piece))
            self.outbox.put(message, len(message.metrics or ""), urgent=message.verdict)
            if message.checkpoint:
                shutil.rmtree(message.checkpoint, ignore_errors=True)
                with self._changed:
                    runner.send(m.Taken())
        elif isinstance(message, m.Started):
            attempt.deadline = time.monotonic() + (self._setup.rules.timeout or math.inf)
        elif isinstance(message, m.Leaving):
            attempt.leaving, attempt.deadline = message.outcome, time.monotonic() + _UNWIND_SECONDS

    def _weigh(self, runner: RunnerProcess, attempt: _Attempt) -> None:
        if (peak := runner.peak()) > attempt.peak * 1.05:
            attempt.peak = peak
            self.outbox.put(m.Peak(attempt.trial, peak))

    def _explain(self, attempt: _Attempt, ended: Exit, killed: bool) -> tuple[Outcome, str]:
        if attempt.leaving:
            return attempt.leaving, ""
        if killed and attempt.aborted:
            return Outcome.ABORTED, ""
        if killed:
            return Outcome.FAILED, f"The trial timed out: trial_timeout is {self._setup.rules.timeout:g} s."
        time.sleep(_LAST_WORDS_SECONDS)
        ended = ended._replace(peak=max(ended.peak, attempt.peak))
        return Outcome.FAILED, describe_death(ended, self._setup.bundles[self._setup.rank])

    def _finish_runner(self) -> Exit:
        with self._changed:
            runner, self._runner = self._runner, None
        assert runner
        return runner.finish()

    def _show(self, text: str) -> None:
        self.outbox.put(m.Output(self._attempt.trial, text), len(text))
