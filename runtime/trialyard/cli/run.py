"""`trialyard run`: a sweep of commands from a job file."""

from pathlib import Path

import click

from trialyard.cli.shared import address_option


@click.command()
@address_option
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "-cfg",
    "--cfg",
    "overrides",
    metavar="K=V,K2=V2",
    multiple=True,
    help="Scheduler options, which beat the file's. `trialyard options` lists them.",
)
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
    import os

    from trialyard.model.options import cast_options
    from trialyard.text import printable
    from trialyard.userfiles.job_file import load_job

    options = cast_options(",".join(overrides))
    job = load_job(file, options)
    for warning in job.warnings:
        click.echo(printable(f"Warning: {warning}"), err=True)

    from trialyard.cli.experiments import finish
    from trialyard.client.finding import require_client
    from trialyard.executor import detached, job_files

    if address:
        os.environ["TRIALYARD_ADDRESS"] = address
    job = job_files.named(job)
    if dry_run:
        click.echo("\n".join(job_files.dry_run(job)))
    elif detach:
        with require_client() as client:
            found = detached.detach(job, options, client)
        click.echo(printable(f"{found.spec.name}: submitted as {found.id}; results go to {found.spec.path}"))
        click.echo(f"To follow it: trialyard logs {found.id} --follow")
    else:
        finish(job_files.run_job(job))
