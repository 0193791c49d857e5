"""`run`, `submit` and `resume`."""

import inspect
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from trialyard.client import connection
from trialyard.client.finding import folder_or_job
from trialyard.client.following import local_experiment, title_of
from trialyard.client.jobs import Job
from trialyard.client.pulling import note_origin, sweep_of
from trialyard.executor import submitting
from trialyard.executor.code import Plan
from trialyard.executor.experiment import Experiment, store_new
from trialyard.executor.packing import pack
from trialyard.executor.resuming import Resumption, resume_and_follow, resume_folder
from trialyard.interop.adapt import adapt
from trialyard.interop.computed import ComputingSpace
from trialyard.interop.refusals import is_tunes_searcher
from trialyard.model import limits
from trialyard.model.checks import whole_number
from trialyard.model.errors import InvalidRequestError, did_you_mean
from trialyard.model.param_space import warnings_about_trainable
from trialyard.model.points import with_points
from trialyard.model.quantities import memory_bytes
from trialyard.model.resources import ResourceSpec
from trialyard.model.runtime_env import checked_runtime_env
from trialyard.model.script import Folders
from trialyard.model.settings import checked_flag, checked_settings
from trialyard.rpc.records import is_kept
from trialyard.storage import folder
from trialyard.storage.results import Results
from trialyard.storage.store import Store
from trialyard.text import printable


def run(
    trainable: Any,
    *,
    param_space: Mapping[str, Any] | None = None,
    num_samples: int = 1,
    points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
    metric: str | None = None,
    mode: str | None = None,
    rank_by: str = "last",
    resources: ResourceSpec | Callable[[dict[str, Any]], ResourceSpec] | None = None,
    adaptive: bool = False,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
    storage_path: str | os.PathLike[str] | None = None,
    max_concurrent_trials: int | None = None,
    max_failures: int = 0,
    reuse_actors: bool = False,
    search: Any = None,
    early_stopping: Any = None,
    stop: Mapping[str, float] | None = None,
    trial_timeout: float | None = None,
    time_budget_s: float | timedelta | None = None,
    max_failed_trials: int | None = None,
    seed: int | None = None,
    verbose: int = 1,
    chdir_to_trial_dir: bool = False,
    runtime_env: Mapping[str, Any] | None = None,
    keep_limit: int | str = limits.KEPT_BYTES,
    scheduler: Any = None,
    progress_metric: str | None = None,
) -> Results:
    """Runs `trainable(config)` for each point of the grid in `param_space`, `num_samples` times over.

    It returns when every trial has ended and the cluster has its resources back. A failed trial does not make
    it raise. A request that the cluster could never hold raises `InfeasibleError` before anything is stored.

    On a machine with no node of the cluster it submits the sweep, follows it, and then brings it here.
    """
    given = dict(locals())
    experiment = _new_experiment(given, storage := folder.storage_folder(storage_path))
    path = folder.make_folder(storage, experiment.settings.name, numbered=name is None)
    if name is None:
        experiment.settings = replace(experiment.settings, name=path.name)
    with ExitStack() as until_stored, ExitStack() as running:
        until_stored.callback(shutil.rmtree, path, ignore_errors=True)
        if not (cluster := connection.current()).has_node:
            job = submitting.submit(cluster.client, experiment)
            until_stored.pop_all()
            # If this process goes away, the folder still leads to the job, and keeps its name taken.
            note_origin(job, path)
            submitting.follow(cluster.client, job, path)
            if experiment.settings.verbose:
                print(printable(f"{experiment.settings.name}: the results are now in {path}"))
        else:
            store = running.enter_context(closing(Store(path)))
            experiment.validate()
            store_new(store, experiment.settings, experiment.code)
            until_stored.pop_all()
            experiment.execute(store)
    return experiment.results(path)


def submit(trainable: Any, **arguments: Any) -> Job:
    """Hands a sweep to the head, which runs it and keeps its results, and returns once it is stored there.

    It takes the arguments of `run`, but for `storage_path`. Attempts start in their own `trial_dir`.
    """
    if "storage_path" in arguments:
        raise InvalidRequestError(
            "ty.submit takes no storage_path, since the head keeps the experiment. `trialyard pull JOB DIR` "
            "copies it here."
        )
    signature = inspect.signature(run)
    for name in arguments.keys() - signature.parameters.keys():
        hint = did_you_mean(name, signature.parameters)
        raise TypeError(f"submit() got an unexpected keyword argument {name!r}.{hint}")
    given = signature.bind(trainable, **{"chdir_to_trial_dir": True} | arguments)
    given.apply_defaults()
    experiment = _new_experiment(given.arguments, folder.storage_folder(None))
    client = connection.started().client
    job = submitting.submit(client, experiment)
    for text in experiment.space.warnings:
        print(printable(text), file=sys.stderr)
    return Job(client, job, experiment.space)


def resume(
    path: str | os.PathLike[str], trainable: Any = None, *, retry_failed: bool = False, add_samples: int = 0
) -> Results:
    """Finishes the experiment in the folder `path`, with the settings and the code that it stored.

    `trainable` replaces the stored one from here on. Finished trials never run again, except the failed ones
    with `retry_failed`. `add_samples` raises `num_samples`. Both also work on a sweep that has ended.

    `path` may also be a job's id or name. One that the head keeps is resumed there, and followed.
    """
    change = Resumption(
        trainable, checked_flag(retry_failed, "retry_failed"), whole_number(add_samples, "add_samples")
    )
    is_name = isinstance(path, str) and os.sep not in path and not folder.is_experiment(path)
    found = (
        folder_or_job(str(path), connection.existing_client)
        if is_name
        else folder.existing_folder(path, or_awaiting_pull=True)
    )
    if isinstance(found, Path):
        return resume_folder(found, change)
    client = connection.current().client
    if not (sweep := sweep_of(client, found)):
        raise InvalidRequestError(
            f"{title_of(found)} is a script, which runs only once, and has begun no sweep."
        )
    if is_kept(sweep):
        return resume_and_follow(client, sweep, change, None)
    return resume_folder(local_experiment(sweep), change)


def _new_experiment(given: Mapping[str, Any], storage: Path) -> Experiment:
    """`given` has every argument of `run`. This needs no cluster."""
    if is_tunes_searcher(given["search"]):
        from trialyard.interop.tune_algorithms import with_random_search

        given = with_random_search(given)
    trainable, name = given["trainable"], given["name"]
    settings = checked_settings({**given, "name": _default_name(trainable) if name is None else name})
    env, keep_bytes = (
        checked_runtime_env(given["runtime_env"]),
        memory_bytes(given["keep_limit"], "keep_limit"),
    )
    folders = Folders(checked_flag(given["chdir_to_trial_dir"], "chdir_to_trial_dir"), keep_bytes=keep_bytes)
    adapted = adapt(trainable, given["param_space"], given["resources"])
    space = with_points(ComputingSpace(adapted.param_space), given["points_to_evaluate"])
    space.warnings += warnings_about_trainable(trainable, adapted.param_space)
    plan = Plan(adapted.resources, given["search"], given["early_stopping"], given["scheduler"])
    code = pack(adapted.trainable, adapted.origin, space, plan, env, folders, storage)
    return Experiment(settings, code, space, plan)


def _default_name(trainable: object) -> str:
    inner = getattr(trainable, "func", trainable)
    return folder.default_name(getattr(inner, "__name__", type(inner).__name__), "sweep")
