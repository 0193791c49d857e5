"""A blocking client of the manager, safe to share between threads."""

import queue
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, Self, TypeVar

import grpc

from trialyard.model.errors import TrialyardError
from trialyard.model.job_updates import Change
from trialyard.model.options import Options
from trialyard.model.request import Request
from trialyard.model.specs import job_number
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import HEADER, USER_HEADER, bearer, error_of, unix_user
from trialyard.rpc.manager_pb2_grpc import ResourceManagerStub
from trialyard.rpc.tokens import job_number_in, parse_token

Sent = TypeVar("Sent")
Received = TypeVar("Received")

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 256 * 2**20),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 2000),  # In spite of its name, how long one try to connect may take.
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # Neither a proxy nor a DNS lookup of service records: we talk to the cluster's own nodes only.
    ("grpc.enable_http_proxy", 0),
    ("grpc.service_config_disable_resolution", 1),
]


class Stream(Generic[Sent, Received]):
    """`send` never blocks. Iterating gives the manager's messages, or a `TrialyardError` on a break."""

    def __init__(self, client: "Client", method: Any, first: Sent) -> None:
        self._error_of = client.error_of
        self._outbox: queue.SimpleQueue[Sent | None] = queue.SimpleQueue()
        self._outbox.put(first)
        self._call = method(iter(self._outbox.get, None), metadata=client.metadata)

    @property
    def backlog(self) -> int:
        return self._outbox.qsize()

    def send(self, message: Sent) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        self._outbox.put(None)
        self._call.cancel()

    def __iter__(self) -> Iterator[Received]:
        try:
            yield from self._call
        except grpc.RpcError as failure:
            raise self._error_of(failure) from None
        finally:
            self.close()


