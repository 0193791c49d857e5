"""The connected agents and drivers, and what has yet to be sent to each.

Updates are merged, never queued, so a peer that reads slowly or not at all costs bounded memory.
"""

import asyncio
import math
from collections.abc import Sequence
from typing import NamedTuple

from trialyard.manager.driver_queries import DriverQueries
from trialyard.model.durations import format_duration
from trialyard.model.errors import TrialyardError
from trialyard.model.job_updates import DISMISSED
from trialyard.model.quantities import GPU, GPU_MEMORY, MEMORY, STEP
from trialyard.model.slots import Ending
from trialyard.model.specs import JobSpec, NodeSpec, Owner
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler import events
from trialyard.scheduler.core import Core
from trialyard.scheduler.state import Job, Lease, Node

_BACKLOG = 10_000
"""The most leases that are remembered as unsent for one peer."""
_AHEAD_BYTES, _AHEAD_MESSAGES = 2**16, 64
"""How much of one peer's stream may be read before a tick has applied it."""
_QUIET_PERCENT = 5
"""A GPU that is less busy than this counts as idle."""


class WaitReason(NamedTuple):
    """Why a job waits, as `GetJob` answers."""

    text: str = ""
    causes: Sequence[pb.WaitCause] = ()


class Peer:
    """The manager's end of one stream. A peer that reconnects gets a new one."""

    def __init__(self) -> None:
        self.error: TrialyardError | None = None
        self.accepted = self.closed = False
        self.silent_since = math.inf
        """On the manager's clock. Infinite while the peer waits for the manager, which is no silence."""
        self._has_update = asyncio.Event()
        self._has_update.set()
        self._ahead = 0

    def may_run_ahead(self, size: int) -> bool:
        """Whether its next message may be read before this one, of `size` bytes, has been applied.

        Reading stays only a little ahead of the ticks, so that a flood waits in the sender and not here.
        """
        self._ahead += max(size, _AHEAD_BYTES // _AHEAD_MESSAGES)
        if self._ahead >= _AHEAD_BYTES:
            self._ahead = 0
        return self._ahead > 0

    def wake(self) -> None:
        self._has_update.set()

    def close(self, error: TrialyardError | None = None) -> None:
        self.closed, self.error = True, self.error or error
        self.wake()

    async def wait(self) -> bool:
        """Waits until there is an update to send. Returns False once the stream is over."""
        await self._has_update.wait()
        self._has_update.clear()
        return not self.closed


class AgentPeer(Peer):
    node: Node
    """Set by the tick that accepts the stream."""

    def __init__(self, spec: NodeSpec, first_events: Sequence[events.Event] = ()) -> None:
        super().__init__()
        self.spec, self.first_events = spec, first_events
        """They go with its joining, or a node that joins with a problem would be granted work."""
        # What was last passed on to the core, so that a report which repeats it costs no tick.
        self.problem: str | None = None
        self.unattended: frozenset[int] | None = None
        self.usage = pb.Usage()
        self.quiet: frozenset[str] = frozenset()
        self._measured_at = math.inf
        self._sent: set[int] = set()
        self._newest_lease = 0
        self._groups: set[int] = set()

    def measured(self, usage: pb.Usage, now: float) -> float:
        """Returns the seconds since the reading before."""
        seconds, self._measured_at = max(0, now - self._measured_at), now
        # A new message each time: protobuf frees nothing that was ever copied into one that lives on.
        self.usage = pb.Usage()
        self.usage.CopyFrom(usage)
        self.usage.cpu_percent = _percent(usage.cpu_percent)
        for gpu in self.usage.gpus:
            if gpu.HasField("percent"):
                gpu.percent = _percent(gpu.percent)
        self.quiet = frozenset(
            g.id for g in self.usage.gpus if g.HasField("percent") and g.percent < _QUIET_PERCENT
        )
        return seconds

    def remove_groups(self, leases: list[int]) -> None:
        # Leases beyond the backlog can be dropped: the head reports their groups again while they exist.
        if leases and len(self._groups) < _BACKLOG:
            self._groups.update(leases)
            self.wake()

    def next_update(self, enforce_memory: bool) -> pb.AgentOrders:
        name = self.node.spec.name
        ending = {lease.id for lease in self.node.leases.values() if name in lease.uncleaned}
        orders = pb.AgentOrders(
            clean=ending - self._sent, remove_groups=self._groups, enforce_memory=enforce_memory
        )
        for lease in self.node.leases.values():
            if lease.id > self._newest_lease and not lease.ending:
                _add_node_lease(orders, lease, self.spec)
        self._newest_lease = max(self.node.leases, default=0)
        self._sent, self._groups = ending, set()
        return orders


class JobPeer(Peer):
    job: Job
    """Set by the tick that accepts the stream."""

    def __init__(self, spec: JobSpec, heartbeats: bool = False, owner: Owner | None = None) -> None:
        super().__init__()
        self.spec, self.owner = spec, owner or Owner()
        self.heartbeats = heartbeats
        """The driver sends something every few seconds, so its silence means that it is stopped."""
        self.suspended = False
        self.last_reason: WaitReason | None = None
        self.queries: DriverQueries | None = None
        """None if the driver answers none."""
        self._sent_controls = 0
        self._changed: dict[Lease, None] | None = None
        """The leases to send next. None means all of them, as on a new stream."""

    def changed(self, lease: Lease) -> None:
        if self._changed is not None:
            self._changed[lease] = None
            if len(self._changed) > _BACKLOG:
                self._changed = None
        self.wake()

    def next_update(self, core: Core, version: int) -> pb.JobNews:
        job, changed = self.job, self._changed
        self._changed = {}
        is_dismissed = not job.has_driver(self.spec.driver) or bool(job.hosting and job.hosting.is_dismissed)
        update = pb.JobNews(
            job_id=job.id,
            complete=changed is None,
            refusals={ask.shape: ask.refusal for ask in job.asks.values() if ask.refusal},
            outcome=job.outcome or DISMISSED * is_dismissed,
            reason=job.outcome_reason,
            released=not job.leases,
            version=version,
        )
        if job.controls.revision > self._sent_controls:
            self._sent_controls = job.controls.revision
            update.controls.CopyFrom(pb.Controls(**vars(job.controls)))
            update.options.CopyFrom(convert.options_to(job.spec.options))
        if self.queries:
            update.queries.extend(self.queries.take_unsent())
        for lease in job.leases.values() if changed is None else changed:
            _add_lease(update, core, lease)
        return update


def _percent(value: float) -> float:
    return min(value, 100) if value > 0 else 0


def _add_node_lease(orders: pb.AgentOrders, lease: Lease, node: NodeSpec) -> None:
    view, asked = orders.leases.add(id=lease.id), lease.ask.request.sized(len(lease.pieces)).bundles
    for index, (name, bundle, devices) in enumerate(lease.pieces):
        if name == node.name:
            amounts = dict(bundle)
            view.memory_bytes += amounts.get(MEMORY, 0) // STEP
            if devices:
                gpus = view.gpus[index]
                gpus.ids.extend(map(node.gpu_id, devices))
                gpus.amount, gpus.memory_bytes = (
                    min(STEP, amounts[GPU]),
                    dict(asked[index]).get(GPU_MEMORY, 0) // STEP,
                )


def _idle_warning(lease: Lease) -> str:
    job = lease.job
    nodes = ", ".join(lease.nodes[:3]) + ", ..." * (len(lease.nodes) > 3)
    action = "is asked to checkpoint, and is killed" if job.spec.adaptive else "is killed"
    timeout = format_duration(job.queue.config.idle_gpu_timeout)
    return (
        f"{job.spec.name} has left its GPUs on {nodes} idle for {timeout}, the idle_gpu_timeout of queue "
        f"{job.queue.name}, and another job that needs a GPU waits for its place. Unless they are used, "
        f"what holds them {action} in {job.spec.options.grace_period:g} s."
    )


def _add_lease(update: pb.JobNews, core: Core, lease: Lease) -> None:
    view = update.leases.add(id=lease.id, shape=lease.ask.shape, order=int(lease.order))
    if lease.ending:
        view.ending, view.reason = lease.ending, lease.ending_reason
        if lease.ending == Ending.TIMED_OUT:
            view.runs, view.time_limit = lease.runs, lease.time_limit
    else:
        view.preempted_by = lease.preempted_by
        if lease.trial is not None and lease.is_sized_by_gain:
            view.trial = lease.trial
        if lease.is_warned:
            view.reason = _idle_warning(lease)
        for name, bundle, devices in lease.pieces:
            spec = core.ledger.nodes[name].spec
            view.places.add(
                node=name,
                ray_id=spec.ray_id,
                gpu_ids=map(spec.gpu_id, devices),
                gpu_amount=dict(bundle).get(GPU),
            )
