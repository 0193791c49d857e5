"""`trialyard run`: a sweep of commands from a job file."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trialyard.cli.shared import address_option, cfg_option, use_address

if TYPE_CHECKING:
    from trialyard.userfiles.job_file import Job


@click.command()
@address_option
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@cfg_option("Scheduler options, which beat the file's.")
@click.option("--dry-run", is_flag=True, help="Check the job against the cluster, and start nothing.")
@click.option("--detach", is_flag=True, help="Return once it is submitted. The job outlives the terminal.")
def run(address: str | None, file: Path, overrides: tuple[str, ...], dry_run: bool, detach: bool) -> None:
    """Run the sweep of commands in FILE, whose folder is shipped to the nodes.

    The exit status is 1 if a trial fails.

    \b
    Examples:
      trialyard run job.yaml -cfg priority=10,queue=research --dry-run
      trialyard run job.yaml --detach
    """
    from trialyard.model.options import cast_options
    from trialyard.text import printable

    options = cast_options(",".join(overrides))
    job = loaded_job(file, options)

    from trialyard.cli.experiments import finish
    from trialyard.client import connection
    from trialyard.executor import detached, job_files

    use_address(address)
    job = job_files.named(job)
    if dry_run:
        click.echo("\n".join(job_files.dry_run(job)))
    elif detach and not connection.started().has_node:
        submitted = job_files.submit_job(job, None)
        click.echo(
            f"{submitted.name}: submitted as {submitted.id}; results stay on the head, since no node is here."
        )
        click.echo(f"To follow it: trialyard logs {submitted.id} --follow")
    elif detach:
        found = detached.detach(job, options, connection.started().client)
        click.echo(printable(f"{found.spec.name}: submitted as {found.id}; results go to {found.spec.path}"))
        click.echo(f"To follow it: trialyard logs {found.id} --follow")
    else:
        finish(job_files.run_job(job))


def loaded_job(file: Path, options: dict[str, Any]) -> "Job":
    from trialyard.text import printable
    from trialyard.userfiles.job_file import load_job

    job = load_job(file, options)
    for warning in job.warnings:
        click.echo(printable(f"Warning: {warning}"), err=True)
    return job
