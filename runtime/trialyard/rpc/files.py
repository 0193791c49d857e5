"""Files on the wire, in both directions. Whoever receives a path checks it here."""

import os
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from trialyard.model.errors import InvalidRequestError
from trialyard.model.messages import Piece
from trialyard.rpc import manager_pb2 as pb
from trialyard.worker.pieces import NO_TRIAL, WIRE_BYTES, next_chunk


def inner_path(path: str) -> str:
    """Returns it in its plain form, if it names something inside the folder that it is relative to."""
    parts = PurePosixPath(path).parts
    if not parts or path.startswith("/") or ".." in parts or "\0" in path:
        raise InvalidRequestError(f"The path {path!r:.200} does not lead to a file inside its folder.")
    return "/".join(parts)


def batches_of(pieces: Iterable[Piece]) -> Iterator[list[pb.FilePiece]]:
    rest = iter(pieces)
    while chunk := next_chunk(rest, WIRE_BYTES):
        yield list(map(_message_of, chunk))


def _message_of(piece: Piece) -> pb.FilePiece:
    message = pb.FilePiece(path=os.fsencode(piece.path), mode=piece.mode)
    if isinstance(piece.data, str):
        message.link = os.fsencode(piece.data)
    elif piece.data is not None:
        message.data = piece.data
    return message


def piece_from(message: pb.FilePiece) -> Piece:
    content: bytes | str | None = message.data if message.HasField("data") else None
    if message.HasField("link"):
        content = os.fsdecode(message.link)
    return Piece(NO_TRIAL, inner_path(os.fsdecode(message.path)), message.mode & 0o777, content)
