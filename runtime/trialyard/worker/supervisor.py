"""Runs a slot's tasks one after another, each in a runner, and passes on what they say."""

import math
import os
import shutil
import socket
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trialyard.model import messages as m
from trialyard.model.messages import Outcome
from trialyard.trial.folder import trial_dir_of
from trialyard.trial.scratch import ScratchFolder, remove_tree
from trialyard.worker.launching import Exit, Launcher, NeedsActorError, describe_death
from trialyard.worker.loading import LoadTimeoutError, describe_stall, stall_seconds
from trialyard.worker.metering import Meter
from trialyard.worker.node_warnings import node_warnings
from trialyard.worker.outbox import Outbox
from trialyard.worker.package import Package
from trialyard.worker.pieces import pieces_of, size_of, write_pieces
from trialyard.worker.process import RunnerDiedError, RunnerProcess
from trialyard.worker.trial_files import kept_files
from trialyard.worker.writes import JOURNAL, Journal, Written

_CHECK_SECONDS = 0.2
"""Between two looks at a running trial's memory, and at what it has written."""
_DELIVERY_SECONDS = 1
_BLAME_DELAY_SECONDS = 0.3
"""When a whole node is killed, the trial's process may die just before this one. Reporting that at once
would cost the trial a retry, which a lost node must not."""


@dataclass(eq=False)
class _Attempt:
    task: m.Task
    sent: bool = False
    """A runner has its task."""
    give_way: bool = False
    aborted: bool = False
    loading: bool = False
    leaving: m.Leaving | None = None
    deadline: float = math.inf
    """By `Supervisor._clock`."""
    stopped_at: float | None = None
    """When a `Stop` came for it, by `time.monotonic`."""
    died: bool = False
    """Its process was killed or crashed."""


