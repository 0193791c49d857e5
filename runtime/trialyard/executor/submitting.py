"""Hands a sweep to the head. Nothing here loads Ray.

The client stores the experiment as `ty.run` would, and uploads that folder. So to the head's driver every
start is a resume, and a client of any version that wrote a known format can submit.
"""

import sys
import tempfile
import uuid
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from trialyard.client import variables
from trialyard.client.following import cancel_gracefully, error_of_job, show_until_over, title_of
from trialyard.client.pulling import pull
from trialyard.client.uploading import files_under, upload
from trialyard.executor.code import Code
from trialyard.executor.experiment import Experiment, store_new
from trialyard.libraries import PYTHON_VERSION
from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.model.job_updates import Change
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import older_head
from trialyard.rpc.client import Client
from trialyard.storage import folder, job_folder
from trialyard.storage.store import Store
from trialyard.text import printable


def submit(client: Client, experiment: Experiment) -> pb.Job:
    code = validated_code(client, experiment)
    with tempfile.TemporaryDirectory(prefix="trialyard-") as temporary:
        with closing(Store(path := Path(temporary))) as store:
            store_new(store, experiment.settings, code)
        return submit_stored(client, experiment, path)


def validated_code(client: Client, experiment: Experiment) -> Code:
    """Raises if the head could not run the sweep. Returns its code as it must be stored for the head."""
    code, settings = _for_the_head(client, experiment.code), experiment.settings
    client.validate(experiment.request, settings.adaptive, settings.options)
    return code


def submit_stored(client: Client, experiment: Experiment, path: Path) -> pb.Job:
    """Its store must be closed."""
    header = pb.SubmitHeader(
        spec=convert.job_spec_to(experiment.job_spec(uuid.uuid4().hex)),
        request=convert.request_to(experiment.request) if experiment.request else None,
    )
    files = files_under(path, job_folder.EXPERIMENT)
    files.pop(f"{job_folder.EXPERIMENT}/{folder.ORIGIN}", None)
    return upload(client, header, files)


def resume(client: Client, job: pb.Job, code: Code | None, retry_failed: bool, change: Change) -> pb.Job:
    """Has the head take up a sweep that has ended there. `code` replaces its trainable."""
    files: dict[str, Path | bytes] = {job_folder.RETRY_FAILED: b""} if retry_failed else {}
    with tempfile.TemporaryDirectory(prefix="trialyard-") as temporary:
        if code:
            _for_the_head(client, code).write_to(path := Path(temporary, job_folder.NEW_CODE))
            files |= files_under(path, job_folder.NEW_CODE)
        return upload(client, pb.SubmitHeader(resume=convert.change_to(job.id, change)), files)


def _for_the_head(client: Client, code: Code) -> Code:
    if code.holds_references:
        raise InvalidRequestError(
            "The trainable or param_space holds Ray objects or actors, which end with this process. Pass the "
            "data itself, or send the whole script with `trialyard submit`."
        )
    if not (theirs := client.cluster().python_version):
        raise older_head(client.address)
    if theirs != PYTHON_VERSION and code.holds_bytecode:
        raise InvalidRequestError(
            f"This is Python {PYTHON_VERSION}, and the cluster's is {theirs}, which cannot load its "
            f"functions. Use Python {theirs} here, or send the source with `trialyard submit SCRIPT`."
        )
    for text in code.warnings:
        print(printable(text), file=sys.stderr)
    # The folder that this process is in may well be on no node.
    kept = replace(code.folders, falls_back_to_trial_dir=True)
    return replace(code.with_variables(variables.set_by_script()), folders=kept)


def follow(client: Client, job: pb.Job, target: Path | None, offset: int = 0) -> pb.Job:
    """Shows what an attached driver would, brings the experiment to `target`, and raises as `ty.run` does.

    Ctrl-C cancels the job, as it ends an attached sweep. If this process just goes away, the job goes on.
    """
    try:
        job = show_until_over(client, job, offset)
    except KeyboardInterrupt:
        job = cancel_gracefully(client, job)
        _bring_back(client, job, target)
        raise
    _bring_back(client, job, target)
    if error := error_of_job(job):
        raise error
    return job


def _bring_back(client: Client, job: pb.Job, target: Path | None) -> None:
    if target:
        try:
            pull(client, job, target)
        except TrialyardError as error:
            raise TrialyardError(f"{error} To fetch the results: trialyard pull {job.id} FOLDER") from None
    if job.state != "finished":
        print(
            f"{title_of(job)} has stored what is done. To carry on: trialyard resume {job.id}",
            file=sys.stderr,
        )
