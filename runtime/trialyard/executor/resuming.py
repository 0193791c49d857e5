"""Takes a stored sweep up again: in this process, or on the head if it is kept there."""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trialyard.client import connection
from trialyard.client.downloading import download
from trialyard.client.following import log_of, title_of
from trialyard.client.pulling import note_origin, origin_of, results_of, sweep_of
from trialyard.client.variables import unset_since
from trialyard.executor import submitting
from trialyard.executor.code import Code, Plan
from trialyard.executor.experiment import Experiment
from trialyard.executor.packing import pack
from trialyard.interop.adapt import adapt
from trialyard.model.errors import InvalidRequestError
from trialyard.model.job_updates import Change
from trialyard.model.param_space import ParamSpace
from trialyard.model.runtime_env import RuntimeEnv
from trialyard.model.settings import Settings, checked_settings
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.client import Client
from trialyard.rpc.records import ACTIVE, SWEEP, is_kept
from trialyard.scheduler.job_table import REJOIN_SECONDS
from trialyard.storage import folder
from trialyard.storage.results import Results, read_results
from trialyard.storage.store import Reader, Store, needs_migration


@dataclass(frozen=True)
class Resumption:
    """What a resume changes of its sweep."""

    trainable: object = None
    retry_failed: bool = False
    add_samples: int = 0
    env: RuntimeEnv | None = None
    """With a trainable, it replaces the stored one."""
    check: Callable[[Settings, Code, ParamSpace, Plan], None] | None = None
    """Raises if the trainable does not fit the stored sweep."""
    options: Mapping[str, Any] = field(default_factory=dict)


def resume_folder(place: Path, change: Resumption) -> Results:
    """On a machine with no node, a folder that was pulled is resumed as its job, and then pulled again."""
    if (origin := origin_of(place)) and (cluster := connection.existing()) and not cluster.has_node:
        job = None
        with suppress(InvalidRequestError):
            job = cluster.client.job(origin["job"])
        if job and job.uid == origin["uid"]:
            if (sweep := sweep_of(cluster.client, job)) and is_kept(sweep):
                return resume_and_follow(cluster.client, sweep, change, place)
        elif not folder.is_experiment(place):
            raise InvalidRequestError(
                f"{place} belongs to {origin['job']}, which the head at {cluster.client.address} no longer "
                "has. Remove the folder to use its name again."
            )
    return _resume_stored(folder.existing_folder(place), change)


def _resume_stored(place: Path, change: Resumption) -> Results:
    """As with `ty.run`, a process that cannot be a driver submits the sweep, and then brings it back."""
    # Once it is migrated, the older trialyard that such a cluster runs could not resume it either.
    if needs_migration(place) and (cluster := connection.existing()):
        cluster.check_version()
    with closing(Store(place)) as store:
        stored, generation = store.meta("settings"), store.meta("generation")
        stored["options"] |= change.options
        settings = checked_settings(stored)
        code = Code.read(place, generation)
        space, plan = code.unpack(place)
        if change.trainable is None:
            code = replace(code, warnings=list(unset_since(code.set_by_script)))
        else:
            code = _with_trainable(code, change, settings, space, plan, place.parent)
        total = space.trial_count(settings.num_samples)
        options = replace(
            settings.options, node_wait_timeout=max(settings.options.node_wait_timeout, REJOIN_SECONDS)
        )
        settings = replace(settings, num_samples=settings.num_samples + change.add_samples, options=options)
        experiment = Experiment(settings, code, space, plan)
        if not (store.has_work(total) or change.add_samples or (change.retry_failed and store.failed)):
            return experiment.results(place)
        if change.trainable is None:
            check_references(code, place)
        cluster = connection.current()
        if is_attached := cluster.has_node:
            experiment.validate()
        else:
            code = submitting.validated_code(cluster.client, experiment)
        if change.trainable is not None or not is_attached:
            code.write(store, generation + 1)
        if change.options:
            store.set_meta(settings=stored)
        store.reopen(total, retry_failed=change.retry_failed, add_samples=change.add_samples)
        if is_attached:
            experiment.end_earlier_job(place)
            experiment.execute(store)
    if not is_attached:
        note_origin(job := submitting.submit_stored(cluster.client, experiment, place), place)
        submitting.follow(cluster.client, job, place)
    return experiment.results(place)


def resume_on_head(client: Client, job: pb.Job, change: Resumption) -> pb.Job:
    """For a sweep that the head keeps, or any job that is paused. It returns once the head has
    stored that.
    """
    steering = Change(paused=False, options=change.options, add_samples=change.add_samples)
    if job.state in ACTIVE:
        if change.trainable is not None or change.retry_failed:
            raise InvalidRequestError(
                f"{title_of(job)} is {job.state}, and only a sweep that has ended can retry its failed "
                f"trials or take new code. Wait for it, or run `trialyard cancel {job.id}`, first."
            )
        return client.steer(job.id, steering).job
    code = None if change.trainable is None else _new_code(client, job, change)
    return submitting.resume(client, job, code, change.retry_failed, steering)


def resume_and_follow(client: Client, job: pb.Job, change: Resumption, target: Path | None) -> Results:
    shown = sum(map(len, log_of(client, job, terminal=True))) if job.kind == SWEEP else 0
    job = submitting.follow(client, resume_on_head(client, job, change), target, shown)
    return read_results(target, None) if target else results_of(client, job)


def _new_code(client: Client, job: pb.Job, change: Resumption) -> Code:
    with tempfile.TemporaryDirectory(prefix="trialyard-") as temporary:
        download(
            client,
            pb.DownloadRequest(job=job.id, paths=[folder.DATABASE, folder.CODE]),
            place := Path(temporary),
        )
        with closing(Reader(place)) as reader:
            code = Code.read(place, reader.meta("generation"))
            settings = checked_settings(reader.meta("settings"))
        return _with_trainable(code, change, settings, *code.unpack(place), folder.storage_folder(None))


def _with_trainable(
    code: Code, change: Resumption, settings: Settings, space: ParamSpace, plan: Plan, storage: Path
) -> Code:
    if change.check:
        change.check(
            replace(settings, num_samples=settings.num_samples + change.add_samples), code, space, plan
        )
    adapted = adapt(change.trainable, None, None)
    env, earlier = (change.env, None) if change.env else (code.env, code)
    new = pack(adapted.trainable, adapted.origin, space, plan, env, code.folders, storage, earlier)
    return replace(new, space=code.space, plan=code.plan, sweep=code.sweep)


def check_references(code: Code, place: Path) -> None:
    if code.holds_references:
        raise InvalidRequestError(
            f"The trainable of {place} holds Ray objects, which ended with its driver. Make them again, and "
            "pass the trainable to ty.resume."
        )
