"""The `Slots` of a real driver: each is a placement group with a worker actor for each rank."""

import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from trialyard.client import connection
from trialyard.client.variables import drivers_variables
from trialyard.engine import driver
from trialyard.engine.group import Group
from trialyard.engine.variables import SharedVariables
from trialyard.engine.worker_group import Payload, Restore, UnreadableCheckpointError, WorkerGroup
from trialyard.executor import actions as act
from trialyard.executor import events
from trialyard.executor.code import Code
from trialyard.executor.events import Breakage
from trialyard.executor.leftovers import Leftovers
from trialyard.executor.replicas import place_variables, visible_gpus
from trialyard.model.errors import TrialyardError
from trialyard.model.job_updates import Place
from trialyard.model.messages import Ended, Kept, Message, Output, Ready, Rules, Setup, Started, Variables
from trialyard.model.quantities import plain
from trialyard.rpc.tokens import parse_token
from trialyard.storage.receiver import Receiver
from trialyard.storage.records import AttemptRow
from trialyard.storage.trial_files import TrialFiles
from trialyard.trial.scratch import ScratchError
from trialyard.worker.overlay import InstallError
from trialyard.worker.pieces import NO_TRIAL

Post = Callable[[events.Event | BaseException, threading.Semaphore | None], None]
"""Hands the driver an event, or an error that ends it. The semaphore is released once it has been taken."""

_REMOVE_SECONDS, _LOOK_SECONDS = 5, 0.005
_NO_SLOT = -1
_UNHANDLED_BATCHES = 2
"""For each slot. A driver that falls behind then slows its trials down, rather than filling its memory."""


class _NotPlacedError(Exception):
    pass


@dataclass
class _OpenSlot:
    group: Group
    workers: WorkerGroup
    listener: "_Listener"
    places: Sequence[Place]

    def dismiss(self) -> None:
        self.listener.is_dismissed = True
        self.workers.dismiss()


