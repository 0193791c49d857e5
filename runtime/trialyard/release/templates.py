"""Passes compute files through Jinja, in a child process that holds them to its limits."""

import json
import select
import subprocess
import sys
from pathlib import Path
from typing import Self

from trialyard.userfiles.yaml_tree import YamlError, read_bytes

_WORKER = Path(__file__).with_name("template_worker.py")
# The worker's own timer cannot interrupt one long call into C.
_MAX_WAIT_SECONDS = 10


class Renderer:
    """A context manager. One worker serves every file."""

    def __init__(self) -> None:
        self._worker: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def render(self, path: Path) -> bytes:
        """Raises YamlError for a file that cannot be read or rendered."""
        try:
            source = read_bytes(path).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise YamlError(path, line, "this is not UTF-8 text. Save it as UTF-8.") from None
        reply = self._ask(source)
        if not reply:
            self._stop()
            raise YamlError(
                path, 1, f"the template did not render within the limit of {_MAX_WAIT_SECONDS} s."
            )
        answer = json.loads(reply)
        if "problem" in answer:
            raise YamlError(
                path, answer["line"], f"the template does not render: {answer['problem'].rstrip('.')}."
            )
        return str(answer["text"]).encode(errors="replace")

    def _ask(self, source: str) -> bytes:
        if self._worker is None:
            # In its own session, so that Ctrl-C reaches only us.
            self._worker = subprocess.Popen(
                [sys.executable, "-P", _WORKER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        requests, replies = self._worker.stdin, self._worker.stdout
        assert requests and replies
        requests.write(json.dumps(source).encode() + b"\n")
        requests.flush()
        ready, _, _ = select.select([replies], [], [], _MAX_WAIT_SECONDS)
        return replies.readline() if ready else b""

    def _stop(self) -> None:
        if self._worker:
            self._worker.kill()
            self._worker.communicate()
            self._worker = None
