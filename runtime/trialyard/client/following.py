"""Waits for a job, and reads its log, from any machine. Both outlast a head that is away for a while."""

import codecs
import math
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trialyard.model.errors import BAD_INPUT_STATUS, InfeasibleError, InvalidRequestError, TrialyardError
from trialyard.model.job_updates import Change
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import AccessError, UnreachableError
from trialyard.rpc.client import Client
from trialyard.rpc.records import ACTIVE, SCRIPT, is_kept
from trialyard.storage import folder
from trialyard.storage.output_log import read_log
from trialyard.text import printable, printable_lines

_CALL_SECONDS, _RETRY_SECONDS = 15, 0.25
_NOTICE_AFTER_SECONDS = 5
"""A manager that restarts is back within this time, so a shorter outage is not worth a word to the user."""
_PAST_ANY_END = 2**60
"""Reading a log from this offset shows whether the head can read it, and transfers nothing."""


class WaitTimeoutError(TrialyardError, TimeoutError):
    pass


def title_of(job: pb.Job) -> str:
    return printable(f"{job.spec.name} ({job.id})")


def until_over(client: Client, job: pb.Job, timeout: float | None = None) -> pb.Job:
    deadline, outage = time.monotonic() + (math.inf if timeout is None else timeout), _Outage(client)
    while not job.over:
        if (left := deadline - time.monotonic()) <= 0:
            raise WaitTimeoutError(f"{title_of(job)} is still {job.state} after {timeout:g} s. It goes on.")
        try:
            latest = client.wait(job.id, min(left, _CALL_SECONDS))
        except UnreachableError:
            if time.monotonic() < deadline:
                outage.wait()
            continue
        job, outage = _same_job(latest, job), _Outage(client)
    return job


def look_up_again(client: Client, job: pb.Job) -> pb.Job:
    return _same_job(client.job(job.id), job)


def _same_job(found: pb.Job, meant: pb.Job) -> pb.Job:
    """Ids start again from 1 in a cluster whose head has a new store."""
    if found.uid != meant.uid:
        raise TrialyardError(f"The cluster was started anew, and its {meant.id} is another job now.")
    return found


def is_served(client: Client, job: pb.Job) -> bool:
    """Whether the head sends the job's files. It may not be allowed to read those of another Unix user."""
    if is_kept(job) or not job.on_head:
        return job.on_head
    try:
        list(client.read_log(pb.LogRequest(job=job.id, offset=_PAST_ANY_END)))
    except (UnreachableError, AccessError):
        raise
    except TrialyardError:
        return False
    return True


def error_of_job(job: pb.Job) -> TrialyardError | None:
    """What `ty.run` would have raised. A sweep that finished has none, even if some of its trials failed."""
    if job.state not in ("failed", "cancelled"):
        return None
    kind = InfeasibleError if job.exit_status == BAD_INPUT_STATUS and job.kind != SCRIPT else TrialyardError
    verb = "was cancelled" if job.state == "cancelled" else "failed"
    return kind(f"{title_of(job)} {verb}. {printable_lines(job.reason)}".strip())


def local_experiment(job: pb.Job) -> Path:
    """For a job whose files the head cannot serve, since its driver is attached on another machine."""
    if not job.spec.path:
        raise TrialyardError(f"{title_of(job)} is not a sweep, so it has no log or results of its own.")
    if not (Path(job.spec.path) / folder.DATABASE).is_file():
        raise TrialyardError(
            f"{title_of(job)} keeps its log and results in {printable(job.spec.path)} on its driver's "
            f"machine, and they cannot be read on {socket.gethostname()}. Those of a submitted job can be "
            "read from anywhere."
        )
    folder.check_is_of_job(Path(job.spec.path), job.uid, title_of(job))
    return Path(job.spec.path)


def log_of(
    client: Client,
    job: pb.Job,
    trial: int | None = None,
    follow: bool = False,
    terminal: bool = False,
    offset: int = 0,
) -> Iterator[bytes]:
    """With `follow` it ends when the job is over. The other arguments are those of `LogRequest`."""
    if not is_served(client, job):
        yield from read_log(local_experiment(job), trial, follow)
        return
    request = pb.LogRequest(job=job.id, trial=trial, follow=follow, terminal=terminal, offset=offset)
    outage = _Outage(client)
    while True:
        try:
            for message in client.read_log(request):
                request.offset, outage = request.offset + len(message.data), _Outage(client)
                yield message.data
            return
        except UnreachableError:
            if not follow:
                raise
            outage.wait()


def show_until_over(client: Client, job: pb.Job, offset: int = 0) -> pb.Job:
    """Prints what a submitted job's driver would show on a terminal."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    for data in log_of(client, job, follow=True, terminal=True, offset=offset):
        print(decode(data), end="", flush=True)
    return until_over(client, client.job(job.id))


def cancel_gracefully(client: Client, job: pb.Job) -> pb.Job:
    """Adaptive trials get their grace period to checkpoint first, unless Ctrl-C comes again."""
    with suppress(KeyboardInterrupt, InvalidRequestError):
        if job.spec.adaptive and client.steer(job.id, Change(paused=True)).job.running:
            print(
                "Stopping: waiting for the trials to checkpoint. Interrupt again to stop now.",
                file=sys.stderr,
            )
            while (latest := client.job(job.id)).state in ACTIVE and latest.running:
                time.sleep(_RETRY_SECONDS)
    return until_over(client, client.cancel(job.id))


class _Outage:
    """While the head does not answer, `wait` pauses before each new try, and tells the user once."""

    def __init__(self, client: Client) -> None:
        self._address, self._notice_at = client.address, -math.inf

    def wait(self) -> None:
        if self._notice_at == -math.inf:
            self._notice_at = time.monotonic() + _NOTICE_AFTER_SECONDS
        elif time.monotonic() > self._notice_at:
            self._notice_at = math.inf
            print(
                f"The head at {self._address} does not answer. Waiting for it.", file=sys.stderr, flush=True
            )
        time.sleep(_RETRY_SECONDS)
