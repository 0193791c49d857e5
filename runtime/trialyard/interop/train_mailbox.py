"""In the process of Ray Train's controller: its line to the process that called `fit`."""

import queue
from contextlib import suppress
from typing import Any

from trialyard.model.training import NeedsRoom, Note, Standing, WorkersFailed

_POLL_SECONDS = 0.1
"""The caller of `fit` follows its job between two exchanges, so none may last long."""


class Mailbox:
    def __init__(self) -> None:
        self.standing = Standing()
        self._notes: queue.SimpleQueue[Note] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def post(self, note: Note) -> None:
        self._notes.put(note)

    def ask(self, question: NeedsRoom | WorkersFailed) -> Any:
        self.post(question)
        return self._answers.get()

    def exchange(self, standing: Standing, answers: list[Any]) -> list[Note]:
        """Called for the caller of `fit`, on a thread of its own."""
        # First, so that a new room is never judged by the standing of the last.
        self.standing = standing
        for answer in answers:
            self._answers.put(answer)
        notes = []
        with suppress(queue.Empty):
            notes.append(self._notes.get(timeout=_POLL_SECONDS))
            while True:
                notes.append(self._notes.get_nowait())
        return notes


MAILBOX = Mailbox()
"""A process has at most one controller."""
