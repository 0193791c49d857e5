"""The temporary folders that libraries make as they are imported, of which each plain run has its own.

All forks of a fork server share them, and a library's exit handler removes its folder when the first trial
ends. So the fork server keeps a copy, and puts it back for the next trial.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


class LibraryFolders:
    def __init__(self, scratch: Path) -> None:
        self._scratch, self._copies = scratch, dict[str, Path]()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the import of the libraries."""
        made, mkdtemp = list[str](), tempfile.mkdtemp

        def make_and_note(*args: Any, **kwargs: Any) -> Any:
            made.append(path := mkdtemp(*args, **kwargs))
            return path

        tempfile.mkdtemp = make_and_note
        try:
            yield
        finally:
            tempfile.mkdtemp = mkdtemp
        for number, path in enumerate(made):
            with suppress(OSError):  # The library has already removed it.
                self._copies[path] = shutil.copytree(path, self._scratch / f"library-{number}", symlinks=True)

    def restore(self) -> None:
        for path, copy in self._copies.items():
            if not os.path.exists(path):
                with suppress(OSError):
                    shutil.copytree(copy, path, symlinks=True)
