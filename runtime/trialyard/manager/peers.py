"""What each connected agent and driver has yet to be told.

News is merged, never queued, so a peer that reads slowly or not at all costs bounded memory.
"""

import asyncio

from trialyard.model.errors import TrialyardError
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler.core import Core
from trialyard.scheduler.state import Job, Lease, Node

_BACKLOG = 10_000
_AHEAD_BYTES, _AHEAD_MESSAGES = 2**16, 64
_QUIET_PERCENT = 5


class Peer:
    def __init__(self) -> None:
        self.error: TrialyardError | None = None
        self.closed = False
        self._has_news = asyncio.Event()
        self._has_news.set()
        self._ahead = 0

    def may_run_ahead(self, size: int) -> bool:
        """Whether its next message may be read before this one, of `size` bytes, has been applied."""
        self._ahead += max(size, _AHEAD_BYTES // _AHEAD_MESSAGES)
        if self._ahead >= _AHEAD_BYTES:
            self._ahead = 0
        return self._ahead > 0

    def wake(self) -> None:
        self._has_news.set()

    def close(self, error: TrialyardError | None = None) -> None:
        self.closed, self.error = True, self.error or error
        self.wake()

    async def wait(self) -> bool:
        """Until there is news. False once the stream is over."""
        await self._has_news.wait()
        self._has_news.clear()
        return not self.closed


class AgentPeer(Peer):
    def __init__(self, node: Node, now: float) -> None:
        super().__init__()
        self.node, self.heard_at = node, now
        self.usage = pb.Usage()
        self.quiet_since: dict[str, float] = {}
        self._told: set[int] = set()
        self._groups: set[int] = set()

    def measured(self, usage: pb.Usage, now: float) -> None:
        # A new message each time: protobuf frees nothing that was ever copied into one that lives on.
        self.usage = pb.Usage()
        self.usage.CopyFrom(usage)
        self.usage.cpu_percent = _percent(usage.cpu_percent)
        before, self.quiet_since = self.quiet_since, {}
        for gpu in self.usage.gpus:
            if gpu.HasField("percent"):
                gpu.percent = percent = _percent(gpu.percent)
                if percent < _QUIET_PERCENT:
                    self.quiet_since[gpu.id] = before.get(gpu.id, now)

    def remove_groups(self, leases: list[int]) -> None:
        # Any that do not fit come up again, since the head reports the groups that exist.
        if leases and len(self._groups) < _BACKLOG:
            self._groups.update(leases)
            self.wake()

    def news(self) -> pb.AgentOrders:
        name = self.node.spec.name
        ending = {lease.id for lease in self.node.leases.values() if name in lease.uncleaned}
        orders = pb.AgentOrders(clean=ending - self._told, remove_groups=self._groups)
        self._told, self._groups = ending, set()
        return orders


class JobPeer(Peer):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.last_reason = ""
        self._changed: dict[Lease, None] | None = None
        """None when it is to be told everything."""

    def changed(self, lease: Lease) -> None:
        if self._changed is not None:
            self._changed[lease] = None
            if len(self._changed) > _BACKLOG:
                self._changed = None
        self.wake()

    def news(self, core: Core, version: int) -> pb.JobNews:
        job, changed = self.job, self._changed
        self._changed = {}
        news = pb.JobNews(
            job_id=job.id,
            complete=changed is None,
            refusals={ask.shape: ask.refusal for ask in job.asks.values() if ask.refusal},
            outcome=job.outcome,
            reason=job.outcome_reason,
            released=not job.leases,
            version=version,
        )
        for lease in job.leases.values() if changed is None else changed:
            _add_lease(news, core, lease)
        return news


def _percent(value: float) -> float:
    return min(value, 100) if value > 0 else 0


def _add_lease(news: pb.JobNews, core: Core, lease: Lease) -> None:
    view = news.leases.add(id=lease.id, shape=lease.ask.shape, order=int(lease.order))
    if lease.ending:
        view.ending = lease.ending
    else:
        for piece in lease.pieces:
            view.places.add(node=piece.node, ray_id=core.ledger.nodes[piece.node].spec.ray_id)
