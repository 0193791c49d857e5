"""Running a job, or only saying what running it would do."""

import itertools
import shlex
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trialyard.client import jobs
from trialyard.client.folders import is_job_file_with_variables, working_dir
from trialyard.client.requirements import package_entries
from trialyard.client.validation import validate
from trialyard.executor import api
from trialyard.executor.code import Code, Plan
from trialyard.model.errors import InvalidRequestError
from trialyard.model.messages import trial_id
from trialyard.model.param_space import ParamSpace
from trialyard.model.points import with_points
from trialyard.model.quantities import format_bytes, memory_bytes
from trialyard.model.resources import layout_of
from trialyard.model.runtime_env import checked_runtime_env
from trialyard.model.settings import Settings, checked_settings
from trialyard.search.policy import RandomPolicy
from trialyard.storage import folder
from trialyard.storage.results import Results
from trialyard.text import counted, printable, table_lines
from trialyard.userfiles.arguments import check_names, filled
from trialyard.userfiles.job_file import Job
from trialyard.userfiles.job_spaces import names_for_command
from trialyard.worker.command import Command


def storage_of(job: Job) -> Path:
    return folder.storage_folder(job.run_arguments["storage_path"])


def named(job: Job, name: str | None = None) -> Job:
    """A job without a name gets its file's or, for a `job.yaml`, its folder's, and the time."""
    name = name or job.run_arguments["name"]
    if name is None:
        first = _default_name(job)
        names = (first if number == 1 else f"{first}-{number}" for number in itertools.count(1))
        name = next(each for each in names if not (storage_of(job) / each).exists())
    elif ((taken := storage_of(job) / folder.folder_name(name)) / folder.DATABASE).exists():
        raise InvalidRequestError(
            f"{taken} exists already. Choose another name in {job.path}, or carry on with "
            f"`trialyard resume {shlex.quote(str(taken))}`."
        )
    return replace(job, run_arguments=job.run_arguments | {"name": name})


def _default_name(job: Job) -> str:
    return folder.default_name(
        job.path.resolve().parent.name if job.path.stem == "job" else job.path.stem, "job"
    )


def command_of(job: Job) -> Command:
    return Command(job.command, metrics_from_output=job.metrics_from_output)


def run_job(job: Job) -> Results:
    return api.run(command_of(job), **job.run_arguments)


def submit_job(job: Job, name: str | None) -> jobs.Job:
    given = dict(job.run_arguments)
    if given.pop("storage_path"):
        print(f"Warning: {job.path} has storage_path, but the head keeps a submitted job.", file=sys.stderr)
    name = given["name"] if name is None else name
    return api.submit(command_of(job), **given | {"name": _default_name(job) if name is None else name})


def check_as_new_code(job: Job, settings: Settings, code: Code, space: ParamSpace, plan: Plan) -> None:
    """For `resume --code`, where the job's command is to run with the stored sweep's other arguments."""
    names = names_for_command(space.root, [each.space.root for each in space.points], settings.num_samples)
    try:
        check_names(job.command, names)
    except InvalidRequestError as error:
        raise InvalidRequestError(
            f"The command of {job.path} does not fit the sweep, which keeps its own param_space: {error}"
        ) from None
    if unused := _differences(job.run_arguments, settings, code, space, plan):
        text = (
            f"Warning: {job.path} differs from the sweep in {', '.join(unused)}, which --code does not "
            "change. It takes only the command, the files and runtime_env."
        )
        print(printable(text), file=sys.stderr)


def _differences(
    given: Mapping[str, Any], settings: Settings, code: Code, space: ParamSpace, plan: Plan
) -> list[str]:
    """An unset seed, unset options, and samples that were added since do not count as differences."""
    new = checked_settings({**given, "name": settings.name})
    new = replace(
        new,
        seed=settings.seed if given["seed"] is None else new.seed,
        options=replace(settings.options, **{name: getattr(new.options, name) for name in given["options"]}),
        num_samples=max(new.num_samples, settings.num_samples),
    )
    new_space = with_points(ParamSpace(given["param_space"]), given["points_to_evaluate"])
    differs = {name: value != vars(settings)[name] for name, value in vars(new).items()} | {
        # As text, since the stored space may hold arrays, whose comparison has no single truth value.
        "param_space": repr(new_space.root) != repr(space.root),
        "points_to_evaluate": _points_as_text(new_space) != _points_as_text(space),
        "keep_limit": memory_bytes(given["keep_limit"], "keep_limit") != code.folders.keep_bytes,
        "resources": callable(plan.resources) or layout_of(given["resources"]) != layout_of(plan.resources),
        "search": given["search"] != plan.search,
        "early_stopping": given["early_stopping"] != plan.early_stopping,
    }
    return [name for name, is_different in differs.items() if is_different]


def _points_as_text(space: ParamSpace) -> str:
    return repr([(point.space.root, point.sampled) for point in space.points])


def dry_run(job: Job) -> list[str]:
    """Raises as `run_job` would, and books and stores nothing."""
    given = job.run_arguments
    settings, files = checked_settings(given), _files(job)
    space = with_points(ParamSpace(given["param_space"]), given["points_to_evaluate"])
    example = filled(job.command, space.config(RandomPolicy(space, settings).suggest(0)), {}, trial_id(0))
    plan = validate(given["resources"], adaptive=settings.adaptive, options=given["options"])
    at_once = min(plan.max_concurrent, settings.max_concurrent_trials or plan.max_concurrent)
    size = format_bytes(sum(path.stat().st_size for path in files.values()))
    request = layout_of(given["resources"]).request
    growth = f", and may grow to {request.sized(request.largest)}" if request.spare else ""
    rows = [
        ["trials", f"{space.trial_count(settings.num_samples):,}, at most {at_once:,} at once"],
        ["each needs", f"{request}{growth}"],
        ["starts", f"now, on {', '.join(dict.fromkeys(plan.nodes))}" if plan.nodes else "when there is room"],
        ["adaptive", str(settings.adaptive).lower()],
        ["options", ", ".join(f"{name}={value}" for name, value in plan.options.items())],
        ["for example", shlex.join(example)],
        [
            "ships",
            f"{given['runtime_env']['working_dir']} ({counted(len(files), 'file')}, {size})",
        ],
        ["results in", str(storage_of(job))],
    ]
    if metric := settings.progress_metric:
        remark = "" if request.spare else ", which has no effect on a fixed size"
        rows.insert(2, ["progress_metric", metric + remark])
    heading = printable(
        f"{settings.name} fits the cluster. Nothing was submitted, and the command was not tried."
    )
    return [heading, *(f"  {line}" for line in table_lines(rows))]


def _files(job: Job) -> dict[str, Path]:
    env = checked_runtime_env(job.run_arguments["runtime_env"])
    package_entries(env, storage_of(job))  # For its errors, such as a requirements file that is missing.
    files = working_dir(env, storage_of(job)).files
    return {name: path for name, path in files.items() if not is_job_file_with_variables(path)}
