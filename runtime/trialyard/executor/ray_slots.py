"""The `Slots` of a real driver: each is a placement group with a worker actor for each rank."""

import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trialyard.engine import driver
from trialyard.engine.group import Group
from trialyard.engine.worker_group import Payload, Restore, UnreadableCheckpointError, WorkerGroup
from trialyard.executor import actions as act
from trialyard.executor import events
from trialyard.executor.code import Code
from trialyard.executor.events import Breakage
from trialyard.model.errors import TrialyardError
from trialyard.model.messages import Message, Ready, Rules, Setup
from trialyard.model.quantities import plain
from trialyard.storage.checkpoints import Receiver
from trialyard.trial.scratch import ScratchError

Post = Callable[[events.Event | BaseException, threading.Semaphore | None], None]
"""Hands the driver an event, or an error that ends it. The semaphore is released once it has been taken."""

_UNHANDLED_BATCHES = 2
"""For each slot. A driver that falls behind then slows its trials down, rather than filling its memory."""


class _NotPlacedError(Exception):
    pass


@dataclass
class _OpenSlot:
    group: Group
    workers: WorkerGroup
    listener: "_Listener"

    def dismiss(self) -> None:
        self.listener.is_dismissed = True
        self.workers.dismiss()


class RaySlots:
    def __init__(self, code: Code, rules: Rules, experiment: Path, post: Post) -> None:
        self._rules, self._cwd, self._experiment, self._post = rules, code.cwd, experiment, post
        package = driver.Package(code.modules)
        self._payload = Payload(package, driver.share(code.trainable), driver.share(code.space))
        self._open: dict[int, _OpenSlot] = {}
        self._removals: list[threading.Thread] = []
        self._last_created: threading.Event | None = None

    def open(self, action: act.OpenSlot) -> None:
        layout, lease = action.layout, action.slot
        bundles = [plain(bundle) for bundle in layout.request.bundles]
        prepare: Callable[[], None]
        if not (earlier := self._open.get(lease)):
            group, before, self._last_created = Group(lease, bundles), self._last_created, threading.Event()
            prepare = partial(_place, group, action, before, self._last_created)
        elif earlier.listener.generation < action.generation:
            earlier.dismiss()
            group, prepare = earlier.group, earlier.group.kill_actors
        else:
            return
        world_size, learners = (len(bundles), 0) if layout.replicated else (1, layout.request.gang)
        path = [os.path.abspath(each) for each in sys.path]
        shared = (
            bundles,
            layout.env_runners,
            learners,
            self._rules,
            self._payload.package.name,
            path,
            self._cwd,
        )
        setups = [Setup(lease, rank, world_size, *shared) for rank in range(world_size)]
        listener = _Listener(lease, action.generation, self._experiment, self._post)
        workers = WorkerGroup(group, prepare, setups, self._payload, action.forked, listener)
        self._open[lease] = _OpenSlot(group, workers, listener)

    def assign(self, action: act.Assign) -> None:
        if slot := self._open.get(action.slot):
            for task in action.tasks:
                if task.checkpoint:
                    slot.workers.send(Restore(task.trial, self._experiment / task.checkpoint))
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

        def remove() -> None:
            try:
                closed.group.remove()
            finally:
                self._post(events.SlotRemoved(slot), None)

        self._removals = [each for each in self._removals if each.is_alive()]
        self._removals.append(threading.Thread(target=remove, name="trialyard-slot", daemon=True))
        self._removals[-1].start()

    def close_all(self, seconds: float) -> None:
        """Waits up to this long for Ray. The manager removes whatever is left once the job has ended."""
        for slot in list(self._open):
            self.close(slot)
        deadline = time.monotonic() + seconds
        for removal in self._removals:
            removal.join(max(0, deadline - time.monotonic()))


def _place(
    group: Group, action: act.OpenSlot, before: threading.Event | None, created: threading.Event
) -> None:
    # Ray picks GPUs as groups arrive, so they are created in the order in which they were granted.
    try:
        if before:
            before.wait()
        group.create([place.ray_id for place in action.places])
    finally:
        created.set()
    if not group.is_honoured():
        raise _NotPlacedError


class _Listener:
    """Turns what one generation of a slot's workers says into events. It runs on their threads."""

    def __init__(self, slot: int, generation: int, experiment: Path, post: Post) -> None:
        self.generation, self.is_dismissed = generation, False
        self._slot, self._post = slot, post
        self._receivers: dict[int, Receiver] = defaultdict(lambda: Receiver(experiment))
        self._unhandled = threading.Semaphore(_UNHANDLED_BATCHES)

    def ready(self, ranks: list[Ready] | None) -> None:
        self._post(events.SlotReady(self._slot, self.generation, ranks), None)

    def received(self, rank: int, messages: list[Message]) -> None:
        if self.is_dismissed or not (rest := self._receivers[rank].receive(messages)):
            return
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
        elif isinstance(error, TrialyardError):
            event = error  # The experiment's own disk is full, which no other slot would change.
        elif isinstance(error, driver.OutOfMemoryError):
            event = broke(Breakage.OUT_OF_MEMORY, str(error))
        elif isinstance(error, driver.RuntimeEnvError):
            event = broke(Breakage.ENVIRONMENT, str(error))
        else:
            import click  # Only to remove Ray's colours, so a sweep that has no crash need not load it.

            event = broke(Breakage.DIED, click.unstyle(str(error)))
        self._post(event, None)
