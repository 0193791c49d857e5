"""A command of `trialyard exec` while it runs: our streams, signals and window size are made its own."""

import math
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from trialyard.client import terminal
from trialyard.descriptors import write_all
from trialyard.model.errors import TrialyardError
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.exec_link import CONTROL, STDERR, STDIN, STDOUT, ExecLink, Lane

_FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_WAKE_SECONDS = 0.1
_KILLED_OUTPUT_SECONDS = 3
"""How long the output of a command that died of our signal waits for its reader. Whoever sent the signal may
be that reader, waiting for us to exit."""
_STREAM_NAMES = {1: "standard output", 2: "standard error"}


class Signalled(BaseException):
    """A signal ends the client itself, and with it the job."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def handling(numbers: Sequence[int], handler: Callable[[int], None]) -> Iterator[None]:
    """SIGHUP stays ignored under `nohup`."""
    before: dict[int, Any] = {}
    try:
        for number in numbers:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                before[number] = signal.signal(number, lambda received, _: handler(received))
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


class ExecSession:
    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[pb.ExecExit | BaseException | int] = queue.SimpleQueue()
        """The command's end, an error that ends the session, or a signal to pass on."""
        self._forwarded: set[int] = set()
        self._write_error: TrialyardError | None = None

    def abort(self, error: TrialyardError) -> None:
        """Makes `run` raise the error. Any thread may call it."""
        self._inbox.put(error)

    def run(
        self, link: ExecLink, command: pb.ExecCommand, on_exit: Callable[[pb.ExecExit], None]
    ) -> pb.ExecExit:
        """Returns once all the output is written. `on_exit` is called before, once all of it has arrived."""
        with ExitStack() as stack:
            with ExitStack() as while_running:
                # With a terminal Ctrl-C is a key, and a shell would ignore SIGTERM, so signals end us.
                is_interactive = terminal.is_interactive()
                handled = [signal.SIGWINCH] if is_interactive else _FORWARDED_SIGNALS
                while_running.enter_context(handling(handled, self._inbox.put))
                if is_interactive:
                    stack.enter_context(terminal.raw_mode())
                    command.terminal.CopyFrom(_window_size())
                command.merge_stderr = os.path.sameopenfile(1, 2)
                link.send(pb.ExecFrame(command=command))
                outputs = {STDOUT: 1} if command.merge_stderr else {STDOUT: 1, STDERR: 2}
                writers = [_start_thread(self._write_output, link, lane, fd) for lane, fd in outputs.items()]
                _start_thread(self._send_input, link, is_interactive)
                _start_thread(self._receive_exit, link)
                ended = self._await_exit(link)
            on_exit(ended)
            patience = _KILLED_OUTPUT_SECONDS if ended.status - 128 in self._forwarded else math.inf
            deadline = time.monotonic() + patience
            for writer in writers:
                while writer.is_alive() and time.monotonic() < deadline:
                    writer.join(_WAKE_SECONDS)
        if self._write_error:
            raise self._write_error
        return ended

    def _await_exit(self, link: ExecLink) -> pb.ExecExit:
        while True:
            try:
                # The kernel may hand a signal to any thread, and its handler runs only once this one wakes.
                received = self._inbox.get(timeout=_WAKE_SECONDS)
            except queue.Empty:
                continue
            match received:
                case pb.ExecExit() as ended:
                    return ended
                case BaseException() as error:
                    raise error
                case signal.SIGWINCH:
                    link.send(pb.ExecFrame(resize=_window_size()))
                case int(number):
                    self._forwarded.add(number)
                    link.send(pb.ExecFrame(signal=number))

    def _receive_exit(self, link: ExecLink) -> None:
        if frame := next(link.receive(CONTROL), None):
            self._inbox.put(frame.exit)

    def _send_input(self, link: ExecLink, is_interactive: bool) -> None:
        try:
            link.send_data(STDIN, self._input(is_interactive))
        except OSError as error:
            # Sending the end of the stream would pass off a part of the input as the whole.
            self.abort(TrialyardError(f"Standard input cannot be read: {error.strerror}."))

    def _input(self, is_interactive: bool) -> Iterator[bytes]:
        yield from terminal.input_chunks()
        if is_interactive:
            # In raw mode Ctrl-D is a key like any other, so the input ends only if the terminal is closed.
            self._inbox.put(Signalled(signal.SIGHUP))

    def _write_output(self, link: ExecLink, lane: Lane, fd: int) -> None:
        chunks = link.receive_data(lane)
        try:
            for data in chunks:
                write_all(fd, data)
        except BrokenPipeError:
            link.send(pb.ExecFrame(broken=lane))
            for _ in chunks:
                pass
        except OSError as error:
            self._write_error = TrialyardError(
                f"The command's {_STREAM_NAMES[fd]} cannot be written: {error.strerror}."
            )
            self.abort(self._write_error)


def _start_thread(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="exec", daemon=True)
    thread.start()
    return thread


def _window_size() -> pb.TerminalSize:
    rows, columns = terminal.window_size()
    return pb.TerminalSize(rows=rows, columns=columns)
