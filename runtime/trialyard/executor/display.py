"""What a driver shows: a live table on a terminal, and plain lines anywhere else."""

import json
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from trialyard.client.snapshots import Wait
from trialyard.executor import actions as act
from trialyard.executor.controller import Controller
from trialyard.executor.decision_log import DecisionLog
from trialyard.executor.states import StateChanged, TrialState
from trialyard.executor.terminal import Terminal
from trialyard.executor.trial_records import Trial
from trialyard.executor.trials import Trials
from trialyard.model.errors import did_you_mean
from trialyard.model.messages import Output, trial_id
from trialyard.model.metrics import flattened
from trialyard.model.quantities import describe, total_of
from trialyard.model.settings import BEST, UNLIMITED, Settings
from trialyard.storage import folder
from trialyard.storage.configs import config_from
from trialyard.storage.records import FAILED, PRUNED
from trialyard.text import (
    brief,
    counted,
    duration,
    error_line,
    pairs,
    printable,
    printable_lines,
    stopped_early,
)

if TYPE_CHECKING:
    from rich.console import RenderableType

_FRAME_SECONDS = 0.25
_LINE_SECONDS = 5
_LONG_WAIT_SECONDS = 10
_REMINDER_SECONDS = 60
_TRACEBACKS = 3
_FAILURE_LINES = 20
_TABLE_ROWS = 8


