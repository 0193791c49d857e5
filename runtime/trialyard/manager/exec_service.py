"""The manager's part in `trialyard exec`: it has an actor started in the lease, and joins the client to it.

It never reads the command or its variables, and keeps nothing that a restart would have to bring back.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from trialyard.children import Child, Message
from trialyard.manager.loop import Manager
from trialyard.manager.permissions import Caller
from trialyard.manager.service import Context
from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.model.quantities import plain
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler import events
from trialyard.scheduler.state import Lease

PAIRING_SECONDS = 5.0
"""How long one end of a link waits for the other. It is longer than an agent has to reconnect, so that a lost
node is named as the cause."""
BYTES_A_SECOND = 100 * 10**6
"""For all commands together. It leaves most of the manager's core to scheduling."""
_UNPACED_BYTES = 4096
"""A frame up to this size, such as a key or a prompt, does not wait for other commands' bulk data."""
_BURST_SECONDS = 0.02
_POLL_SECONDS = 0.25
_STARTING_AT_ONCE = 8
"""Each start loads Ray in a new process on the head, which takes a core for about a second."""


class _LeaseEndedError(TrialyardError):
    pass


class _Pair:
    """The two streams of one link. When either ends, so does the other."""

    def __init__(self) -> None:
        self.outboxes: dict[bool, asyncio.Queue[pb.ExecFrame]] = {}
        """By `is_client`. Each holds one frame, so a stream is read only as fast as the other is written."""
        self.complete, self.over = asyncio.Event(), asyncio.Event()


class ExecService:
    def __init__(self, manager: Manager) -> None:
        self.address = ""
        """Where nodes reach the manager."""
        self._manager = manager
        self._pairs: dict[int, _Pair] = {}
        self._paced_until = 0.0
        self._starters = ThreadPoolExecutor(_STARTING_AT_ONCE, "exec-start")

    async def StartExec(self, message: pb.ExecLease, caller: Caller, context: Context) -> pb.ExecStarted:
        head = self._manager.core.head
        if not ((lease := self._living_lease(message, caller)) and head):
            return pb.ExecStarted()
        piece = lease.pieces[0]
        node = self._manager.core.ledger.nodes[piece.node].spec
        settings = {
            "address": self.address,
            "token": self._manager.users.token_of(lease.job),
            "may_attach": lease.job.owner.has_cluster_token,
            "tls_folder": head.tls_folder,
            "ray_address": head.ray_address,
            "head_ip": head.ip,
            "key": message.key,
            "lease": lease.id,
            "bundle": plain(piece.bundle),
            "node": piece.node,
            "ray_id": node.ray_id,
        }
        try:
            answer = await asyncio.wrap_future(self._starters.submit(_start_driver, lease, settings))
        except TrialyardError:
            if lease.ending:
                return pb.ExecStarted()
            raise
        if lease.ending or not answer["started"]:
            return pb.ExecStarted()
        return pb.ExecStarted(started=True, devices=map(node.gpu_id, piece.devices))

    async def RelayExec(self, frames: AsyncIterator[pb.ExecFrame], caller: Caller, context: Context) -> None:
        hello = (await anext(frames, pb.ExecFrame())).hello
        if not (lease := self._living_lease(hello.lease, caller)):
            raise InvalidRequestError(f"Lease {hello.lease.lease} has ended, or is not this command's.")
        pair = self._join(lease, hello.is_client)

        async def read() -> None:
            await self._await_other_end(pair, lease, hello.is_client)
            async for frame in frames:
                await self._pace(frame.ByteSize())
                await pair.outboxes[not hello.is_client].put(frame)

        async def write() -> None:
            while True:
                await context.write(await pair.outboxes[hello.is_client].get())

        tasks = [asyncio.create_task(each) for each in (read(), write(), pair.over.wait())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            pair.over.set()
            if self._pairs.get(lease.id) is pair:
                del self._pairs[lease.id]
        for task in done:
            # Any other error is that of a stream which has broken, and whose end will call again.
            if isinstance(refusal := task.exception(), TrialyardError):
                raise refusal

    async def _pace(self, size: int) -> None:
        if size > _UNPACED_BYTES:
            now = time.monotonic()
            self._paced_until = max(self._paced_until, now - _BURST_SECONDS) + size / BYTES_A_SECOND
            await asyncio.sleep(self._paced_until - now)

    def _living_lease(self, message: pb.ExecLease, caller: Caller) -> Lease | None:
        if job := self._manager.core.by_key.get(message.key):
            caller.check_owns(job)
        lease = job.leases.get(message.lease) if job and job.spec.is_exec else None
        return lease if lease and not lease.ending else None

    def _join(self, lease: Lease, is_client: bool) -> _Pair:
        pair = self._pairs.get(lease.id)
        if pair and is_client in pair.outboxes:
            # This end has seen its old stream break before we have.
            pair.over.set()
        if not pair or pair.over.is_set():
            pair = self._pairs[lease.id] = _Pair()
        pair.outboxes[is_client] = asyncio.Queue(1)
        if len(pair.outboxes) == 2:
            pair.complete.set()
        return pair

    async def _await_other_end(self, pair: _Pair, lease: Lease, is_client: bool) -> None:
        """Ends the job if it does not come. The time is the manager's, which stands still in a stall."""
        deadline = self._manager.now + PAIRING_SECONDS
        while not pair.complete.is_set():
            if lease.ending:
                raise _LeaseEndedError(f"Lease {lease.id} has ended.")
            if self._manager.now > deadline:
                lost = f"the Ray worker that ran its command on node {lease.nodes[0]} died"
                reason = lost if is_client else "its client went away"
                await self._manager.apply(events.JobEnded(lease.job.number, "failed", reason))
            with suppress(TimeoutError):
                await asyncio.wait_for(pair.complete.wait(), _POLL_SECONDS)


def _start_driver(lease: Lease, settings: Message) -> Message:
    """Blocks until the actor has started. Its driver outlives this manager, and ends when the actor does."""

    def check() -> None:
        if lease.ending:
            raise _LeaseEndedError(f"Lease {lease.id} has ended.")

    check()
    try:
        child = Child("trialyard.node.exec_driver", settings)
    except OSError as error:
        raise TrialyardError(f"The head cannot start a process for the command: {error}.") from None
    threading.Thread(target=_reap, args=[child], name="exec-reaper", daemon=True).start()
    try:
        return child.ready("The command's Ray driver on the head", limits.EXEC_START_SECONDS, check)
    except TrialyardError:
        # It is asked and not killed, since Ray loses the resources of a group that goes while being placed.
        child.send({"give_up": True})
        raise


def _reap(child: Child) -> None:
    child.process.wait()
    child.stop()
