"""Says on standard error why a job that has no display of its own waits."""

import sys
import time
from contextlib import closing

from trialyard.client.snapshots import Snapshots
from trialyard.rpc.client import Client
from trialyard.text import printable, printable_lines

_EXPLAIN_SECONDS = 2
_REMINDER_SECONDS = 60


class WaitNotice:
    """Make one as a wait begins."""

    def __init__(self, client: Client) -> None:
        self._client, self._due_at = client, time.monotonic() + _EXPLAIN_SECONDS

    def print_if_due(self, job_id: str) -> None:
        if not job_id or time.monotonic() < self._due_at:
            return
        self._due_at = time.monotonic() + _REMINDER_SECONDS
        if reason := self._reason(job_id):
            print(printable_lines(reason), file=sys.stderr, flush=True)

    def _reason(self, job_id: str) -> str:
        """The connection is freed on return, before the notice can prompt anyone to interrupt the wait.

        Python drops an exception that a signal raises inside a destructor, and gRPC's channels have one.
        """
        with closing(Snapshots(self._client)) as snapshots:
            return snapshots.wait_of(job_id).text


def show_warning(text: str) -> None:
    """The terminal of a `trialyard exec` is raw, and there a line feed alone does not return the cursor."""
    end = "\r\n" if sys.stderr.isatty() else "\n"
    print(f"trialyard: {printable(text)}", end=end, file=sys.stderr, flush=True)
