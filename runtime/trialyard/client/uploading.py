"""Sends a job's files to the head, which stores them before it answers."""

import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from trialyard.client.retrying import retried
from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.model.messages import Piece
from trialyard.model.quantities import format_bytes
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import UnreachableError
from trialyard.rpc.client import Client
from trialyard.rpc.files import batches_of
from trialyard.worker.pieces import NO_TRIAL, WIRE_BYTES, pieces_of_open_file

Files = Mapping[str, Path | bytes]
"""By their paths in the job's folder, in the order in which they are sent."""


def files_under(folder: Path, prefix: str) -> dict[str, Path]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {f"{prefix}/{path.relative_to(folder)}": path for path in paths}


def upload(client: Client, header: pb.SubmitHeader, files: Files) -> pb.Job:
    """A new job is sent again if the connection breaks. Its key keeps the head from storing it twice."""
    _check_size(files)
    failure = (
        f"The connection to {client.address} broke before the head had answered. It has stored either all "
        "of this request or nothing; `trialyard jobs` shows which."
    )
    return retried(lambda: _upload_once(client, header, files), failure, not header.HasField("resume"))


def _upload_once(client: Client, header: pb.SubmitHeader, files: Files) -> pb.Job:
    unreadable: list[OSError] = []
    try:
        return client.submit(_uploads(header, files, unreadable))
    except UnreachableError:
        raise
    except TrialyardError:
        if not unreadable:
            raise
        error = unreadable[0]
        raise InvalidRequestError(f"{error.filename} cannot be read: {error.strerror}.") from None


def _check_size(files: Files) -> None:
    sizes = {
        name: len(each) if isinstance(each, bytes) else each.stat().st_size for name, each in files.items()
    }
    if sum(sizes.values()) > limits.UPLOAD_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise InvalidRequestError(
            f"The job takes {format_bytes(sum(sizes.values()))}, and the limit of an upload is "
            f"{format_bytes(limits.UPLOAD_BYTES)}. The largest part is {os.path.basename(largest)} "
            f"({format_bytes(sizes[largest])}). Have the trials load their data from a place that the nodes "
            "can reach, and do not hold it in the trainable or in param_space."
        )


def _uploads(header: pb.SubmitHeader, files: Files, unreadable: list[OSError]) -> Iterator[pb.Upload]:
    """gRPC runs it on a thread, and would only log its error. Without `last`, the head stores nothing."""
    yield pb.Upload(header=header)
    try:
        for batch in batches_of(_pieces(files)):
            yield pb.Upload(pieces=batch)
    except OSError as error:
        unreadable.append(error)
    else:
        yield pb.Upload(last=True)


def _pieces(files: Files) -> Iterator[Piece]:
    for name, content in files.items():
        with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
            mode = content.stat().st_mode & 0o777 if isinstance(content, Path) else 0o600
            yield from pieces_of_open_file(NO_TRIAL, name, mode, file, WIRE_BYTES)
