"""Commands that look at the jobs of a cluster: `jobs`, `why`, `wait`, `logs` and `options`."""

import click

from trialyard.cli import flags
from trialyard.cli.shared import echo_json


@click.command()
@flags.address_option
@click.option("--all", "with_all", is_flag=True, help="List every ended job too, and not only the last ones.")
@flags.json_option
def jobs(address: str | None, with_all: bool, as_json: bool) -> None:
    """List the jobs.

    The JSON is the `jobs` of `status --json`.

    \b
    Example:
      trialyard jobs --all
    """
    from trialyard.cli.status_text import job_lines
    from trialyard.client.finding import require_client
    from trialyard.rpc.records import job_record

    with require_client(address) as client:
        records = [job_record(each) for each in (client.all_jobs() if with_all else client.status().jobs)]
    if as_json:
        return echo_json(records)
    click.echo("\n".join(job_lines(records, with_all)))
    if not (records or with_all):
        click.echo("If there were any before the head was last stopped, --all lists them.")


@click.command(epilog=flags.JOB_HELP)
@flags.address_option
@flags.job_argument
def why(address: str | None, job: str) -> None:
    """Say what a job waits for, who holds it, and its place in line.

    For a job that names a progress_metric, also why each elastic trial has its size.

    \b
    Example:
      trialyard why job-7
    """
    from trialyard.cli.status_text import ending_text, size_lines, wrapped
    from trialyard.client.finding import require_client
    from trialyard.client.following import title_of
    from trialyard.model.durations import format_duration
    from trialyard.rpc.records import ACTIVE

    with require_client(address) as client:
        found = client.job(job)
        status = client.status()
        begun = (each for each in status.jobs if each.spec.script == found.id)
        running = [client.job(each.id) for each in begun if each.state in ACTIVE]
    limits = {
        each.name: format_duration(each.max_trial_time) for each in status.queues if each.max_trial_time
    }
    for each in running or [found]:
        if each.state in ACTIVE:
            text = f"{title_of(each)} waits for nothing: {each.running} running."
            if each.pending and not each.running:
                text += " Its driver or its slots may still be starting."
            click.echo(wrapped(each.waiting_reason or text))
            for line in size_lines(each):
                click.echo(wrapped(line))
            if limit := limits.get(queue := each.spec.options.queue):
                click.echo(f"  max_trial_time in queue {queue} ends an attempt or a command after {limit}")
        else:
            click.echo(wrapped(ending_text(each)))


@click.command(epilog=flags.JOB_HELP)
@flags.address_option
@flags.job_argument
def wait(address: str | None, job: str) -> None:
    """Wait until a job has ended, and exit with its status.

    That is the status which `run` would have had, or which the job's script had.

    \b
    Example:
      trialyard wait job-7 && trialyard pull job-7 mnist
    """
    from trialyard.cli.status_text import ending_text
    from trialyard.client.finding import require_client
    from trialyard.client.following import until_over

    with require_client(address) as client:
        found = until_over(client, client.job(job))
    click.echo(ending_text(found), err=bool(found.exit_status))
    raise SystemExit(found.exit_status)


@click.command(epilog=flags.JOB_HELP)
@flags.address_option
@flags.job_argument
@flags.trial_option
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the job ends.")
def logs(address: str | None, job: str, trial: int | None, follow: bool) -> None:
    """Print what a job and its trials have printed.

    \b
    Examples:
      trialyard logs job-7 --follow
      trialyard logs job-7 --trial trial-00003
    """
    from trialyard.cli.status_text import ending_text
    from trialyard.client.finding import require_client
    from trialyard.client.following import log_of
    from trialyard.client.pulling import sweep_of

    with require_client(address) as client:
        found = client.job(job)
        if trial is not None:
            found = sweep_of(client, found) or found
        for data in log_of(client, found, trial, follow):
            click.echo(data, nl=False)
        found = client.job(found.id)
    if found.state in ("failed", "cancelled"):
        click.echo(ending_text(found), err=True)


@click.command("options")
@flags.json_option
def list_options(as_json: bool) -> None:
    """List the scheduler options, such as priority and queue.

    -cfg, a job file and ty.run take them.

    \b
    Example:
      trialyard options
    """
    from dataclasses import fields

    from trialyard.model.options import Options
    from trialyard.text import table_lines

    rows = [
        [each.name, getattr(each.type, "__name__", ""), each.default, each.metadata["help"]]
        for each in fields(Options)
    ]
    if as_json:
        return echo_json(
            [dict(zip(("name", "type", "default", "meaning"), row, strict=True)) for row in rows]
        )
    cells = ([*map(str, row)] for row in rows)
    click.echo("\n".join(table_lines([["OPTION", "TYPE", "DEFAULT", "MEANING"], *cells])))
