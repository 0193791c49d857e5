"""The manager of the fault simulation: the production core and records, with a dict as the store."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from simulation.invariants import Auditor, check_ledger, require
from simulation.network import End, World
from trialyard.manager.loop import DRIVER_SILENCE_SECONDS
from trialyard.manager.peers import JobPeer
from trialyard.manager.service import _end_from, _update_from
from trialyard.model.errors import TrialyardError
from trialyard.model.queues import QueueConfig
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler import events
from trialyard.scheduler.core import Core
from trialyard.scheduler.ledger import Decisions
from trialyard.scheduler.records import restore, rows_for
from trialyard.scheduler.state import Job, Node, NodeState

_TICK = 0.25
_CLOSED_STREAM_PATIENCE = 3.0


class Manager:
    def __init__(self, world: World, queues: Mapping[str, QueueConfig]) -> None:
        self._world, self._queues = world, queues
        self.core = Core(queues)
        if world.random.random() < 0.25:
            self.core.sampling_threshold = 0
        self.up = True
        self.seen: Counter[str] = Counter()
        """How leases ended, how often it restarted, and which states trials and slots entered."""
        self._store: dict[tuple[str, str], str] = {}
        self._auditor = Auditor()
        self._stored_state = _durable(self.core)
        self._clock_lag = 0.0
        self._tick_due = False
        self._peers: dict[End, Job | Node | None] = {}
        self._streams: dict[Job | Node, End] = {}
        self._newcomers: dict[Job | Node, None] = {}
        self._job_peers: dict[End, JobPeer] = {}
        self.after_commit: list[Callable[[], None]] = []
        """Also called after a restart."""
        self.core.ledger.max_drivers = world.random.choice([1, 2, 8])
        world.at(_TICK, self._beat)

    def dial(self, on_message: Callable[[End, Any], None], on_close: Callable[[End], None]) -> End:
        near, far = End(self._world, on_message, on_close), End(self._world, self._receive, self._closed)
        near.peer, far.peer = far, near
        if self.up:
            self._peers[far] = None
        else:
            far.close()
        return near

    def apply(self, event: events.Event) -> None:
        self._world.note(event)
        self.core.handle(event, self._world.now - self._clock_lag)
        check_ledger(self.core)
        if not self._tick_due:
            self._tick_due = True
            self._world.within(0.001, 0.03, self._tick)

    def crash(self) -> None:
        if self.up:
            self._world.note("the manager crashes")
            self.up = False
            for end in self._peers:
                end.close()
            self._peers, self._streams, self._newcomers = {}, {}, {}
            self._world.within(0.2, 12 if self._world.mishap(0.2) else 2, self._restart)

    def _restart(self) -> None:
        stored = [(kind, json.loads(text)) for (kind, _), text in self._store.items()]
        self._world.random.shuffle(stored)
        core, now = restore(self._queues, stored)
        core.sampling_threshold, core.ledger.max_drivers = (
            self.core.sampling_threshold,
            self.core.ledger.max_drivers,
        )
        self.core = core
        self._clock_lag, self.up, self._tick_due = self._world.now - now, True, False
        self.seen["manager restarts"] += 1
        check_ledger(self.core)
        require(_durable(self.core) == self._stored_state, "a restart changed what was stored")
        for each in self.after_commit:
            each()

    def stored(self, key: str) -> Job | None:
        """The job, if the manager is up and has stored all that it knows."""
        return self.core.by_key.get(key) if self.up and not self._tick_due else None

    def silence(self, key: str, seconds: float) -> None:
        """A driver sends no heartbeat for this long."""
        if seconds > DRIVER_SILENCE_SECONDS:
            self._world.at(self._world.now + DRIVER_SILENCE_SECONDS, self._suspend, key)

    def _suspend(self, key: str) -> None:
        if self.up and (job := self.core.by_key.get(key)) in self._streams:
            self._job_peers[self._streams[job]].suspended = True
            self.apply(events.JobSuspended(job.number))

    def _receive(self, end: End, message: events.Event | pb.JobReport) -> None:
        if not isinstance(message, pb.JobReport):
            return self._receive_event(end, message)
        if message.HasField("spec"):
            self._receive_event(end, events.JobConnected(convert.job_spec_from(message.spec)))
        if not end.open:
            return None
        job, peer = self._peers[end], self._job_peers[end]
        for fault in message.faults:
            self.apply(events.NodeFault(fault.ray_id, fault.problem))
        if peer.suspended:
            peer.suspended = False
            self.apply(events.JobResumed(job.number))
        if message.outcome:
            self._receive_event(end, _end_from(peer, message))
        elif message.revision:
            self._receive_event(end, _update_from(peer, message))

    def _receive_event(self, end: End, event: events.Event) -> None:
        try:
            self.apply(event)
        except TrialyardError as error:
            self._world.note("refused:", error)
            end.send(error)
            self._hang_up(end)
            return
        if isinstance(event, events.NodeJoined):
            self._welcome(end, self.core.by_ray_id[event.spec.ray_id])
        elif isinstance(event, events.JobConnected):
            self._job_peers[end] = JobPeer(event.spec)
            self._job_peers[end].job = self.core.by_key[event.spec.key]
            self._welcome(end, self._job_peers[end].job)
        elif not isinstance(event, events.NodeProblem) and self._world.mishap(0.05):
            self._world.within(0, 5, self._repeat, self.core, event)

    def _repeat(self, core: Core, event: events.Event) -> None:
        if self.up and core is self.core:
            self.apply(event)

    def _welcome(self, end: End, peer: Job | Node) -> None:
        if (earlier := self._streams.get(peer, end)) is not end:
            self._hang_up(earlier)
        self._peers[end], self._streams[peer], self._newcomers[peer] = peer, end, None

    def _hang_up(self, end: End) -> Job | Node | None:
        end.close()
        if peer := self._peers.pop(end):
            del self._streams[peer]
        return peer

    def _closed(self, end: End) -> None:
        peer = self._hang_up(end)
        if isinstance(peer, Job):
            self.apply(events.JobAbsent(peer.number, self._job_peers.pop(end).spec.driver))
        elif peer:
            patience = 0 if self._world.mishap(0.15) else _CLOSED_STREAM_PATIENCE
            self.apply(events.NodeAbsent(peer.spec.ray_id, patience))

    def _beat(self) -> None:
        self._tick()
        self._world.at(self._world.now + _TICK, self._beat)

    def _tick(self) -> None:
        self._tick_due = False
        if not self.up:
            return
        now = self._world.now - self._clock_lag
        decisions = self.core.tick(now)
        if not (decisions or self._newcomers):
            return
        if self._world.mishap(0.005):
            return self.crash()
        self._commit(decisions, now)
        if self._world.mishap(0.005):
            return self.crash()
        self._send_updates(decisions)
        for each in self.after_commit:
            each()

    def _commit(self, decisions: Decisions, now: float) -> None:
        for kind, key, record in rows_for(self.core, decisions, now):
            if kind == "lease":
                self._world.note("stored lease", key, record)
            if record is None:
                self._store.pop((kind, key), None)
            else:
                self._store[kind, key] = json.dumps(record)
        self._auditor.check(self.core, decisions)
        self._stored_state = _durable(self.core)
        self.seen.update(f"leases {lease.ending}" for lease in decisions.freed)

    def _send_updates(self, decisions: Decisions) -> None:
        changed = [*decisions.leases, *decisions.freed]
        for peer, end in list(self._streams.items()):
            new = peer in self._newcomers
            if isinstance(peer, Job):
                for lease in (leases := [x for x in changed if x.job is peer]):
                    self._job_peers[end].changed(lease)
                if new or leases or peer in decisions.jobs:
                    end.send(self._job_peers[end].next_update(self.core, self.core.version))
            elif peer.state == NodeState.DEAD:
                self._hang_up(end)
            else:
                ending = (x for x in peer.leases.values() if peer.spec.name in x.uncleaned)
                if ids := tuple(lease.id for lease in ending if new or lease in decisions.leases):
                    end.send(ids)
        self._newcomers = {}


def _durable(core: Core) -> object:
    ledger = core.ledger
    return (
        {name: (node.spec, node.state) for name, node in ledger.nodes.items()},
        {n: (job.outcome, [a.wanted for a in job.asks.values()]) for n, job in ledger.jobs.items()},
        {n: (job.spec, job.controls, job.hosting and job.hosting.driver) for n, job in ledger.jobs.items()},
        {
            n: (x.pieces, x.order, x.deadline, x.keep, x.ending, x.over_quota)
            for n, x in ledger.leases.items()
        },
        ledger.next_lease,
    )
