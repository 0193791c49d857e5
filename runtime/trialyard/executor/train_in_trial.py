"""Room for the workers of a trainer that a trial runs: its spare bundles, or else a lease of their own."""

import os
import time
import uuid
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from trialyard.client.snapshots import Snapshots
from trialyard.engine import driver, spare
from trialyard.engine.group import Group, thread_variables
from trialyard.executor.train_deadlock import DeadlockWatch, name_suffix
from trialyard.executor.train_lease import OwnLease
from trialyard.model import limits
from trialyard.model.errors import InfeasibleError, TrialyardError
from trialyard.model.labels import mismatch
from trialyard.model.messages import Outcome, Setup, Warned, trial_id
from trialyard.model.quantities import CPU, STEP, Amounts, add_into, plain
from trialyard.model.request import STRICT_PACK, STRICT_SPREAD, Request
from trialyard.model.specs import JobSpec
from trialyard.model.training import Room, Standing
from trialyard.private_files import RAY_TOKEN_FILE_VARIABLE
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.client import Client
from trialyard.rpc.records import ACTIVE
from trialyard.trial.session import Session


class _DeadlockError(Exception):
    pass


def client_of(setup: Setup) -> Client:
    """The manager is on the machine of Ray's head, and takes the same token."""
    if not (address := driver.attached_address()):
        # No user sees it: a forked trial that fails after asking for Ray starts again in an actor.
        raise TrialyardError("A trainer needs Ray, which a forked process cannot use.")
    host, secret = address.rpartition(":")[0], Path(os.environ[RAY_TOKEN_FILE_VARIABLE]).read_text()
    return Client(f"{host}:{setup.manager_port}", setup.token_prefix + secret, patient=True)


def job_of(client: Client, setup: Setup) -> pb.Job:
    """The trial's job, with the options that it has now. An experiment has one driver at a time."""
    for job in client.status().jobs:
        is_ours = job.spec.path == setup.experiment_path and job.spec.driver_node in (setup.driver_node, "")
        if is_ours and job.state in ACTIVE:
            return job
    raise TrialyardError("The job of this trial has ended, so its trainer gets no workers.")


class TrialRoom:
    def __init__(
        self, client: Client, session: Session, parent: pb.Job, name: str, request: Request, reads_data: bool
    ) -> None:
        self._client, self._session, self._request = client, session, request
        self._options = convert.options_from(parent.spec.options)
        self._give_way_by: float | None = None
        setup = session.setup
        self._group = Group.current(setup.lease, setup.bundles)
        with closing(Snapshots(client)) as snapshots:
            labels = {node.spec.ray_id: node.spec.labels for node in snapshots.nodes()}
        self._nodes = {
            index: node
            for index, node in enumerate(self._group.ray_nodes())
            if not mismatch(request.selector, labels.get(node, {}))
        }
        """By bundle, of those whose nodes have the labels that the workers need."""
        offered = {
            index: (self._nodes[index], left)
            for index, left in spare.room_left().items()
            if index in self._nodes
        }
        self._inside: Room | None = None
        self._lease: OwnLease | None = None
        if bundles := fit_into(request, offered, leaves_cpu=reads_data):
            self._inside = self._room_in(bundles, plain(request.bundles[0]))
        else:
            suffix = name_suffix(parent)
            name = name[: limits.NAME_LENGTH - len(suffix)] + suffix
            spec = JobSpec(
                uuid.uuid4().hex, name, self._options, parent.spec.adaptive, driver_node=driver.own_node()
            )
            client.speak_for(parent.user)
            self._lease = OwnLease(client, spec, request)

    def room(self) -> Room:
        self._leave_if_asked()
        if self._lease:
            try:
                return self._lease.room(partial(self._watch_wait, DeadlockWatch(self._client)))
            except _DeadlockError:
                self._share_own_bundle()
        assert self._inside
        return self._inside

    def standing(self) -> Standing:
        if not self._give_way_by and self._session.should_checkpoint():
            self._give_way_by = time.time() + self._options.grace_period
        standing = self._lease.standing() if self._lease else Standing()
        return standing._replace(give_way_by=self._give_way_by or standing.give_way_by)

    def explains_failure(self, raised: bool) -> bool:
        return bool(self._lease and self._lease.explains_failure(raised))

    def finish(self, outcome: str, reason: str = "") -> None:
        if self._lease:
            self._lease.finish(outcome, reason)

    def _room_in(self, bundles: list[int], resources: dict[str, float]) -> Room:
        """The workers inherit the mark of the trial's processes."""
        return Room(self._group.placement_group, bundles, resources, thread_variables(resources))

    def _leave_if_asked(self) -> None:
        """No worker runs now, so this loses nothing that Train has not lost already."""
        if self._session.should_checkpoint():
            self._session.leave(Outcome.PAUSED)

    def _watch_wait(self, watch: DeadlockWatch) -> None:
        self._leave_if_asked()
        assert self._lease
        if watch.must_go_ahead(self._lease.job.id):
            raise _DeadlockError

    def _share_own_bundle(self) -> None:
        """Ray does not enforce CPUs, so workers that need nothing else can run on the trial's own."""
        request, rank = self._request, self._session.setup.rank
        problem = (
            f"The trainer of {trial_id(self._session.trial)} needs {request}, but that is held by trials "
            "which all wait for their trainers' workers."
        )
        advice = (
            "Leave room for the workers with max_concurrent_trials, or give each trial a spare bundle for "
            "each of its workers."
        )
        is_spread = request.strategy == STRICT_SPREAD and len(request.bundles) > 1
        if dict(request.bundles[0]).keys() != {CPU} or is_spread or rank not in self._nodes:
            raise InfeasibleError(f"{problem} {advice}") from None
        text = f"{problem} So its workers share the trial's own bundle, and may be slow. {advice}"
        self._session.send(Warned(text, self._session.trial, key="trainer deadlock"))
        self.finish("cancelled", "Its workers run in the bundle of its trial instead.")
        self._lease, self._inside = None, self._room_in([rank] * len(request.bundles), {})


def fit_into(request: Request, offered: Mapping[int, tuple[str, Amounts]], leaves_cpu: bool) -> list[int]:
    """A bundle for each worker, or none if they do not fit. `offered` has the node and the room of each.

    With `leaves_cpu`, one CPU must stay free for the tasks of Ray Data, which also run in spare bundles.
    """
    needed, nodes = dict(request.bundles[0]), [node for node, _ in offered.values()]
    for only in dict.fromkeys(nodes) if request.strategy == STRICT_PACK else [None]:
        free = {index: dict(amounts) for index, (_, amounts) in offered.items()}
        chosen: list[int] = []
        for index, (node, _) in offered.items():
            while len(chosen) < request.largest and only in (None, node):
                is_taken = request.strategy == STRICT_SPREAD and any(
                    offered[each][0] == node for each in chosen
                )
                if is_taken or not spare.fits(needed, free[index]):
                    break
                add_into(free[index], needed, -1)
                chosen.append(index)
        has_cpu = any(amounts.get(CPU, 0) >= STEP for amounts in free.values())
        if len(chosen) >= len(request.bundles) and (has_cpu or not leaves_cpu):
            return chosen
    return []
