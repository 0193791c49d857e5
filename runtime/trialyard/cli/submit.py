"""`trialyard submit`: a job that the head keeps and runs."""

import shlex
from pathlib import Path
from typing import Any

import click

from trialyard.cli import flags
from trialyard.cli.shared import follow_hint, read_job_file


@click.command(context_settings={"ignore_unknown_options": True})
@flags.address_option
@click.argument("file", type=flags.EXISTING_FILE)
@click.argument("arguments", metavar="[ARG]...", nargs=-1, type=click.UNPROCESSED)
@flags.cfg_option
@flags.name_defaulting_to("the one in the file, or the file's name and the time")
@click.option("--tune", is_flag=True, help="Run the script as `trialyard tune` does.")
@flags.adaptive_option
def submit(
    address: str | None,
    file: Path,
    arguments: tuple[str, ...],
    options: dict[str, Any],
    name: str | None,
    tune: bool,
    adaptive: bool,
) -> None:
    """Hand a job file or a Python script to the head, which runs it.

    FILE is sent with its folder, and the job's id is printed. The job then needs this machine no more. A
    script gets the ARGs; put `--` before them if it has an option of the same name as one below.

    \b
    Examples:
      trialyard submit job.yaml -cfg priority=10
      trialyard submit sweep.py --epochs 20 --name baseline
      trialyard submit --tune --adaptive pbt.py
    """
    from trialyard.client import connection
    from trialyard.client.following import title_of
    from trialyard.text import printable

    flags.use_address(address)
    if tune and file.suffix.lower() != ".py":
        raise click.UsageError(f"--tune takes a Python script, and {file} is none.")
    if adaptive and not tune:
        raise click.UsageError(
            "--adaptive goes with --tune. A job file and ty.run have `adaptive` of their own. To hand it to "
            "the script, put `--` before it."
        )
    if file.suffix.lower() == ".py":
        from trialyard.client.scripts import submit_script

        job = submit_script(connection.started().client, file, arguments, options, name, tune, adaptive)
        # A mistyped option of ours has gone to the script too, which the user should see.
        given = f", with the arguments {printable(shlex.join(arguments))}," * bool(arguments)
        job_id, title = job.id, title_of(job) + given
    elif file.suffix.lower() not in (".yaml", ".yml", ".json") and (
        arguments or file.suffix in (".ipynb", ".sh")
    ):
        raise click.UsageError(
            f"{file} is neither a job file nor a Python script. In a notebook, call ty.submit. For any other "
            "program, write a job file with its `command`."
        )
    elif arguments:
        raise click.UsageError(f"A job file takes no arguments, but got {arguments[0]!r}.")
    else:
        from trialyard.executor.job_files import submit_job

        submitted = submit_job(read_job_file(file, options), name)
        job_id, title = submitted.id, f"{submitted.name} ({submitted.id})"
    click.echo(job_id)
    click.echo(f"{title} is stored on the head. {follow_hint(job_id)}", err=True)
