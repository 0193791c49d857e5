"""The messages that wait for the driver's next poll."""

import threading
import time
from typing import NamedTuple

from trialyard.model.messages import Message
from trialyard.worker.pieces import CHUNK_BYTES

_MESSAGE_BYTES = 256
_LINGER_SECONDS = 0.03
"""Under a third of the 100 ms of work that is sent ahead, so that a slot is refilled before it runs dry."""
_POLL_SECONDS = 5.0


class Undelivered(NamedTuple):
    """All that a driver which has stopped polling may not have received."""

    polls: int
    last_answer: list[Message]
    """To poll number `polls`. It may have been lost on its way."""
    waiting: list[Message]

    def after(self, answers_received: int) -> list[Message]:
        if answers_received > self.polls:
            return []
        return (self.last_answer if answers_received < self.polls else []) + self.waiting


class Outbox:
    """Bounded: when the driver falls behind, `put` waits, and so in the end does the trial."""

    def __init__(self) -> None:
        lock = threading.Lock()
        self._filled, self._emptied = threading.Condition(lock), threading.Condition(lock)
        self._messages: list[Message] = []
        self.blocked_seconds = 0.0
        """How long `put` has waited for the driver, in all."""
        self._bytes = 0
        self._urgent = False
        self._polls, self._last_answer = 0, list[Message]()
        self._deliveries: list[tuple[int, threading.Event]] = []
        """Each is set once the driver has dealt with the answers to this many polls."""
        self._answered_at: float | None = time.monotonic()
        """None during a poll."""

    def put(self, message: Message, size: int = 0, urgent: bool = False) -> None:
        with self._emptied:
            while self._bytes >= CHUNK_BYTES:
                began = time.monotonic()
                self._emptied.wait()
                self.blocked_seconds += time.monotonic() - began
            self._messages.append(message)
            self._bytes += size + _MESSAGE_BYTES
            self._urgent |= urgent or self._bytes >= CHUNK_BYTES
            if self._urgent or len(self._messages) == 1:
                self._filled.notify()

    def take(self) -> list[Message]:
        """A poll costs far more than a message, so it lingers a moment for more, unless one is urgent."""
        with self._filled:
            self._answered_at, self._last_answer = None, []
            self._confirm_deliveries()
            if self._filled.wait_for(lambda: self._messages, _POLL_SECONDS):
                self._filled.wait_for(lambda: self._urgent, _LINGER_SECONDS)
            self._last_answer, self._messages, self._bytes, self._urgent = self._messages, [], 0, False
            self._polls, self._answered_at = self._polls + 1, time.monotonic()
            self._emptied.notify_all()
            return self._last_answer

    def delivery(self) -> threading.Event:
        """It is set once the driver has dealt with all that was put so far, which its next poll shows."""
        with self._filled:
            polls = self._polls + 1 if self._messages else self._polls
            self._deliveries.append((polls, delivered := threading.Event()))
            self._urgent |= bool(self._messages)
            self._filled.notify()
            if self._answered_at is None:
                self._confirm_deliveries()
            return delivered

    def _confirm_deliveries(self) -> None:
        while self._deliveries and self._deliveries[0][0] <= self._polls:
            self._deliveries.pop(0)[1].set()

    def undelivered(self, seconds: float) -> Undelivered | None:
        """None unless no poll has come for this long."""
        with self._filled:
            if self._answered_at is None or time.monotonic() < self._answered_at + seconds:
                return None
            return Undelivered(self._polls, self._last_answer, list(self._messages))
