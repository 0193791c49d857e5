"""Carries the job protocol over gRPC. It outlives a restart of the manager by opening a new stream."""

import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from trialyard.client.job_protocol import HEARTBEAT_SECONDS, JobProtocol
from trialyard.model.errors import TrialyardError
from trialyard.model.job_updates import JobState, JobUpdate
from trialyard.model.specs import JobSpec
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import UnreachableError
from trialyard.rpc.client import Client
from trialyard.summary.process import QueryProcess
from trialyard.text import printable

_UNREACHABLE_SECONDS = 45
_RELEASE_SECONDS = 20
_RETRY_SECONDS = 0.1
_ANSWER_BYTES = 2**18


class JobStream:
    """Safe to use from any thread. Only making it and `finish` wait for the manager.

    `deliver` is called on a thread of the stream, with the updates of one message or with the error that
    ended the stream for good. With `experiment`, it answers the dashboard's queries about that folder.
    """

    def __init__(
        self,
        client: Client,
        spec: JobSpec,
        deliver: Callable[[list[JobUpdate] | TrialyardError], None],
        experiment: Path | None = None,
    ) -> None:
        self._client, self._protocol, self._deliver = client, JobProtocol(spec), deliver
        self._head = client.headed_cluster().head_id
        self._lock = threading.Lock()
        self._over = threading.Event()
        self._experiment, self._queries = experiment, QueryProcess()
        self._open_stream()
        for work in (self._receive_for_ever, self._send_heartbeats):
            threading.Thread(target=work, name="trialyard-job", daemon=True).start()

    @property
    def snapshot_version(self) -> int:
        return self._protocol.snapshot_version

    def update(self, state: JobState) -> None:
        with self._lock:
            self._send(self._protocol.update(state))

    def release(self, lease: int) -> None:
        with self._lock:
            self._send(self._protocol.release(lease))

    def report_fault(self, ray_id: str, problem: str) -> None:
        with self._lock:
            self._send(self._protocol.report_fault(ray_id, problem))

    def finish(self, outcome: str, reason: str = "", exit_status: int | None = None) -> None:
        """Ends the job, and waits until the cluster has its resources back."""
        with self._lock:
            self._send(self._protocol.finish(outcome, reason, exit_status))
        try:
            self._over.wait(_RELEASE_SECONDS)
        finally:
            with self._lock:
                self._over.set()
                self._stream.close()
            self._queries.close()

    def _open_stream(self) -> None:
        first = self._protocol.open()
        first.answers_queries = self._experiment is not None
        self._stream = self._client.run_job(first)

    def _answer(self, query: pb.Query) -> None:
        assert self._experiment
        # A later stream may lead to a later manager, whose queries have the same ids.
        stream = self._stream

        def send(done: Future[bytes]) -> None:
            if done.cancelled():
                return
            error = done.exception()
            data = b"" if error else done.result()
            for start in range(0, len(data), _ANSWER_BYTES):
                stream.send(
                    pb.JobReport(answer=pb.Answer(id=query.id, data=data[start : start + _ANSWER_BYTES]))
                )
            stream.send(
                pb.JobReport(answer=pb.Answer(id=query.id, last=True, error=printable(str(error or ""))))
            )

        with suppress(RuntimeError):  # The job has just ended.
            self._queries.ask(self._experiment, json.loads(query.text)).add_done_callback(send)

    def _send(self, report: pb.JobReport | None) -> None:
        if report is not None:
            self._stream.send(report)

    def _send_heartbeats(self) -> None:
        while not self._over.wait(HEARTBEAT_SECONDS):
            with self._lock:
                if not self._stream.backlog:
                    self._stream.send(pb.JobReport())

    def _receive_for_ever(self) -> None:
        try:
            while not self._over.is_set():
                with suppress(UnreachableError):
                    for news in self._stream:
                        with self._lock:
                            updates = self._protocol.receive(news)
                        self._deliver(updates)
                        for query in news.queries:
                            self._answer(query)
                        if self._protocol.is_over:
                            self._over.set()
                self._reconnect()
        except TrialyardError as error:
            if not self._over.is_set():
                self._deliver(error)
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
                            self._open_stream()
                    return
                if head:
                    raise TrialyardError("The cluster's head was started again, which ended this job.")
                if time.monotonic() > deadline:
                    raise TrialyardError(
                        f"The manager at {probe.address} has not answered for {_UNREACHABLE_SECONDS} s. "
                        "If its machine is up, logs/manager.log in the head's TRIALYARD_HOME says why."
                    )
