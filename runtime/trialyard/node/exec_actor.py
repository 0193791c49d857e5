"""The actor that runs the command of a `trialyard exec`, and carries its streams to and from the client."""

import itertools
import os
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress

from trialyard import processes
from trialyard.descriptors import read_chunks, write_all
from trialyard.model.slots import Ending
from trialyard.private_files import RAY_TOKEN_FILE_VARIABLE
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.exec_link import CONTROL, STDERR, STDIN, STDOUT, ExecLink, Lane
from trialyard.worker.exec_process import ExecProcess, NotStartedError
from trialyard.worker.metering import ask_agent

_LEFTOVER_SECONDS = 1
"""How long what a command has left running may go on writing its output, as the `tee` of `> >(tee log)`."""


class ExecActor:
    def serve(self, address: str, token: str, may_attach: bool, key: str, lease: int) -> None:
        """Runs the one command that the client sends. It returns only once the lease has ended."""
        # With its job's token, what the command submits belongs to the command's owner.
        os.environ.update(TRIALYARD_ADDRESS=address, TRIALYARD_TOKEN=token)
        if not may_attach:
            del os.environ[RAY_TOKEN_FILE_VARIABLE]
        hello = pb.ExecHello(lease=pb.ExecLease(key=key, lease=lease))
        with closing(ExecLink(address, token, hello)) as link:
            frames = link.receive(CONTROL)
            if first := next(frames, None):
                try:
                    running = _Running(link, first.command, lease)
                except NotStartedError as error:
                    link.send(pb.ExecFrame(exit=pb.ExecExit(status=error.status, error=str(error))))
                    running = None
                for frame in frames:
                    if running:
                        running.obey(frame)


class _Running:
    def __init__(self, link: ExecLink, command: pb.ExecCommand, lease: int) -> None:
        self._link, self._lease = link, lease
        size = command.terminal
        self._process = process = ExecProcess(
            [os.fsdecode(each) for each in command.arguments],
            dict(os.fsdecode(each).split("=", 1) for each in command.variables),
            os.fsdecode(command.folder),
            (size.rows, size.columns) if command.HasField("terminal") else None,
            command.merge_stderr,
        )
        self._broken: set[Lane] = set()
        self._is_over = False
        outputs = {STDOUT: process.stdout, STDERR: process.stderr}
        self._senders = [_spawn(self._send_output, lane, fd) for lane, fd in outputs.items() if fd]
        _spawn(self._feed_input)
        _spawn(self._await_exit)

    def obey(self, frame: pb.ExecFrame) -> None:
        if frame.HasField("signal"):
            self._process.send_signal(frame.signal)
        elif frame.HasField("resize"):
            self._process.resize((frame.resize.rows, frame.resize.columns))
        elif frame.HasField("broken"):
            self._broken.add(frame.broken)

    def _feed_input(self) -> None:
        # The command need not read all of its input. The client then stops reading too, for want of room.
        with suppress(OSError):
            for data in self._link.receive_data(STDIN):
                write_all(self._process.stdin, data)
        os.close(self._process.stdin)

    def _send_output(self, lane: Lane, fd: int) -> None:
        chunks = read_chunks(fd, lambda: self._is_over or lane in self._broken)
        self._link.send_data(lane, itertools.takewhile(lambda _: lane not in self._broken, chunks))
        os.close(fd)

    def _await_exit(self) -> None:
        status = self._process.wait()
        self._link.double_window()
        deadline = time.monotonic() + _LEFTOVER_SECONDS
        for sender in self._senders:
            sender.join(max(0, deadline - time.monotonic()))
        if any(sender.is_alive() for sender in self._senders):
            # A daemon may hold the pipes open, or fill them, for ever.
            ours = processes.mark_of()
            processes.kill_until_gone(lambda mark: mark == ours)
            self._is_over = True
            for sender in self._senders:
                sender.join()
        # If it was killed for memory, the manager ends the job, with a reason that says more than its status.
        if ask_agent(self._lease)[1] != Ending.OUT_OF_MEMORY:
            self._link.send(pb.ExecFrame(exit=pb.ExecExit(status=status)))


def _spawn(work: Callable[..., None], *arguments: object) -> threading.Thread:
    """If `work` raises, the actor exits, which fails the job. The client would otherwise wait for ever."""

    def run() -> None:
        try:
            work(*arguments)
        except Exception:
            traceback.print_exc()
            os._exit(1)

    thread = threading.Thread(target=run, name="exec", daemon=True)
    thread.start()
    return thread
