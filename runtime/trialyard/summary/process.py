"""Runs `queries.py` in a process of its own, so that viewers slow neither the manager nor a driver."""

import base64
import gc
import os
import queue
import signal
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from trialyard.children import Child, Message, Parent
from trialyard.model.errors import TrialyardError

_NICENESS = 10
_IDLE_SECONDS = 300
_ANSWER_SECONDS = 60


class QueryProcess:
    """It starts with the first query, and exits when it has had none for a while."""

    def __init__(self) -> None:
        self._child: Child | None = None
        self._is_closed = False
        self._thread = ThreadPoolExecutor(1, "trialyard-queries")

    def ask(self, folder: Path, query: Message) -> Future[bytes]:
        return self._thread.submit(self._ask, {"folder": str(folder), "query": query})

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown(wait=False, cancel_futures=True)
        if child := self._child:
            child.stop()

    def _ask(self, message: Message) -> bytes:
        # One that has run may have exited since, as it does when it is idle.
        answer = self._child and self._exchange(self._child, message)
        if not (answer or self._is_closed):
            self._child = Child(__name__, {})
            answer = self._exchange(self._child, message)
        if not answer:
            raise TrialyardError(f"The process that reads {message['folder']} ended without an answer.")
        if "error" in answer:
            raise TrialyardError(answer["error"])
        return base64.b64decode(answer["data"])

    def _exchange(self, child: Child, message: Message) -> Message | None:
        """None if the child has exited."""
        child.send(message)
        try:
            answer = child.messages.get(timeout=_ANSWER_SECONDS)
        except queue.Empty:
            self._end(child)
            raise TrialyardError(f"Reading {message['folder']} has taken over {_ANSWER_SECONDS} s.") from None
        # `close` misses a child that was being started at that moment.
        if not answer or self._is_closed:
            self._end(child)
        return answer

    def _end(self, child: Child) -> None:
        child.stop()
        self._child = None


def main() -> None:
    from trialyard.summary.queries import answer

    parent = Parent()
    os.nice(_NICENESS)
    gc.set_threshold(20_000)  # By default, the collector walks a large table over and over while it is built.
    for message in parent:
        signal.alarm(_IDLE_SECONDS)
        try:
            parent.send(
                {"data": base64.b64encode(answer(Path(message["folder"]), message["query"])).decode()}
            )
        except (TrialyardError, OSError) as error:
            parent.send({"error": str(error)})
        except Exception as error:
            traceback.print_exc()
            parent.send({"error": f"{message['folder']} cannot be shown: {error!r}"})


if __name__ == "__main__":
    main()
