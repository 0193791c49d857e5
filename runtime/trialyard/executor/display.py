"""What a driver shows: a live table on a terminal, and plain lines anywhere else."""

import json
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from trialyard.executor import folder, store
from trialyard.executor.configs import config_from
from trialyard.executor.settings import Settings
from trialyard.executor.store import Row
from trialyard.executor.sweep import Sweep
from trialyard.model.errors import did_you_mean
from trialyard.model.quantities import describe, total_of
from trialyard.model.request import Request
from trialyard.text import brief, duration, pairs, printable, printable_lines
from trialyard.trial.messages import trial_id
from trialyard.trial.metrics import flattened

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

_FRAME_SECONDS = 0.25
_LINE_SECONDS = 5
_LONG_WAIT_SECONDS = 10
_REMINDER_SECONDS = 60
_TRACEBACKS = 3
_FAILURE_LINES = 20
_TABLE_ROWS = 8


class Display:
    """With `verbose=0` it shows only what trials print, a long wait with nothing running, and how to
    resume.
    """

    def __init__(self, settings: Settings, path: Path) -> None:
        self._settings, self._path = settings, path
        self._name = printable(settings.name)
        self._began = self._line_at = time.monotonic()
        self._frame_at = self._said_at = self._waiting_since = 0.0
        self._reason = self._said = self._line = ""
        self._failures, self._names_checked = 0, False
        self._log = (path / folder.OUTPUT).open("a", encoding="utf-8", errors="backslashreplace")
        self._live: Live | None = None
        if settings.verbose and sys.stdout.isatty():
            from rich import live

            self._live = live.Live(auto_refresh=False, transient=True)
            self._live.start()

    def submitted(self, job: str) -> None:
        self._say(f"{self._name}: submitted as {job}; results go to {self._path}")

    def output(self, trial: int, text: str) -> None:
        prefix = f"({trial_id(trial)}) " if trial >= 0 else ""
        lines = "".join(f"{prefix}{line}\n" for line in text.splitlines())
        self._write(lines, to_stderr=False)
        self._record(lines)

    def warn(self, text: str) -> None:
        self._write(f"{text}\n", to_stderr=True)
        self._record(f"{text}\n")

    def ended(self, row: Row) -> None:
        if row.status != store.FAILED:
            return
        self._failures += 1
        error = printable_lines(row.error or "")
        heading = f"{trial_id(row.number)} failed ({_config(row)}):"
        self._record(f"{heading}\n{error}\n")
        if self._settings.verbose and self._failures <= _FAILURE_LINES:
            shown = (
                f"\n{error}" if self._failures <= _TRACEBACKS else f" {error.rstrip().rpartition(chr(10))[2]}"
            )
            self._write(f"{heading}{shown}\n", to_stderr=True)

    def waiting(self, reason: str) -> None:
        if not self._reason:
            self._waiting_since = time.monotonic()
        # A sweep that only waits for its own trials is simply running.
        causes = [each for each in reason.splitlines()[1:] if ": too small" not in each]
        own = causes and all(each.endswith(f"held by {self._settings.name} (this job)") for each in causes)
        self._reason = "" if own or "waiting for its own slots" in reason else printable_lines(reason)

    def update(self, sweep: Sweep, held: list[Request], capacity: Mapping[str, int]) -> None:
        now = time.monotonic()
        if now < self._frame_at + _FRAME_SECONDS:
            return
        self._frame_at = now
        self._check_names(sweep)
        with suppress(OSError):
            self._log.flush()
        if self._live:
            self._live.update(self._frame(sweep, held, capacity), refresh=True)
            return
        self._explain(now, starved=not held)
        if now > self._line_at + _LINE_SECONDS and (line := self._progress(sweep)) != self._line:
            self._line, self._line_at = line, now
            self._say(f"{self._name}: {line}{self._best(sweep, '; best ')}")

    def close(self, sweep: Sweep) -> None:
        if self._live:
            self._live.stop()
        self._check_names(sweep)
        if sweep.done == sweep.total:
            counts = ", ".join(f"{count:,} {status}" for status, count in sorted(sweep.ended.items()))
            self._say(f"{self._name}: {counts} in {duration(time.monotonic() - self._began)}")
            if sweep.best:
                self._say(self._best(sweep, "Best: "))
            elif self._settings.metric and sweep.ended[store.FAILED] < sweep.total:
                self._say(
                    f"No trial's last report has a number for {self._settings.metric!r}, so none is best."
                )
        with suppress(OSError):
            self._log.close()

    def _check_names(self, sweep: Sweep) -> None:
        """A name may be missing from early reports, so only one that resembles a reported name is doubted."""
        if self._names_checked or not sweep.first_report:
            return
        self._names_checked = True
        reported = flattened(json.loads(sweep.first_report))
        for name in filter(None, [self._settings.metric, *self._settings.stop]):
            if name not in reported and (hint := did_you_mean(name, reported)):
                self.warn(printable(f"The first report has no {name!r}.{hint}"))

    def _explain(self, now: float, starved: bool) -> None:
        """A reason counts as new when more than its numbers have changed."""
        gist = re.sub(r"\d+", "", self._reason)
        due = gist != self._said or (starved and now > self._said_at + _REMINDER_SECONDS)
        if (
            gist
            and due
            and (self._settings.verbose or (starved and now > self._waiting_since + _LONG_WAIT_SECONDS))
        ):
            self._said, self._said_at = gist, now
            self._write(f"{self._reason}\n", to_stderr=not self._settings.verbose)
            self._record(f"{self._reason}\n")

    def _progress(self, sweep: Sweep) -> str:
        running = sum(trial.row.status == store.RUNNING for trial in sweep.live.values())
        failed = f" ({count:,} failed)" if (count := sweep.ended[store.FAILED]) else ""
        pending = sweep.total - sweep.done - running
        return f"{sweep.done:,}/{sweep.total:,} done{failed}, {running:,} running, {pending:,} pending"

    def _best(self, sweep: Sweep, lead: str) -> str:
        if not (best := sweep.best):
            return ""
        return (
            f"{lead}{self._settings.metric}={brief(best.score)} by {trial_id(best.number)} ({_config(best)})"
        )

    def _frame(self, sweep: Sweep, held: list[Request], capacity: Mapping[str, int]) -> "RenderableType":
        from rich.console import Group, NewLine
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        used = total_of(bundle for request in held for bundle in request.bundles)
        whole = {name: capacity.get(name, 0) for name in used}
        table = Table(box=None, pad_edge=False, header_style="dim", expand=True)
        table.add_column("trial", no_wrap=True)
        table.add_column("reports", justify="right", no_wrap=True)
        table.add_column(Text(brief(self._settings.metric or "", 24)), justify="right", no_wrap=True)
        table.add_column("config", no_wrap=True, ratio=1)
        running = (trial.row for trial in sweep.live.values() if trial.row.status == store.RUNNING)
        for row in islice(running, _TABLE_ROWS):
            score = "" if row.score is None else brief(row.score)
            table.add_row(trial_id(row.number), str(row.reports), score, Text(_config(row)))
        elapsed = duration(time.monotonic() - self._began)
        lines = [
            Text(self._best(sweep, "Best: "), "green"),
            Text(f"In use: {describe(used)} of the cluster's {describe(whole)}" if used else ""),
            Text(self._reason, "yellow"),
        ]
        return Group(
            Text.assemble((self._name, "bold"), f"  {self._progress(sweep)}  {elapsed}"),
            ProgressBar(sweep.total, sweep.done),
            NewLine(),
            *filter(None, lines),
            *[table] * bool(table.rows),
        )

    def _say(self, line: str) -> None:
        if self._settings.verbose:
            self._write(f"{line}\n", to_stderr=False)
        self._record(f"{line}\n")

    def _write(self, text: str, to_stderr: bool) -> None:
        # A closed pipe or a terminal that went away must not end a sweep.
        with suppress(OSError, ValueError):
            print(text, end="", file=sys.stderr if to_stderr else sys.stdout, flush=True)

    def _record(self, text: str) -> None:
        with suppress(OSError, ValueError):
            self._log.write(text)


def _config(row: Row) -> str:
    return pairs(flattened(config_from(row.config))) or "no parameters"
