"""The tick loop: apply the events that arrived, plan, commit, and only then send updates.

A tick runs without yielding, so whatever else reads the core sees committed state only.
"""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, TypeVar

from trialyard.manager import usage_meter, users
from trialyard.manager.dashboard.history import History
from trialyard.manager.dashboard.metrics import Metrics
from trialyard.manager.job_lookup import JobLookup
from trialyard.manager.peers import AgentPeer, JobPeer
from trialyard.manager.store import STOPPED, Store
from trialyard.manager.usage_table import Span, read_spans
from trialyard.model.errors import TrialyardError
from trialyard.model.queues import QueueConfig
from trialyard.model.slots import Ending
from trialyard.rpc.access import SupersededError
from trialyard.scheduler import events
from trialyard.scheduler.ledger import Decisions
from trialyard.scheduler.records import Row, restore, rows_for
from trialyard.scheduler.state import Job, Node, NodeState
from trialyard.text import printable

NODE_SILENCE_SECONDS = 10.0
"""A node whose agent has sent nothing for this long is dead."""
DRIVER_SILENCE_SECONDS = 6.0
"""A driver that promised heartbeats and has sent nothing for this long is suspended."""
EXEC_SILENCE_SECONDS = 30.0
"""A command of `trialyard exec` is ended once its client has sent nothing for this long."""
_AGENT_RECONNECT_SECONDS = 3.0
"""How long an agent whose stream closed has to open another."""
_SILENCE_CHECK_SECONDS = 0.5
_IDLE_TICK_SECONDS = 0.25
"""Without any event a tick still runs this often, for the scheduler's deadlines."""
_BATCH_GAP_SECONDS = 0.004
"""Events that are further apart than this are not worth waiting for in order to share a tick."""
_LONGEST_POLL_SECONDS = 0.1
_LONGEST_CLOCK_STEP_SECONDS = 1.0
"""The most that the manager's clock advances in one tick. While the manager is stalled it reads nobody's
messages, so that time must not count as their silence."""
_FORCED_ENDINGS = (
    Ending.KILLED,
    Ending.TIMED_OUT,
    Ending.NODE_LOST,
    Ending.JOB_ENDED,
    Ending.REBOOKED,
    Ending.UNATTENDED,
    Ending.OUT_OF_MEMORY,
    Ending.GPU_LOST,
    Ending.IDLE,
)
"""After these endings the driver may never remove the lease's placement group, so the head does."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StreamOpened:
    peer: AgentPeer | JobPeer


@dataclass(frozen=True)
class StreamClosed:
    peer: AgentPeer | JobPeer


Input = events.Event | StreamOpened | StreamClosed
Result = TypeVar("Result")


class _Posted(NamedTuple):
    event: Input
    done: asyncio.Future[None] | None
    rows: Sequence[Row]
    """Stored together with the event's effects, unless it is refused."""


