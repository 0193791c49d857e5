"""Runs `queries.py` in a process of its own, so that viewers slow neither the manager nor a driver."""

import base64
import os
import queue
import signal
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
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
        self._thread = ThreadPoolExecutor(1, "trialyard-queries")

    def ask(self, folder: Path, query: Message) -> Future[bytes]:
        return self._thread.submit(self._ask, {"folder": str(folder), "query": query})

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if child := self._child:
            child.stop()

    def _ask(self, message: Message) -> bytes:
        has_run = self._child is not None
        # One that has run may just have exited, since it was idle.
        if not (answer := self._exchange(message) or (has_run and self._exchange(message))):
            raise TrialyardError(f"The process that reads {message['folder']} ended without an answer.")
        if "error" in answer:
            raise TrialyardError(answer["error"])
        return base64.b64decode(answer["data"])

    def _exchange(self, message: Message) -> Message | None:
        child = self._child = self._child or Child(__name__, {})
        child.send(message)
        with suppress(queue.Empty):
            if answer := child.messages.get(timeout=_ANSWER_SECONDS):
                return answer
        child.stop()
        self._child = None
        return None


def main() -> None:
    from trialyard.summary.queries import answer

    parent = Parent()
    os.nice(_NICENESS)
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
