"""Commands for jobs on a cluster: `why`, `cancel`, `logs` and `options`."""

import click

from trialyard.cli.shared import address_option


@click.command()
@address_option
@click.argument("job")
def why(address: str | None, job: str) -> None:
    """Say what JOB, an id or a name, waits for, who holds it, and its place in line.

    \b
    Example:
      trialyard why job-7
    """
    from trialyard.cli.status_text import wrapped
    from trialyard.client.finding import require_client

    with require_client(address) as client:
        found = client.job(job)
    title = f"{found.spec.name} ({found.id})"
    if found.state in ("waiting", "running"):
        click.echo(wrapped(found.waiting_reason or f"{title} waits for nothing: {found.running} running."))
    else:
        click.echo(wrapped(f"{title} has ended: {found.state}. {found.reason}"))


@click.command()
@address_option
@click.argument("job")
def cancel(address: str | None, job: str) -> None:
    """End JOB, an id or a name, and its trials. What it has stored stays, and can be resumed.

    \b
    Example:
      trialyard cancel job-7
    """
    from trialyard.client.finding import require_client
    from trialyard.text import printable

    with require_client(address) as client:
        found = client.cancel(job)
    ending = "is cancelled" if found.state == "cancelled" else f"had ended already: {found.state}"
    click.echo(printable(f"{found.spec.name} ({found.id}) {ending}."))


@click.command()
@address_option
@click.argument("job")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the job ends.")
def logs(address: str | None, job: str, follow: bool) -> None:
    """Print what JOB, an id or a name, and its trials have printed. Run it on the driver's machine.

    \b
    Example:
      trialyard logs job-7 --follow
    """
    from trialyard.client.finding import require_client
    from trialyard.storage.output_log import log_of
    from trialyard.text import printable_lines

    with require_client(address) as client:
        found = client.job(job)
        for data in log_of(found, follow):
            click.echo(data, nl=False)
        found = client.job(found.id)
    if found.state in ("failed", "cancelled"):
        ending = f"{found.spec.name} ({found.id}) has ended: {found.state}. {found.reason}"
        click.echo(printable_lines(ending.strip()), err=True)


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


COMMANDS = (why, cancel, logs, options)