class RaySlots:
    def __init__(
        self, code: Code, rules: Rules, experiment: Path, post: Post, living: Callable[[], Mapping[str, str]]
    ) -> None:
        self._code, self._rules, self._files, self._post = code, rules, TrialFiles(experiment), post
        client = connection.current().client
        variables = (
            drivers_variables(code.env.env_vars)
            if code.passes_variables
            else Variables({}, {}, code.env.env_vars)
        )
        if client.is_of_a_job:
            # So that what a trial does with the `trialyard` command is done as its job's owner.
            variables.inherited.update(TRIALYARD_ADDRESS=client.address, TRIALYARD_TOKEN=client.token)
        self._payload = Payload(
            driver.Package(code.modules),
            driver.share(code.trainable),
            driver.share(code.space),
            SharedVariables(variables),
            has_packages=bool(code.env.pip),
        )
        self._manager_port = int(client.address.rpartition(":")[2])
        self._token_prefix = parse_token(client.token).prefix
        self._driver_node = driver.own_node()
        self._leftovers = Leftovers(code, self._files, living, self._post_without_slot)
        self._exiting: set[int] = set()
        """The slots whose reused processes are running their exit handlers."""
        self._installing: dict[str, object] = {}
        """The nodes of whose slow installs the user has been told."""
        self._open: dict[int, _OpenSlot] = {}
        self._removals: list[threading.Thread] = []

    def open(self, action: act.OpenSlot) -> None:
        layout, lease = action.layout, action.slot
        bundles = [plain(bundle) for bundle in layout.request.bundles]
        prepare: Callable[[], None]
        if not (earlier := self._open.get(lease)):
            group = Group(lease, bundles)
            prepare = partial(_place, group, action)
        elif earlier.listener.generation < action.generation:
            earlier.dismiss()
            group, prepare = earlier.group, earlier.group.kill_actors
        else:
            return
        world_size, learners = (len(bundles), 0) if layout.replicated else (1, layout.request.gang)
        code, package = self._code, self._payload.package.name
        shared = Setup(
            lease=lease,
            rank=0,
            world_size=world_size,
            bundles=bundles,
            env_runners=layout.env_runners,
            learners=learners,
            rules=self._rules,
            package=package,
            sys_path=[os.path.abspath(each) for each in sys.path],
            cwd=code.cwd,
            sweep=code.sweep,
            script=code.script,
            folders=code.folders,
            manager_port=self._manager_port,
            token_prefix=self._token_prefix,
            experiment_path=str(self._files.experiment),
            driver_node=self._driver_node,
        )
        setups = [
            replace(
                shared,
                rank=rank,
                env=place_variables(action.places, rank),
                gpus=visible_gpus(action.places, rank),
            )
            if layout.replicated
            else shared
            for rank in range(world_size)
        ]
        receivers = [Receiver(self._files, has_peers=world_size > 1) for _ in setups]
        nodes = [place.node for place in action.places]
        installing = partial(self._tell_of_install, nodes)
        listener = _Listener(lease, action.generation, receivers, self._leftovers, self._post, installing)
        workers = WorkerGroup(group, prepare, setups, nodes, self._payload, action.forked, listener)
        self._open[lease] = _OpenSlot(group, workers, listener, action.places)

    def assign(self, action: act.Assign) -> None:
        if slot := self._open.get(action.slot):
            for task in action.tasks:
                if task.checkpoint:
                    slot.workers.send(Restore(task.trial, self._files.experiment / task.checkpoint))
            slot.workers.send(
                lambda rank: (
                    [task._replace(env=env) for task in action.tasks]
                    if (env := action.variables[rank])
                    else list(action.tasks)
                )
            )

    def send(self, action: act.Send) -> None:
        if slot := self._open.get(action.slot):
            slot.workers.send(lambda _: list(action.commands))

    def close(self, slot: int) -> None:
        if not (closed := self._open.pop(slot, None)):
            return
        closed.dismiss()

        removed, running = threading.Event(), closed.listener.running.copy()
        if self._rules.reuse and closed.listener.has_run and not running:
            self._exiting.add(slot)

        def remove() -> None:
            try:
                if slot in self._exiting:
                    said = closed.workers.close_runners(self._rules.cleanup_seconds + _REMOVE_SECONDS)
                    self._post_without_slot(Receiver(self._files).receive(said))
            finally:
                try:
                    self._exiting.discard(slot)
                    closed.group.remove()
                finally:
                    removed.set()
                    self._post(events.SlotRemoved(slot), None)

        def await_removal() -> None:
            if not removed.wait(_REMOVE_SECONDS):
                raise TimeoutError("Ray's head does not answer")

        self._in_background(remove)
        for node in {closed.places[rank].node for rank in running}:
            attempts = {each for rank, each in running.items() if closed.places[rank].node == node}
            self._leftovers.fetch(node, sorted(attempts), await_removal)

    def fetch_leftovers(self, attempts: Iterable[AttemptRow]) -> None:
        """Those of an earlier driver, which was killed."""
        by_node = defaultdict(list)
        for attempt in attempts:
            by_node[attempt.node_name].append((attempt.trial, attempt.number))
        for node, its in by_node.items():
            self._leftovers.fetch(node, its)

    def close_all(self, is_impatient: Callable[[], bool]) -> None:
        """Waits for the last of the trials' files, and then a while for Ray. The manager removes whatever is
        left once the job has ended.
        """
        for slot in list(self._open):
            self.close(slot)
        self._in_background(self._payload.variables.withdraw)
        deadline = time.monotonic() + _REMOVE_SECONDS
        while (self._exiting or self._leftovers.is_busy) and not is_impatient():
            if self._exiting:  # The removal of such a slot has yet to begin.
                deadline = time.monotonic() + _REMOVE_SECONDS
            time.sleep(_LOOK_SECONDS)
        self._leftovers.stop()
        for removal in self._removals:
            removal.join(max(0, deadline - time.monotonic()))

    def _in_background(self, work: Callable[[], None]) -> None:
        self._removals = [each for each in self._removals if each.is_alive()]
        self._removals.append(threading.Thread(target=work, name="trialyard-slot", daemon=True))
        self._removals[-1].start()

    def _tell_of_install(self, nodes: list[str], bundle: int) -> None:
        line = Output(
            NO_TRIAL, f"Installing the job's packages on {nodes[bundle]}. Its trials wait for that."
        )
        # In one step, since the threads of several slots may come here together.
        if self._installing.setdefault(nodes[bundle], line) is line:
            self._post_without_slot([line])

    def _post_without_slot(self, messages: list[Message]) -> None:
        """Output and warnings, which count even once their slot has closed."""
        if messages:
            self._post(events.SlotMessages(_NO_SLOT, 0, 0, messages), None)


