"""An app as the command of a job, and the way back from a job on the head to its app."""

import json
import pickletools
import re
import secrets
import tempfile
from importlib.resources import files
from pathlib import Path
from typing import Any

from torchx.specs import AppDef, Resource, RetryPolicy, Role

from trialyard.client.downloading import download
from trialyard.client.following import title_of
from trialyard.model.errors import TrialyardError
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.client import Client
from trialyard.rpc.records import SWEEP
from trialyard.worker.command import Command
from trialyard_torchx.torchrun import is_torchrun

_APP_ID = re.compile(r"torchx-.*-[0-9a-f]{10}")
_TRAINABLE = "code/1/trainable.pickle"
_ROLE_FIELDS = "name image entrypoint args min_replicas num_replicas max_retries retry_policy port_map"
"""`env` is not among them, since it may hold secrets, and anyone can pull a job's command."""
_RESOURCE_FIELDS = "cpu gpu memMB capabilities devices"


def new_app_id(name: str) -> str:
    """It is the job's name, since the command needs it before the head has given the job an id."""
    return f"torchx-{re.sub(r'[^A-Za-z0-9_.-]+', '-', name)[:64]}-{secrets.token_hex(5)}"


def is_app(job: pb.Job) -> bool:
    return job.kind == SWEEP and bool(_APP_ID.fullmatch(job.spec.name))


def name_in(app_id: str) -> str:
    return app_id.removeprefix("torchx-").rpartition("-")[0]


def description_of(app: AppDef) -> dict[str, Any]:
    """What `app_of` gives back, as plain data."""
    (role,) = app.roles
    described = {name: getattr(role, name) for name in _ROLE_FIELDS.split()}
    # Only the fields that every version of TorchX has, since another may read this.
    described["resource"] = {name: getattr(role.resource, name) for name in _RESOURCE_FIELDS.split()}
    return {"role": described | {"metadata": role.metadata}, "metadata": app.metadata}


def command_of(app_id: str, command: list[str], description: dict[str, Any]) -> Command:
    stored = {"id": app_id, "command": command, "is_torchrun": is_torchrun(command), **description}
    source = files(__package__).joinpath("replica.py").read_text()
    # -P keeps the workspace's own modules from hiding those of the standard library.
    program = ["python", "-P", "-c", f"exec({_literal(source)})"]
    return Command([*program, _literal(json.dumps(stored, default=str, skipkeys=True))])


def _literal(text: str) -> str:
    """A string of both JSON and Python, without the `{name}` and `$NAME` that a `Command` would fill in."""
    return json.dumps(text).replace("{", r"\u007b").replace("$", r"\u0024")


def app_of(client: Client, job: pb.Job) -> AppDef:
    with tempfile.TemporaryDirectory(prefix="trialyard-") as folder:
        download(client, pb.DownloadRequest(job=job.id, paths=[_TRAINABLE]), Path(folder))
        data = Path(folder, _TRAINABLE).read_bytes()
    # The pickle is searched and not loaded, since looking at another user's job must not run their code.
    texts = (value for _, value, _ in pickletools.genops(data) if isinstance(value, str))
    if not (found := next((each for each in texts if each.startswith(_literal('{"id": ')[:-1])), None)):
        raise TrialyardError(f"{title_of(job)} has the name of a TorchX app, but is none.")
    stored = json.loads(json.loads(found))
    role = stored["role"]
    # TorchX 0.7.0 lacks the nightly's ROLE, which for one role is the same as APPLICATION.
    policy = RetryPolicy.__members__.get(role["retry_policy"], RetryPolicy.APPLICATION)
    role |= {"resource": Resource(**role["resource"]), "retry_policy": policy}
    return AppDef(job.spec.name, [Role(**role)], stored["metadata"])
