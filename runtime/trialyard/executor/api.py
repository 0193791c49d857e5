"""`run` and `resume`."""

import os
import re
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from trialyard.client import connection
from trialyard.client.variables import unset_since
from trialyard.executor.code import Code, Plan
from trialyard.executor.experiment import Experiment
from trialyard.executor.packing import pack
from trialyard.interop.adapt import adapt
from trialyard.interop.computed import ComputingSpace
from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError
from trialyard.model.param_space import ParamSpace, warnings_about_trainable
from trialyard.model.quantities import memory_bytes
from trialyard.model.resources import ResourceSpec
from trialyard.model.runtime_env import checked_runtime_env
from trialyard.model.script import Folders
from trialyard.model.settings import checked_flag, checked_settings
from trialyard.storage import folder
from trialyard.storage.results import Results
from trialyard.storage.store import Store, needs_migration

_RESUME_WAIT_SECONDS = 60


def run(
    trainable: Any,
    *,
    param_space: Mapping[str, Any] | None = None,
    num_samples: int = 1,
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
    seed: int | None = None,
    verbose: int = 1,
    chdir_to_trial_dir: bool = False,
    runtime_env: Mapping[str, Any] | None = None,
    keep_limit: int | str = limits.KEPT_BYTES,
) -> Results:
    """Runs `trainable(config)` for each point of the grid in `param_space`, `num_samples` times over.

    It returns when every trial has ended and the cluster has its resources back. A failed trial does not make
    it raise. A request that the cluster could never hold raises `InfeasibleError` before anything is stored.
    """
    given = locals() | {"name": _default_name(trainable) if name is None else name}
    settings, storage = checked_settings(given), folder.storage_folder(storage_path)
    env, keep_bytes = checked_runtime_env(runtime_env), memory_bytes(keep_limit, "keep_limit")
    folders = Folders(checked_flag(chdir_to_trial_dir, "chdir_to_trial_dir"), keep_bytes=keep_bytes)
    adapted = adapt(trainable, param_space, resources)
    space, plan = ComputingSpace(adapted.param_space), Plan(adapted.resources, search, early_stopping)
    space.warnings += warnings_about_trainable(trainable, adapted.param_space)
    code = pack(adapted.trainable, adapted.origin, space, plan, env, folders, storage)
    experiment = Experiment(settings, code, space, plan)
    path = folder.make_folder(storage, settings.name, numbered=name is None)
    if name is None:
        experiment.settings = replace(settings, name=path.name)
    with closing(Store(path)) as store:
        try:
            experiment.validate()
            code.write(path, 1)
            store.set_meta(settings=experiment.settings.as_dict(), generation=1)
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)
            raise
        experiment.execute(store)
    return experiment.results(path)


def resume(path: str | os.PathLike[str], trainable: Any = None) -> Results:
    """Finishes the experiment in the folder `path`, with the settings and the code that it stored.

    `trainable` replaces the stored one from here on. Finished trials never run again, failed ones included.
    """
    place = folder.existing_folder(path)
    # Once it is migrated, the older trialyard that such a cluster runs could not resume it either.
    if needs_migration(place) and (cluster := connection.existing()):
        cluster.check_version()
    with closing(Store(place)) as store:
        settings, generation = checked_settings(store.meta("settings")), store.meta("generation")
        code = Code.read(place, generation)
        space, plan = code.unpack(place)
        if trainable is None:
            code = replace(code, warnings=list(unset_since(code.set_by_script)))
        else:
            code = _with_trainable(code, trainable, space, plan, place)
        wait = max(settings.options.node_wait_timeout, _RESUME_WAIT_SECONDS)
        experiment = Experiment(
            replace(settings, options=replace(settings.options, node_wait_timeout=wait)), code, space, plan
        )
        if store.finished < experiment.total:
            _check_references(code, place, trainable)
            experiment.validate()
            if trainable is not None:
                code.write(place, generation + 1)
                store.set_meta(generation=generation + 1)
            experiment.end_earlier_job(place)
            experiment.execute(store)
    return experiment.results(place)


def _with_trainable(code: Code, trainable: object, space: ParamSpace, plan: Plan, place: Path) -> Code:
    adapted = adapt(trainable, None, None)
    new = pack(adapted.trainable, adapted.origin, space, plan, code.env, code.folders, place.parent, code)
    return replace(new, space=code.space, plan=code.plan, sweep=code.sweep)


def _check_references(code: Code, place: Path, trainable: object) -> None:
    if code.holds_references and trainable is None:
        raise InvalidRequestError(
            f"The trainable of {place} holds Ray objects, which ended with its driver. Make them again, and "
            "pass the trainable to ty.resume."
        )


def _default_name(trainable: object) -> str:
    inner = getattr(trainable, "func", trainable)
    label = re.sub(r"\W", "", getattr(inner, "__name__", type(inner).__name__))[:64]
    return f"{label or 'sweep'}-{time.strftime('%Y%m%d-%H%M%S')}"