class Display:
    """With `verbose=0` it shows only what trials print, what would otherwise look like a hang, and how to
    resume. `output.log` gets everything.
    """

    def __init__(self, settings: Settings, path: Path) -> None:
        self.advice: list[str] = []
        """For the end of the summary."""
        self._settings, self._path = settings, path
        self._name, self._job_id = printable(settings.name), ""
        self._began = self._line_at = time.monotonic()
        self._frame_at = self._explained_at = self._waiting_since = 0.0
        self._wait, self._line = Wait(), ""
        self._explained: frozenset[object] | None = None
        self._failures, self._names_checked = 0, False
        self._retried_errors: set[int] = set()
        self._faulty_nodes: set[str] = set()
        self._log = (path / folder.OUTPUT).open("a", encoding="utf-8", errors="backslashreplace")
        self._decisions = DecisionLog(path)
        self._is_live = bool(settings.verbose) and sys.stdout.isatty()
        self._terminal = Terminal(self._is_live, printable(str(path / folder.OUTPUT)))

    def show(self, notices: list[act.Notice]) -> None:
        decisions: list[object] = []
        for notice in notices:
            match notice:
                case StateChanged():
                    decisions.append(notice)
                case Output(trial, text):
                    prefix = f"({trial_id(trial)}) " if trial >= 0 else ""
                    self._print("".join(f"{prefix}{line}\n" for line in text.splitlines()))
                case act.ShowSubmitted(job_id):
                    self._job_id = job_id
                    decisions.append(f"submitted as {job_id}")
                    self._say(f"{self._name}: submitted as {job_id}; results go to {self._path}")
                case act.ShowFailure(is_retried=True):
                    self._show_retry(notice)
                case act.ShowFailure():
                    self._show_failure(notice)
                case act.ShowNodeFault(node, problem):
                    decisions.append(f"node {node} is reported to the manager: {problem}")
                    if node not in self._faulty_nodes:
                        self._faulty_nodes.add(node)
                        self.warn(printable(f"Node {node} has a problem, so trials leave it: {problem}."))
                case act.ShowStopping(running, seconds):
                    again = "Interrupt the kernel again" if _is_in_notebook() else "Press Ctrl-C again"
                    self.warn(
                        f"Stopping: waiting up to {seconds:g} s for {counted(running, 'running trial')} "
                        f"to checkpoint or end. {again} to stop now."
                    )
                case act.ShowPaused(is_paused):
                    text = "paused; no trial starts until the job is resumed" if is_paused else "carries on"
                    decisions.append(text)
                    # Even with `verbose=0`, since a pause would look like a hang.
                    self._print(f"{self._name}: {text}\n", to_stderr=not self._settings.verbose)
                case act.ShowSteered():
                    decisions.append(text := _steered(notice))
                    self._say(f"{self._name}: {text}")
                case act.ShowBound(reason):
                    decisions.append(reason)
                    self._print(f"{self._name}: {reason}\n", to_stderr=not self._settings.verbose)
                case act.ShowWarning(text):
                    self.warn(text)
        if decisions:
            self._decisions.write(decisions)

    def warn(self, text: str) -> None:
        self._print(f"{text}\n", to_stderr=True)

    def show_unfinished(self, trials: Trials, is_kept_on_head: bool = False) -> None:
        """`ty.run` is about to raise, so its caller gets no results, and needs to be told where they are."""
        path = str(self._path)
        resume = f"ty.resume({path!r})" if _is_in_notebook() else f"trialyard resume {shlex.quote(path)}"
        load = f"ty.load({path!r})"
        if is_kept_on_head and self._job_id:
            resume, load = f"trialyard resume {self._job_id}", f"trialyard pull {self._job_id} FOLDER"
        self.warn(
            f"{trials.done:,} of {trials.total:,} trials have ended and are stored. To carry on: {resume}\n"
            f"To load what is done: {load}"
        )

    def update(self, controller: Controller, wait: Wait) -> None:
        now, trials = time.monotonic(), controller.trials
        if now < self._frame_at + _FRAME_SECONDS:
            return
        self._frame_at = now
        if not self._wait.text:
            self._waiting_since = now
        self._wait = Wait() if wait.is_for_itself else wait
        self._check_names(trials)
        self._decisions.flush()
        with suppress(OSError):
            self._log.flush()
        if self._is_live:
            return self._terminal.draw(self._frame(controller))
        self._explain_wait(now, is_starved=not controller.slots.open)
        if now > self._line_at + _LINE_SECONDS and (line := self._progress(trials)) != self._line:
            self._line, self._line_at = line, now
            self._say(f"{self._name}: {line}{self._best(trials, '; best ')}")

    def close(self, trials: Trials) -> None:
        self._check_names(trials)
        if trials.done == trials.total:
            counts = ", ".join(f"{count:,} {status}" for status, count in sorted(trials.ended.items()))
            self._say(f"{self._name}: {counts or 'no trials'} in {duration(time.monotonic() - self._began)}")
            if best := trials.best:
                self._say(self._best(trials, "Best: "))
                if best.pruned:
                    by_best = self._settings.rank_by == BEST
                    is_pruned = best.pruned == PRUNED
                    self._say(stopped_early(trial_id(best.number), best.reports, is_pruned and not by_best))
                if trials.unranked:
                    self._say(
                        f"Not ranked: {trials.unranked:,} that completed with {self._settings.metric!r} "
                        "missing, NaN or not a number."
                    )
            elif self._settings.metric and trials.ended[FAILED] < trials.total:
                self._say(f"No trial has a score for {self._settings.metric!r}, so none is best.")
            for line in self.advice:
                self._say(printable(line))
        self._decisions.close()
        with suppress(OSError):
            self._log.close()
        self._terminal.close()

    def _show_failure(self, failure: act.ShowFailure) -> None:
        self._failures += 1
        error = printable_lines(failure.error)
        heading = f"{trial_id(failure.trial)} failed ({_described(failure.config)}):"
        self._record(f"{heading}\n{error}\n")
        if self._settings.verbose and self._failures <= _FAILURE_LINES:
            shown = f"\n{error}" if self._failures <= _TRACEBACKS else f" {error_line(error)}"
            self._terminal.write(f"{heading}{shown}\n", to_stderr=True)

    def _show_retry(self, failure: act.ShowFailure) -> None:
        """Each distinct error once. With unlimited retries it is the only sign of why a sweep never ends."""
        if (digest := hash(failure.error)) not in self._retried_errors:
            self._retried_errors.add(digest)
            heading = f"{trial_id(failure.trial)} ({_described(failure.config)}) is retried after this error:"
            is_shown = bool(self._settings.verbose) or self._settings.max_failures == UNLIMITED
            self._print(f"{heading}\n{printable_lines(failure.error)}\n", True, is_shown)

    def _check_names(self, trials: Trials) -> None:
        """A name may be missing from early reports, so it warns only of a likely misspelling."""
        if self._names_checked or not trials.first_report:
            return
        self._names_checked = True
        reported = flattened(json.loads(trials.first_report))
        for name in filter(None, [self._settings.metric, *self._settings.stop]):
            if name not in reported and (hint := did_you_mean(name, reported)):
                self.warn(printable(f"The first report has no {name!r}.{hint}"))

    def _explain_wait(self, now: float, is_starved: bool) -> None:
        """When the causes change, and for a sweep with nothing running also once a minute."""
        is_due = self._wait.causes != self._explained or (
            is_starved and now > self._explained_at + _REMINDER_SECONDS
        )
        is_long = is_starved and now > self._waiting_since + _LONG_WAIT_SECONDS
        if self._wait.text and is_due and (self._settings.verbose or is_long):
            self._explained, self._explained_at = self._wait.causes, now
            self._print(f"{printable_lines(self._wait.text)}\n", to_stderr=not self._settings.verbose)

    def _progress(self, trials: Trials) -> str:
        running = sum(1 for _ in _running(trials))
        failed = f" ({count:,} failed)" if (count := trials.ended[FAILED]) else ""
        pending = trials.total - trials.done - running
        return f"{trials.done:,}/{trials.total:,} done{failed}, {running:,} running, {pending:,} pending"

    def _best(self, trials: Trials, lead: str) -> str:
        if not (best := trials.best):
            return ""
        config = _described(best.config.config)
        return f"{lead}{self._settings.metric}={brief(best.score)} by {trial_id(best.number)} ({config})"

    def _frame(self, controller: Controller) -> "RenderableType":
        from rich.console import Group, NewLine
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        trials, capacity = controller.trials, controller.cluster.capacity
        used = total_of(
            each for slot in controller.slots.open.values() for each in slot.layout.request.bundles
        )
        whole = {name: capacity.get(name, 0) for name in used}
        table = Table(box=None, pad_edge=False, header_style="dim", expand=True)
        table.add_column("trial", no_wrap=True)
        table.add_column("reports", justify="right", no_wrap=True)
        table.add_column(Text(brief(self._settings.metric or "", 24)), justify="right", no_wrap=True)
        table.add_column("config", no_wrap=True, ratio=1)
        for row in islice(_running(trials), _TABLE_ROWS):
            score = "" if row.score is None else brief(row.score)
            table.add_row(trial_id(row.number), str(row.reports), score, Text(_described(row.config.config)))
        elapsed = duration(time.monotonic() - self._began) + "  paused" * controller.slots.is_paused
        lines = [
            Text(self._best(trials, "Best: "), "green"),
            Text(f"In use: {describe(used)} of the cluster's {describe(whole)}" if used else ""),
            Text(printable_lines(self._wait.text), "yellow"),
        ]
        return Group(
            Text.assemble((self._name, "bold"), f"  {self._progress(trials)}  {elapsed}"),
            ProgressBar(trials.total, trials.done),
            NewLine(),
            *filter(None, lines),
            *[table] * bool(table.rows),
        )

    def _say(self, line: str) -> None:
        self._print(f"{line}\n", is_shown=bool(self._settings.verbose))

    def _print(self, text: str, to_stderr: bool = False, is_shown: bool = True) -> None:
        self._record(text)
        if is_shown:
            self._terminal.write(text, to_stderr)

    def _record(self, text: str) -> None:
        with suppress(OSError, ValueError):
            self._log.write(text)


def _is_in_notebook() -> bool:
    """Libraries import IPython in plain scripts too, but only a notebook's shell has a kernel."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_shell is not None and hasattr(get_shell(), "kernel")


def _steered(steered: act.ShowSteered) -> str:
    parts = [
        f"{name} is now {'unlimited' if value is None else value}" for name, value in steered.changed.items()
    ]
    return printable(", ".join(parts + [f"{trial_id(number)} is stopped" for number in steered.stopped]))


def _running(trials: Trials) -> Iterator[Trial]:
    return (trial for trial in trials.unfinished.values() if trial.state == TrialState.RUNNING)


def _described(config: str) -> str:
    return pairs(flattened(config_from(config))) or "no parameters"
