"""The flags and arguments that several commands take.

Each is defined once, so that it has the same spelling, type and help in all of them. What it does in one
command in particular belongs in that command's docstring.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])
Decorator = Callable[[Command], Command]

COUNT = click.IntRange(1, 10**9)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

JOB_HELP = (
    "JOB is a job's id, such as job-7, or its name. Of jobs with one name, your own are meant, and of those "
    "the active one, or else the newest."
)
"""The epilog of each command that takes `job_argument`."""
PATH_OR_JOB_HELP = f"{JOB_HELP} A folder that holds an experiment wins over a job of that name."
"""The same for `path_or_job_argument`."""


def _scheduler_options(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    from trialyard.model.options import cast_options

    return cast_options(",".join(given))


def _trial_number(_: click.Context, __: click.Parameter, given: str | None) -> int | None:
    if given is None:
        return None
    if not (match := re.fullmatch(r"(?:trial-)?([0-9]{1,10})", given.strip())):
        raise click.BadParameter(f"a trial's id is such as trial-00003, or just 3, but this is {given!r}.")
    return int(match[1])


def _job_name(_: click.Context, __: click.Parameter, given: str | None) -> str | None:
    from trialyard.model.limits import check_name

    return None if given is None else check_name(given, "--name")


job_argument = click.argument("job")
path_or_job_argument = click.argument("path", metavar="PATH|JOB")

adaptive_option = click.option(
    "--adaptive", is_flag=True, help="The Tune script's trials checkpoint, so they may be preempted."
)
add_samples_option = click.option("--add-samples", type=COUNT, metavar="N", help="Raise num_samples by N.")
cfg_option = click.option(
    "-cfg",
    "--cfg",
    "options",
    metavar="K=V,K2=V2",
    multiple=True,
    callback=_scheduler_options,
    help="Scheduler options, which beat the job's own. `trialyard options` lists them.",
)
csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print CSV, safe to open in a spreadsheet.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
resources_option = click.option(
    "--resources", default="", metavar="K=N,K2=N2", help="Custom resources, such as tpu=4; JSON works too."
)
trial_option = click.option(
    "--trial", metavar="ID", callback=_trial_number, help="Only this trial, such as trial-00003 or just 3."
)


def _with_default(meaning: str, *names: str, **settings: Any) -> Callable[[str], Decorator[Any]]:
    """For a flag whose default differs between commands. Each gives its own in words, for the help."""
    return lambda default: click.option(*names, help=f"{meaning}  [default: {default}]", **settings)


address_defaulting_to = _with_default("The cluster's manager.", "--address", metavar="HOST:PORT")
config_defaulting_to = _with_default(
    "The cluster's YAML file, on this machine.", "--config", type=click.Path(path_type=Path), metavar="FILE"
)
# The second spellings are those of `ray start`.
cpu_defaulting_to = _with_default(
    "How many CPUs.", "--cpu", "--num-cpus", "num_cpus", type=float, metavar="N"
)
gpu_defaulting_to = _with_default(
    "How many GPUs.", "--gpu", "--num-gpus", "num_gpus", type=float, metavar="N"
)
memory_defaulting_to = _with_default("How much memory, such as 16GiB.", "--memory", metavar="SIZE")
name_defaulting_to = _with_default("The job's name.", "--name", metavar="NAME", callback=_job_name)
node_name_defaulting_to = _with_default("The node's name.", "--node-name", metavar="NAME")

address_option = address_defaulting_to("TRIALYARD_ADDRESS, this machine's, or that of `login`")


def use_address(address: str | None) -> None:
    """For a command that finds its cluster as a script does."""
    if address:
        os.environ["TRIALYARD_ADDRESS"] = address


def check_one_format(as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        raise click.UsageError("Give --csv or --json, not both.")
