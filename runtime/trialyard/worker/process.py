"""The supervisor's hold on one runner: its channel, its output and its end."""

import os
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trialyard import processes
from trialyard.trial.channel import Channel
from trialyard.trial.session import STOP_SIGNAL
from trialyard.worker.launching import Exit, Launcher
from trialyard.worker.output import Lines

_WAIT_SECONDS = 0.1
_PIPE_BYTES = 2**16


class RunnerDiedError(Exception):
    pass


class RunnerProcess:
    def __init__(self, listener: socket.socket, launcher: Launcher, show: Callable[[str], None]) -> None:
        self._launcher, self._show = launcher, show
        self._lines = Lines()
        launcher.launch()
        link, self.pid = self._accept(listener)
        self._output, theirs = os.pipe()
        os.set_blocking(self._output, False)
        with suppress(ConnectionError):
            socket.send_fds(link, [b"."], [theirs])
        # We keep the other end open too, so that a trial that closes its output does not make us spin.
        self._their_output = theirs
        self._channel = Channel(link.detach())
        self._readable = select.poll()
        for fd in (self._output, self._channel.fileno()):
            self._readable.register(fd, select.POLLIN)
        try:
            self.inherited_bytes: int = self._channel.recv()
        except (EOFError, OSError):
            self.finish()
            raise RunnerDiedError from None

    def send(self, message: object) -> None:
        with suppress(OSError):
            self._channel.send(message)

    def receive(self) -> Any:
        """The next message, or None after a moment without one. What it sent before it died comes first."""
        ready = dict(self._readable.poll(_WAIT_SECONDS * 1000))
        if self._output in ready:
            self._read_output()
        # Its own children may hold the channel open, so the end of the channel is not the only sign.
        if self._channel.fileno() not in ready and processes.is_running(self.pid):
            return None
        try:
            if self._channel.fileno() in ready or self._channel.poll():
                return self._channel.recv()
        except (EOFError, OSError):
            pass
        raise RunnerDiedError

    def flush_output(self) -> None:
        self._read_output()
        if text := self._lines.flush():
            self._show(text)

    def interrupt(self) -> None:
        """Has it look for a `Stop` in its channel."""
        with suppress(ProcessLookupError):
            os.kill(self.pid, STOP_SIGNAL)

    def kill(self) -> None:
        self._launcher.kill(self.pid)

    def finish(self) -> Exit:
        self._channel.close()
        ended = self._launcher.finish(self.pid)
        self.flush_output()
        os.close(self._output)
        os.close(self._their_output)
        return ended

    def _accept(self, listener: socket.socket) -> tuple[socket.socket, int]:
        listener.settimeout(_WAIT_SECONDS)
        while True:
            try:
                link, _ = listener.accept()
            except TimeoutError:
                if self._launcher.has_exited():
                    self._launcher.finish(None)
                    raise RunnerDiedError from None
                continue
            pid, user = processes.peer_of(link)
            # An abstract socket has no file whose mode would keep other users out.
            if user == os.geteuid():
                link.setblocking(True)
                return link, pid
            link.close()

    def _read_output(self) -> None:
        with suppress(BlockingIOError):
            if text := self._lines.add(os.read(self._output, _PIPE_BYTES)):
                self._show(text)
