"""A job's driver in a session of its own, so that it outlives the terminal."""

import os
import queue
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trialyard.children import Child, Parent, error_in
from trialyard.executor.job_files import named, run_job, storage_of
from trialyard.model.errors import InfeasibleError, InvalidRequestError, TrialyardError
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.client import Client
from trialyard.userfiles.job_file import Job, load_job

_POLL_SECONDS = 0.1


def detach(job: Job, options: Mapping[str, Any], client: Client) -> pb.Job:
    """Returns once the manager has the job. Until then, the driver's errors are raised here."""
    name, storage = job.run_arguments["name"], storage_of(job)
    earlier = {each.id for each in client.status().jobs}

    def submitted() -> pb.Job | None:
        new = (each for each in client.status().jobs if each.id not in earlier)
        return next((j for j in new if (j.spec.name, Path(j.spec.path).parent) == (name, storage)), None)

    # All that it prints is in the experiment's output.log too.
    with open(os.devnull, "w") as nowhere:
        driver = Child(__name__, {"file": str(job.path), "name": name, "options": options}, log=nowhere)
    try:
        while not (found := submitted()):
            with suppress(queue.Empty):
                end = driver.messages.get(timeout=_POLL_SECONDS)
                if end is None and (found := submitted()):
                    break
                if end is None:
                    raise TrialyardError(
                        f"The driver ended with status {driver.process.wait()} as it started."
                    )
                raise error_in(end)
    except BaseException:
        driver.stop(patience=5)
        raise
    return found


def main() -> None:
    parent = Parent()
    settings = parent.settings
    try:
        run_job(named(load_job(Path(settings["file"]), settings["options"]), settings["name"]))
    except Exception as error:
        text = str(error) if isinstance(error, TrialyardError) else traceback.format_exc()
        parent.send({"error": text, "bad_input": isinstance(error, InvalidRequestError | InfeasibleError)})


if __name__ == "__main__":
    main()
