"""A job's stream to the manager. It outlives a restart of the manager by sending its whole state again."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from trialyard.model import limits
from trialyard.model.errors import TrialyardError
from trialyard.model.request import Request
from trialyard.model.slots import Order, SlotState
from trialyard.model.specs import JobSpec
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import UnreachableError
from trialyard.rpc.client import Client

_UNREACHABLE_SECONDS = 45
_RELEASE_SECONDS = 20
_RETRY_SECONDS = 0.1


class SlotView(NamedTuple):
    state: SlotState
    runs: int
    devices: Mapping[int, list[str]]


@dataclass
class Standing:
    """All that the manager hears of a job."""

    demands: dict[int, tuple[Request, int]] = field(default_factory=dict)
    slots: dict[int, SlotView] = field(default_factory=dict)
    running: int = 0
    pending: int = 0
    progress: pb.Progress = field(default_factory=pb.Progress)


class Link:
    """`hear` is called on the link's thread, with news or with the error that ended the link."""

    def __init__(
        self,
        client: Client,
        spec: JobSpec,
        first: Standing,
        hear: Callable[[pb.JobNews | TrialyardError], None],
    ) -> None:
        self._client, self._spec, self._hear = client, spec, hear
        self._head = client.headed_cluster().head_id
        self._lock = threading.Lock()
        self._standing, self._revision = first, 0
        self._returned: set[int] = set()
        self._outcome = self._reason = ""
        self._over = threading.Event()
        self._stream = client.run_job(self._report(None))
        threading.Thread(target=self._listen, name="trialyard-link", daemon=True).start()

    def tell(self, standing: Standing) -> None:
        with self._lock:
            before, self._standing = self._standing, standing
            if standing != before:
                self._stream.send(self._report(before))

    def give_back(self, lease: int) -> None:
        """Called once nothing of Ray's is left in the lease."""
        with self._lock:
            self._returned.add(lease)
            self._stream.send(self._report(self._standing))

    def finish(self, outcome: str, reason: str = "") -> None:
        """Ends the job, and waits until the cluster has its resources back."""
        with self._lock:
            self._outcome, self._reason = (
                outcome,
                reason.encode(errors="replace").decode()[: limits.TEXT_LENGTH],
            )
            self._standing = Standing(progress=self._standing.progress)
            self._stream.send(self._report(self._standing))
        try:
            self._over.wait(_RELEASE_SECONDS)
        finally:
            with self._lock:
                self._over.set()
                self._stream.close()

    def _report(self, before: Standing | None) -> pb.JobReport:
        self._revision += 1
        now = self._standing
        changed = {k: view for k, view in now.slots.items() if not before or before.slots.get(k) != view}
        return pb.JobReport(
            spec=None if before else convert.job_spec_to(self._spec),
            revision=self._revision,
            demands=[
                pb.Demand(shape=shape, request=convert.request_to(request), wanted=wanted)
                for shape, (request, wanted) in now.demands.items()
            ],
            slots=[_slot_report(lease, view) for lease, view in changed.items()],
            returned=self._returned,
            running=now.running,
            pending=now.pending,
            progress=now.progress,
            outcome=self._outcome,
            reason=self._reason,
        )

    def _listen(self) -> None:
        try:
            while not self._over.is_set():
                with suppress(UnreachableError):
                    for news in self._stream:
                        self._note(news)
                self._reconnect()
        except TrialyardError as error:
            if not self._over.is_set():
                self._hear(error)
            self._over.set()

    def _note(self, news: pb.JobNews) -> None:
        with self._lock:
            if news.complete:
                self._returned &= {lease.id for lease in news.leases}
            self._returned -= {lease.id for lease in news.leases if lease.order == Order.ENDED.value}
        self._hear(news)
        if news.outcome and news.released:
            self._over.set()

    def _reconnect(self) -> None:
        deadline = time.monotonic() + _UNREACHABLE_SECONDS
        with Client(self._client.address, self._client.token, timeout=2) as probe:
            while not self._over.wait(_RETRY_SECONDS):
                head = ""
                with suppress(UnreachableError):
                    head = probe.cluster().head_id
                if head == self._head:
                    with self._lock:
                        if not self._over.is_set():
                            self._stream = self._client.run_job(self._report(None))
                    return
                if head:
                    raise TrialyardError("The cluster's head was started again, which ended this job.")
                if time.monotonic() > deadline:
                    raise TrialyardError(
                        f"The manager at {probe.address} has not answered for {_UNREACHABLE_SECONDS} s. "
                        "If its machine is up, logs/manager.log in the head's TRIALYARD_HOME says why."
                    )


def _slot_report(lease: int, view: SlotView) -> pb.SlotReport:
    devices = {bundle: pb.Devices(ids=ids) for bundle, ids in view.devices.items()}
    return pb.SlotReport(
        lease=lease, state=pb.SlotState.ValueType(view.state), runs=view.runs, devices=devices
    )
