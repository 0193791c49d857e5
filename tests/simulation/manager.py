"""The manager of the fault simulation: the production core and records, with a dict as the store."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from simulation.fairness import Fairness
from simulation.invariants import Auditor, require
from simulation.network import End, World
from simulation.timing import Timing
from trialyard.manager.loop import DRIVER_SILENCE_SECONDS
from trialyard.manager.peers import JobPeer
from trialyard.manager.reports import end_from, update_from
from trialyard.model.errors import TrialyardError
from trialyard.model.specs import NodeSpec, Owner
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler import events
from trialyard.scheduler.core import Core
from trialyard.scheduler.ledger import Decisions
from trialyard.scheduler.records import job_from_record, job_to_record, restore, rows_for
from trialyard.scheduler.state import Job, Node, NodeState

_TICK = 0.25
_CLOSED_STREAM_PATIENCE = 3.0
_STATES_OF_NODES = (events.NodeProblem, events.NodeFindings, events.GpusQuiet)
"""Each replaces the last, so one must never overtake another."""


class Manager:
    def __init__(self, world: World, configured: events.Configured) -> None:
        self._world, self.configured = world, configured
        self.core = Core(configured.queues)
        self.owners: dict[str, Owner] = {}
        """By a job's name. The real manager knows them from their tokens."""
        if world.random.random() < 0.25:
            self.core.sampling_threshold = 0
        self.up = True
        self.seen: Counter[str] = Counter()
        """How leases ended, how often it restarted, and which states trials and slots entered."""
        self._store: dict[tuple[str, str], str] = {}
        self.history: dict[str, str] = {}
        """The records of past jobs, by key."""
        self._auditor, self._fairness, self.timing = Auditor(), Fairness(self.seen), Timing()
        self._fairness.past_use = {key: dict(each) for key, each in configured.past_use.items()}
        self._was_stopped = False
        self._left: set[str] = set()
        self._stored_state = _durable(self.core)
        self._clock_lag = 0.0
        self._tick_due = False
        self._peers: dict[End, Job | Node | None] = {}
        self._streams: dict[Job | Node, End] = {}
        self._newcomers: dict[Job | Node, None] = {}
        self._job_peers: dict[End, JobPeer] = {}
        self.after_commit: list[Callable[[], None]] = []
        """Also called after a restart."""
        self.configure(configured)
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
        ledger = self.core.ledger
        restored = {number for number, lease in ledger.leases.items() if lease.is_restored}
        self.core.handle(event, self._world.now - self._clock_lag)
        self._auditor.check_event(self.core)
        self.timing.hear(ledger, event, restored, self._world.now)
        require(self._left.isdisjoint(self.core.by_ray_id), "a node that has left is on the list")
        if not self._tick_due:
            self._tick_due = True
            self._world.within(0.001, 0.03, self._tick)

    def configure(self, configured: events.Configured) -> None:
        """As the real manager does at each start and reload."""
        past_use = {key: dict(each) for key, each in self._fairness.past_use.items()}
        before = _work(self.core)
        self.apply(replace(configured, past_use=past_use))
        require(_work(self.core) == before, "a reload has ended a lease or a job")
        self.configured = configured

    def note_left(self, spec: NodeSpec) -> None:
        if self.up:
            if spec.ray_id in self.core.by_ray_id:
                self._left.add(spec.ray_id)
                self.seen["nodes left"] += 1
            self.apply(events.NodeLeft(spec.name, spec.agent_pid))

    def stop(self) -> None:
        """As `trialyard stop` on the head, which is then started again."""
        self._was_stopped = True
        self.crash()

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
        core, now = restore(self.configured.queues, stored)
        core.sampling_threshold = self.core.sampling_threshold
        self.core, self._left = core, set()
        self._clock_lag, self.up, self._tick_due = self._world.now - now, True, False
        self.seen["manager restarts"] += 1
        require(_durable(self.core) == self._stored_state, "a restart changed what was stored")
        self._auditor.check_restart(self.core)
        self._fairness.restarted(self._world.now)
        self.timing.restarted()
        self.configure(self.configured)
        if self._was_stopped:
            self._start_afresh()
        for each in self.after_commit:
            each()

    def _start_afresh(self) -> None:
        self.apply(events.ClusterStopped(self.core.ledger.unix_time))
        self.seen["cluster stops"] += 1
        ledger = self.core.ledger
        require(not (ledger.nodes or ledger.leases or ledger.with_driver), "something outlasts a stop")
        for job in ledger.jobs.values():
            require(job.hosting and not job.outcome, "a job outlasts a stop", job)

    def has_archived(self, key: str) -> bool:
        return key in self.history or any(job.spec.key == key for job in self.core.ledger.decisions.archived)

    def stored(self, key: str) -> Job | None:
        """The job, if the manager is up and has stored all that it knows. It may come from the history."""
        if self.up and not self._tick_due and key in self.history:
            self.apply(events.JobsUnarchived([job_from_record(json.loads(self.history[key]), {})]))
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
            spec = convert.job_spec_from(message.spec)
            self._receive_event(end, events.JobConnected(spec, self.owners[spec.name]))
        if not end.open:
            return None
        job, peer = self._peers[end], self._job_peers[end]
        for fault in message.faults:
            self.apply(events.NodeFault(fault.ray_id, fault.problem))
        if peer.suspended:
            peer.suspended = False
            self.apply(events.JobResumed(job.number))
        if message.outcome:
            self._receive_event(end, end_from(peer, message))
        elif message.revision:
            self._receive_event(end, update_from(peer, message))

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
        elif not isinstance(event, _STATES_OF_NODES) and self._world.mishap(0.05):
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
        if self.up:
            self._fairness.check(self.core, self._world.now)
            self.timing.check(self.core.ledger, self._world.now)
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
        for job in decisions.unarchived:
            del self.history[job.spec.key]
        self.history |= {job.spec.key: json.dumps(job_to_record(job)) for job in decisions.archived}
        self._auditor.check(self.core, decisions)
        self.timing.check_stored(self.core.ledger, decisions, self._world.now)
        self._stored_state, self._was_stopped = _durable(self.core), False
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


def _work(core: Core) -> object:
    ledger = core.ledger
    return [lease.ending for lease in ledger.leases.values()], [job.outcome for job in ledger.jobs.values()]


def _durable(core: Core) -> object:
    ledger = core.ledger
    return (
        {name: (node.spec, node.state) for name, node in ledger.nodes.items()},
        {n: (job.outcome, [a.wanted for a in job.asks.values()]) for n, job in ledger.jobs.items()},
        {n: (job.spec, job.controls, job.hosting and job.hosting.driver) for n, job in ledger.jobs.items()},
        {n: (job.owner, job.is_past) for n, job in ledger.jobs.items()},
        {
            n: (x.pieces, x.order, x.deadline, x.keep, x.ending, x.over_quota, x.limit_at_start)
            for n, x in ledger.leases.items()
        },
        ledger.next_lease,
    )