class Manager:
    """Only a tick changes `agents` and `drivers`, in the same step in which it informs the core.

    So the two always agree on who is connected. If a stream's own task did it, the end of an old stream could
    reach the core just after the start of the new one, and a connected peer would be given up as absent.
    """

    def __init__(self, store: Store, queues: Mapping[str, QueueConfig], token: str) -> None:
        self.store, records = store, store.records()
        self.core, self.now = restore(queues, records)
        ledger = self.core.ledger
        ledger.unix_time = time.time()
        self.users = users.Users(
            store, ledger, token, (each for kind, each in records if kind == users.RECORD)
        )
        self.meter = usage_meter.UsageMeter(ledger, store.record(usage_meter.RECORD))
        self.jobs = JobLookup(self.core, store.past_jobs)
        self.drivers: dict[Job, JobPeer] = {}
        if (stop := store.record(STOPPED)) is not None:
            self.core.handle(events.ClusterStopped(stop.get("at", ledger.unix_time)), self.now)
            self._commit(self.core.tick(self.now), [(STOPPED, "", None)])
        self.agents: dict[str, AgentPeer] = {}
        """By `ray_id`."""
        self.enforces_memory = False
        self.ended_unstopped: dict[Job, frozenset[int]] = {}
        """For each job, the trials that a user wanted to stop, but which had ended already."""
        self.metrics = Metrics(self)
        self.history = History(self, self.metrics)
        self.dashboard_root = ""
        """Its address, once it listens."""
        self.after_commit: Callable[[Decisions], None] = lambda _: None
        """Starts and kills the drivers of submitted jobs."""
        self._first_version = time.time_ns()
        self._inbox: list[_Posted] = []
        self._arrived = asyncio.Event()
        self._next_silence_check = 0.0

    @property
    def version(self) -> int:
        """The snapshot's version. It starts from the wall clock, so none is used again after a restart."""
        return self._first_version + self.core.version

    @property
    def head_agent(self) -> AgentPeer | None:
        return self.agents.get(self.core.head.ray_id) if self.core.head else None

    def enforce_memory(self, enforces: bool) -> None:
        self.enforces_memory = enforces
        for agent in self.agents.values():
            agent.wake()

    async def unarchive(self, job: Job) -> Job:
        """The job as the core has it. Only there can it be resumed or deleted."""
        if job.number not in self.core.ledger.jobs:
            await self.apply(events.JobsUnarchived(self.store.past_jobs.together_with(job)))
        return self.core.existing_job(job.number)

    async def read_usage(
        self, summarize: Callable[[Iterable[Span]], Result], on_damage: Callable[[], None] = lambda: None
    ) -> Result:
        """`summarize` gets all usage up to this moment, on another thread."""
        latest = self.meter.spans_so_far()
        return await self.read_store(lambda db: summarize(chain(read_spans(db, on_damage), latest)))

    async def read_store(self, read: Callable[[sqlite3.Connection], Result]) -> Result:
        """`read` runs on another thread, so that ticks go on, and sees the store as it is at this call."""
        reader = self.store.reader()

        def read_and_close() -> Result:
            with closing(reader):
                return read(reader)

        return await asyncio.to_thread(read_and_close)

    def post(
        self, event: Input, done: asyncio.Future[None] | None = None, with_rows: Sequence[Row] = ()
    ) -> None:
        self._inbox.append(_Posted(event, done, with_rows))
        self._arrived.set()

    async def apply(self, event: Input, with_rows: Sequence[Row] = ()) -> None:
        """Returns once the event's effects are stored, or raises its refusal."""
        done = asyncio.get_running_loop().create_future()
        self.post(event, done, with_rows)
        await done

    async def until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Waits at most `seconds` for a condition on the committed state, and returns whether it holds."""
        deadline, pause = time.monotonic() + seconds, _BATCH_GAP_SECONDS
        while not condition() and time.monotonic() < deadline:
            await asyncio.sleep(pause := min(pause * 1.5, _LONGEST_POLL_SECONDS))
        return bool(condition())

    async def run(self) -> None:
        """Ends only by raising, when the store cannot be written; a restart then reads the last commit."""
        loop, last = asyncio.get_running_loop(), time.monotonic()
        while True:
            timer = loop.call_later(_IDLE_TICK_SECONDS, self._arrived.set)
            await self._arrived.wait()
            timer.cancel()
            self._arrived.clear()
            started = time.monotonic()
            self.now += min(started - last, _LONGEST_CLOCK_STEP_SECONDS)
            last = started
            decisions = self._tick()
            took = time.monotonic() - started
            self.history.note_tick(decisions, took)
            await self._gather(min(took, _IDLE_TICK_SECONDS))

    async def _gather(self, seconds: float) -> None:
        """Lets the streams be read while events keep coming, so that under load one tick handles many."""
        deadline, seen = time.monotonic() + seconds, -1
        await asyncio.sleep(0)
        while time.monotonic() + _BATCH_GAP_SECONDS < deadline and (len(self._inbox) > seen or not seen):
            seen = len(self._inbox)
            await asyncio.sleep(_BATCH_GAP_SECONDS)

    def _tick(self) -> Decisions:
        inbox, self._inbox = self._inbox, []
        self.core.ledger.unix_time = time.time()
        refusals = [self._handle(each.event) for each in inbox]
        # After the inbox, so that a peer which has just reconnected is judged by its new stream.
        self._check_silence()
        decisions = self.core.tick(self.now)
        accepted = (each for each, refusal in zip(inbox, refusals, strict=True) if not refusal)
        self._commit(decisions, [row for each in accepted for row in each.rows])
        if decisions:
            self._send_updates(decisions)
            self.after_commit(decisions)
        for (_, done, _), refusal in zip(inbox, refusals, strict=True):
            if done and not done.done():
                done.set_exception(refusal) if refusal else done.set_result(None)
        return decisions

    def _commit(self, decisions: Decisions, rows: list[Row]) -> None:
        self.meter.note_tick(decisions, self.drivers)
        if not (decisions or rows or self.meter.is_due):
            return
        # With no decisions this stores only the clocks, which usage and time limits go by after a restart.
        meter_row, spans = self.meter.unstored()
        all_rows = [*rows_for(self.core, decisions, self.now), *rows, meter_row]
        if decisions or rows:
            self.store.commit(all_rows, spans, decisions.archived, decisions.unarchived)
        elif not self.store.commit_if_possible(all_rows, spans):
            return
        self.meter.note_stored()

    def _handle(self, event: Input) -> TrialyardError | None:
        try:
            if isinstance(event, StreamOpened):
                self._open(event.peer)
            elif isinstance(event, StreamClosed):
                self._close(event.peer)
            else:
                self.core.handle(event, self.now)
        except TrialyardError as refusal:
            return refusal
        return None

    def _open(self, peer: AgentPeer | JobPeer) -> None:
        earlier: AgentPeer | JobPeer | None
        if isinstance(peer, AgentPeer):
            ray_id = peer.spec.ray_id
            self.core.handle(events.NodeJoined(peer.spec), self.now)
            # What an earlier stream has measured does not count, since this one tells only of changes.
            for event in (events.GpusQuiet(ray_id, ()), *peer.first_events):
                self.core.handle(event, self.now)
            peer.node = self.core.by_ray_id[ray_id]
            self.meter.note_present(ray_id)
            earlier, self.agents[ray_id] = self.agents.get(ray_id), peer
        else:
            self.core.handle(events.JobConnected(peer.spec, peer.owner), self.now)
            peer.job = self.core.by_key[peer.spec.key]
            self.meter.note_present(peer.job.id)
            earlier, self.drivers[peer.job] = self.drivers.get(peer.job), peer
        peer.accepted = True
        if earlier:
            earlier.close(SupersededError("A newer stream has taken this one's place."))

    def _close(self, peer: AgentPeer | JobPeer) -> None:
        """The end of a stream that was refused, or has been replaced, says nothing about its node or job."""
        if not peer.accepted:
            return
        if isinstance(peer, AgentPeer):
            if self.agents.get(peer.spec.ray_id) is peer:
                del self.agents[peer.spec.ray_id]
                self.meter.note_absent(peer.spec.ray_id)
                self.core.handle(events.NodeAbsent(peer.spec.ray_id, _AGENT_RECONNECT_SECONDS), self.now)
        elif self.drivers.get(peer.job) is peer:
            del self.drivers[peer.job]
            if not peer.job.outcome:
                self.meter.note_absent(peer.job.id)
            self.core.handle(events.JobAbsent(peer.job.number, peer.spec.driver), self.now)

    def _check_silence(self) -> None:
        if self.now < self._next_silence_check:
            return
        self._next_silence_check = self.now + _SILENCE_CHECK_SECONDS
        too_early = self.now - NODE_SILENCE_SECONDS
        for ray_id, agent in self.agents.items():
            if agent.silent_since < too_early:
                self.meter.note_absent(ray_id, self.now - agent.silent_since)
                self.core.handle(events.NodeAbsent(ray_id), self.now)
        too_early = self.now - DRIVER_SILENCE_SECONDS
        for job, driver in self.drivers.items():
            if driver.silent_since < too_early and driver.heartbeats and not driver.suspended:
                driver.suspended = True
                log.info("the driver of %s (%s) is suspended", job.id, job.spec.name)
                self.core.handle(events.JobSuspended(job.number), self.now)
            if driver.silent_since < self.now - EXEC_SILENCE_SECONDS and job.spec.is_exec and job.leases:
                reason = f"its client was silent for {EXEC_SILENCE_SECONDS:g} s"
                self.core.handle(events.JobEnded(job.number, "failed", reason), self.now)

    def _send_updates(self, decisions: Decisions) -> None:
        leases = decisions.leases | decisions.freed
        for lease in leases:
            if driver := self.drivers.get(lease.job):
                driver.changed(lease)
            for name in lease.uncleaned if lease.ending else lease.nodes:
                if agent := self.agents.get(self.core.ledger.nodes[name].spec.ray_id):
                    agent.wake()
        if head := self.head_agent:
            head.remove_groups([lease.id for lease in leases if lease.ending in _FORCED_ENDINGS])
        for job in decisions.jobs:
            if driver := self.drivers.get(job):
                driver.wake()
        for node in decisions.nodes:
            if node not in decisions.forgotten:
                _log_state(node)
        for each in [*decisions.nodes, *decisions.forgotten]:
            if isinstance(each, Job):
                self.ended_unstopped.pop(each, None)
            elif each.state == NodeState.DEAD and (agent := self.agents.pop(each.spec.ray_id, None)):
                agent.close(SupersededError(f"Node {each.spec.name} was declared dead."))


def _log_state(node: Node) -> None:
    name = node.spec.name
    if node.problem:
        log.warning("node %s is %s, but gets no work: %s", name, node.state, printable(node.problem))
    else:
        log.info("node %s is %s", name, node.state)
    for index, problem in node.gpu_problems.items():
        log.warning("GPU %s of node %s %s", node.spec.gpu_id(index), name, printable(problem))
