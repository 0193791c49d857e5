"""Ctrl-C and SIGTERM as events, so that they never land in the middle of a write."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def catching_interrupts(notify: Callable[[], None]) -> Iterator[None]:
    """Does nothing outside the main thread, which is the only one that Python gives signals to."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: notify()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
