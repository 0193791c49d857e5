"""Resources for plain actors, granted through the same pending queue as trials."""

import sys
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from trialyard.client import connection
from trialyard.client.pinned_job import Loss, PinnedJob
from trialyard.client.shipping import user_modules
from trialyard.engine import driver
from trialyard.engine.group import Group, is_alive
from trialyard.model.checks import whole_number
from trialyard.model.errors import InvalidRequestError
from trialyard.model.job_updates import JobEnded
from trialyard.model.options import resolve_options
from trialyard.model.quantities import plain
from trialyard.model.resources import ResourceSpec, layout_of
from trialyard.model.specs import JobSpec
from trialyard.trial.api import context_env

_CAUSE_SECONDS = 3
"""An actor that is killed for memory is known to be dead before the manager has heard why."""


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


def _say_why_ended(is_lost: threading.Event, loss: Loss) -> None:
    """Its actors die, and Ray's error for that does not give the cause."""
    if isinstance(loss, JobEnded) and not is_lost.is_set():
        cause = f": {loss.reason}" if loss.reason else "."
        print(f"The reservation {loss.job_id} has ended ({loss.outcome}){cause}", file=sys.stderr)
        is_lost.set()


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
    job = PinnedJob(cluster.client, spec, request)
    group, lease, outcome, is_lost = None, None, "failed", threading.Event()
    try:
        for granted in job.grants():
            group = Group(granted.lease, [plain(bundle) for bundle in granted.of(request).bundles])
            group.create([place.ray_id for place in granted.places])
            if group.is_honoured() and job.hold(granted.lease, on_loss=partial(_say_why_ended, is_lost)):
                break
            group.remove()
        assert group
        yield (lease := Lease(group, [place.node for place in granted.places]))
        outcome = "finished"
    except Exception:
        if lease and not all(map(is_alive, lease._actors.values())):
            is_lost.wait(_CAUSE_SECONDS)
        raise
    finally:
        try:
            if group:
                group.remove()
        finally:
            job.finish(outcome)