class Client:
    """With `patient`, calls wait until their timeout for a manager that is restarting."""

    def __init__(self, address: str, token: str, timeout: float = 15, patient: bool = False) -> None:
        self.address, self.token, self.patient = address, token, patient
        self._timeout, self._token = timeout, parse_token(token)
        self.speak_for(unix_user())
        if self._token.prefix:
            credentials = grpc.ssl_channel_credentials(self._token.authority.encode())
            options = [*_CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", self._token.head_name)]
            self._channel = grpc.secure_channel(address, credentials, options)
        else:
            self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub: Any = ResourceManagerStub(self._channel)  # type: ignore[no-untyped-call]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def speak_for(self, user: str) -> None:
        """Whose the jobs are that it begins. It counts only with the cluster's own token."""
        self.metadata = (HEADER, bearer(self._token.secret)), (USER_HEADER, user.encode(errors="replace"))

    @property
    def is_of_a_job(self) -> bool:
        return job_number_in(self._token.secret) is not None

    @property
    def ray_variables(self) -> dict[str, str]:
        """What lets a caller that may attach do so. A job's processes have Ray's token from their node."""
        return {"RAY_AUTH_MODE": "token"} | (
            {} if self.is_of_a_job else {"RAY_AUTH_TOKEN": self._token.secret}
        )

    def error_of(self, failure: grpc.RpcError) -> TrialyardError:
        return error_of(failure, self.address, bool(self._token.prefix))

    def cluster(self) -> pb.Cluster:
        return self._call(self._stub.GetCluster, pb.GetClusterRequest(), pb.Cluster)

    def headed_cluster(self) -> pb.Cluster:
        """As `cluster`, but once it has a head node, whose agent needs a moment to find a new manager."""
        deadline = time.monotonic() + self._timeout
        while not (cluster := self.cluster()).head_id:
            if time.monotonic() > deadline:
                raise TrialyardError(f"The head node of {self.address} is not up. Try again in a moment.")
            time.sleep(0.1)
        return cluster

    def validate(self, request: Request | None, adaptive: bool, options: Options) -> pb.DryRun:
        message = pb.ValidateRequest(
            request=convert.request_to(request) if request else None,
            adaptive=adaptive,
            options=convert.options_to(options),
        )
        return self._call(self._stub.Validate, message, pb.DryRun)

    def snapshot(self, known_version: int = 0) -> pb.Snapshot:
        message = pb.GetSnapshotRequest(known_version=known_version)
        return self._call(self._stub.GetSnapshot, message, pb.Snapshot)

    def status(self, without_jobs: bool = False, all_jobs: bool = False) -> pb.Status:
        message = pb.GetStatusRequest(without_jobs=without_jobs, all_jobs=all_jobs, knows_paused=True)
        return self._call(self._stub.GetStatus, message, pb.Status)

    def job(self, id_or_name: str) -> pb.Job:
        return self._call(self._stub.GetJob, pb.JobName(job=id_or_name, knows_paused=True), pb.Job)

    def cancel(self, id_or_name: str) -> pb.Job:
        return self._call(self._stub.Cancel, pb.JobName(job=id_or_name), pb.Job)

    def drain(self, node: str, undo: bool = False) -> pb.Node:
        return self._call(self._stub.Drain, pb.DrainRequest(node=node, undo=undo), pb.Node)

    def remove_node(self, name: str, agent_pid: int) -> None:
        self._call(self._stub.RemoveNode, pb.NodeName(name=name, agent_pid=agent_pid), pb.NodeName)

    def issue_certificate(self, node: str, ip: str, public_key: bytes) -> bytes:
        message = pb.CertificateRequest(node=node, ip=ip, public_key=public_key)
        return self._call(self._stub.IssueCertificate, message, pb.Certificate).pem

    def add_user(self, name: str, is_admin: bool = False) -> str:
        """Returns the new token."""
        return self._call(self._stub.AddUser, pb.User(name=name, admin=is_admin), pb.User).token

    def users(self) -> list[pb.User]:
        return list(self._call(self._stub.ListUsers, pb.ListUsersRequest(), pb.Users).users)

    def remove_user(self, name: str) -> None:
        self._call(self._stub.RemoveUser, pb.User(name=name), pb.User)

    def reload(self, config: str | None = None, path: str = "") -> pb.Reloaded:
        return self._call(self._stub.Reload, pb.ReloadRequest(config=config, path=path), pb.Reloaded)

    def usage(self, by: str, since: float | None = None, until: float | None = None) -> pb.UsageReport:
        return self._call(
            self._stub.GetUsage, pb.UsageRequest(by=by, since=since, until=until), pb.UsageReport
        )

    def all_jobs(self) -> list[pb.Job]:
        """Oldest first. A job that moves into the history meanwhile is listed once."""
        jobs, before = {job_number(job.id): job for job in self.status(all_jobs=True).jobs}, 0
        while page := self._call(
            self._stub.ListPastJobs, pb.PastJobsRequest(before=before), pb.PastJobs
        ).jobs:
            jobs |= {job_number(job.id): job for job in page}
            before = job_number(page[-1].id)
        return [jobs[number] for number in sorted(jobs)]

    def submit(self, uploads: Iterator[pb.Upload]) -> pb.Job:
        """It has no time limit, since the link may be slow. Keepalive pings notice a silent head."""
        return self._long_call(self._stub.Submit, uploads)

    def steer(self, id_or_name: str, change: Change) -> pb.Steered:
        return self._call(self._stub.Steer, convert.change_to(id_or_name, change), pb.Steered)

    def wait(self, id_or_name: str, timeout: float) -> pb.Job:
        return self._long_call(self._stub.Wait, pb.JobName(job=id_or_name), timeout)

    def delete(self, id_or_name: str) -> pb.Job:
        """It has no time limit, since a job may have very many files."""
        return self._long_call(self._stub.Delete, pb.JobName(job=id_or_name))

    def read_log(self, request: pb.LogRequest) -> Iterator[pb.LogData]:
        return self._answers(self._stub.ReadLog, request)

    def download(self, request: pb.DownloadRequest) -> Iterator[pb.Files]:
        return self._answers(self._stub.Download, request)

    def run_agent(self, first: pb.AgentReport) -> Stream[pb.AgentReport, pb.AgentOrders]:
        return Stream(self, self._stub.RunAgent, first)

    def run_job(self, first: pb.JobReport) -> Stream[pb.JobReport, pb.JobNews]:
        return Stream(self, self._stub.RunJob, first)

    def start_exec(self, lease: pb.ExecLease) -> pb.ExecStarted:
        return self._call(self._stub.StartExec, lease, pb.ExecStarted)

    def relay_exec(self, hello: pb.ExecHello) -> Stream[pb.ExecFrame, pb.ExecFrame]:
        return Stream(self, self._stub.RelayExec, pb.ExecFrame(hello=hello))

    def _call(self, method: Any, message: object, _: type[Received]) -> Received:
        with self._translating_errors():
            answer: Received = method(
                message, metadata=self.metadata, timeout=self._timeout, wait_for_ready=self.patient
            )
        return answer

    def _long_call(self, method: Any, message: object, timeout: float | None = None) -> pb.Job:
        """Without the client's own time limit. So it is never patient, or it could wait for ever."""
        with self._translating_errors():
            job: pb.Job = method(message, metadata=self.metadata, timeout=timeout)
        return job

    def _answers(self, method: Any, message: object) -> Iterator[Any]:
        call = method(message, metadata=self.metadata)
        try:
            with self._translating_errors():
                yield from call
        finally:
            call.cancel()

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as failure:
            raise self.error_of(failure) from None
