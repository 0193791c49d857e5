"""`trialyard run`: a sweep of commands from a job file."""

from pathlib import Path
from typing import Any

import click

from trialyard.cli import flags
from trialyard.cli.shared import exit_if_trials_failed, follow_hint, read_job_file


@click.command()
@flags.address_option
@click.argument("file", type=flags.EXISTING_FILE)
@flags.cfg_option
@flags.name_defaulting_to("the one in the file, or the file's name and the time")
@click.option("--dry-run", is_flag=True, help="Check the job against the cluster, and start nothing.")
@click.option("--detach", is_flag=True, help="Return once it is submitted. The job outlives the terminal.")
def run(
    address: str | None, file: Path, options: dict[str, Any], name: str | None, dry_run: bool, detach: bool
) -> None:
    """Run the sweep in a job file, and show it until it ends.

    The folder of FILE is shipped to the nodes. The exit status is 1 if a trial fails.

    \b
    Examples:
      trialyard run job.yaml -cfg priority=10,queue=research --dry-run
      trialyard run job.yaml --detach --name baseline
    """
    # Before the slow imports, so that a mistake in the file is reported at once.
    job = read_job_file(file, options)

    from trialyard.client import connection
    from trialyard.executor import detached, job_files
    from trialyard.text import printable

    flags.use_address(address)
    job = job_files.named(job, name)
    if dry_run:
        click.echo("\n".join(job_files.dry_run(job)))
    elif detach and not connection.started().has_node:
        submitted = job_files.submit_job(job, None)
        click.echo(
            f"{submitted.name}: submitted as {submitted.id}; results stay on the head, since no node is here."
        )
        click.echo(follow_hint(submitted.id))
    elif detach:
        found = detached.detach(job, options, connection.started().client)
        click.echo(printable(f"{found.spec.name}: submitted as {found.id}; results go to {found.spec.path}"))
        click.echo(follow_hint(found.id))
    else:
        exit_if_trials_failed(job_files.run_job(job))