class Supervisor:
    def __init__(self, scratch: ScratchFolder, launcher: Launcher) -> None:
        self.outbox = Outbox()
        self._scratch, self._setup, self._launcher = scratch, scratch.setup(), launcher
        self._listener = socket.create_server(scratch.socket, family=socket.AF_UNIX)
        self._changed = threading.Condition()
        self._queue: deque[_Attempt] = deque()
        self._attempts: dict[tuple[int, int], _Attempt] = {}
        """Those that are queued or running, by trial and attempt number."""
        self._current_trial, self._meter = -1, Meter(self._setup)
        self._asked_at: float | None = None
        """Since when the trial has been waiting for a `Decision`, by `_clock`."""
        self._decision_seconds = 0.0
        self._runner: RunnerProcess | None = None
        self._journal = Journal(scratch.path / JOURNAL)
        self._last_words: list[m.Message] | None = None
        """Set once the slot is closing, when the driver polls no more."""
        self._obstacle: tuple[Outcome, str] | None = None
        """How the next task ends without running, because of something that went wrong before it came."""

    @property
    def is_idle(self) -> bool:
        return not self._attempts

    def start(self) -> None:
        """Launches the first runner. May raise `NeedsActorError`."""
        try:
            self._runner = RunnerProcess(self._listener, self._launcher, self._show)
        except LoadTimeoutError as error:
            self._obstacle = Outcome.FAILED, str(error)
        for warning in node_warnings(self._setup, Package.named(self._setup.package)):
            self.outbox.put(warning)
        threading.Thread(target=self._work, name="supervisor", daemon=True).start()

    def obey(self, commands: list[m.Command]) -> None:
        unstarted: list[tuple[_Attempt, Outcome]] = []
        with self._changed:
            for command in commands:
                if isinstance(command, m.Task):
                    if (key := (command.trial, command.attempt)) not in self._attempts:
                        self._queue.append(self._attempts.setdefault(key, _Attempt(command)))
                elif isinstance(command, m.Piece):
                    self._restore(command)
                elif isinstance(command, m.Withdraw):
                    unstarted += [(attempt, Outcome.WITHDRAWN) for attempt in self._queue]
                    self._queue.clear()
                elif attempt := self._attempts.get((command.trial, command.attempt)):
                    if isinstance(command, m.Decision):
                        self._stop_awaiting_decision()
                    # The attempt keeps the request, since its task may not have reached a runner yet.
                    attempt.aborted |= isinstance(command, m.Abort)
                    attempt.give_way |= isinstance(command, m.GiveWay)
                    if isinstance(command, m.Stop) and attempt.stopped_at is None:
                        attempt.stopped_at = time.monotonic()
                    if (attempt.aborted or attempt.stopped_at) and attempt in self._queue:
                        self._queue.remove(attempt)
                        unstarted.append((attempt, Outcome.ABORTED))
                    elif (
                        attempt.sent and self._runner and (isinstance(command, m.Stop) or not attempt.aborted)
                    ):
                        self._runner.send(command)
            self._changed.notify()
        for attempt, outcome in unstarted:
            self._end(attempt.task, outcome)

    def close(self) -> list[m.Message]:
        """Has a reused process exit as Python does, and returns what it says meanwhile."""
        self._last_words = []
        if (runner := self._runner) and self.is_idle and self._current_trial >= 0:
            runner.send(m.Exit())
            deadline = time.monotonic() + self._setup.rules.cleanup_seconds
            with suppress(RunnerDiedError):
                while not isinstance(runner.receive(), m.Exit):
                    if time.monotonic() > deadline:
                        self._last_words.append(self._killed_late("A reused process", None))
                        break
            runner.flush_output()
        return self._last_words

    def _clock(self) -> float:
        """It stands still while the trial waits for its driver. A driver that is suspended, or slow to store
        checkpoints, must not make a trial pass its `trial_timeout`.
        """
        with self._changed:
            running = time.monotonic() - self.outbox.blocked_seconds - self._decision_seconds
            return running if self._asked_at is None else self._asked_at

    def _stop_awaiting_decision(self) -> None:
        with self._changed:
            stood_at, self._asked_at = self._asked_at, None
            if stood_at is not None:
                self._decision_seconds += self._clock() - stood_at

    def _restore(self, piece: m.Piece) -> None:
        try:
            write_pieces(self._scratch.restored(piece.trial), [piece])
        except OSError as error:
            problem = f"a checkpoint cannot be written to {self._scratch.path}: {error.strerror}"
            self._obstacle = Outcome.NODE_FAULT, problem

    def _work(self) -> None:
        outcome = None
        while outcome not in (Outcome.NEEDS_ACTOR, Outcome.NODE_FAULT):
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                attempt, obstacle, self._obstacle = self._queue.popleft(), self._obstacle, None
            task, began = attempt.task, time.monotonic()
            self._current_trial, self._meter = task.trial, Meter(self._setup)
            self.outbox.put(m.Started(task.trial, task.attempt, time.time()))
            outcome, error = obstacle or self._run_guarded(attempt)
            if self._asked_at is not None:
                self._stop_awaiting_decision()
            # Whatever error a full disk has caused in the trial's code, it is not the trial's fault.
            if outcome == Outcome.FAILED and (problem := self._scratch.problem()):
                outcome, error = Outcome.NODE_FAULT, problem
            usage = self._last_usage(task, has_failed=outcome == Outcome.FAILED)
            self._keep_files(attempt)
            self._end(task, outcome, error, time.monotonic() - began, usage)
        # The driver will now close or restart the slot, which takes back the queued tasks.
        with self._changed:
            self._attempts.clear()

    def _last_usage(self, task: m.Task, has_failed: bool) -> m.Usage:
        """It never returns if the agent is having the lease ended, for memory or a lost GPU. The driver hears
        of that from the manager, and must then find this task to be the slot's first.
        """
        if self._meter.is_overruled(has_failed):
            self.outbox.put(m.Used(task.trial, task.attempt, self._meter.usage, True), urgent=True)
            threading.Event().wait()
        return self._meter.usage

    def _keep_files(self, attempt: _Attempt) -> None:
        task, setup = attempt.task, self._setup
        self._pass_writes()
        self._journal.end(attempt.died)
        if not os.access(folder := trial_dir_of(setup, task.trial, task.attempt), os.F_OK):
            return
        has_sent = False
        for message in kept_files(Path(folder), task.trial, task.attempt, setup.rank, setup.folders):
            self.outbox.put(message, size_of(message))
            has_sent = True
        # If the lease is killed before the driver has the files, it fetches them from the folder. So the
        # folder stays until then, but the next trial does not wait for a driver that is slow or suspended.
        if has_sent and not (delivered := self.outbox.delivery()).wait(_DELIVERY_SECONDS):
            threading.Thread(target=_remove_after, args=[delivered, folder], daemon=True).start()
        else:
            remove_tree(os.path.dirname(folder))

    def _pass_writes(self) -> None:
        entries, trial = self._journal.read(), self._current_trial
        if shared := [path for kind, path in entries if kind == Written.SHARED]:
            self.outbox.put(m.Wrote(trial, shared), sum(map(len, shared)))
        if beside := next((path for kind, path in entries if kind == Written.SHIPPED), None):
            text = (
                f"{m.trial_id(trial)} writes {beside} beside the node's copy of its modules, where trials "
                "share it and it is not kept. Write it under ty.get_context().trial_dir."
            )
            self.outbox.put(m.Warned(text, key=Written.SHIPPED))

    def _killed_late(self, what: str, trial: int | None) -> m.Warned:
        return m.Warned(
            f"{what} was killed, since its cleanup (`finally` blocks, threads that are no daemons, and exit "
            f"handlers) still ran after {self._setup.rules.cleanup_seconds:g} s. To give it longer, raise "
            "the option grace_period.",
            trial,
        )

    def _end(
        self,
        task: m.Task,
        outcome: Outcome,
        error: str = "",
        seconds: float = 0.0,
        usage: m.Usage | None = None,
    ) -> None:
        if task.checkpoint:
            shutil.rmtree(self._scratch.restored(task.trial), ignore_errors=True)
        ended = m.Ended(task.trial, task.attempt, time.time(), outcome, error, seconds, False, usage)
        # Forgotten first, since the driver may send a withdrawn task again as soon as it hears of this.
        with self._changed:
            self._attempts.pop((task.trial, task.attempt), None)
        self.outbox.put(ended, len(error), urgent=not self._queue)

    def _run_guarded(self, attempt: _Attempt) -> tuple[Outcome, str]:
        try:
            return self._run(attempt)
        except NeedsActorError:
            return Outcome.NEEDS_ACTOR, ""
        except LoadTimeoutError as error:
            return Outcome.FAILED, str(error)
        except RunnerDiedError:
            time.sleep(_BLAME_DELAY_SECONDS)
            return Outcome.FAILED, "The trial's process died as it started."
        except Exception:
            if self._runner:
                self._runner.kill()
                self._finish_runner()
            return Outcome.FAILED, f"The trial's node could not run it:\n{traceback.format_exc()}"

    def _run(self, attempt: _Attempt) -> tuple[Outcome, str]:
        runner, task = self._runner or RunnerProcess(self._listener, self._launcher, self._show), attempt.task
        with self._changed:
            self._runner, attempt.sent = runner, True
            if attempt.stopped_at:
                return Outcome.STOPPED, ""
            runner.send(task._replace(give_way=True) if attempt.give_way else task)
        killed, check_at = False, time.monotonic() + _CHECK_SECONDS
        try:
            while not isinstance(message := runner.receive(), m.Ended):
                self._handle(runner, attempt, message)
                if not killed and (killed := self._must_kill(attempt)):
                    runner.kill()
                # Again and again, since the runner ignores a signal that comes while it cannot safely unwind.
                if attempt.stopped_at and not (killed or attempt.leaving):
                    runner.interrupt()
                if (now := time.monotonic()) > check_at:
                    check_at = now + _CHECK_SECONDS
                    if usage := self._meter.look(runner.pid, runner.inherited_bytes):
                        self.outbox.put(m.Used(task.trial, task.attempt, usage))
                    self._pass_writes()
        except RunnerDiedError:
            runner.kill()
            attempt.died = True
            return self._explain_death(attempt, self._finish_runner(), killed)
        self._meter.note_own(message.usage or m.Usage(), runner.inherited_bytes)
        if message.reusable and not killed:
            runner.flush_output()
        else:
            self._finish_runner()
        return attempt.leaving or (message.outcome, message.error)

    def _must_kill(self, attempt: _Attempt) -> bool:
        if attempt.stopped_at:
            return time.monotonic() > attempt.stopped_at + self._setup.rules.cleanup_seconds
        is_overdue = attempt.deadline < math.inf and self._clock() > attempt.deadline
        return is_overdue or (attempt.aborted and not attempt.leaving)

    def _handle(self, runner: RunnerProcess, attempt: _Attempt, message: object) -> None:
        if isinstance(message, m.Reported):
            if message.usage:
                self._meter.note_own(message.usage, runner.inherited_bytes)
                message = message._replace(usage=self._last_usage(attempt.task, has_failed=False))
            if message.checkpoint:
                for piece in pieces_of(message.trial, Path(message.checkpoint)):
                    self.outbox.put(piece, size_of(piece))
            if message.awaits_decision:
                self._asked_at = self._clock()
            self.outbox.put(message, len(message.metrics or ""), urgent=message.awaits_decision)
            if message.checkpoint:
                shutil.rmtree(message.checkpoint, ignore_errors=True)
                with self._changed:
                    runner.send(m.Taken())
        elif isinstance(message, m.Loading | m.Loaded):
            timeout, attempt.loading = self._setup.rules.timeout or math.inf, isinstance(message, m.Loading)
            attempt.deadline = self._clock() + (stall_seconds(timeout) if attempt.loading else timeout)
        elif isinstance(message, m.Leaving):
            attempt.leaving, attempt.deadline = message, self._clock() + self._setup.rules.cleanup_seconds
        elif isinstance(message, m.Warned):
            self.outbox.put(message)

    def _explain_death(self, attempt: _Attempt, ended: Exit, killed: bool) -> tuple[Outcome, str]:
        if attempt.leaving or attempt.stopped_at:
            if killed:
                self.outbox.put(self._killed_late(m.trial_id(attempt.task.trial), attempt.task.trial))
            return attempt.leaving or (Outcome.STOPPED, "")
        if killed and attempt.aborted:
            return Outcome.ABORTED, ""
        if killed and (timeout := self._setup.rules.timeout):
            overdue = f"The trial timed out: trial_timeout is {timeout:g} s."
            return Outcome.FAILED, describe_stall(timeout) if attempt.loading else overdue
        time.sleep(_BLAME_DELAY_SECONDS)
        ended = ended._replace(peak=max(ended.peak, self._meter.usage.peak_memory_bytes))
        return Outcome.FAILED, describe_death(ended, self._setup.bundles[self._setup.rank])

    def _finish_runner(self) -> Exit:
        with self._changed:
            runner, self._runner = self._runner, None
        assert runner
        return runner.finish()

    def _show(self, text: str) -> None:
        if self._last_words is None:
            self.outbox.put(m.Output(self._current_trial, text), len(text))
        else:
            self._last_words.append(m.Output(self._current_trial, text))


def _remove_after(delivered: threading.Event, trial_dir: str) -> None:
    delivered.wait()
    remove_tree(os.path.dirname(trial_dir))
