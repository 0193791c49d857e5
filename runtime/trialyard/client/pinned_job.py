"""A job that waits for one lease and then keeps it: a reservation, or the command of `trialyard exec`."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from trialyard.client.job_stream import JobStream
from trialyard.client.wait_notice import WaitNotice, show_warning
from trialyard.model.errors import InfeasibleError, TrialyardError
from trialyard.model.job_updates import (
    JobAccepted,
    JobEnded,
    JobState,
    JobUpdate,
    LeaseEnded,
    LeaseGranted,
    LeaseWarned,
    ShapeRefused,
    SlotView,
)
from trialyard.model.request import Request
from trialyard.model.slots import SlotActivity
from trialyard.model.specs import JobSpec
from trialyard.rpc.client import Client

Loss = LeaseEnded | JobEnded | TrialyardError
"""How a job learns that the lease it holds is gone. The error is that of a manager that stays away."""


class PinnedJob:
    """It is in line from the moment it is made, and until `finish`."""

    def __init__(self, client: Client, spec: JobSpec, request: Request) -> None:
        self.id = ""
        self._client, self._request = client, request
        self._changed = threading.Condition()
        self._inbox: deque[JobUpdate | TrialyardError] = deque()
        self._held: int | None = None
        self._on_loss: Callable[[Loss], None] | None = None
        self._stream = JobStream(client, spec, self._deliver)
        self._stream.update(JobState({0: (request, 1)}, pending=1))

    def grants(self) -> Iterator[LeaseGranted]:
        """Waits for a lease, and says why on standard error. Asking for the next one hands the last back."""
        notice = WaitNotice(self._client)
        while True:
            match self._next_update():
                case TrialyardError() as error:
                    raise error
                case JobAccepted(job_id):
                    self.id = job_id
                case JobEnded(job_id, outcome, reason):
                    raise TrialyardError(f"Job {job_id} was {outcome} while it waited. {reason}".strip())
                case ShapeRefused(_, reason):
                    raise InfeasibleError(reason)
                case LeaseGranted() as granted:
                    yield granted
                    self._stream.release(granted.lease)
                case None:
                    notice.print_if_due(self.id)

    def hold(self, lease: int, on_loss: Callable[[Loss], None]) -> bool:
        """Makes this lease the job's last.

        Returns False if it has been lost since it was granted. `on_loss` is called on another thread.
        """
        with self._changed:
            if any(_is_loss(update, lease) for update in self._inbox):
                return False
            self._held, self._on_loss = lease, on_loss
            slot = SlotView(SlotActivity.RUNNING, 1)
            self._stream.update(JobState({0: (self._request, 1)}, {lease: slot}, running=1))
        return True

    def finish(self, outcome: str, reason: str = "") -> None:
        """Ends the job, and waits until the cluster has its resources back. A second call does nothing."""
        with self._changed:
            self._on_loss = None
        self._stream.finish(outcome, reason)

    def _next_update(self) -> JobUpdate | TrialyardError | None:
        with self._changed:
            return self._inbox.popleft() if self._changed.wait_for(lambda: self._inbox, timeout=1) else None

    def _deliver(self, received: list[JobUpdate] | TrialyardError) -> None:
        updates: Sequence[JobUpdate | TrialyardError] = received if isinstance(received, list) else [received]
        with self._changed:
            if self._held is None:
                self._inbox += updates
                self._changed.notify()
                return
            for update in updates:
                if isinstance(update, Loss) and _is_loss(update, self._held):
                    self._stream.update(JobState())
                    if self._on_loss:
                        self._on_loss(update)
                elif isinstance(update, LeaseWarned):
                    show_warning(update.text)
                elif isinstance(update, LeaseGranted):
                    # The manager replaces a lost lease at once, before it can hear that none is wanted.
                    self._stream.update(JobState())
                    self._stream.release(update.lease)


def _is_loss(update: JobUpdate | TrialyardError, lease: int) -> bool:
    return update.lease == lease if isinstance(update, LeaseEnded) else isinstance(update, Loss)
