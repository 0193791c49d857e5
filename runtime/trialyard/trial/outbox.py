"""The events that wait for the executor's next poll."""

import threading

from trialyard.trial.folders import CHUNK_BYTES
from trialyard.trial.messages import Event

_EVENT_BYTES = 256
_LINGER_SECONDS = 0.01
_POLL_SECONDS = 5.0


class Outbox:
    """Bounded: when the executor falls behind, `put` waits, and so in the end does the trial."""

    def __init__(self) -> None:
        lock = threading.Lock()
        self._news, self._room = threading.Condition(lock), threading.Condition(lock)
        self._events: list[Event] = []
        self._bytes = 0
        self._urgent = False

    def put(self, event: Event, size: int = 0, urgent: bool = False) -> None:
        with self._room:
            while self._bytes >= CHUNK_BYTES:
                self._room.wait()
            self._events.append(event)
            self._bytes += size + _EVENT_BYTES
            self._urgent |= urgent or self._bytes >= CHUNK_BYTES
            if self._urgent or len(self._events) == 1:
                self._news.notify()

    def take(self) -> list[Event]:
        """Lingers a moment for more, unless someone waits on these, since a poll costs far more than
        an event.
        """
        with self._news:
            if self._news.wait_for(lambda: self._events, _POLL_SECONDS):
                self._news.wait_for(lambda: self._urgent, _LINGER_SECONDS)
            events, self._events, self._bytes, self._urgent = self._events, [], 0, False
            self._room.notify_all()
        return events
