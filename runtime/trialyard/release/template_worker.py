"""Renders templates in Jinja's sandbox: one JSON line in, one out.

The sandbox keeps a template away from Python's objects, but lets it loop and allocate without end. So this
runs as a process of its own, under limits. It is started by path and imports nothing of ours, to start fast.
"""

import json
import os
import resource
import signal
import sys
import traceback
from types import FrameType
from typing import Any

from jinja2 import TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_CPU_SECONDS = 1
MAX_MEMORY_MIB = 512
MAX_OUTPUT_CHARACTERS = 1_000_000


class _LimitError(BaseException):
    """Not an Exception, which Jinja swallows while it folds constants."""


class _Variables(dict[str, str]):
    def __missing__(self, name: str) -> str:
        return ""


def _out_of_time(signal_number: int, frame: FrameType | None) -> None:
    raise _LimitError(f"{MAX_CPU_SECONDS} s of CPU time")


def _render(sandbox: ImmutableSandboxedEnvironment, source: str) -> str:
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    try:
        text = sandbox.from_string(source).render(env=_Variables(os.environ))
    except MemoryError:
        raise _LimitError(f"{MAX_MEMORY_MIB} MiB of memory") from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    if len(text) > MAX_OUTPUT_CHARACTERS:
        raise _LimitError(f"{MAX_OUTPUT_CHARACTERS:,} characters")
    return text


def _answer(sandbox: ImmutableSandboxedEnvironment, source: str) -> dict[str, Any]:
    try:
        return {"text": _render(sandbox, source)}
    except _LimitError as error:
        return {"line": 1, "problem": f"it passes the limit of {error}"}
    except TemplateSyntaxError as error:
        return {"line": error.lineno, "problem": error.message}
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == "<template>"]
        return {"line": lines[-1] if lines else 1, "problem": str(error)[:300]}


def main() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_MIB * 2**20,) * 2)
    signal.signal(signal.SIGPROF, _out_of_time)
    sandbox = ImmutableSandboxedEnvironment(keep_trailing_newline=True)
    for request in sys.stdin:
        print(json.dumps(_answer(sandbox, json.loads(request))), flush=True)


if __name__ == "__main__":
    main()
