"""The gRPC methods: each checks a message, turns it into events, and answers from committed state."""

import asyncio
import logging
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import Any, TypeVar

import grpc

from trialyard.libraries import PYTHON_VERSION
from trialyard.manager import views
from trialyard.manager.driver_queries import DriverQueries
from trialyard.manager.loop import Manager, StreamClosed, StreamOpened
from trialyard.manager.peers import AgentPeer, JobPeer, Peer
from trialyard.manager.permissions import Caller
from trialyard.manager.reports import end_from, findings_from, update_from
from trialyard.model import limits
from trialyard.model.errors import InfeasibleError, InvalidRequestError, TrialyardError
from trialyard.model.job_updates import Change
from trialyard.model.messages import WORKER_PROTOCOL
from trialyard.model.options import Options
from trialyard.model.request import Request
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler import events
from trialyard.scheduler.core import Core
from trialyard.scheduler.state import Job
from trialyard.scheduler.steering import check_active
from trialyard.scheduler.validation import DryRun, dry_run

_WAIT_SECONDS, _STEER_SECONDS = 5, 10
"""Both are below the 15 s for which a client waits."""

log = logging.getLogger(__name__)

Message = TypeVar("Message")
Context = grpc.aio.ServicerContext[Any, Any]


class Service:
    """A method refuses by raising a `TrialyardError`, which the server turns into a status."""

    def __init__(self, manager: Manager) -> None:
        self._manager, self._core = manager, manager.core
        self._snapshots, self._reasons = views.Snapshots(manager), views.Reasons(manager)

    async def GetCluster(self, _: pb.GetClusterRequest, caller: Caller, context: Context) -> pb.Cluster:
        cluster = pb.Cluster(
            dashboard_url=self._dashboard_url(caller),
            worker_protocol=WORKER_PROTOCOL,
            python_version=PYTHON_VERSION,
            caller=pb.User(name=caller.user, admin=caller.is_admin),
            submits_only=caller.submits_only,
        )
        if head := self._manager.head_agent:
            cluster.ray_address, cluster.head_id = head.node.spec.ray_address, head.node.spec.ray_id
        return cluster

    def _dashboard_url(self, caller: Caller) -> str:
        root, key = self._manager.dashboard_root, self._manager.users.dashboard_key_of(caller)
        return root and key and f"{root}?token={key}"

    async def Validate(self, message: pb.ValidateRequest, caller: Caller, context: Context) -> pb.DryRun:
        request = convert.request_from(message.request) if message.HasField("request") else None
        options = convert.options_from(message.options)
        result = checked_dry_run(self._core, caller, request, message.adaptive, options)
        return pb.DryRun(max_concurrent=result.max_concurrent, nodes=result.nodes, missing=result.missing)

    async def GetSnapshot(
        self, message: pb.GetSnapshotRequest, caller: Caller, context: Context
    ) -> pb.Snapshot | bytes:
        if message.known_version == self._manager.version:
            return pb.Snapshot(version=message.known_version)
        return self._snapshots.encoded()

    async def GetStatus(self, message: pb.GetStatusRequest, caller: Caller, context: Context) -> pb.Status:
        jobs = [] if message.without_jobs else views.job_views(self._manager, message.all_jobs)
        return pb.Status(
            manager_pid=os.getpid(),
            dashboard_url=self._dashboard_url(caller),
            nodes=views.measured_nodes(self._manager),
            queues=views.queue_views(self._manager),
            jobs=jobs if message.knows_paused else map(views.without_pause, jobs),
        )

    async def GetJob(self, message: pb.JobName, caller: Caller, context: Context) -> pb.Job:
        job = self._manager.jobs.find(message.job, caller)
        view = views.full_job_view(self._manager, job, self._reasons.of(job))
        return view if message.knows_paused else views.without_pause(view)

    async def Wait(self, message: pb.JobName, caller: Caller, context: Context) -> pb.Job:
        job = self._manager.jobs.find(message.job, caller)
        await self._manager.until(
            lambda: job.is_over and all(each.is_over for each in self._core.sweeps_of(job)), _WAIT_SECONDS
        )
        return views.full_job_view(self._manager, job, self._reasons.of(job))

    async def Steer(self, message: pb.SteerRequest, caller: Caller, context: Context) -> pb.Steered:
        return await self.steer(
            self._manager.jobs.find(message.job, caller), convert.change_from(message), caller
        )

    async def steer(self, job: Job, change: Change, caller: Caller) -> pb.Steered:
        manager = self._manager
        check_active(job, change)
        if (queue := change.options.get("queue", job.queue.name)) != job.queue.name:
            caller.check_may_use(self._core.ledger, queue)
        await manager.apply(events.JobSteered(job.number, change))
        changed = [each for each in (job, *self._core.sweeps_of(job)) if not each.outcome or each is job]
        # Nothing but a stopped trial needs a driver that is not running yet.
        awaited = {
            each: each.controls.revision
            for each in changed
            if each.trials and (each in manager.drivers or change.stop_trial is not None)
        }

        def behind() -> list[Job]:
            return [each for each, revision in awaited.items() if each.applied < revision]

        await manager.until(lambda: all(each.outcome for each in behind()), _STEER_SECONDS)
        if ended := [each for each in behind() if each.outcome]:
            raise InvalidRequestError(
                f"{ended[0].title} has ended before it could be changed: {ended[0].outcome}."
            )
        return pb.Steered(
            job=views.full_job_view(manager, job),
            applied=not behind(),
            trial_had_ended=any(
                change.stop_trial in manager.ended_unstopped.get(each, ()) for each in awaited
            ),
        )

    async def Cancel(self, message: pb.JobName, caller: Caller, context: Context) -> pb.Job:
        return await self.cancel(
            self._manager.jobs.find(message.job, caller), caller, "ran `trialyard cancel`"
        )

    async def cancel(self, job: Job, caller: Caller, how: str) -> pb.Job:
        # The cluster's token is shared, so it tells nobody apart from the job's own Unix user.
        is_anonymous = caller.owner.has_cluster_token and caller.user == job.user
        reason = f"{'Someone' if is_anonymous else caller.user} {how}."
        await self._manager.apply(events.JobEnded(job.number, "cancelled", reason))
        return views.full_job_view(self._manager, job)

    async def RunAgent(
        self, reports: AsyncIterator[pb.AgentReport], caller: Caller, context: Context
    ) -> None:
        first = await anext(reports, pb.AgentReport())
        spec, known = convert.node_spec_from(first.node), list[events.Event]()
        if first.HasField("problem"):
            known.append(events.NodeProblem(spec.ray_id, first.problem))
        if first.HasField("findings"):
            known.append(findings_from(spec, first.findings))
        peer = AgentPeer(spec, known)

        def next_update() -> pb.AgentOrders:
            return peer.next_update(self._manager.enforces_memory)

        await self._serve_stream(peer, first, reports, self._receive_agent_report, next_update, context)

    async def _receive_agent_report(self, peer: AgentPeer, report: pb.AgentReport) -> None:
        manager, spec = self._manager, peer.node.spec
        # First, so that what this report frees is not granted again on a node that it says is unwell.
        if report.HasField("problem") and report.problem != peer.problem:
            peer.problem = report.problem
            await self._pass_on(peer, events.NodeProblem(spec.ray_id, report.problem), report.ByteSize())
        if report.HasField("findings"):
            await self._pass_on(peer, findings_from(spec, report.findings), report.ByteSize())
        if report.HasField("usage"):
            limits.check_count(report.usage.ByteSize(), 80 * limits.GPUS_PER_NODE + 64, "bytes of usage")
            was_quiet, seconds = peer.quiet, peer.measured(report.usage, manager.now)
            if peer.quiet != was_quiet:
                await self._pass_on(peer, events.GpusQuiet(spec.ray_id, peer.quiet), report.ByteSize())
            manager.meter.note_gpus(peer.node, peer.usage.gpus, seconds)
        if report.cleaned:
            await self._pass_on(peer, events.Cleaned(spec.ray_id, tuple(report.cleaned)), report.ByteSize())
        if report.HasField("books") and spec.is_head:
            leases = self._core.ledger.leases
            peer.remove_groups([n for n in report.books.leases if n not in leases or leases[n].ending])
            outside = {node: convert.amounts_from(use.amounts) for node, use in report.books.outside.items()}
            if (unattended := frozenset(report.books.unattended)) != peer.unattended:
                peer.unattended = unattended
                manager.post(events.SlotsUnattended(tuple(unattended)))
            shares = [(s.ray_id, s.lease, convert.amounts_from(s.amounts)) for s in report.books.shares]
            await manager.apply(events.OutsideUse(outside, shares))

    async def RunJob(self, reports: AsyncIterator[pb.JobReport], caller: Caller, context: Context) -> None:
        first = await anext(reports, pb.JobReport())
        spec = convert.job_spec_from(first.spec)
        if caller.submits_only:
            # The head serves the files that a driver on its machine names, and this caller is no driver.
            spec = replace(spec, driver_node="", script="", driver=0)
        if known := self._core.by_key.get(spec.key):
            caller.check_owns(known)
        else:
            caller.check_may_use(self._core.ledger, spec.options.queue)
            if spec.script:
                caller.check_owns(self._manager.jobs.find(spec.script, caller))
        peer = JobPeer(spec, first.heartbeats, caller.owner)
        peer.queries = DriverQueries(peer.wake) if first.answers_queries else None

        def next_update() -> pb.JobNews:
            return peer.next_update(self._core, self._manager.version)

        await self._serve_stream(peer, first, reports, self._receive_job_report, next_update, context)

    async def _receive_job_report(self, peer: JobPeer, report: pb.JobReport) -> None:
        """A heartbeat is an empty report, and costs no tick."""
        job = peer.job
        # Faults come first, so that a slot which this report hands back is not granted anew on the same node.
        limits.check_count(len(report.faults), limits.NODES, "faults in one report")
        for fault in report.faults:
            await self._pass_on(peer, events.NodeFault(fault.ray_id, fault.problem), fault.ByteSize())
        if peer.suspended:
            peer.suspended = False
            log.info("the driver of %s (%s) carries on", job.id, job.spec.name)
            self._manager.post(events.JobResumed(job.number))
        if report.HasField("answer") and peer.queries:
            peer.queries.receive(report.answer)
        if report.ended_unstopped:
            self._manager.ended_unstopped[job] = frozenset(report.ended_unstopped)
        if not (report.outcome or report.revision):
            return
        event = end_from(peer, report) if report.outcome else update_from(peer, report)
        if event.progress and event.progress.best is not None and not job.outcome:
            self._manager.history.note_best(job, event.progress.best)
        await (
            self._manager.apply(event) if report.outcome else self._pass_on(peer, event, report.ByteSize())
        )

    async def _serve_stream(
        self,
        peer: AgentPeer | JobPeer,
        first: Message,
        rest: AsyncIterator[Message],
        receive: Callable[[Any, Message], Awaitable[None]],
        next_update: Callable[[], object],
        context: Context,
    ) -> None:
        """Reads and writes at once, until either side closes the stream or a newer one replaces it."""
        manager = self._manager

        async def read() -> None:
            try:
                message: Message | None = first
                while message is not None and not peer.closed:
                    # Handling a message may wait for a tick, and the peer's next ones go unread meanwhile.
                    peer.silent_since = math.inf
                    await receive(peer, message)
                    peer.silent_since = manager.now
                    message = await anext(rest, None)
            except TrialyardError as refusal:
                peer.close(refusal)
            finally:
                peer.close()

        reader = None
        try:
            await manager.apply(StreamOpened(peer))
            reader = asyncio.create_task(read())
            while await peer.wait():
                await context.write(next_update())
        finally:
            if reader:
                reader.cancel()
            manager.post(StreamClosed(peer))
        if peer.error:
            raise peer.error

    async def _pass_on(self, peer: Peer, event: events.Event, size: int) -> None:
        """For events that are never refused. A burst of them takes one tick, not one each."""
        if peer.may_run_ahead(size):
            self._manager.post(event)
        else:
            await self._manager.apply(event)


def checked_dry_run(
    core: Core, caller: Caller, request: Request | None, adaptive: bool, options: Options
) -> DryRun:
    caller.check_may_use(core.ledger, options.queue)
    result = dry_run(core.ledger, request, adaptive, options, caller.user)
    if result.missing and not options.node_wait_timeout:
        raise InfeasibleError(result.missing)
    return result
