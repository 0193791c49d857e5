"""A record of what started a sweep, for the people who later read its experiment."""

import os
import platform
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

_GIT_SECONDS = 3


def provenance(folder: Path, versions: dict[str, str]) -> dict[str, Any]:
    """`folder` holds the code."""
    return {
        "time": time.time(),
        "command": sys.orig_argv,
        "folder": os.getcwd(),
        "git": _git(folder),
        "python": platform.python_version(),
        "libraries": dict(sorted(versions.items())),
    }


def _git(folder: Path) -> dict[str, Any] | None:
    """None outside a repository, before its first commit, and without git."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
        lines = done.stdout.decode(errors="replace").splitlines()
        headers = dict(line.split(" ", 2)[1:] for line in lines if line.startswith("# "))
        if (commit := headers["branch.oid"]) != "(initial)":
            return {"commit": commit, "branch": headers["branch.head"], "dirty": len(headers) < len(lines)}
    return None
