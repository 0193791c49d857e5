"""Lets Train's workers use a `storage_path` that only the machine which called `fit` has.

Train's controller runs on that machine. Workers that do not see the folder read and write it through calls
to the controller, and all others use it directly.
"""

from typing import Any

import fsspec
import ray
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile
from pyarrow import fs as arrow

_BLOCK_BYTES = 8 * 2**20


def filesystem(controller: Any, marker: str) -> Any:
    """`marker` is the path of a file in the run's folder, with a name that no other run has."""
    local = arrow.LocalFileSystem()
    return local if local.get_file_info(marker).is_file else ServedFileSystem(controller, marker)


class ServedFileSystem(arrow.PyFileSystem):  # type: ignore[misc]
    """It unpickles as the local filesystem wherever the folder is in sight. So a checkpoint that a worker
    reports is an ordinary local one by the time that the controller, a callback or the script has it.
    """

    def __init__(self, controller: Any, marker: str) -> None:
        super().__init__(arrow.FSSpecHandler(_Calls(controller, marker)))
        self._arguments = controller, marker

    def __reduce__(self) -> tuple[Any, ...]:
        return filesystem, self._arguments


def serve(method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """In the controller."""
    return getattr(_Served(), method)(*arguments, **keywords)


class _Served(LocalFileSystem):  # type: ignore[misc]
    def write_block(self, path: str, data: bytes, mode: str) -> None:
        with open(path, mode) as file:
            file.write(data)


def _remote(method: str) -> Any:
    def call(self: "_Calls", *arguments: Any, **keywords: Any) -> Any:
        try:
            return ray.get(self.controller.serve_file.remote(method, arguments, keywords))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None

    return call


class _Calls(fsspec.AbstractFileSystem):  # type: ignore[misc]
    protocol, root_marker, cachable = "trialyard", "/", False

    def __init__(self, controller: Any, marker: str) -> None:
        super().__init__()
        self.controller, self._marker = controller, marker

    def __eq__(self, other: object) -> bool:
        """Train refuses a checkpoint whose filesystem is not equal to that of its storage."""
        return isinstance(other, _Calls) and other._marker == self._marker

    def __hash__(self) -> int:
        return hash(self._marker)

    info, ls, find = map(_remote, ("info", "ls", "find"))
    mkdir, makedirs, rm, mv, copy = map(_remote, ("mkdir", "makedirs", "rm", "mv", "copy"))
    cat_file, write_block = map(_remote, ("cat_file", "write_block"))

    def _open(self, path: str, mode: str = "rb", **_: Any) -> "_File":
        return _File(self, path, mode, _BLOCK_BYTES, cache_type="none")


class _File(AbstractBufferedFile):  # type: ignore[misc]
    def _fetch_range(self, start: int, end: int) -> Any:
        return self.fs.cat_file(self.path, start, end)

    def _initiate_upload(self) -> None:
        self.fs.write_block(self.path, b"", self.mode)

    def _upload_chunk(self, final: bool = False) -> None:
        data = self.buffer.getvalue()
        for start in range(0, len(data), _BLOCK_BYTES):
            self.fs.write_block(self.path, data[start : start + _BLOCK_BYTES], "ab")
