"""The job of a `trialyard exec`: it waits in line, has the command run once, and ends with it."""

import os
import signal
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import NoReturn

from trialyard.client import terminal
from trialyard.client.exec_session import ExecSession, Signalled, handling
from trialyard.client.pinned_job import Loss, PinnedJob
from trialyard.model import limits
from trialyard.model.errors import TrialyardError
from trialyard.model.job_updates import JobEnded, LeaseEnded
from trialyard.model.options import Options
from trialyard.model.request import Request
from trialyard.model.slots import Ending
from trialyard.model.specs import JobSpec
from trialyard.processes import signal_name
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import UnreachableError
from trialyard.rpc.client import Client
from trialyard.rpc.exec_link import ExecLink
from trialyard.text import printable

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def execute(
    client: Client,
    name: str,
    request: Request,
    options: Options,
    arguments: Sequence[str],
    variables: Mapping[str, str],
) -> pb.ExecExit:
    """Runs the command with this process's standard streams and signals, so call it in the main thread."""
    spec = JobSpec(uuid.uuid4().hex, limits.check_name(name, "--name"), options, pinned=True, is_exec=True)
    try:
        with handling(_ENDING_SIGNALS, _raise_signalled):
            # An older head refuses this now, and not after a long wait in line.
            client.start_exec(pb.ExecLease())
            client.validate(request, False, options)
            return _ExecJob(client, spec, request).run(_command(arguments, variables))
    except Signalled as signalled:
        return pb.ExecExit(status=128 + signalled.number)


def _raise_signalled(number: int) -> NoReturn:
    raise Signalled(number)


def _command(arguments: Sequence[str], variables: Mapping[str, str]) -> pb.ExecCommand:
    if terminal.is_interactive():
        variables = {"TERM": os.environ.get("TERM", "dumb"), **variables}
    command = pb.ExecCommand(
        arguments=map(os.fsencode, arguments),
        variables=[os.fsencode(f"{name}={value}") for name, value in variables.items()],
    )
    with suppress(FileNotFoundError):
        command.folder = os.getcwdb()
    return command


class _ExecJob:
    def __init__(self, client: Client, spec: JobSpec, request: Request) -> None:
        self._client, self._spec, self._node = client, spec, ""
        self._session = ExecSession()
        self._job = PinnedJob(client, spec, request)

    def run(self, command: pb.ExecCommand) -> pb.ExecExit:
        try:
            lease = self._await_actor()
            hello = pb.ExecHello(lease=lease, is_client=True)
            with closing(ExecLink(self._client.address, self._client.token, hello)) as link:
                return self._session.run(link, command, self._finish)
        except Signalled as signalled:
            self._job.finish("cancelled", f"Its client got {signal_name(signalled.number)}.")
            raise
        except Exception as error:
            self._job.finish("failed", str(error))
            raise

    def _await_actor(self) -> pb.ExecLease:
        """The command is sent only afterwards, so until then any number of leases may come and go."""
        grants = self._job.grants()
        while True:
            granted = next(grants)
            self._node = granted.places[0].node
            lease = pb.ExecLease(key=self._spec.key, lease=granted.lease)
            # Other commands may be started before this one, so the manager may take longer than its limit.
            slow = Client(self._client.address, self._client.token, 2 * limits.EXEC_START_SECONDS)
            with slow, suppress(UnreachableError):
                answer = slow.start_exec(lease)
                if answer.started and self._job.hold(granted.lease, self._abort_for_loss):
                    return lease

    def _finish(self, ended: pb.ExecExit) -> None:
        if ended.status:
            self._job.finish("failed", f"Its command exited with status {ended.status}.")
        else:
            self._job.finish("finished")

    def _abort_for_loss(self, loss: Loss) -> None:
        title = f"{self._spec.name} ({self._job.id})"
        match loss:
            case JobEnded(_, "cancelled", reason):
                cause = f"{title} was cancelled. {reason}"
            case JobEnded(_, outcome, reason):
                cause = f"{title} has {outcome}: {reason}."
            case LeaseEnded(_, Ending.NODE_LOST):
                cause = f"{title} has failed: node {self._node} was lost."
            case LeaseEnded(_, ending):
                why = ending or "it ended while this client was out of touch"
                cause = f"{title} has lost its lease on node {self._node}: {why}."
            case _:
                cause = str(loss)
        self._session.abort(TrialyardError(printable(f"{cause} The command is not run again.")))
