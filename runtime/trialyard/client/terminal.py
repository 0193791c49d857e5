"""The standard streams of `trialyard exec`, and its terminal if it has one."""

import fcntl
import os
import signal
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trialyard.descriptors import read_chunks

_BACKGROUND_SECONDS = 0.2


def is_interactive() -> bool:
    """With either stream redirected, a terminal would mangle the bytes. In the background it is not ours."""
    return os.isatty(0) and os.isatty(1) and not _is_in_background()


def window_size() -> tuple[int, int]:
    """Rows and columns. Zeros, as to the kernel, mean that they are not known."""
    with suppress(termios.error):
        return termios.tcgetwinsize(0)
    return 0, 0


@contextmanager
def raw_mode() -> Iterator[None]:
    """Every key, Ctrl-C included, is then passed on for the command's own terminal to interpret."""
    before = termios.tcgetattr(0)
    try:
        # The default would discard what was typed ahead.
        tty.setraw(0, termios.TCSANOW)
        yield
    finally:
        # It fails only for a terminal that has been closed.
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSANOW, before)


def input_chunks() -> Iterator[bytes]:
    """Standard input. While this process is in the background, its terminal is left to the foreground."""
    # Reading there would stop the process, and so end its lease. With the signal blocked, the read fails.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
    # `nohup` leaves a standard input that is open for writing only.
    if fcntl.fcntl(0, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:
        return
    while True:
        yield from read_chunks(0)
        if not _is_in_background():
            return
        while _is_in_background():
            time.sleep(_BACKGROUND_SECONDS)


def _is_in_background() -> bool:
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False
