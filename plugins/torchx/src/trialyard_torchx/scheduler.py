"""What TorchX calls. The signatures serve both its release 0.7.0 and its nightly, which passes more."""

import builtins
import logging
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from datetime import datetime
from typing import Any, NamedTuple

from torchx.schedulers.api import DescribeAppResponse, ListAppResponse, Scheduler, Stream, filter_regex
from torchx.specs import NONE, AppDef, AppDryRunInfo, AppState, ReplicaStatus, Role, RoleStatus
from torchx.workspace.api import WorkspaceMixin

import trialyard as ty
from trialyard.client import connection
from trialyard.client.following import log_of, until_over
from trialyard.model.messages import trial_id
from trialyard.model.quantities import CPU, GPU, MEMORY, plain
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.client import Client
from trialyard.rpc.records import ACTIVE
from trialyard_torchx import stored, workspace
from trialyard_torchx.options import Options
from trialyard_torchx.replica import label
from trialyard_torchx.request import Request, request_of, validate

_log = logging.getLogger(__name__)

_TRIAL_SECONDS = 10
"""TorchX asks for the status every second, and reading the trial costs the head a download."""
_STATES = {
    "waiting": AppState.PENDING,
    "paused": AppState.PENDING,
    "running": AppState.RUNNING,
    "finished": AppState.SUCCEEDED,
    "failed": AppState.FAILED,
    "cancelled": AppState.CANCELLED,
}


class _SeenTrial(NamedTuple):
    trial: ty.Trial | None
    job_was: tuple[str, int]
    at: float


