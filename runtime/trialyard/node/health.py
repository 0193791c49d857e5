"""Runs the checks that decide whether this node can take work."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

ROUND_SECONDS = 1.0
_CLEAN_ROUNDS_TO_RECOVER = 2
"""A raylet that Ray has declared dead answers for a moment when it wakes, and then exits."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Check:
    run: Callable[[], str]
    """Returns the problem, or "" if there is none. It may block for ever."""
    hang_rounds: int
    """How many rounds a call may take. Counting rounds, not seconds, leaves out the time for which this
    process was itself paused or starved.
    """
    hang_problem: str


class _Runner:
    """Calls one check on a thread of its own, and never starts a call while another is unfinished."""

    def __init__(self, check: Check) -> None:
        self._check, self._result, self._late_rounds = check, "", 0
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if not (self._thread and self._thread.is_alive()):
            self._thread, self._late_rounds = threading.Thread(target=self._call, daemon=True), 0
            self._thread.start()

    def problem(self, deadline: float) -> str:
        assert self._thread
        self._thread.join(max(0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._late_rounds += 1
            if self._late_rounds >= self._check.hang_rounds:
                return self._check.hang_problem
        return self._result

    def _call(self) -> None:
        try:
            self._result = self._check.run()
        except Exception as error:
            self._result = f"a health check failed: {error}"


class HealthMonitor:
    """Calls `on_change` with the node's problem whenever it changes. A node starts with none, which is ""."""

    def __init__(
        self, checks: Sequence[Check], on_change: Callable[[str], None], round_seconds: float = ROUND_SECONDS
    ) -> None:
        self._runners = [_Runner(check) for check in checks]
        self._on_change, self._round_seconds = on_change, round_seconds
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="health", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        reported, clean_rounds = "", 0
        while True:
            deadline = time.monotonic() + self._round_seconds
            for runner in self._runners:
                runner.start()
            problem = "; ".join(filter(None, [runner.problem(deadline) for runner in self._runners]))
            if self._closed.is_set():
                return
            clean_rounds = 0 if problem else clean_rounds + 1
            if problem != reported and (problem or clean_rounds >= _CLEAN_ROUNDS_TO_RECOVER):
                self._on_change(reported := problem)
                # The log may be on the disk that hangs.
                message = f"The node has a problem: {problem}" if problem else "The node is well again"
                threading.Thread(target=log.warning, args=("%s", message), daemon=True).start()
            if self._closed.wait(max(0, deadline - time.monotonic())):
                return
