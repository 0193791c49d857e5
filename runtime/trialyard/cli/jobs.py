"""Commands that look at the jobs of a cluster: `jobs`, `why`, `wait`, `logs` and `options`."""

import click

from trialyard.cli.shared import address_option, trial_option


@click.command()
@address_option
@click.option("--all", "with_all", is_flag=True, help="List every ended job too, and not only the last ones.")
@click.option("--json", "as_json", is_flag=True, help="Print the `jobs` of `status --json`.")
def jobs(address: str | None, with_all: bool, as_json: bool) -> None:
    """List the jobs.

    \b
    Example:
      trialyard jobs --all
    """
    import json

    from trialyard.cli.status_text import job_lines
    from trialyard.client.finding import require_client
    from trialyard.rpc.records import job_record

    with require_client(address) as client:
        records = [job_record(each) for each in (client.all_jobs() if with_all else client.status().jobs)]
    click.echo(json.dumps(records, indent=2) if as_json else "\n".join(job_lines(records, with_all)))
    if not (records or with_all or as_json):
        click.echo("If there were any before the head was last stopped, --all lists them.")


@click.command()
@address_option
@click.argument("job")
def why(address: str | None, job: str) -> None:
    """Say what JOB, an id or a name, waits for, who holds it, and its place in line.

    For a job that names a progress_metric, also why each elastic trial has its size.

    \b
    Example:
      trialyard why job-7
    """
    from trialyard.cli.status_text import size_lines, wrapped
    from trialyard.client.finding import require_client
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
        title = f"{each.spec.name} ({each.id})"
        if each.state in ACTIVE:
            text = f"{title} waits for nothing: {each.running} running."
            if each.pending and not each.running:
                text += " Its driver or its slots may still be starting."
            click.echo(wrapped(each.waiting_reason or text))
            for line in size_lines(each):
                click.echo(wrapped(line))
            if limit := limits.get(queue := each.spec.options.queue):
                click.echo(f"  max_trial_time in queue {queue} ends an attempt or a command after {limit}")
        else:
            click.echo(wrapped(f"{title} has ended: {each.state}. {each.reason}"))


@click.command()
@address_option
@click.argument("job")
def wait(address: str | None, job: str) -> None:
    """Wait until JOB, an id or a name, has ended, and exit as `run` would have, or as its script did.

    \b
    Example:
      trialyard wait job-7 && trialyard pull job-7 mnist
    """
    from trialyard.client.finding import require_client
    from trialyard.client.following import title_of, until_over
    from trialyard.text import printable_lines

    with require_client(address) as client:
        found = until_over(client, client.job(job))
    ending = f"{title_of(found)} has ended: {found.state}. {printable_lines(found.reason)}"
    click.echo(ending.strip(), err=bool(found.exit_status))
    raise SystemExit(found.exit_status)


@click.command()
@address_option
@click.argument("job")
@trial_option("Print only that trial's log.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the job ends.")
def logs(address: str | None, job: str, trial: int | None, follow: bool) -> None:
    """Print what JOB, an id or a name, and its trials have printed.

    \b
    Examples:
      trialyard logs job-7 --follow
      trialyard logs job-7 --trial trial-00003
    """
    from trialyard.client.finding import require_client
    from trialyard.client.following import log_of, title_of
    from trialyard.client.pulling import sweep_of
    from trialyard.text import printable_lines

    with require_client(address) as client:
        found = client.job(job)
        if trial is not None:
            found = sweep_of(client, found) or found
        for data in log_of(client, found, trial, follow):
            click.echo(data, nl=False)
        found = client.job(found.id)
    if found.state in ("failed", "cancelled"):
        ending = f"{title_of(found)} has ended: {found.state}. {printable_lines(found.reason)}"
        click.echo(ending.strip(), err=True)


@click.command()
def options() -> None:
    """List the scheduler options that -cfg, a job file and ty.run take."""
    from dataclasses import fields

    from trialyard.model.options import Options
    from trialyard.text import table_lines

    rows = [["OPTION", "TYPE", "DEFAULT", "MEANING"]]
    for each in fields(Options):
        rows.append([each.name, getattr(each.type, "__name__", ""), str(each.default), each.metadata["help"]])
    click.echo("\n".join(table_lines(rows)))


COMMANDS = (jobs, why, wait, logs, options)
