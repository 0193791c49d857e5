"""One lease of a sweep: its actors, the trials that were sent to it, and how their attempts end."""

import os
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from trialyard.engine import driver
from trialyard.engine.crew import Cargo, Crew, Restore
from trialyard.engine.group import Group
from trialyard.engine.host import Ready
from trialyard.executor.checkpoints import Receiver
from trialyard.executor.configs import picks_from
from trialyard.executor.link import SlotView
from trialyard.executor.replicas import joint_end, rank_variables
from trialyard.executor.sweep import Live, Shape, Sweep
from trialyard.model.errors import TrialyardError
from trialyard.model.quantities import format_bytes, plain
from trialyard.model.slots import Order, SlotState
from trialyard.rpc import manager_pb2 as pb
from trialyard.trial import messages as m
from trialyard.trial.launching import Exit, describe_death
from trialyard.trial.messages import Outcome

_WORD_SECONDS = 4
"""How long after a crash the manager may still say that the cause was a lost node."""
_PROGRESS_SECONDS = 60


@dataclass
class Yard:
    """What the slots of one job share."""

    sweep: Sweep
    cargo: Cargo
    rules: m.Rules
    post: Callable[[Callable[[], None]], None]
    """Runs a function in the next tick."""
    show: Callable[[int, str], None]
    forked: bool
    cwd: str
    interrupted: bool = False
    failed_starts: int = 0
    last_created: threading.Event | None = None


class NotHonouredError(TrialyardError):
    pass


