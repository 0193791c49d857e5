"""Says on standard error why a job that has no display of its own waits."""

import sys
import time
from contextlib import closing

from trialyard.client.snapshots import Snapshots
from trialyard.rpc.client import Client
from trialyard.text import printable_lines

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
        with closing(Snapshots(self._client)) as snapshots:
            if reason := snapshots.wait_of(job_id).text:
                print(printable_lines(reason), file=sys.stderr, flush=True)
