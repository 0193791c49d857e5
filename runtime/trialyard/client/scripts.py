"""Submits a driver script with its folder, for the head to run once."""

import json
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trialyard.client import folders
from trialyard.client.uploading import upload
from trialyard.model.limits import check_name
from trialyard.model.options import resolve_options
from trialyard.model.runtime_env import RuntimeEnv
from trialyard.model.specs import JobSpec
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.client import Client
from trialyard.storage import folder, job_folder

_ADVICE = (
    f"Name what the script does not need in a file {folders.IGNORE_FILE} beside it, or make it a link to a "
    "folder that the head has too."
)


def submit_script(
    client: Client,
    script: Path,
    arguments: Sequence[str],
    options: Mapping[str, Any],
    name: str | None,
    tune: bool = False,
    adaptive: bool = False,
) -> pb.Job:
    base = script.absolute().parent.resolve()
    name = check_name(folder.default_name(script.stem, "script") if name is None else name, "--name")
    spec = JobSpec(uuid.uuid4().hex, name, resolve_options(options), given_options=tuple(options))
    found = folders.working_dir(RuntimeEnv(working_dir=str(base)), base / folder.DEFAULT_STORAGE, _ADVICE)
    # The ignore file is sent although it is hidden, since the script's sweeps need its patterns on the head.
    always = {each.name: each for each in (script, base / folders.IGNORE_FILE) if each.is_file()}
    files: dict[str, Path | bytes] = {f"{job_folder.WORK}/{k}": v for k, v in (found.files | always).items()}
    start: dict[str, Any] = {
        "arguments": [script.name, *arguments],
        "links": found.links,
        "empty": found.empty,
        "tune": tune,
        "adaptive": adaptive,
    }
    # It is written last, so that its time tells the files that the script writes from those that were sent.
    files[job_folder.SCRIPT] = json.dumps(start).encode()
    client.cluster()  # A wrong address should fail at once, and not be tried again as a broken upload is.
    return upload(client, pb.SubmitHeader(spec=convert.job_spec_to(spec), is_script=True), files)