class Slot:
    """Used from the executor's thread alone. Its crew's threads reach it through `Yard.post`."""

    def __init__(self, lease: pb.Lease, shape: Shape, yard: Yard) -> None:
        self.id, self.shape, self.order = lease.id, shape, Order.KEEP
        self.request = shape.layout.request.sized(len(lease.places))
        self.trials: deque[int] = deque()
        """Those that were sent, and have not ended."""
        self.started_at: float | None = None
        """When the first of them started."""
        self.ranks: list[Ready] = []
        self.closed = self.withdrawn = False
        self._yard, self._sweep, self._places = yard, yard.sweep, list(lease.places)
        self._bundles = [plain(bundle) for bundle in self.request.bundles]
        self._world = len(self._bundles) if shape.layout.replicated else 1
        self._group = Group(lease.id, self._bundles)
        self._ends: dict[int, m.Ended] = {}
        self._runs = self._peak = 0
        self._checkpointed = False
        self._doubt: tuple[float, Callable[[], None]] | None = None
        # Ray picks GPUs as groups arrive, so they are created in the order in which they were granted.
        earlier, yard.last_created = yard.last_created, threading.Event()
        self._start_crew(partial(self._create_group, earlier, yard.last_created))

    @property
    def is_usable(self) -> bool:
        return bool(self.ranks) and self.order == Order.KEEP and not self._doubt and not self.is_outdated

    @property
    def is_outdated(self) -> bool:
        return self._forked and not self._yard.forked

    @property
    def is_gang(self) -> bool:
        return self._world > 1

    def view(self) -> SlotView:
        state = SlotState.RUNNING if self.trials else SlotState.IDLE if self.ranks else SlotState.STARTING
        return SlotView(
            state, self._runs, {i: rank.devices for i, rank in enumerate(self.ranks) if rank.devices}
        )

    def send(self, trials: list[Live]) -> None:
        self.withdrawn = False
        variables = rank_variables(self.ranks, self._places) if self.shape.layout.replicated else [{}]
        tasks: list[m.Task] = []
        for row in (trial.row for trial in trials):
            if row.checkpoint:
                self._crew.send(Restore(row.number, self._sweep.store.path / row.checkpoint))
            tasks.append(
                m.Task(row.number, pickle.dumps(picks_from(row.picks)), row.covered, bool(row.checkpoint), {})
            )
            self.trials.append(row.number)
        self._crew.send(lambda rank: [task._replace(env=variables[rank]) for task in tasks])

    def withdraw(self) -> None:
        """Takes back the trials that have not started. A gang is only ever sent one, and all ranks
        start it.
        """
        if self.trials and not self.withdrawn and not self.is_gang:
            self.withdrawn = True
            self._tell(m.Withdraw())

    def follow(self, order: Order) -> None:
        if order > Order.KEEP:
            self.withdraw()
        if order == Order.EVICT != self.order:
            self._tell(*map(m.GiveWay, self.trials))
        self.order = order

    def settle(self) -> None:
        """Acts on a crash once the manager has had its time to explain it."""
        if self._doubt and time.monotonic() > self._doubt[0]:
            act, self._doubt = self._doubt[1], None
            act()

    def restart(self) -> None:
        """Replaces its hosts, to go over from forked processes to actors."""
        self._crew.dismiss()
        self._requeue()
        self._start_crew(self._group.kill_actors)

    def lose(self, ending: str) -> None:
        """The manager has ended the lease."""
        if self.trials and ending == "node lost":
            self._blame_node(f"The last time, it ran on {', '.join(sorted({p.node for p in self._places}))}.")
        elif self.started_at is not None:
            self._end_first(
                Outcome.ABORTED, preempted=ending in ("killed", "preempted", "resized", "recalled")
            )
        self.close()

    def close(self) -> None:
        self.closed, self._doubt = True, None
        self._crew.dismiss()
        self._requeue()

    def remove(self) -> None:
        """Blocks until Ray has been told to end its actors."""
        self._group.remove()

    def _start_crew(self, prepare: Callable[[], None]) -> None:
        layout, yard = self.shape.layout, self._yard
        self.ranks = []
        self._forked = yard.forked and len(self._bundles) == self._world
        learners = 0 if layout.replicated else self.request.gang
        shared = (self._bundles, layout.env_runners, learners, yard.rules, yard.cargo.package.name)
        path = [os.path.abspath(each) for each in sys.path]
        setups = [m.Setup(self.id, rank, self._world, *shared, path, yard.cwd) for rank in range(self._world)]
        self._ears = _Ears(self, yard)
        self._crew = Crew(self._group, prepare, setups, yard.cargo, self._forked, self._ears)

    def _create_group(self, earlier: threading.Event | None, created: threading.Event) -> None:
        try:
            if earlier:
                earlier.wait()
            self._group.create([place.ray_id for place in self._places])
        finally:
            created.set()
        if not self._group.is_honoured():
            raise NotHonouredError

    def _tell(self, *commands: m.Command) -> None:
        self._crew.send(lambda _: list(commands))

    def _on_ready(self, ranks: list[Ready] | None) -> None:
        self._yard.failed_starts = 0
        if ranks:
            self.ranks = ranks
        else:
            self._yard.forked = False
            self.restart()

    def _on_events(self, rank: int, events: list[m.Event]) -> None:
        crew = self._crew
        for event in events:
            if isinstance(event, m.Reported):
                stop = self._sweep.report(event)
                self._checkpointed |= bool(event.checkpoint)
                if event.verdict:
                    self._answer(m.Verdict(event.trial, stop))
            elif isinstance(event, m.Started) and not rank:
                self.started_at, self._peak, self._checkpointed = time.monotonic(), 0, False
                self._runs += 1
                self._sweep.start(event.trial)
            elif isinstance(event, m.Ended):
                self._on_end(rank, event)
                if self._crew is not crew:
                    return
            elif isinstance(event, m.Output):
                self._yard.show(event.trial, event.text)
            elif isinstance(event, m.Peak):
                self._peak = max(self._peak, event.bytes)

    def _answer(self, verdict: m.Verdict) -> None:
        self._crew.send(lambda rank: [] if rank else [verdict])

    def _on_end(self, rank: int, ended: m.Ended) -> None:
        if self.is_gang:
            if ended.outcome != Outcome.COMPLETED and all(
                e.outcome == Outcome.COMPLETED for e in self._ends.values()
            ):
                self._tell(m.Abort(ended.trial))
            self._ends[rank] = ended
            if len(self._ends) < self._world:
                return
            ended, self._ends = joint_end(self._ends), {}
        if ended.outcome == Outcome.NEEDS_ACTOR:
            self._yard.forked = False
            self.restart()
        elif ended.outcome == Outcome.WITHDRAWN:
            self.trials.remove(ended.trial)
            self._sweep.end(ended.trial, ended.outcome)
        elif ended.outcome == Outcome.FAILED and len({place.node for place in self._places}) > 1:
            self._wait_for_word(partial(self._end_first, ended.outcome, ended.error))
        else:
            self._sweep.time(self.shape, ended.seconds)
            gave_way = ended.outcome == Outcome.PAUSED and not self._yard.interrupted
            self._end_first(ended.outcome, ended.error, gave_way)

    def _on_break(self, error: Exception) -> None:
        if isinstance(error, NotHonouredError):
            # Something outside took the room, or the node died. The manager will know by the next grant.
            self.close()
        elif isinstance(error, TrialyardError):
            raise error
        elif isinstance(error, driver.OutOfMemoryError) and self.trials:
            self._fail(describe_death(Exit(None, self._peak, out_of_memory=True), self._bundles[0]))
        elif isinstance(error, OSError) and not isinstance(error, driver.RayError):
            self._fail(f"The trial's checkpoint cannot be read: {error}.")
        else:
            self._wait_for_word(partial(self._give_up, error))

    def _wait_for_word(self, act: Callable[[], None]) -> None:
        self._doubt = (self._doubt[0] if self._doubt else time.monotonic() + _WORD_SECONDS, act)

    def _give_up(self, error: Exception) -> None:
        if self.trials:
            self._blame_node(
                f"The last time, its peak memory was {format_bytes(self._peak)}, and Ray said: {error}"
            )
        elif not self.ranks:
            self._yard.failed_starts += 1
            if self._yard.failed_starts >= 3:
                raise TrialyardError(f"Trials cannot be started on {self._places[0].node}: {error}")
        self.close()

    def _blame_node(self, cause: str) -> None:
        long = self.started_at is not None and time.monotonic() - self.started_at > _PROGRESS_SECONDS
        self._sweep.lose(self.trials.popleft(), cause, long and self._checkpointed)

    def _fail(self, error: str) -> None:
        if self.trials:
            self._end_first(Outcome.FAILED, error)
        self.close()

    def _end_first(self, outcome: Outcome, error: str = "", preempted: bool = False) -> None:
        self.started_at = None
        self._sweep.end(self.trials.popleft(), outcome, error, preempted)

    def _requeue(self) -> None:
        self._ends = {}
        while self.trials:
            self._end_first(Outcome.ABORTED)


class _Ears:
    """Brings what one crew says to the executor's thread, unless the slot has since closed or replaced it."""

    def __init__(self, slot: Slot, yard: Yard) -> None:
        self._slot, self._post = slot, yard.post
        self._receiver = Receiver(yard.sweep.store.path)
        self._room = threading.Semaphore(2)

    def ready(self, ranks: list[Ready] | None) -> None:
        self._pass(self._slot._on_ready, ranks)

    def heard(self, rank: int, events: list[m.Event]) -> None:
        if rest := self._receiver.sift(events):
            self._pass(self._slot._on_events, rank, rest)

    def broke(self, error: Exception) -> None:
        self._pass(self._slot._on_break, error)

    def _pass(self, handle: Callable[..., None], *arguments: object) -> None:
        def act() -> None:
            self._room.release()
            if self._slot._ears is self and not self._slot.closed:
                handle(*arguments)

        # A driver that falls behind slows its trials down, rather than filling its memory.
        while not self._slot.closed:
            if self._room.acquire(timeout=1):
                return self._post(act)
