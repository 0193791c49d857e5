"""The cached view of the cluster, which spares the manager a call for each look that a sweep takes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import UnreachableError
from trialyard.rpc.client import Client

_FRESH_SECONDS = 0.25
_SECONDS_A_NODE = 0.005
"""A large snapshot is read less often, since each read costs the manager in proportion."""

_Kind = pb.WaitCause.Kind
_UNSUITABLE_NODES = (_Kind.KIND_TOO_SMALL, _Kind.KIND_LABEL)
"""Such nodes could never run the job, so they do not count as standing in its way."""


class Wait(NamedTuple):
    """Why a job waits. The default is a job that does not."""

    text: str = ""
    causes: frozenset[object] = frozenset()
    """Only for comparing: they stay the same while nothing but the counts in the text changes."""
    is_for_itself: bool = False
    """All that stands in its way are its own trials, so it is simply running."""


class Snapshots:
    def __init__(self, client: Client) -> None:
        self._client = client
        # For reads that will soon be repeated anyway, and so need not wait for a manager that is restarting.
        self._impatient = Client(client.address, client.token, timeout=2)
        self._snapshot = pb.Snapshot()
        self._read_at = 0.0
        self._local = threading.local()

    @property
    def is_cached(self) -> bool:
        return bool(getattr(self._local, "is_cached", False))

    @contextmanager
    def cached(self) -> Iterator[None]:
        """Inside it, this thread gets the snapshot that was last read, and never calls the manager."""
        self._local.is_cached = True
        try:
            yield
        finally:
            self._local.is_cached = False

    def refresh(self) -> bool:
        """Reads the snapshot, unless that was done a moment ago. Returns whether it did."""
        if time.monotonic() < self._read_at + max(
            _FRESH_SECONDS, _SECONDS_A_NODE * len(self._snapshot.nodes)
        ):
            return False
        try:
            self._read(self._impatient)
        except UnreachableError:
            return False
        return True

    def living(self) -> list[pb.Node]:
        return [node for node in self.nodes() if node.state != "dead"]

    def nodes(self) -> list[pb.Node]:
        if not self.is_cached:
            self._read(self._client)
        return list(self._snapshot.nodes)

    def wait_of(self, job_id: str) -> Wait:
        try:
            job = self._impatient.job(job_id)
        except UnreachableError:
            text = "The manager does not answer. What runs goes on, and nothing new is granted meanwhile."
            return Wait(text, frozenset([UnreachableError]))
        causes = frozenset((each.kind, *each.holders, each.outside) for each in job.wait_causes)
        relevant = [each for each in job.wait_causes if each.kind not in _UNSUITABLE_NODES]
        is_for_itself = bool(relevant) and all(_is_own(each, job_id) for each in relevant)
        return Wait(job.waiting_reason, causes, is_for_itself)

    def close(self) -> None:
        self._impatient.close()

    def _read(self, client: Client) -> None:
        self._read_at = time.monotonic()
        known = self._snapshot.version
        if (snapshot := client.snapshot(known)).version != known:
            self._snapshot = snapshot


def _is_own(cause: pb.WaitCause, job_id: str) -> bool:
    is_held = cause.kind in (_Kind.KIND_HELD, _Kind.KIND_QUOTA) and not cause.outside
    return cause.kind == _Kind.KIND_OWN_SLOTS or (is_held and list(cause.holders) == [job_id])
