"""Room for a trainer's workers in a lease of its own."""

import sys
import time
from collections.abc import Callable

from trialyard.client.trainer_job import TrainerJob
from trialyard.engine.group import Group, lease_variables
from trialyard.executor.slots import NODE_LOSS_WAIT_SECONDS
from trialyard.model.errors import InfeasibleError
from trialyard.model.job_updates import LeaseGranted
from trialyard.model.quantities import plain
from trialyard.model.request import Request
from trialyard.model.slots import Order
from trialyard.model.specs import JobSpec
from trialyard.model.training import Room, Standing
from trialyard.rpc.client import Client


class OwnLease:
    def __init__(self, client: Client, spec: JobSpec, request: Request) -> None:
        try:
            client.validate(request, spec.adaptive, spec.options)
        except InfeasibleError as error:
            raise InfeasibleError(
                f"The ScalingConfig of {spec.name}, whose workers count as one trial, cannot be met: {error}"
            ) from None
        self.job = TrainerJob(client, spec, request)
        self._name, self._bundle = spec.name, plain(request.bundles[0])
        self._placed: tuple[LeaseGranted, Group] | None = None

    def room(self, meanwhile: Callable[[], None] = lambda: None) -> Room:
        """That of the lease which is held, unless it is wanted back. `meanwhile` may raise to end a wait."""
        job = self.job
        while True:
            standing = self.standing()
            if job.lease and (job.order >= Order.RETURN or standing.give_way_by):
                if self._placed:
                    self._say("gives its workers back")
                self._give_back()
            elif self._placed:
                granted, group = self._placed
                job.note_running()
                bundles, variables = (
                    list(range(len(granted.places))),
                    lease_variables(granted.lease, 1, self._bundle),
                )
                return Room(group.placement_group, bundles, self._bundle, variables)
            else:
                granted = job.await_lease(meanwhile)
                group = Group(granted.lease, [self._bundle] * len(granted.places))
                self._placed = granted, group
                group.create([place.ray_id for place in granted.places])
                if not group.is_honoured():
                    self._give_back()

    def standing(self) -> Standing:
        """Of the room that was given last. By now the job may have the lease that follows it."""
        self.job.follow()
        if self._placed and self._placed[0] is not self.job.lease:
            self._say(f"has lost its workers ({self.job.ending or 'the manager was out of touch'})")
            self._remove_group()
        return self.job.standing if self._placed else Standing(is_lost=True)

    def explains_failure(self, raised: bool) -> bool:
        """Whether the lease is gone. Workers on other nodes raise errors when one node is lost, and they
        notice that before the manager does.
        """
        spans_nodes = bool(self._placed and len({place.node for place in self._placed[0].places}) > 1)
        deadline = time.monotonic() + NODE_LOSS_WAIT_SECONDS * (spans_nodes or not raised)
        while not (is_lost := self.standing().is_lost) and (left := deadline - time.monotonic()) > 0:
            self.job.follow(left)
        return is_lost

    def finish(self, outcome: str, reason: str = "") -> None:
        try:
            self._remove_group()
        finally:
            self.job.finish(outcome, reason)

    def _give_back(self) -> None:
        self._remove_group()
        self.job.release()

    def _remove_group(self) -> None:
        if self._placed:
            self._placed[1].remove()
        self._placed = None

    def _say(self, event: str) -> None:
        line = f"{self._name} {event}. It goes on from its latest checkpoint once it has new ones."
        print(line, file=sys.stderr, flush=True)
