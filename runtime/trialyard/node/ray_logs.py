"""Bounds the logs of Ray's dead workers and drivers. Ray leaves up to five files for each, for ever."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from trialyard import processes

KEPT_FILES = 500
KEPT_BYTES = 50 * 2**20
_FORWARDING_SECONDS = 30
"""Ray's log monitor may still be sending a newer file's last lines to the driver."""
_PID_IN_NAME = re.compile(r"(?:worker-|io_worker|python-core-|event_).*[-_](\d+)(?:\.\d+)?\.(?:log|out|err)")


def prune(logs: Path) -> None:
    """Keeps the newest files of dead processes, within both limits, and every file of a living one."""
    dead = []
    for parent, _, names in os.walk(logs):
        for name in names:
            if _is_finished(name):
                with suppress(OSError):
                    found = os.stat(path := os.path.join(parent, name))
                    dead.append((found.st_mtime, found.st_size, path))
    kept_files = kept_bytes = 0
    for written_at, size, path in sorted(dead, reverse=True):
        fits = kept_files < KEPT_FILES and kept_bytes + size <= KEPT_BYTES
        if fits or time.time() - written_at < _FORWARDING_SECONDS:
            kept_files, kept_bytes = kept_files + 1, kept_bytes + size
        else:
            with suppress(OSError):
                os.unlink(path)


def _is_finished(name: str) -> bool:
    if match := _PID_IN_NAME.match(name):
        return not processes.is_running(int(match[1]))
    # There is one for each job, which Ray holds open only while it sets up a runtime environment.
    return name.startswith("runtime_env_setup-")
