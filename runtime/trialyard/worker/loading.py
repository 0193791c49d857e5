"""Tells a trainable that is slow to load from one that hangs, so that `trial_timeout` can cover both.

The time that imports take does not count towards `trial_timeout`: a sweep of two-second trials must not
fail because torch takes five to import. So loading times out only when it stops importing further modules.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trialyard.model.messages import Loading

_LEAST_STALL_SECONDS = 10
"""One large library can take this long to load from a cold disk, however short the trials are."""
_SIGNAL_SECONDS = 0.5


class LoadTimeoutError(Exception):
    pass


def stall_seconds(trial_timeout: float) -> float:
    """How long loading may go on without a `Loading` message."""
    return max(trial_timeout, _LEAST_STALL_SECONDS)


def describe_stall(trial_timeout: float) -> str:
    return (
        f"The trial timed out: trial_timeout is {trial_timeout:g} s, and loading the trainable made no "
        f"progress for {stall_seconds(trial_timeout):g} s. One of its modules may hang at import."
    )


@contextmanager
def reporting_progress(send: Callable[[Loading], None]) -> Iterator[None]:
    watcher = _ImportWatcher(send)
    watcher.find_spec()
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        sys.meta_path.remove(watcher)


class _ImportWatcher:
    """Python asks it for each module that is new to the process. It finds none, and only takes note."""

    def __init__(self, send: Callable[[Loading], None]) -> None:
        self._send, self._next_at = send, 0.0

    def find_spec(self, *_: object, **__: object) -> None:
        if (now := time.monotonic()) >= self._next_at:
            self._next_at = now + _SIGNAL_SECONDS
            self._send(Loading())
