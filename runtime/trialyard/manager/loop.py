"""The tick loop: apply the events that arrived, plan, commit, and only then tell anyone.

A tick runs without yielding, so whatever else reads the core sees committed state only.
"""

import asyncio
import logging
import time
from collections.abc import Mapping

from trialyard.dashboard.app import Dashboard
from trialyard.manager.peers import AgentPeer, JobPeer
from trialyard.manager.store import Store
from trialyard.model.errors import TrialyardError
from trialyard.model.queues import QueueConfig
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import SupersededError
from trialyard.scheduler import events
from trialyard.scheduler.ledger import Decisions
from trialyard.scheduler.records import restore, rows_for
from trialyard.scheduler.state import Ending, Job, NodeState

SILENCE = 10.0
"""Seconds without a report after which a node is dead."""
_IDLE_TICK = 0.25
_LULL = 0.004
_LONGEST_STEP = 1.0
"""The clock skips what a tick is late by beyond this, so that nobody is blamed for our own absence."""
_FORCED = (Ending.KILLED, Ending.NODE_LOST, Ending.JOB_ENDED, Ending.REBOOKED)

log = logging.getLogger(__name__)


class Manager:
    def __init__(self, store: Store, queues: Mapping[str, QueueConfig]) -> None:
        self._store = store
        self.core, self.now = restore(queues, store.records())
        self.agents: dict[str, AgentPeer] = {}
        """By `ray_id`."""
        self.drivers: dict[Job, JobPeer] = {}
        self.progress: dict[Job, pb.Progress] = {}
        self.dashboard = Dashboard(self)
        self._first_version = time.time_ns()
        self._inbox: list[tuple[events.Event, asyncio.Future[None] | None]] = []
        self._arrived = asyncio.Event()
        self._next_roll_call = 0.0

    @property
    def version(self) -> int:
        """Of the snapshot. One from before a restart never comes up again."""
        return self._first_version + self.core.version

    @property
    def head_agent(self) -> AgentPeer | None:
        return self.agents.get(self.core.head.ray_id) if self.core.head else None

    def post(self, event: events.Event, done: asyncio.Future[None] | None = None) -> None:
        self._inbox.append((event, done))
        self._arrived.set()

    async def apply(self, event: events.Event) -> None:
        """Returns once the event's effects are stored, or raises its refusal."""
        done = asyncio.get_running_loop().create_future()
        self.post(event, done)
        await done

    async def run(self) -> None:
        """Ends only by raising, when the store cannot be written; a restart then reads the last commit."""
        loop, last = asyncio.get_running_loop(), time.monotonic()
        while True:
            timer = loop.call_later(_IDLE_TICK, self._arrived.set)
            await self._arrived.wait()
            timer.cancel()
            self._arrived.clear()
            started = time.monotonic()
            self.now += min(started - last, _LONGEST_STEP)
            last = started
            decisions = self._tick()
            took = time.monotonic() - started
            self.dashboard.history.note_tick(decisions, took)
            await self._gather(min(took, _IDLE_TICK))

    async def _gather(self, seconds: float) -> None:
        """Leaves the time to the streams while events keep coming, so that under load a tick has many."""
        deadline, seen = time.monotonic() + seconds, -1
        await asyncio.sleep(0)
        while time.monotonic() + _LULL < deadline and (len(self._inbox) > seen or not seen):
            seen = len(self._inbox)
            await asyncio.sleep(_LULL)

    def _tick(self) -> Decisions:
        inbox, self._inbox = self._inbox, []
        self._call_roll()
        refusals = [self._handle(event) for event, _ in inbox]
        decisions = self.core.tick(self.now)
        if decisions:
            self._store.commit(rows_for(self.core, decisions, self.now))
            self._tell(decisions)
        for (_, done), refusal in zip(inbox, refusals, strict=True):
            if done and not done.done():
                done.set_exception(refusal) if refusal else done.set_result(None)
        return decisions

    def _handle(self, event: events.Event) -> TrialyardError | None:
        try:
            self.core.handle(event, self.now)
        except TrialyardError as refusal:
            return refusal
        return None

    def _call_roll(self) -> None:
        if self.now >= self._next_roll_call:
            self._next_roll_call = self.now + 0.5
            for ray_id, agent in self.agents.items():
                if self.now - agent.heard_at > SILENCE:
                    self.core.handle(events.NodeAbsent(ray_id), self.now)

    def _tell(self, decisions: Decisions) -> None:
        leases = decisions.leases | decisions.freed
        for lease in leases:
            if driver := self.drivers.get(lease.job):
                driver.changed(lease)
            for name in lease.uncleaned:
                if agent := self.agents.get(self.core.ledger.nodes[name].spec.ray_id):
                    agent.wake()
        if head := self.head_agent:
            head.remove_groups([lease.id for lease in leases if lease.ending in _FORCED])
        for job in decisions.jobs:
            if driver := self.drivers.get(job):
                driver.wake()
        for known in (each for each in decisions.nodes if each not in decisions.forgotten):
            log.info("node %s is %s", known.spec.name, known.state)
        for node in [*decisions.nodes, *decisions.forgotten]:
            if isinstance(node, Job):
                self.progress.pop(node, None)
            elif node.state == NodeState.DEAD and (agent := self.agents.pop(node.spec.ray_id, None)):
                agent.close(SupersededError(f"Node {node.spec.name} was declared dead."))
