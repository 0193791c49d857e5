"""Resources for plain actors, granted through the same line as trials."""

import queue
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from trialyard.cluster import connection
from trialyard.engine import driver
from trialyard.engine.group import Group, is_alive
from trialyard.executor.link import Link, SlotView, Standing
from trialyard.executor.modules import user_modules
from trialyard.model.checks import whole_number
from trialyard.model.errors import InfeasibleError, InvalidRequestError, TrialyardError
from trialyard.model.options import resolve_options
from trialyard.model.quantities import plain
from trialyard.model.request import Request
from trialyard.model.resources import ResourceSpec, layout_of
from trialyard.model.slots import Order, SlotState
from trialyard.model.specs import JobSpec
from trialyard.rpc import manager_pb2 as pb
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
        environment = driver.Package(user_modules(actor_class)[0]).publish()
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
        self._news: queue.SimpleQueue[pb.JobNews | TrialyardError] = queue.SimpleQueue()
        self._group: Group | None = None
        self._job, self._held = "", 0
        self._link = Link(cluster.client, spec, Standing({0: (request, 1)}, pending=1), self._hear)

    def wait(self) -> Lease:
        explain_at, tried = time.monotonic() + _EXPLAIN_SECONDS, 0
        while True:
            with suppress(queue.Empty):
                for lease in self._granted(self._news.get(timeout=1)):
                    if lease.id > tried and (ready := self._take(lease)):
                        return ready
                    tried = max(tried, lease.id)
            if self._job and time.monotonic() > explain_at:
                explain_at = time.monotonic() + _REMINDER_SECONDS
                print(
                    printable_lines(self._cluster.snapshots.waiting_reason(self._job)),
                    file=sys.stderr,
                    flush=True,
                )

    def end(self, outcome: str) -> None:
        try:
            if self._group:
                self._group.remove()
        finally:
            self._link.finish(outcome)

    def _hear(self, news: pb.JobNews | TrialyardError) -> None:
        if not self._held:
            self._news.put(news)
        elif isinstance(news, pb.JobNews) and any(each.order == Order.ENDED.value for each in news.leases):
            # Its node was lost or its job cancelled. The block goes on, but must not be granted another.
            self._link.tell(Standing())

    def _granted(self, news: pb.JobNews | TrialyardError) -> list[pb.Lease]:
        if isinstance(news, TrialyardError):
            raise news
        self._job = news.job_id or self._job
        if news.outcome:
            raise TrialyardError(f"Job {self._job} was {news.outcome} while it waited. {news.reason}".strip())
        if news.refusals:
            raise InfeasibleError(news.refusals[0])
        return [lease for lease in news.leases if lease.order != Order.ENDED.value]

    def _take(self, lease: pb.Lease) -> Lease | None:
        self._group = group = Group(lease.id, [plain(bundle) for bundle in self._request.bundles])
        group.create([place.ray_id for place in lease.places])
        if not group.is_honoured():
            group.remove()
            self._link.give_back(lease.id)
            return None
        self._held = lease.id
        self._link.tell(
            Standing({0: (self._request, 1)}, {lease.id: SlotView(SlotState.RUNNING, 1, {})}, running=1)
        )
        return Lease(group, [place.node for place in lease.places])
