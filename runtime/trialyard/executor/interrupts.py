"""Ctrl-C, SIGTERM and a closing terminal as events, so that they never land in the middle of a write."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def catching_interrupts(notify: Callable[[bool], None]) -> Iterator[None]:
    """`notify` is told whether a repeat of the signal means "stop now". SIGHUP's does not, since a closing
    terminal and its shell may each send one.

    It does nothing outside the main thread, which is the only one that Python gives signals to.
    """
    numbers = []
    if threading.current_thread() is threading.main_thread():
        # `nohup` ignores SIGHUP so that the sweep goes on, and a handler of the user's own stays too.
        hangs_up = signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
        numbers = [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * hangs_up]
    before = {n: signal.signal(n, lambda number, _: notify(number != signal.SIGHUP)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
