"""Reading the log that any job's driver keeps in its experiment's folder."""

import time
from collections.abc import Iterator
from pathlib import Path

from trialyard.model.errors import TrialyardError
from trialyard.rpc import manager_pb2 as pb
from trialyard.storage import folder
from trialyard.text import printable

_POLL_SECONDS = 0.1


def log_of(job: pb.Job, follow: bool) -> Iterator[bytes]:
    """With `follow` it ends when the driver does."""
    title = printable(f"{job.spec.name} ({job.id})")
    if not job.spec.path:
        raise TrialyardError(f"{title} is a reservation, and has no log. Its actors print to its driver.")
    path = Path(job.spec.path, folder.OUTPUT)
    try:
        log = path.open("rb")
    except OSError as error:
        raise TrialyardError(
            f"The log of {title} is {printable(str(path))} on its driver's machine, and cannot be read "
            f"here: {error.strerror}."
        ) from None
    with log:
        more_to_come = True
        while more_to_come:
            # Asked before reading, so that the driver's last words are not missed.
            more_to_come = follow and folder.has_driver(path.parent)
            yield from iter(lambda: log.read(2**16), b"")
            time.sleep(_POLL_SECONDS * more_to_come)
