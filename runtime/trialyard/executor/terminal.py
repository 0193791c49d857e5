"""The driver's standard output and error, written on a thread so that a stuck reader holds up no trial."""

import fcntl
import sys
import threading
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

_BACKLOG_CHARACTERS = 8 * 2**20
_WRITE_CHARACTERS = 4096
"""Small, so that even a slow reader lets some write finish now and then."""
_STALL_SECONDS = 2
_LARGE_PIPE_BYTES = 2**20
_LAST_BYTES = 400 * 2**10
"""What surely fits into the large pipe, whose pages a run of writes may leave half empty."""


class Terminal:
    """What does not fit the backlog is left out, with a line that says where the whole output is."""

    def __init__(self, is_live: bool, log_name: str) -> None:
        self._gap = f"\n[Some output is left out here, since nobody was reading. It is all in {log_name}]\n"
        self._changed = threading.Condition()
        self._backlog: deque[tuple[str, bool]] = deque()
        self._size, self._is_closed = 0, False
        self._frame: RenderableType | None = None
        self._live: Live | None = None
        if is_live:
            from rich import live

            self._live = live.Live(auto_refresh=False, transient=True)
        self._writer = threading.Thread(target=self._write_for_ever, name="trialyard-terminal", daemon=True)
        self._writer.start()

    def write(self, text: str, to_stderr: bool) -> None:
        with self._changed:
            if self._size >= _BACKLOG_CHARACTERS and not to_stderr:
                if self._backlog[-1][0] is not self._gap:
                    self._add(self._gap, to_stderr)
            elif self._size < 2 * _BACKLOG_CHARACTERS:
                for start in range(0, len(text), _WRITE_CHARACTERS):
                    self._add(text[start : start + _WRITE_CHARACTERS], to_stderr)

    def draw(self, frame: "RenderableType") -> None:
        """Replaces the live table."""
        with self._changed:
            self._frame = frame
            self._changed.notify()

    def close(self) -> None:
        """Returns once all is written, or once the reader has taken nothing for a while."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        size = None
        while self._writer.is_alive() and size != self._size:
            size = self._size
            self._writer.join(_STALL_SECONDS)
        if self._writer.is_alive():
            self._give_up()

    def _give_up(self) -> None:
        """A write that is stuck holds the stream's lock, so Python could neither print a traceback nor exit.
        A larger pipe lets that write finish, and holds the end of the backlog for a reader that comes back.
        """
        with self._changed:
            size, dropped = sum(_encoded_size(text) for text, _ in self._backlog), False
            while size > _LAST_BYTES:
                size, dropped = size - _encoded_size(self._backlog.popleft()[0]), True
            if dropped:
                self._backlog.appendleft((self._gap, False))
        for descriptor in (1, 2):
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _LARGE_PIPE_BYTES)
        self._writer.join(_STALL_SECONDS)

    def _add(self, text: str, to_stderr: bool) -> None:
        self._backlog.append((text, to_stderr))
        self._size += len(text)
        self._changed.notify()

    def _write_for_ever(self) -> None:
        # A closed pipe or a terminal that went away must not end a sweep. Rich exits at a closed pipe.
        harmless = suppress(OSError, ValueError, SystemExit)
        with harmless:
            if self._live:
                self._live.start()
                # Rich hides it, and Ctrl-Z would leave the shell without one.
                self._live.console.show_cursor(True)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or self._frame or self._is_closed)
                text, to_stderr = self._backlog.popleft() if self._backlog else ("", False)
                self._size -= len(text)
                frame, self._frame = self._frame, None
            if not (text or frame):
                break
            with harmless:
                if text:
                    print(text, end="", file=sys.stderr if to_stderr else sys.stdout, flush=text[-1] == "\n")
                if frame and self._live:
                    self._live.update(frame, refresh=True)
        with harmless:
            if self._live:
                self._live.stop()


def _encoded_size(text: str) -> int:
    return len(text.encode(errors="backslashreplace"))
