"""The cached view of the cluster. Inside an executor's tick it is read at most once, at the start."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import UnreachableError
from trialyard.rpc.client import Client
from trialyard.rpc.records import summed

_FRESH_SECONDS = 0.25
_SECONDS_A_NODE = 0.005
"""A large snapshot is read less often, since each read costs the manager in proportion."""


class Snapshots:
    def __init__(self, client: Client) -> None:
        self._client = client
        # A tick must not wait for a manager that is restarting.
        self._hasty = Client(client.address, client.token, timeout=2)
        self._snapshot = pb.Snapshot()
        self._capacity: dict[str, int] = {}
        self._read_at = 0.0
        self._local = threading.local()

    @property
    def in_tick(self) -> bool:
        return bool(getattr(self._local, "in_tick", False))

    @contextmanager
    def tick(self, announced_version: int) -> Iterator[None]:
        """Reads only if the manager has announced a version since the last tick that read."""
        first = announced_version < 0 and not self._capacity
        changed = announced_version != getattr(self._local, "version", None)
        due = self._read_at + max(_FRESH_SECONDS, _SECONDS_A_NODE * len(self._snapshot.nodes))
        if first or (changed and time.monotonic() > due):
            with suppress(UnreachableError):
                self._read(self._hasty)
                self._local.version = announced_version
        self._local.in_tick = True
        try:
            yield
        finally:
            self._local.in_tick = False

    def living(self) -> list[pb.Node]:
        return [node for node in self.nodes() if node.state != "dead"]

    def nodes(self) -> list[pb.Node]:
        if not self.in_tick:
            self._read(self._client)
        return list(self._snapshot.nodes)

    def capacity(self) -> dict[str, int]:
        """The living nodes' total, as last read."""
        return self._capacity

    def waiting_reason(self, job: str) -> str:
        try:
            return self._hasty.job(job).waiting_reason
        except UnreachableError:
            return "The manager does not answer. Running trials go on, and no new slot is granted meanwhile."

    def close(self) -> None:
        self._hasty.close()

    def _read(self, client: Client) -> None:
        self._read_at = time.monotonic()
        known = self._snapshot.version
        if (snapshot := client.snapshot(known)).version != known:
            self._snapshot = snapshot
            self._capacity = summed(node.spec.total for node in snapshot.nodes if node.state != "dead")
