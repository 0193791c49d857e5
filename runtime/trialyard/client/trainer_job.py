"""The job of a Ray Train trainer. To the manager it is a sweep of one trial, with one lease at a time."""

import queue
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from trialyard.client.job_stream import JobStream
from trialyard.client.wait_notice import WaitNotice, show_warning
from trialyard.model import job_updates as updates
from trialyard.model.errors import InfeasibleError, TrialyardError
from trialyard.model.job_updates import JobState, JobUpdate, LeaseGranted, Progress, SlotView
from trialyard.model.request import Request
from trialyard.model.slots import Ending, Order, SlotActivity
from trialyard.model.specs import JobSpec
from trialyard.model.training import Standing
from trialyard.rpc.client import Client

_POLL_SECONDS = 0.2


class TrainerJob:
    """It is in line from the moment it is made, and until `finish`. It changes only in `follow`."""

    def __init__(self, client: Client, spec: JobSpec, request: Request) -> None:
        self.id = ""
        self.lease: LeaseGranted | None = None
        self.order = Order.KEEP
        self.ending: Ending | None = None
        """Why the last lease was lost, if the manager has said so."""
        self._client, self._spec, self._request = client, spec, request
        self._give_way_by: float | None = None
        self._slot = SlotView(SlotActivity.STARTING, 0)
        self._applied = 0
        self._inbox: queue.SimpleQueue[list[JobUpdate] | TrialyardError] = queue.SimpleQueue()
        # With a count of trials, the manager lets users pause the job.
        self._stream = JobStream(client, replace(spec, num_samples=1, trials=1), self._inbox.put)
        self._send_state()

    @property
    def standing(self) -> Standing:
        return Standing(self._give_way_by, is_lost=not self.lease)

    def follow(self, timeout: float = 0) -> None:
        """Takes what the manager has said, waiting this long for it. Raises if that ends the job."""
        with suppress(queue.Empty):
            while True:
                received, timeout = self._inbox.get(timeout=timeout), 0
                if isinstance(received, TrialyardError):
                    raise received
                for update in received:
                    self._take(update)
                self._send_state()

    def await_lease(self, meanwhile: Callable[[], None]) -> LeaseGranted:
        """Says on standard error why it waits. `meanwhile` is called now and then, and may raise."""
        notice = WaitNotice(self._client)
        while not self.lease:
            meanwhile()
            notice.print_if_due(self.id)
            self.follow(_POLL_SECONDS)
        return self.lease

    def note_running(self) -> None:
        """Until then the manager takes the lease to be idle."""
        self._slot = SlotView(SlotActivity.RUNNING, 1)
        self._send_state()

    def release(self) -> None:
        """Hands the lease back, and waits in line for another. Nothing of Ray's may be left in it."""
        if lease := self.lease:
            self.lease = None
            self._stream.release(lease.lease)
            self._send_state()

    def finish(self, outcome: str, reason: str = "") -> None:
        """Ends the job, and waits until the cluster has its resources back."""
        progress = Progress(1, done=int(outcome != "cancelled"), failed=int(outcome == "failed"))
        self._stream.update(JobState(progress=progress, applied=self._applied))
        self._stream.finish(outcome, reason)

    def _take(self, update: JobUpdate) -> None:
        held = self.lease.lease if self.lease else None
        match update:
            case updates.JobAccepted(job_id):
                self.id = job_id
            case LeaseGranted():
                self.lease, self.order, self._give_way_by = update, Order.KEEP, None
                self._slot = SlotView(SlotActivity.STARTING, 0)
            case updates.LeaseOrdered(lease, order) if lease == held:
                self.order = order
                if order == Order.EVICT and not self._give_way_by:
                    self._give_way_by = time.time() + self._spec.options.grace_period
            case updates.LeaseEnded(lease, _, overrun) if lease == held and overrun:
                raise TrialyardError(f"Job {self.id} ({self._spec.name}) timed out: {overrun}.")
            case updates.LeaseEnded(lease, Ending.OUT_OF_MEMORY, _, reason) if lease == held:
                raise TrialyardError(f"Job {self.id} ({self._spec.name}) was killed, since {reason}.")
            case updates.LeaseWarned(lease, text) if lease == held:
                show_warning(text)
            case updates.LeaseEnded(lease, ending) if lease == held:
                self.lease, self.ending = None, ending
            case updates.Steered():
                self._steer(update)
            case updates.ShapeRefused(_, reason):
                raise InfeasibleError(reason)
            case updates.JobEnded(job_id, outcome, reason):
                raise TrialyardError(f"Job {job_id} ({self._spec.name}) was {outcome}. {reason}".strip())

    def _steer(self, steered: updates.Steered) -> None:
        """The manager carries out a pause and new options by itself, through its orders for the lease."""
        controls = steered.controls
        self._spec, self._applied = replace(self._spec, options=steered.options), controls.revision
        if controls.stopped:
            raise TrialyardError(f"The one trial of job {self.id} ({self._spec.name}) was cancelled.")

    def _send_state(self) -> None:
        slots = {self.lease.lease: self._slot} if self.lease else {}
        running = int(bool(self.lease))
        state = JobState({0: (self._request, 1)}, slots, running, 1 - running, Progress(1), self._applied)
        self._stream.update(state)
