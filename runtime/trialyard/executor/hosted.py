"""What the two kinds of driver that the head starts have in common."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from trialyard.children import Parent
from trialyard.model.errors import DismissedError, TrialyardError
from trialyard.model.job_updates import Controls
from trialyard.model.options import Options
from trialyard.model.specs import JobSpec


class Assignment(NamedTuple):
    """What the manager tells a driver that it starts."""

    job_id: str
    spec: JobSpec
    controls: Controls
    folder: Path
    packages: Path
    """Where this machine keeps the packages that it has installed for jobs."""


def serve(work: Callable[[Assignment], None]) -> NoReturn:
    """How the job ends is told to the manager through the job's stream. Any exit without that is a crash."""
    settings = Parent().settings
    os.environ.update(TRIALYARD_ADDRESS=settings["address"], TRIALYARD_TOKEN=settings["token"])
    spec = JobSpec(**settings["spec"] | {"options": Options(**settings["spec"]["options"])})
    controls = Controls(**settings["controls"] | {"stopped": tuple(settings["controls"]["stopped"])})
    os.chdir(folder := Path(settings["folder"]))
    status = 0
    try:
        with suppress(DismissedError):
            work(Assignment(settings["id"], spec, controls, folder, Path(settings["packages"])))
    except TrialyardError as error:
        print(error, file=sys.stderr)
        status = 1
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    # Whoever waits for the job waits for this process, and Ray's exit handler would take another second.
    os._exit(status)
