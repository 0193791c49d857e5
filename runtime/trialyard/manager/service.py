"""The gRPC methods: each checks a message, turns it into events, and answers from committed state."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import grpc

from trialyard.manager import views
from trialyard.manager.loop import Manager
from trialyard.manager.peers import AgentPeer, JobPeer, Peer
from trialyard.model import limits
from trialyard.model.errors import InfeasibleError, InvalidRequestError, TrialyardError
from trialyard.model.slots import SlotState
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import SupersededError
from trialyard.scheduler import events
from trialyard.scheduler.validation import dry_run

_RECONNECT = 3.0
"""Seconds that an agent whose stream closed has to open another."""
_SLOT_STATES = {state.value: state for state in SlotState}
_OUTCOMES = ("finished", "failed", "cancelled")

Message = TypeVar("Message")
Context = grpc.aio.ServicerContext[Any, Any]


class Service:
    """A method refuses by raising a `TrialyardError`, which the server turns into a status."""

    def __init__(self, manager: Manager) -> None:
        self._manager, self._core = manager, manager.core
        self.dashboard_url = ""
        self._snapshots, self._reasons = views.Snapshots(manager), views.Reasons(manager)

    async def GetCluster(self, _: pb.GetClusterRequest, context: Context) -> pb.Cluster:
        cluster = pb.Cluster(dashboard_url=self.dashboard_url)
        if head := self._manager.head_agent:
            cluster.ray_address, cluster.head_id = head.node.spec.ray_address, head.node.spec.ray_id
        return cluster

    async def Validate(self, message: pb.ValidateRequest, context: Context) -> pb.DryRun:
        request = convert.request_from(message.request) if message.HasField("request") else None
        result = dry_run(self._core.ledger, request, message.adaptive, convert.options_from(message.options))
        if result.missing and not message.options.node_wait_timeout:
            raise InfeasibleError(result.missing)
        return pb.DryRun(max_concurrent=result.max_concurrent, nodes=result.nodes, missing=result.missing)

    async def GetSnapshot(self, message: pb.GetSnapshotRequest, context: Context) -> pb.Snapshot | bytes:
        if message.known_version == self._manager.version:
            return pb.Snapshot(version=message.known_version)
        return self._snapshots.encoded()

    async def GetStatus(self, message: pb.GetStatusRequest, context: Context) -> pb.Status:
        return pb.Status(
            manager_pid=os.getpid(),
            dashboard_url=self.dashboard_url,
            nodes=views.measured_nodes(self._manager),
            queues=views.queue_views(self._manager),
            jobs=[] if message.without_jobs else views.job_views(self._manager),
        )

    async def GetJob(self, message: pb.JobName, context: Context) -> pb.Job:
        job = self._core.find_job(limits.check_name(message.job, "A job's name"))
        return views.job_view(self._manager, job, self._reasons.of(job))

    async def Cancel(self, message: pb.JobName, context: Context) -> pb.Job:
        job = self._core.find_job(limits.check_name(message.job, "A job's name"))
        await self._manager.apply(events.JobEnded(job.number, "cancelled", "Someone ran `trialyard cancel`."))
        return views.job_view(self._manager, job)

    async def Drain(self, message: pb.DrainRequest, context: Context) -> pb.Node:
        name = limits.check_name(message.node, "A node's name")
        await self._manager.apply(events.NodeDrained(name, not message.undo))
        return views.node_view(self._core.ledger.nodes[name])

    async def RunAgent(self, reports: AsyncIterator[pb.AgentReport], context: Context) -> None:
        manager, first = self._manager, await anext(reports, pb.AgentReport())
        spec, peer = convert.node_spec_from(first.node), None
        try:
            await manager.apply(events.NodeJoined(spec))
            peer = AgentPeer(self._core.by_ray_id[spec.ray_id], manager.now)
            _seat(manager.agents, spec.ray_id, peer)
            await _converse(peer, first, reports, self._hear_agent, peer.news, context)
        finally:
            if manager.agents.get(spec.ray_id) is peer:
                manager.agents.pop(spec.ray_id, None)
                manager.post(events.NodeAbsent(spec.ray_id, _RECONNECT))

    async def _hear_agent(self, peer: AgentPeer, report: pb.AgentReport) -> None:
        manager, spec = self._manager, peer.node.spec
        peer.heard_at = manager.now
        if report.HasField("usage"):
            limits.check_count(report.usage.ByteSize(), 64 * limits.GPUS_PER_NODE + 64, "bytes of usage")
            peer.measured(report.usage, manager.now)
        if report.cleaned:
            await self._pass_on(peer, events.Cleaned(spec.ray_id, tuple(report.cleaned)), report.ByteSize())
        if report.HasField("books") and spec.is_head:
            leases = self._core.ledger.leases
            peer.remove_groups([n for n in report.books.leases if n not in leases or leases[n].ending])
            outside = {node: convert.amounts_from(use.amounts) for node, use in report.books.outside.items()}
            await manager.apply(events.OutsideUse(outside))

    async def RunJob(self, reports: AsyncIterator[pb.JobReport], context: Context) -> None:
        manager, first = self._manager, await anext(reports, pb.JobReport())
        spec, peer = convert.job_spec_from(first.spec), None
        try:
            await manager.apply(events.JobConnected(spec))
            peer = seated = JobPeer(self._core.by_key[spec.key])
            _seat(manager.drivers, peer.job, peer)

            def news() -> pb.JobNews:
                return seated.news(self._core, manager.version)

            await _converse(peer, first, reports, self._hear_job, news, context)
        finally:
            if (job := self._core.by_key.get(spec.key)) and manager.drivers.get(job) is peer:
                manager.drivers.pop(job, None)
                manager.post(events.JobAbsent(job.number))
            elif peer and manager.drivers.get(peer.job) is peer:
                del manager.drivers[peer.job]

    async def _hear_job(self, peer: JobPeer, report: pb.JobReport) -> None:
        job, progress = peer.job, report.progress
        if report.HasField("progress") and not job.outcome:
            best = progress.best if progress.HasField("best") and math.isfinite(progress.best) else None
            self._manager.progress[job] = pb.Progress(
                total=progress.total,
                done=progress.done,
                failed=progress.failed,
                metric=progress.metric[: limits.NAME_LENGTH],
                best=best,
            )
            if best is not None:
                self._manager.dashboard.history.note_best(job, best)
        if report.outcome:
            if report.outcome not in _OUTCOMES:
                raise InvalidRequestError(f"A job's outcome is one of {', '.join(_OUTCOMES)}.")
            reason = convert.text_from(report.reason, "a job's reason")
            await self._manager.apply(events.JobEnded(job.number, report.outcome, reason))
        elif report.revision:
            await self._pass_on(peer, _update_from(job.number, report), report.ByteSize())

    async def _pass_on(self, peer: Peer, event: events.Event, size: int) -> None:
        """For events that are never refused. A burst of them takes one tick, not one each."""
        if peer.may_run_ahead(size):
            self._manager.post(event)
        else:
            await self._manager.apply(event)


def _update_from(job: int, report: pb.JobReport) -> events.JobUpdated:
    limits.check_count(len(report.demands), limits.SHAPES_PER_JOB, "request shapes in one job")
    if any(slot.state not in _SLOT_STATES for slot in report.slots):
        raise InvalidRequestError("A slot has a state that does not exist.")
    return events.JobUpdated(
        job,
        report.revision,
        tuple(events.Demand(d.shape, convert.request_from(d.request), d.wanted) for d in report.demands),
        tuple(
            events.SlotReport(
                s.lease, _SLOT_STATES[s.state], s.runs, {i: tuple(s.devices[i].ids) for i in s.devices}
            )
            for s in report.slots
        ),
        tuple(report.returned),
        report.running,
        report.pending,
    )


def _seat(seats: dict[Any, Any], key: object, peer: Peer) -> None:
    if earlier := seats.get(key):
        earlier.close(SupersededError("A newer stream has taken this one's place."))
    seats[key] = peer


async def _converse(
    peer: Peer,
    first: Message,
    rest: AsyncIterator[Message],
    hear: Callable[[Any, Message], Awaitable[None]],
    news: Callable[[], object],
    context: Context,
) -> None:
    """Reads and writes at once. Reading stays little ahead of the ticks, so a flood waits in the sender."""

    async def listen() -> None:
        try:
            await hear(peer, first)
            async for message in rest:
                await hear(peer, message)
        except TrialyardError as refusal:
            peer.close(refusal)
        finally:
            peer.close()

    listener = asyncio.create_task(listen())
    try:
        while await peer.wait():
            await context.write(news())
    finally:
        listener.cancel()
    if peer.error:
        raise peer.error
