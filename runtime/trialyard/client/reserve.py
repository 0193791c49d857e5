"""Resources for plain actors, granted through the same pending queue as trials."""

import queue
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from trialyard.client import connection
from trialyard.client.job_stream import JobStream
from trialyard.client.shipping import user_modules
from trialyard.engine import driver
from trialyard.engine.group import Group, is_alive
from trialyard.model.checks import whole_number
from trialyard.model.errors import InfeasibleError, InvalidRequestError, TrialyardError
from trialyard.model.job_updates import (
    JobAccepted,
    JobEnded,
    JobState,
    JobUpdate,
    LeaseEnded,
    LeaseGranted,
    ShapeRefused,
    SlotView,
)
from trialyard.model.options import resolve_options
from trialyard.model.quantities import plain
from trialyard.model.request import Request
from trialyard.model.resources import ResourceSpec, layout_of
from trialyard.model.slots import SlotActivity
from trialyard.model.specs import JobSpec
from trialyard.text import printable_lines
from trialyard.trial.api import context_env

_EXPLAIN_SECONDS = 2
_REMINDER_SECONDS = 60


class Lease:
    """Bundles that are this driver's until its `with` block ends."""

    def __init__(self, group: Group, nodes: list[str]) -> None:
        self.nodes = nodes
        """The name of each bundle's node."""
        self._group = group
        self._actors: dict[int, Any] = {}

    def start(self, actor_class: type, /, *args: Any, bundle: int = 0, **kwargs: Any) -> Any:
        """Starts a Ray actor that holds the whole of one bundle, and returns its handle."""
        count = len(self.nodes)
        if whole_number(bundle, "bundle", 0) >= count:
            raise InvalidRequestError(
                f"There is no bundle {bundle}: this lease has {count}, numbered from 0."
            )
        if bundle in self._actors and is_alive(self._actors[bundle]):
            raise InvalidRequestError(
                f"An actor holds bundle {bundle}, so a second would wait for ever. Reserve a bundle for each."
            )
        environment = driver.Package(user_modules(actor_class)).publish()
        variables = context_env(None, bundle, count)
        actor = self._group.start(actor_class, args, kwargs, bundle, variables, runtime_env=environment)
        self._actors[bundle] = actor
        return actor


@contextmanager
def reserve(
    resources: ResourceSpec | None = None, *, options: Mapping[str, Any] | None = None
) -> Iterator[Lease]:
    """Waits for `resources`, and says why while it waits. Leaving the block ends the lease and its actors."""
    if callable(resources):
        raise InvalidRequestError("reserve takes one request, not a function.")
    request, resolved = layout_of(resources).request, resolve_options(options)
    cluster = connection.current()
    cluster.client.validate(request, False, resolved)
    spec = JobSpec(uuid.uuid4().hex, "reserve", resolved, pinned=True, driver_node=cluster.attach())
    reservation = _Reservation(cluster, spec, request)
    outcome = "failed"
    try:
        yield reservation.wait()
        outcome = "finished"
    finally:
        reservation.end(outcome)


class _Reservation:
    def __init__(self, cluster: connection.Connection, spec: JobSpec, request: Request) -> None:
        self._cluster, self._request = cluster, request
        self._inbox: queue.SimpleQueue[list[JobUpdate] | TrialyardError] = queue.SimpleQueue()
        self._group: Group | None = None
        self._job_id, self._is_held = "", False
        self._job = JobStream(cluster.client, spec, self._deliver)
        self._job.update(JobState({0: (request, 1)}, pending=1))

    def wait(self) -> Lease:
        explain_at = time.monotonic() + _EXPLAIN_SECONDS
        while True:
            with suppress(queue.Empty):
                if isinstance(received := self._inbox.get(timeout=1), TrialyardError):
                    raise received
                for update in received:
                    if lease := self._handle(update):
                        return lease
            if self._job_id and time.monotonic() > explain_at:
                explain_at = time.monotonic() + _REMINDER_SECONDS
                reason = self._cluster.snapshots.wait_of(self._job_id).text
                print(printable_lines(reason), file=sys.stderr, flush=True)

    def end(self, outcome: str) -> None:
        try:
            if self._group:
                self._group.remove()
        finally:
            self._job.finish(outcome)

    def _deliver(self, received: list[JobUpdate] | TrialyardError) -> None:
        if not self._is_held:
            self._inbox.put(received)
        elif isinstance(received, list) and any(isinstance(each, LeaseEnded) for each in received):
            # Its node was lost. The block goes on, but must not be granted another lease.
            self._job.update(JobState())

    def _handle(self, update: JobUpdate) -> Lease | None:
        match update:
            case JobAccepted(job_id):
                self._job_id = job_id
            case JobEnded(job_id, outcome, reason):
                raise TrialyardError(f"Job {job_id} was {outcome} while it waited. {reason}".strip())
            case ShapeRefused(_, reason):
                raise InfeasibleError(reason)
            case LeaseGranted():
                return self._take(update)
        return None

    def _take(self, granted: LeaseGranted) -> Lease | None:
        self._group = group = Group(granted.lease, [plain(bundle) for bundle in self._request.bundles])
        group.create([place.ray_id for place in granted.places])
        if not group.is_honoured():
            group.remove()
            self._job.release(granted.lease)
            return None
        self._is_held = True
        slots = {granted.lease: SlotView(SlotActivity.RUNNING, 1, {})}
        self._job.update(JobState({0: (self._request, 1)}, slots, running=1))
        return Lease(group, [place.node for place in granted.places])
