"""Our long-lived child processes, which take their settings and exchange messages as lines of JSON."""

import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

from trialyard.model.errors import InvalidRequestError, TrialyardError

Message = dict[str, Any]
_CHECK_SECONDS = 0.5


def error_in(message: Message) -> TrialyardError:
    """For a child's message that has an `error`."""
    return (InvalidRequestError if message["bad_input"] else TrialyardError)(message["error"])


class Child:
    """Runs `python -m module` in a session of its own, so that the terminal's Ctrl-C does not reach it."""

    def __init__(
        self, module: str, settings: Message, env: Mapping[str, str] | None = None, log: IO[Any] | None = None
    ) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=env,
            text=True,
            start_new_session=True,
        )
        self.messages: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        """None comes last, when the child has gone."""
        self.send(settings | {"parent": os.getpid()})
        threading.Thread(target=self._read, name=module, daemon=True).start()

    def send(self, message: Message) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError, ValueError):
            print(json.dumps(message), file=self.process.stdin, flush=True)

    def ready(self, what: str, timeout: float, check: Callable[[], None] = lambda: None) -> Message:
        """The child's first message, or its error. `check` is called meanwhile, and may raise to give up."""
        deadline = time.monotonic() + timeout
        while True:
            with suppress(queue.Empty):
                message = self.messages.get(timeout=_CHECK_SECONDS)
                break
            if time.monotonic() > deadline:
                raise TrialyardError(f"{what} was not ready after {timeout:g} s.")
            check()
        if message is None:
            raise TrialyardError(f"{what} ended with status {self.process.wait()} before it was ready.")
        if "error" in message:
            raise error_in(message)
        return message

    def stop(self, patience: float = 0) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        self.process.kill()
        self.process.wait()
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.close()

    def _read(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                if line.startswith("{") and line.endswith("\n"):
                    self.messages.put(json.loads(line))
        self.messages.put(None)


class Parent:
    """The child's end. It takes the standard streams, so that nothing else can read or write them."""

    def __init__(self) -> None:
        self._in, self._out = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.settings: Message = json.loads(self._in.readline())
        self.pid: int = self.settings.pop("parent")

    def __iter__(self) -> Iterator[Message]:
        return map(json.loads, self._in)

    def send(self, message: Message) -> None:
        with suppress(BrokenPipeError):
            os.write(self._out.fileno(), f"{json.dumps(message)}\n".encode())

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Sends a `TrialyardError` to the parent, whose `ready` raises it, and exits."""
        try:
            yield
        except TrialyardError as error:
            self.send({"error": str(error), "bad_input": isinstance(error, InvalidRequestError)})
            sys.exit(f"Error: {error}")
