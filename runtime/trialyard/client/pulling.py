"""A job's experiment on this machine: pulled whole, or read with its files fetched as they are used."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from trialyard.client.downloading import DRAFT_PREFIX, download
from trialyard.client.following import is_served, local_experiment, log_of, look_up_again, title_of
from trialyard.model.errors import InvalidRequestError
from trialyard.model.messages import trial_id
from trialyard.model.param_space import ParamSpace
from trialyard.node.home import Home
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.client import Client
from trialyard.rpc.records import ACTIVE, SCRIPT
from trialyard.storage import checkpoints, folder
from trialyard.storage.results import Copy, Results, read_results
from trialyard.storage.store import Reader

_SCRIPT_FILES, _SCRIPT_LOG = "script", "script.log"


def sweep_of(client: Client, job: pb.Job) -> pb.Job | None:
    """The job itself or, for a script, the one sweep that it has begun. None if it has begun none."""
    if job.kind != SCRIPT:
        return job
    if len(job.sweeps) > 1:
        sweeps = ", ".join(title_of(client.job(each)) for each in job.sweeps[:10])
        raise InvalidRequestError(
            f"{title_of(job)} has begun {len(job.sweeps)} sweeps. Name one of them: {sweeps}."
        )
    return client.job(job.sweeps[0]) if job.sweeps else None


def results_of(client: Client, job: pb.Job, space: ParamSpace | None = None, fetches: bool = True) -> Results:
    """Without `fetches`, its paths are those on the head."""
    if not (sweep := sweep_of(client, job)):
        return Results(Path(job.spec.path), [], {"name": job.spec.name, "metric": None, "mode": None})
    with store_of(client, sweep) as copy:
        is_local = copy.folder == Path(sweep.spec.path)
        if is_local or not fetches:
            return read_results(Path(sweep.spec.path), space, copy)
        fetcher = _Fetcher(client, sweep)
        return read_results(fetcher.folder, space, copy._replace(fetch=fetcher))


@contextmanager
def store_of(client: Client, sweep: pb.Job) -> Iterator[Copy]:
    """A temporary copy from the head or, if the head does not serve it, the experiment itself."""
    if not is_served(client, sweep):
        yield Copy(path := local_experiment(sweep), folder.has_driver(path), None)
        return
    with tempfile.TemporaryDirectory(prefix="trialyard-") as temporary:
        download(client, pb.DownloadRequest(job=sweep.id, paths=[folder.DATABASE]), Path(temporary))
        yield Copy(Path(temporary), sweep.state in ACTIVE, None)


class _Fetcher:
    """Brings a part of the experiment into this machine's folder for it, once."""

    def __init__(self, client: Client, job: pb.Job) -> None:
        self.folder, self._job = Home().fetched / folder.folder_name(job.uid), pb.Job(id=job.id, uid=job.uid)
        self._address, self._token = client.address, client.token
        self._fetched: set[str] = set()

    def __call__(self, name: str) -> None:
        """The empty name is all of it."""
        if self._fetched & {name, ""} or (checkpoints.is_checkpoint(name) and (self.folder / name).is_dir()):
            return
        Home().create()
        with Client(self._address, self._token or Home().token_for(self._address)) as client:
            download(
                client,
                pb.DownloadRequest(job=look_up_again(client, self._job).id, paths=[name] * bool(name)),
                self.folder,
            )
        self._fetched.add(name)

    def __getstate__(self) -> dict[str, Any]:
        """Users pickle their results, and a pickle must not hold the cluster's token."""
        return vars(self) | {"_token": ""}


def pull(client: Client, job: pb.Job, target: Path, trial: int | None = None) -> None:
    """`target` must be empty, or an earlier pull of the same job, which is then brought up to date."""
    # The pull of a script that began one sweep is that sweep's too.
    if job.spec.script and (origin := origin_of(target)).get("job") == job.spec.script:
        job = client.job(origin["job"])
    _check_target(job, target)
    if job.kind != SCRIPT or trial is not None:
        if not (sweep := sweep_of(client, job)):
            raise InvalidRequestError(f"{title_of(job)} has begun no sweep, so it has no trials.")
        _pull_sweep(client, sweep, target, trial)
    else:
        _pull_script(client, job, target)
    note_origin(job, target)


def origin_of(path: Path) -> dict[str, Any]:
    """Empty unless the folder was pulled, and has not been resumed on this machine since."""
    with suppress(OSError, ValueError, KeyError):
        if (origin := json.loads((path / folder.ORIGIN).read_bytes()))["epoch"] == _epoch_of(path):
            return dict(origin)
    return {}


def _pull_script(client: Client, job: pb.Job, target: Path) -> None:
    sweeps = [client.job(each) for each in job.sweeps]
    if len(sweeps) == 1:
        _pull_sweep(client, sweeps[0], target, None)
    elif sweeps and (target / folder.DATABASE).exists():
        raise InvalidRequestError(
            f"{target} holds one sweep of {title_of(job)}, which has {len(sweeps)}. Choose another folder."
        )
    # Already now, so that a pull which is cut short from here on can be made again.
    note_origin(job, target)
    for sweep in sweeps if len(sweeps) > 1 else ():
        pull(client, sweep, target / folder.folder_name(f"{sweep.id}-{sweep.spec.name}"))
    download(client, pb.DownloadRequest(job=job.id, script_folder=True), target / _SCRIPT_FILES)
    with folder.writing(target):
        (target / _SCRIPT_LOG).unlink(missing_ok=True)
        with (target / _SCRIPT_LOG).open("xb") as log:
            log.writelines(log_of(client, job))


def _pull_sweep(client: Client, job: pb.Job, target: Path, trial: int | None) -> None:
    if not is_served(client, job):
        raise InvalidRequestError(
            f"{title_of(job)} is not kept on the head. It is in {local_experiment(job)}."
        )
    if trial is not None and 0 < job.spec.trials <= trial:
        raise InvalidRequestError(f"{title_of(job)} has no {trial_id(trial)}.")
    # After a pull of one trial, the older checkpoints of the others are all that this machine has of them.
    is_refresh = trial is None and (target / folder.DATABASE).exists()
    paths = [] if trial is None else [folder.DATABASE, trial_id(trial)]
    download(client, pb.DownloadRequest(job=job.id, paths=paths), target)
    if is_refresh:
        with closing(Reader(target)) as reader:
            rows = [each.row for each in reader.trials()]
        checkpoints.discard_unnamed(
            target, {name for row in rows for name in (row.checkpoint, row.best_checkpoint)}
        )


def _check_target(job: pb.Job, target: Path) -> None:
    try:
        is_taken = target.exists() and any(
            not each.name.startswith(DRAFT_PREFIX) for each in target.iterdir()
        )
    except OSError as error:
        raise InvalidRequestError(f"{target} cannot be pulled into: {error.strerror}.") from None
    if is_taken and origin_of(target).get("uid") != job.uid:
        raise InvalidRequestError(
            f"{target} is not empty, and is not an unchanged pull of {title_of(job)}. Choose another folder."
        )


def note_origin(job: pb.Job, target: Path) -> None:
    with folder.writing(target):
        target.mkdir(parents=True, exist_ok=True)
        (target / folder.ORIGIN).unlink(missing_ok=True)
        (target / folder.ORIGIN).write_text(
            json.dumps({"job": job.id, "uid": job.uid, "epoch": _epoch_of(target)})
        )


def _epoch_of(path: Path) -> int:
    if not (path / folder.DATABASE).exists():
        return 0
    with closing(Reader(path)) as reader:
        return int(reader.meta("epoch"))
