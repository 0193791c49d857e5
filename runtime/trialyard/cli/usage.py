"""`trialyard usage`: who has held what."""

import datetime
from typing import Any

import click

from trialyard.cli import flags
from trialyard.cli.shared import echo_json, warn


def _unix_time(_: click.Context, __: click.Parameter, given: str | None) -> float | None:
    try:
        return None if given is None else datetime.datetime.fromisoformat(given.strip()).timestamp()
    except (ValueError, OverflowError):
        raise click.BadParameter(
            f"write a date as year, month and day, such as 2026-03-01 or 2026-03-01T14:30, not {given!r}."
        ) from None


@click.command()
@flags.address_option
@click.option(
    "--by",
    type=click.Choice(["user", "queue", "job"]),
    default="user",
    show_default=True,
    help="What each row sums up.",
)
@click.option(
    "--since", metavar="DATE", callback=_unix_time, help="From the start of this day, or this time."
)
@click.option(
    "--until", metavar="DATE", callback=_unix_time, help="Up to the start of this day, or this time."
)
@flags.json_option
@flags.csv_option
def usage(
    address: str | None, by: str, since: float | None, until: float | None, as_json: bool, as_csv: bool
) -> None:
    """Show the CPU and GPU hours of each user, queue or job.

    They are the hours that were reserved, and for GPUs also those that were measured as used. Dates are in
    this machine's time zone, unless they name one.

    \b
    Examples:
      trialyard usage --since 2026-03-01 --until 2026-04-01
      trialyard usage --by job --csv > usage.csv
    """
    import csv
    import sys

    from trialyard.client.finding import require_client
    from trialyard.rpc.records import usage_record
    from trialyard.text import spreadsheet_text, table_lines

    flags.check_one_format(as_json, as_csv)
    with require_client(address) as client:
        report = client.usage(by, since, until)
    columns = ["name", "cpu_hours", "gpu_hours", "gpu_hours_used", *["id", "user"] * (by == "job")]
    rows = [[record[name] for name in columns] for record in map(usage_record, report.entries)]
    if as_json:
        echo_json([dict(zip(columns, row, strict=True)) for row in rows])
    elif as_csv:
        cells = ([spreadsheet_text(each) if isinstance(each, str) else each for each in row] for row in rows)
        csv.writer(sys.stdout).writerows([columns, *cells])
    else:
        head = [by.upper(), *(name.upper().replace("_", " ") for name in columns[1:])]
        lines = table_lines([head, *([*map(_cell, row)] for row in rows)])
        click.echo("\n".join(lines) if rows else "Nothing was reserved in that period.")
    if report.is_estimate:
        click.echo(
            "Note: only totals are left of the period's first or last hours, so those are estimated.",
            err=True,
        )
    if report.damaged:
        warn(f"{report.damaged:,} damaged records of the head's store are left out.")


def _cell(value: Any) -> str:
    if not isinstance(value, float):
        return value or "-"
    return f"{value:.2g}" if 0.0001 <= value < 0.1 else f"{value:,.2f}"