def _place(group: Group, action: act.OpenSlot) -> None:
    group.create([place.ray_id for place in action.places])
    if not group.is_honoured():
        raise _NotPlacedError


class _Listener:
    """Turns what one generation of a slot's workers says into events. It runs on their threads."""

    def __init__(
        self,
        slot: int,
        generation: int,
        receivers: list[Receiver],
        leftovers: Leftovers,
        post: Post,
        installing: Callable[[int], None],
    ) -> None:
        self._installing = installing
        self.generation, self.is_dismissed, self.has_run = generation, False, False
        self.running: dict[int, tuple[int, int]] = {}
        """By rank, the trial and the attempt whose end, and so whose files, have yet to come."""
        self._slot, self._receivers, self._leftovers, self._post = slot, receivers, leftovers, post
        self._unhandled = threading.Semaphore(_UNHANDLED_BATCHES)

    def installing(self, bundle: int) -> None:
        self._installing(bundle)

    def ready(self, ranks: list[Ready] | None) -> None:
        self._post(events.SlotReady(self._slot, self.generation, ranks), None)

    def received(self, rank: int, messages: list[Message]) -> None:
        for kept in (each for each in messages if self._leftovers.is_busy and isinstance(each, Kept)):
            self._leftovers.await_trial(kept.trial)
        if self.is_dismissed or not (rest := self._receivers[rank].receive(messages)):
            return
        for message in rest:
            if isinstance(message, Started):
                self.running[rank], self.has_run = message[:2], True
            elif isinstance(message, Ended) and self.running.get(rank) == message[:2]:
                del self.running[rank]
        while not self._unhandled.acquire(timeout=1):
            if self.is_dismissed:
                break
        self._post(events.SlotMessages(self._slot, self.generation, rank, rest), self._unhandled)

    def done(self, rank: int) -> None:
        self._receivers[rank].discard_partial()

    def broke(self, rank: int, error: Exception) -> None:
        broke = partial(events.SlotBroke, self._slot, self.generation, rank)
        cause = driver.cause_of(error)
        event: events.Event | BaseException
        if isinstance(error, _NotPlacedError):
            event = broke(Breakage.NOT_PLACED)
        elif isinstance(error, UnreadableCheckpointError):
            event = broke(Breakage.UNREADABLE_CHECKPOINT, error.reason, error.trial)
        elif isinstance(cause, ScratchError):
            event = broke(Breakage.SCRATCH, str(cause))
        elif isinstance(cause, InstallError):
            # It ends the job at once, with no other slot tried and no node blamed.
            event = TrialyardError(
                f"{cause}\nA resume tries the same requirements. To change them, start anew, or resume with "
                "--code and a job file."
            )
        elif isinstance(error, TrialyardError):
            event = error  # The experiment's own disk is full, which no other slot would change.
        elif isinstance(error, driver.RuntimeEnvError):
            event = broke(Breakage.ENVIRONMENT, str(error))
        else:
            import click  # Only to remove Ray's colours, so a sweep that has no crash need not load it.

            event = broke(Breakage.DIED, click.unstyle(str(error)))
        self._post(event, None)
