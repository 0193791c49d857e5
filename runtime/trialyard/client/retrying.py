"""Starts a transfer again when its connection to the head breaks."""

import time
from collections.abc import Callable
from typing import TypeVar

from trialyard.rpc.access import UnreachableError

Result = TypeVar("Result")

_RETRY_SECONDS, _PAUSE_SECONDS = 30, 0.25


def retried(transfer: Callable[[], Result], failure: str, may_repeat: bool = True) -> Result:
    """It tries for `_RETRY_SECONDS` after the first break, and then raises with the message `failure`."""
    give_up_at = None
    while True:
        try:
            return transfer()
        except UnreachableError:
            give_up_at = give_up_at or time.monotonic() + _RETRY_SECONDS
            if not may_repeat or time.monotonic() > give_up_at:
                raise UnreachableError(failure) from None
        time.sleep(_PAUSE_SECONDS)