class TrialyardScheduler(WorkspaceMixin, Scheduler):  # type: ignore[misc]
    def __init__(self, session_name: str) -> None:
        super().__init__("trialyard", session_name)
        self._merged_workspaces = ExitStack()
        self._apps: dict[str, AppDef] = {}
        self._trials: dict[str, _SeenTrial] = {}

    def close(self) -> None:
        self._merged_workspaces.close()

    def _run_opts(self) -> Options:
        return Options()

    def build_workspace_and_update_role(self, role: Role, folder: str, cfg: Mapping[str, Any]) -> None:
        """It only notes the folder, since TorchX calls it for a dry run too."""
        if warning := workspace.check_image(role.image):
            _log.warning(warning)
        role.image = workspace.image_of(folder)

    def caching_build_workspace_and_update_role(
        self, role: Role, cfg: Mapping[str, Any], build_cache: object
    ) -> None:
        """The nightly's own would remove the folder that it merges several into before it is shipped."""
        folder = str(role.workspace)
        if not role.workspace.is_unmapped_single_project():
            folder = self._merged_workspaces.enter_context(tempfile.TemporaryDirectory(prefix="trialyard-"))
            role.workspace.merge_into(folder)
        self.build_workspace_and_update_role(role, folder, cfg)

    def _submit_dryrun(self, app: AppDef, cfg: Mapping[str, Any]) -> AppDryRunInfo:
        request = request_of(app, cfg)
        _client()  # With no cluster, `validate` would start an embedded one.
        validate(request)
        for warning in request.warnings:
            _log.warning(warning)
        return AppDryRunInfo(request, str)

    def schedule(self, dryrun_info: AppDryRunInfo) -> str:
        """Each call makes a new app."""
        request: Request = dryrun_info.request
        app_id = stored.new_app_id(request.name)
        ty.submit(
            stored.command_of(app_id, request.command, request.description),
            name=app_id,
            resources=request.resources,
            adaptive=request.adaptive,
            options=request.options,
            max_failures=request.max_failures,
            runtime_env=request.runtime_env,
        )
        return app_id

    def describe(self, app_id: str) -> DescribeAppResponse | None:
        if not (job := _job_of(app_id)):
            return None
        app, trial, state = self._app_of(job), self._trial_of(job), _state_of(job)
        if state == AppState.SUCCEEDED and trial and trial.status == "stopped":
            state = AppState.CANCELLED  # By `trialyard cancel --trial`.
        attempts, (role,) = trial.attempts if trial else [], app.roles
        # The store knows only the node of replica 0.
        replicas = [
            ReplicaStatus(number, state, role.name, attempts[-1].node_name if attempts and not number else "")
            for number in range(_replicas_now(job, role))
        ]
        error = trial.error if trial and state == AppState.FAILED else ""
        paused = "It is paused." * (job.state == "paused")
        described = DescribeAppResponse(
            app_id=app_id,
            state=state,
            num_restarts=max(0, len(attempts) - 1),
            msg=error or job.reason or paused or job.waiting_reason or NONE,
            roles_statuses=[RoleStatus(role.name, replicas)],
            roles=app.roles,
        )
        described.metadata = app.metadata  # TorchX 0.7.0 has no such argument.
        return described

    def list(self, cfg: Mapping[str, Any] | None = None) -> builtins.list[ListAppResponse]:
        """Every app that the head keeps, whatever its queue."""
        jobs = filter(stored.is_app, _client().all_jobs())
        listed = [ListAppResponse(job.spec.name, _state_of(job)) for job in jobs]
        for each in listed:
            each.name = stored.name_in(each.app_id)  # TorchX 0.7.0 has no such argument.
        return listed

    def exists(self, app_id: str) -> bool:
        return _job_of(app_id) is not None

    def _cancel_existing(self, app_id: str) -> None:
        _client().cancel(app_id)

    def _delete_existing(self, app_id: str) -> None:
        client = _client()
        client.delete(until_over(client, client.cancel(app_id)).id)

    def log_iter(
        self,
        app_id: str,
        role_name: str,
        k: int = 0,
        regex: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        should_tail: bool = False,
        streams: Stream | None = None,
    ) -> Iterable[str]:
        """The lines of all of the replica's attempts."""
        if since or until:
            raise ty.InvalidRequestError("trialyard's logs have no times, so since and until cannot be used.")
        job = _client().job(app_id)
        (role,) = self._app_of(job).roles
        if role_name != role.name or k not in range(role.num_replicas):
            raise ty.InvalidRequestError(
                f"{app_id} has no replica {role_name}/{k}. Its role is {role.name}, and its last replica is "
                f"{role.num_replicas - 1}."
            )
        are_stderr = {Stream.STDOUT: [False], Stream.STDERR: [True]}.get(streams, [False, True])
        # The job's log, since the trial's own repeats the last lines in each error.
        starts = [f"({trial_id(0)}) {label(k, is_stderr)}" for is_stderr in are_stderr]
        # The driver of a job that has just ended may still be writing.
        chunks = log_of(_client(), job, follow=should_tail or job.state not in ACTIVE)
        lines = (line[len(start) :] for line in _lines(chunks) for start in starts if line.startswith(start))
        filtered: Iterable[str] = filter_regex(regex, lines) if regex else lines
        return filtered

    def _app_of(self, job: pb.Job) -> AppDef:
        if job.uid not in self._apps:
            self._apps[job.uid] = stored.app_of(_client(), job)
        return self._apps[job.uid]

    def _trial_of(self, job: pb.Job) -> ty.Trial | None:
        """None until the job has had a driver."""
        seen, job_is, now = self._trials.get(job.uid), (job.state, job.running), time.monotonic()
        if not seen or seen.job_was != job_is or now > seen.at + _TRIAL_SECONDS:
            trial = next(iter(ty.Job(_client(), job).results()), None)
            seen = self._trials[job.uid] = _SeenTrial(trial, job_is, now)
        return seen.trial


def create_scheduler(session_name: str, **_: object) -> TrialyardScheduler:
    """TorchX passes each of the variables TORCHX_* as an argument, to whichever scheduler it makes."""
    return TrialyardScheduler(session_name)


def _client() -> Client:
    return connection.started().client


def _job_of(app_id: str) -> pb.Job | None:
    client = _client()
    try:
        job = client.job(app_id)
    except ty.InvalidRequestError:
        return None
    return job if stored.is_app(job) else None


def _state_of(job: pb.Job) -> AppState:
    """A job has `finished` even if its trial failed, and one that is paused lets its trial run on."""
    if job.state == "finished" and job.exit_status:
        return AppState.FAILED
    return AppState.RUNNING if job.state == "paused" and job.running else _STATES[job.state]


def _replicas_now(job: pb.Job, role: Role) -> int:
    """For a range, that is told by what the job holds. While it holds nothing, this is the most."""
    held, resource = plain(job.held), role.resource
    each = {CPU: resource.cpu, GPU: resource.gpu, MEMORY: resource.memMB * 2**20}
    counts = (round(held[name] / amount) for name, amount in each.items() if amount > 0 and name in held)
    return int(min(next(counts, role.num_replicas), role.num_replicas))


def _lines(chunks: Iterable[bytes]) -> Iterator[str]:
    unfinished = b""
    for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        yield from (line.decode(errors="replace") + "\n" for line in lines)
