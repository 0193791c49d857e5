"""A folder as a stream of bounded pieces, so that it needs no shared disk and little memory."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from trialyard.model.messages import Message, Piece

CHUNK_BYTES = 4 * 2**20
WIRE_BYTES = 2**18
"""For pieces that pass through the manager, which handles each between two of its ticks."""
NO_TRIAL = -1
_PIECE_OVERHEAD = 256

_M = TypeVar("_M", bound=Message)


def pieces_of(trial: int, folder: Path) -> Iterator[Piece]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail):
        yield Piece(trial, os.path.relpath(parent, folder), 0, None)
        # A link that dangled on the node may lead somewhere on this machine, so none is ever followed.
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        for name in files + links:
            yield from pieces_of_file(trial, folder, Path(parent, name))


def pieces_of_file(trial: int, folder: Path, path: Path) -> Iterator[Piece]:
    relative, mode = str(path.relative_to(folder)), path.lstat().st_mode & 0o777
    if path.is_symlink():
        yield Piece(trial, relative, mode, os.readlink(path))
        return
    with path.open("rb") as file:
        yield from pieces_of_open_file(trial, relative, mode, file, CHUNK_BYTES)


def pieces_of_open_file(trial: int, name: str, mode: int, file: BinaryIO, size: int) -> Iterator[Piece]:
    yield Piece(trial, name, mode, file.read(size))
    while data := file.read(size):
        yield Piece(trial, name, mode, data)


def size_of(message: Message) -> int:
    """The few other messages that travel among a folder's pieces do not count."""
    return len(message.data or b"") + _PIECE_OVERHEAD if isinstance(message, Piece) else 0


def next_chunk(messages: Iterator[_M], enough: int = CHUNK_BYTES) -> list[_M]:
    """Empty at the end."""
    chunk, size = [], 0
    while size < enough and (message := next(messages, None)):
        chunk.append(message)
        size += size_of(message)
    return chunk


def write_pieces(folder: Path, pieces: Iterable[Piece]) -> None:
    for piece in pieces:
        if piece.data is None:
            (folder / piece.path).mkdir(parents=True, exist_ok=True)
            continue
        # Of a trial's files, only the folders that it has made itself come as pieces.
        (folder / piece.path).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(piece.data, str):
            (folder / piece.path).symlink_to(piece.data)
        else:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            with open(os.open(folder / piece.path, flags, piece.mode | 0o600), "ab") as file:
                file.write(piece.data)
