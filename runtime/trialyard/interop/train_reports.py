"""Brings what Ray's `TuneReportCallback` gets in Train's controller to the trial that called `fit`.

The thread that waits in `fit` makes the report. So a report that ends the attempt unwinds `fit`, as it would
unwind any other code of the trial.
"""

from collections.abc import Callable
from typing import Any

from trialyard.interop.train_mailbox import MAILBOX
from trialyard.model.training import ReportForTrial

_report: Callable[[dict[str, Any]], None] | None = None


class ReportQueue:
    """It is pickled with the callback, and used in the controller."""

    def put(self, metrics: dict[str, Any]) -> None:
        MAILBOX.post(ReportForTrial(metrics))


def queue_to(report: Callable[[dict[str, Any]], None]) -> ReportQueue:
    global _report
    _report = report
    return ReportQueue()


def deliver(note: ReportForTrial) -> None:
    assert _report, "The callback was made in another process than the one that called fit."
    _report(note.metrics)
