"""The gRPC methods that send a job's logs and files. None of their waiting for the disk is in the manager's
own thread, and a client that reads slowly holds up nothing but its own call.
"""

import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path

from trialyard.manager import file_sender
from trialyard.manager.loop import Manager
from trialyard.manager.permissions import Caller
from trialyard.manager.service import Context
from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.model.messages import trial_id
from trialyard.model.specs import uid_of
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.files import inner_path
from trialyard.scheduler.state import Job
from trialyard.storage import folder, job_folder
from trialyard.storage.output_log import log_path, read_inside
from trialyard.worker.pieces import WIRE_BYTES

_DOWNLOADS = 32
"""At once. Each has a process, and the others wait their turn."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 0.5


class Downloads:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._turns = asyncio.Semaphore(_DOWNLOADS)

    async def ReadLog(self, message: pb.LogRequest, caller: Caller, context: Context) -> None:
        job = self._manager.jobs.find(message.job, caller)
        top, path = await self._log_of(job, message)
        offset, pause, is_last = message.offset, _FIRST_PAUSE_SECONDS, False
        while not is_last:
            # Asked before reading, so that the driver's last words are not missed.
            is_last = not message.follow or (job.is_over and not await _has_attached_driver(job))
            while data := await asyncio.to_thread(_read, top, path, offset):
                await context.write(pb.LogData(data=data))
                offset, pause = offset + len(data), _FIRST_PAUSE_SECONDS
                if len(data) < WIRE_BYTES:
                    break
            await asyncio.sleep(0 if is_last else pause)
            pause = min(pause * 1.2, _LONGEST_PAUSE_SECONDS)

    async def Download(self, message: pb.DownloadRequest, caller: Caller, context: Context) -> None:
        job = self._manager.jobs.find(message.job, caller)
        if message.script_folder != job.is_script:
            what = "a script, and has no experiment of its own" if job.is_script else "not a script"
            raise InvalidRequestError(f"{job.title} is {what}.")
        for path in message.paths:
            inner_path(path)
        top = Path(job.spec.path) if job.is_script else await experiment_of(job)
        async with self._turns:
            await _relay(top, message, context)

    async def _log_of(self, job: Job, message: pb.LogRequest) -> tuple[Path, Path]:
        """The folder that the log must be inside, and the log."""
        trial = message.trial if message.HasField("trial") else None
        if trial is None and job.hosting and (job.is_script or message.terminal):
            return (own := Path(job.hosting.submission.folder)), own / job_folder.TERMINAL
        if trial is not None and (job.is_script or 0 < job.trials <= trial):
            raise InvalidRequestError(f"{job.title} has no {trial_id(trial)}.")
        return (experiment := await experiment_of(job)), log_path(experiment, trial)


async def experiment_of(job: Job) -> Path:
    """An attached job's path is whatever its driver said, so it is served only if it is an experiment."""
    if job.trials and not job.spec.path:
        log = f" Its output is in `trialyard logs {job.spec.script}`." if job.spec.script else ""
        raise TrialyardError(
            f"{job.title} is a trainer of Ray Train, so its results are under its RunConfig's storage_path, "
            f"and it has no log of its own.{log}"
        )
    path = Path(job.spec.path)
    is_here = (job.on_head or job.is_kept) and path.is_absolute()
    if not (is_here and await asyncio.to_thread(os.path.isfile, path / folder.DATABASE)):
        raise TrialyardError(f"The head has no experiment of {job.title}, or may not read it: {path}.")
    if not job.hosting:
        await asyncio.to_thread(folder.check_is_of_job, path, uid_of(job.spec.key), job.title)
    return path


async def _has_attached_driver(job: Job) -> bool:
    return not job.hosting and await asyncio.to_thread(folder.has_driver, Path(job.spec.path))


def _read(top: Path, path: Path, offset: int) -> bytes:
    return read_inside(top.resolve(), path, offset, WIRE_BYTES)


async def _relay(top: Path, message: pb.DownloadRequest, context: Context) -> None:
    pipe = asyncio.subprocess.PIPE
    command = [sys.executable, "-P", "-m", file_sender.__name__, str(top)]
    sender = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, stderr=pipe, limit=WIRE_BYTES
    )
    assert sender.stdin and sender.stdout and sender.stderr
    try:
        sender.stdin.write(message.SerializeToString())
        sender.stdin.close()
        with suppress(asyncio.IncompleteReadError):
            while True:
                (size,) = file_sender.LENGTH.unpack(await sender.stdout.readexactly(file_sender.LENGTH.size))
                await context.write(await sender.stdout.readexactly(size))
        error = (await sender.stderr.read()).decode(errors="replace").strip().rpartition("\n")[2]
        if status := await sender.wait():
            raise TrialyardError(error or f"The head's process for this download ended with status {status}.")
    finally:
        with suppress(ProcessLookupError):
            sender.terminate()
        await sender.stdout.read()
