"""Reading and writing file descriptors that are pipes, terminals or files, blocking or not."""

import errno
import os
import select
import time
from collections.abc import Callable, Iterator

CHUNK_BYTES = 2**18
TERMINAL_CHUNK_BYTES = 2**15
"""Smaller, so that little output is still on its way to a slow terminal after Ctrl-C."""
_GATHER_SECONDS = 0.01
_POLL_SECONDS = 0.1


def read_chunks(fd: int, is_over: Callable[[], bool] = lambda: False) -> Iterator[bytes]:
    """Until the end of the file, or until `is_over` and there is nothing to read.

    What follows a pause is passed on at once. What follows another chunk closely is gathered, since each
    chunk is a message that the manager has to relay, and a loop of prints would make thousands a second.
    """
    is_terminal = os.isatty(fd)
    size = TERMINAL_CHUNK_BYTES if is_terminal else CHUNK_BYTES
    readable = select.poll()
    readable.register(fd, select.POLLIN)
    chunk, due = bytearray(), 0.0
    while True:
        was_over = is_over()
        wait = 0 if was_over else max(0, due - time.monotonic()) if chunk else _POLL_SECONDS
        if readable.poll(wait * 1000):
            if not (data := _read(fd, size - len(chunk), is_terminal)):
                break
            chunk += data
        elif was_over:
            break
        if chunk and (len(chunk) == size or time.monotonic() >= due):
            yield bytes(chunk)
            chunk, due = bytearray(), time.monotonic() + _GATHER_SECONDS
    if chunk:
        yield bytes(chunk)


def _read(fd: int, size: int, is_terminal: bool) -> bytes:
    while True:
        try:
            return os.read(fd, size)
        except BlockingIOError:
            # Another reader of the same pipe or terminal was quicker.
            _await(fd, select.POLLIN)
        except OSError as error:
            # This is how a terminal says that its other side has closed.
            if error.errno == errno.EIO and is_terminal:
                return b""
            raise


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            _await(fd, select.POLLOUT)


def _await(fd: int, event: int) -> None:
    """With `poll`, since `select` cannot take a descriptor above 1,023."""
    waiting = select.poll()
    waiting.register(fd, event)
    waiting.poll()
