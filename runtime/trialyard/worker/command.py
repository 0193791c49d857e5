"""The trainable that runs a command, and passes on its reports, its state and the request to give way."""

import math
import os
import shlex
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trialyard.libraries import search_path
from trialyard.model.errors import InvalidRequestError
from trialyard.model.messages import Outcome, trial_id
from trialyard.text import OUTPUT_FOLLOWS
from trialyard.trial.api import current_session, get_context
from trialyard.trial.command_side import OFFER_KEY, TERMINATED, Exchange
from trialyard.trial.session import AttemptFailedError, Session
from trialyard.userfiles.arguments import filled
from trialyard.worker.command_reports import ReportFile, fingerprint
from trialyard.worker.output_metrics import OutputMetrics
from trialyard.worker.process_group import ProcessGroup

_POLL_SECONDS = 0.02
_CLOCK_TICK_SECONDS = 0.01
"""After this long, a write gives a file a later time than it has, so its fingerprint differs."""
_LEFTOVER_SECONDS = 3
"""Between SIGTERM and SIGKILL, for what a command left running when it exited, or if the attempt failed."""
_GAVE_WAY = (0, TERMINATED, -signal.SIGTERM)


class Command:
    """It runs in the attempt's `trial_dir`, which the runner has filled with the job's files."""

    def __init__(
        self, arguments: Sequence[str], _: bytes = b"", metrics_from_output: Mapping[str, str] | None = None
    ) -> None:
        """The pickles of format 1 pass a second argument, which was always empty."""
        self.arguments, self.metrics_from_output = tuple(arguments), dict(metrics_from_output or {})

    @property
    def command_line(self) -> str:
        return shlex.join(self.arguments)

    def __call__(self, config: dict[str, Any]) -> None:
        session, work = current_session("run"), get_context().trial_dir
        # Beside `trial_dir`, where the supervisor removes it even if this process is killed.
        with tempfile.TemporaryDirectory(
            prefix="command-", dir=work.parent, ignore_cleanup_errors=True
        ) as folder:
            exchange = Exchange(Path(folder))
            _lay_out(session, exchange)
            try:
                arguments = filled(self.arguments, config, exchange.env, trial_id(session.trial))
            except InvalidRequestError as error:
                raise AttemptFailedError(str(error)) from None
            env = {
                "PYTHONUNBUFFERED": "1",
                **os.environ,
                **exchange.env,
                "PATH": search_path(),
                "PWD": str(work),
            }
            patterns = {} if session.setup.rank else self.metrics_from_output
            _Attempt(session, exchange, patterns).run(arguments, work, env)


def _lay_out(session: Session, exchange: Exchange) -> None:
    for folder in (exchange.state, exchange.offers):
        folder.mkdir()
    exchange.reports.touch()
    if session.checkpoint:
        shutil.copytree(session.checkpoint, exchange.state, symlinks=True, dirs_exist_ok=True)
        time.sleep(_CLOCK_TICK_SECONDS)


class _Attempt:
    def __init__(self, session: Session, exchange: Exchange, patterns: Mapping[str, str]) -> None:
        self._session, self._exchange = session, exchange
        self._printed = OutputMetrics(patterns, exchange.reports) if patterns else None
        self._reports = ReportFile(exchange.reports)
        self._saved = fingerprint(exchange.state)
        self._asked = False

    def run(self, arguments: list[str], work: Path, env: dict[str, str]) -> None:
        session = self._session
        self._group = ProcessGroup(arguments, work, env, self._printed.feed if self._printed else None)
        try:
            status = self._watch()
            orderly = status in _GAVE_WAY if self._asked else status == 0
            if not session.setup.rank:
                self._finish_output(status)
                self._pass_reports(finished=status == 0)
                if orderly and self._has_changed():
                    with self._group.frozen():
                        session.save(self._state())
        finally:
            self._exchange.give_way.unlink(missing_ok=True)
            # The supervisor kills a stopped trial once its grace period is over, and records that it did.
            is_stopped = session.outcome == Outcome.STOPPED
            exited_by_itself = self._group.status is not None and not self._asked
            self._group.close(math.inf if is_stopped and not exited_by_itself else _LEFTOVER_SECONDS)
        # In a gang, a rank may fail only because a peer has given way before it.
        in_gang = session.setup.world_size > 1
        if (self._asked and orderly) or (in_gang and not orderly and session.should_checkpoint()):
            if session.setup.rank:
                # Its end would abort rank 0, which may still be saving. Rank 0's end aborts this one.
                threading.Event().wait()
            session.leave(Outcome.PAUSED)
        if not orderly:
            output = self._group.last_output
            ending = OUTPUT_FOLLOWS + output if output else ""
            raise AttemptFailedError(f"The command {_describe(status)}.{ending}")

    def _watch(self) -> int:
        while (status := self._group.status) is None or (self._asked and not self._group.is_empty):
            if not self._asked and self._session.should_checkpoint():
                self._asked = True
                self._exchange.give_way.touch()
                self._group.terminate()
            self._group.terminate_orphans()
            if not self._session.setup.rank:
                self._pass_reports()
            time.sleep(_POLL_SECONDS)
        return status

    def _finish_output(self, status: int) -> None:
        if not self._printed:
            return
        self._group.await_end_of_output()
        # A signal may have cut the last line in the middle of a number. Shells add 128 to a signal's number.
        if 0 <= status < 128:
            self._printed.end_line()
        if status == 0 and not self._asked:
            self._printed.warn_of_unmatched()

    def _pass_reports(self, finished: bool = False) -> None:
        self._pass(self._reports.read(finished), is_frozen=False)

    def _pass(self, reports: Iterable[tuple[dict[str, Any], bool]], is_frozen: bool) -> None:
        for metrics, newest in reports:
            if OFFER_KEY in metrics:
                offer = self._exchange.offers / os.path.basename(str(metrics.pop(OFFER_KEY)))
                self._report(metrics, offer)
                self._saved = fingerprint(self._exchange.state)
                shutil.rmtree(offer)
            elif not ((newest or self._session.would_stop(metrics)) and self._has_changed()):
                self._report(metrics, None)
            elif is_frozen:
                self._saved = fingerprint(self._exchange.state)
                self._report(metrics, self._state())
            else:
                with self._group.frozen():
                    # The command may run on for a moment until the signal has frozen it.
                    time.sleep(_CLOCK_TICK_SECONDS)
                    if self._printed:
                        self._group.read_output()
                    # The command may have taken more steps before it froze. Its state belongs to the last of
                    # them, and saved with an earlier report it would leave a gap in the history on a restart.
                    is_outrun = newest and self._reports.has_unread()
                    self._pass([(metrics, newest and not is_outrun)], is_frozen=True)
                    if is_outrun:
                        self._pass(self._reports.read(), is_frozen=True)

    def _state(self) -> Path:
        """A command may remove the folder when it has no more use for it."""
        self._exchange.state.mkdir(exist_ok=True)
        return self._exchange.state

    def _report(self, metrics: dict[str, Any], checkpoint: Path | None) -> None:
        self._session.report(metrics, checkpoint, pause=False)

    def _has_changed(self) -> bool:
        """State that is saved again would cover reports that came after it, and a restart would
        repeat them.
        """
        return fingerprint(self._exchange.state) != self._saved


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", most often a sign that memory ran out" if status == -signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
