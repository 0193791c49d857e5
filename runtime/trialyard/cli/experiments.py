"""Commands for the experiment in a folder or of a job: `resume`, `results` and `pull`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trialyard.cli import flags
from trialyard.cli.shared import exit_if_trials_failed, follow_hint, read_job_file, warn

if TYPE_CHECKING:
    from trialyard.executor.resuming import Resumption
    from trialyard.rpc.client import Client
    from trialyard.rpc.manager_pb2 import Job
    from trialyard.storage.results import Results


@click.command(epilog=flags.PATH_OR_JOB_HELP)
@flags.address_option
@flags.path_or_job_argument
@click.option("--retry-failed", is_flag=True, help="Run the failed trials again.")
@flags.add_samples_option
@click.option(
    "--code",
    type=flags.EXISTING_FILE,
    metavar="FILE",
    help="Take the command, the files and the runtime_env of this job file from here on.",
)
@flags.cfg_option
def resume(
    address: str | None,
    path: str,
    retry_failed: bool,
    add_samples: int | None,
    code: Path | None,
    options: dict[str, Any],
) -> None:
    """Carry on a job that is paused or has ended, or an experiment.

    Each unfinished trial starts from its checkpoint. For a job that is paused, or that the head keeps, it
    returns at once.

    \b
    Examples:
      trialyard resume trialyard_results/mnist
      trialyard resume job-7 --retry-failed --code job.yaml
    """
    from dataclasses import replace
    from functools import partial

    from trialyard.client.finding import folder_or_job, require_client
    from trialyard.executor import job_files
    from trialyard.executor.resuming import Resumption, resume_folder

    flags.use_address(address)
    change = Resumption(None, retry_failed, add_samples or 0, options=options)
    if code:
        from trialyard.model.runtime_env import checked_runtime_env

        job = read_job_file(code, {})
        change = replace(
            change,
            trainable=job_files.command_of(job),
            env=checked_runtime_env(job.run_arguments["runtime_env"]),
            check=partial(job_files.check_as_new_code, job),
        )
    if isinstance(found := folder_or_job(path), Path):
        return exit_if_trials_failed(resume_folder(found, change))
    with require_client() as client:
        _resume_job(client, found, change)


def _resume_job(client: "Client", job: "Job", change: "Resumption") -> None:
    from trialyard.client.following import local_experiment, title_of
    from trialyard.client.pulling import sweep_of
    from trialyard.executor.resuming import Resumption, resume_folder, resume_on_head
    from trialyard.rpc.records import ACTIVE, SCRIPT, is_kept

    if job.state not in ACTIVE and not is_kept(job):
        return exit_if_trials_failed(resume_folder(local_experiment(job), change))
    due = [job]
    if job.kind == SCRIPT and job.state not in ACTIVE:
        if change == Resumption(options=change.options):
            due = [each for each in map(client.job, job.sweeps) if each.state != "finished"]
        else:
            due = list(filter(None, [sweep_of(client, job)]))
        if not due:
            raise click.ClickException(
                f"{title_of(job)} is a script, which runs only once, and it has left no sweep unfinished."
            )
    for each in due:
        resume_on_head(client, each, change)
        if each.state == "finished" and not (change.retry_failed or change.add_samples):
            click.echo(
                f"{title_of(each)} has finished, so no trial runs without --retry-failed or --add-samples."
            )
        else:
            click.echo(f"{title_of(each)} goes on. {follow_hint(each.id)}")


@click.command(epilog=flags.PATH_OR_JOB_HELP)
@flags.address_option
@flags.path_or_job_argument
@flags.json_option
@flags.csv_option
@click.option(
    "--html", type=click.Path(dir_okay=False, path_type=Path), help="Write a page of plots to FILE."
)
@click.option(
    "--tensorboard",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Write curves and hyperparameters to DIR, for TensorBoard.",
)
def results(
    address: str | None, path: str, as_csv: bool, as_json: bool, html: Path | None, tensorboard: Path | None
) -> None:
    """Show or export the results of a job or an experiment.

    It may still be running. The CSV has a row for each trial, and the JSON every report too.

    \b
    Examples:
      trialyard results trialyard_results/mnist
      trialyard results job-7 --csv > mnist.csv
      trialyard results job-7 --html mnist.html --tensorboard runs
    """
    import sys

    from trialyard.storage import exports

    flags.check_one_format(as_json, as_csv)
    flags.use_address(address)
    source = _experiment_or_job(path)
    if html:
        _write_page(source, html)
        if not (as_csv or as_json or tensorboard):
            return
    found = _results_of(source)
    if tensorboard:
        from trialyard.storage.tensorboard import write_tensorboard

        write_tensorboard(found, tensorboard)
        click.echo(f"Wrote {tensorboard}. To see it: tensorboard --logdir {tensorboard}", err=True)
    if as_csv:
        exports.write_csv(found, sys.stdout)
    elif as_json:
        exports.write_json(found, sys.stdout)
    elif not tensorboard:
        click.echo(exports.summary(found))


def _experiment_or_job(path: str) -> "Path | Job":
    from trialyard.storage import folder

    if folder.is_experiment(path):
        return folder.existing_folder(path)
    from trialyard.client.finding import folder_or_job  # It loads gRPC, which a folder does not need.

    return folder.existing_folder(found) if isinstance(found := folder_or_job(path), Path) else found


def _results_of(source: "Path | Job") -> "Results":
    from trialyard.storage.results import load

    if isinstance(source, Path):
        return load(source)
    from trialyard.client.finding import require_client
    from trialyard.client.pulling import results_of

    with require_client() as client:
        return results_of(client, source, fetches=False)


def _report_of(source: "Path | Job") -> str:
    from trialyard.storage import folder
    from trialyard.summary.report import report_data
    from trialyard.web.render import report_page

    if isinstance(source, Path):
        return report_page(report_data(source, folder.has_driver(source)))
    from trialyard.client.finding import require_client
    from trialyard.client.following import title_of
    from trialyard.client.pulling import store_of, sweep_of

    with require_client() as client:
        if not (sweep := sweep_of(client, source)):
            raise click.ClickException(f"{title_of(source)} has begun no sweep, so there is nothing to plot.")
        with store_of(client, sweep) as copy:
            return report_page(report_data(copy.folder, copy.has_driver))


def _write_page(source: "Path | Job", file: Path) -> None:
    from trialyard.model.errors import InvalidRequestError

    experiment = source if isinstance(source, Path) else Path(source.spec.path)
    if file.resolve().is_relative_to(experiment.resolve()) and file.exists() and file.suffix != ".html":
        raise InvalidRequestError(f"{file} is a part of the experiment. Give --html another file.")
    page = _report_of(source)
    try:
        file.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InvalidRequestError(f"{file} cannot be written: {error.strerror}.") from None
    click.echo(f"Wrote {file}.", err=True)


@click.command(epilog=flags.JOB_HELP)
@flags.address_option
@flags.job_argument
@click.argument("target", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@flags.trial_option
def pull(address: str | None, job: str, target: Path, trial: int | None) -> None:
    """Copy a job's experiment from the head to a folder.

    The job may still be running, and a second pull updates the copy. With --trial it fetches all results, but
    only that trial's checkpoints and files.

    \b
    Examples:
      trialyard pull job-7 mnist
      trialyard pull job-7 mnist --trial trial-00003
    """
    import warnings

    from trialyard.client import pulling
    from trialyard.client.finding import require_client
    from trialyard.client.following import title_of
    from trialyard.rpc.records import ACTIVE
    from trialyard.text import printable

    with require_client(address) as client, warnings.catch_warnings(record=True) as caught:
        found = client.job(job)
        pulling.pull(client, found, target.expanduser(), trial)
    for each in caught:
        warn(str(each.message))
    so_far = f", which is still {found.state}," * (found.state in ACTIVE)
    click.echo(f"{title_of(found)}{so_far} is in {printable(str(target))}.")
