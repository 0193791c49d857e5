"""A journal of the files that an attempt writes outside its own folder, which its processes append to.

It has what Python opens or renames, and what `torch.save` writes. Other compiled code, and programs that the
trial starts, are not seen.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Any

from trialyard.worker.imports import after_import

JOURNAL = "writes"
"""Its name in a slot's scratch folder."""
_EVENTS = frozenset(["open", "os.rename", "tempfile.mkstemp", "tempfile.mkdtemp"])
_MOST_ENTRIES = 1000
"""Of each kind, for one attempt."""


class Written(StrEnum):
    SHARED = "shared"
    """In the folder that all trials start in."""
    SHIPPED = "shipped"
    """Beside the node's copy of the user's modules."""
    TEMPORARY = "temporary"


class WriteWatcher:
    def __init__(self, journal: Path, shared: str, package: Path | None) -> None:
        self.has_opened = False
        """Any file at all, for writing."""
        self._journal, self._noted = str(journal), {kind: set[str]() for kind in Written}
        self._shared, self._scratch = os.path.join(shared, ""), os.environ["TRIALYARD_SCRATCH"]
        self._package = os.path.join(os.path.realpath(package), "") if package else None
        after_import("torch.serialization", self._watch_torch)

    def start(self) -> None:
        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            # Python calls this for every `id()`, among much else, so it does no more than it must.
            if event in _EVENTS:
                with suppress(OSError, TypeError, ValueError):
                    self._observe(event, arguments)

        sys.addaudithook(hook)

    def next_attempt(self) -> None:
        for paths in self._noted.values():
            paths.clear()

    def _observe(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self.has_opened |= bool(arguments[2] & os.O_ACCMODE)
            if arguments[2] & os.O_TRUNC:
                self._replaces(arguments[0])
        elif event == "os.rename":
            self._replaces(arguments[1])
        elif os.path.dirname(path := os.fsdecode(arguments[0])) == tempfile.gettempdir():
            self._note(Written.TEMPORARY, path)

    def _replaces(self, given: Any) -> None:
        path = os.path.abspath(os.fsdecode(given))
        if path.endswith((".lock", ".pyc")) or "__pycache__" in path or path.startswith(self._scratch):
            return
        if self._package and path.startswith(self._package):
            if os.path.realpath(path).startswith(self._package):
                self._note(Written.SHIPPED, os.path.basename(path))
        # Hidden folders hold caches, which trials are meant to share.
        elif path.startswith(self._shared) and "/." not in f"/{(relative := path[len(self._shared) :])}":
            self._note(Written.SHARED, relative)

    def _note(self, kind: Written, path: str) -> None:
        if path not in (noted := self._noted[kind]) and len(noted) < _MOST_ENTRIES:
            noted.add(path)
            with open(self._journal, "ab", buffering=0) as journal:
                journal.write(f"{json.dumps([kind, path])}\n".encode())

    def _watch_torch(self) -> None:
        """`torch.save` opens its file in C++."""
        module: Any = sys.modules["torch.serialization"]
        if not (original := getattr(module, "_open_zipfile_writer", None)):
            return

        def open_writer(target: Any, *args: Any, **kwargs: Any) -> Any:
            with suppress(OSError, TypeError, ValueError):
                self._replaces(target)
            return original(target, *args, **kwargs)

        module._open_zipfile_writer = open_writer


class Journal:
    """The reading side."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset, self._temporary = str(path), 0, list[str]()

    def read(self) -> list[tuple[Written, str]]:
        """The entries that are new."""
        if not os.access(self._path, os.F_OK):
            return []
        entries = []
        with suppress(OSError, ValueError), open(self._path, "rb") as file:
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                kind, path = json.loads(line)
                entries.append((Written(kind), path))
        self._temporary += [path for kind, path in entries if kind == Written.TEMPORARY]
        return entries

    def end(self, was_killed: bool) -> None:
        """A killed process could not remove its temporary files. Any other may leave them on purpose."""
        for path in self._temporary if was_killed else ():
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                os.unlink(path)
        if self._offset:
            with suppress(OSError):
                os.unlink(self._path)
        self._offset, self._temporary = 0, []
