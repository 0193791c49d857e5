"""Commands for stored experiments: `resume` and `results`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from trialyard.cli.shared import address_option

if TYPE_CHECKING:
    from trialyard.storage.results import Results


@click.command()
@address_option
@click.argument("path", type=click.Path(path_type=Path))
def resume(address: str | None, path: Path) -> None:
    """Finish the experiment in PATH, each unfinished trial from its checkpoint.

    \b
    Example:
      trialyard resume trialyard_results/mnist
    """
    import os

    from trialyard.executor import api

    if address:
        os.environ["TRIALYARD_ADDRESS"] = address
    finish(api.resume(path))


def finish(found: "Results") -> None:
    """Exits with status 1 if a trial failed."""
    if failed := sum(trial.status == "failed" for trial in found.trials):
        raise click.ClickException(
            f"{failed:,} of {len(found):,} trials failed. See `trialyard results {found.path}`."
        )


@click.command()
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--csv", "as_csv", is_flag=True, help="Print one row a trial, safe to open in a spreadsheet.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of trials, with every report.")
@click.option(
    "--html", type=click.Path(dir_okay=False, path_type=Path), help="Write a page of plots to FILE."
)
def results(path: Path, as_csv: bool, as_json: bool, html: Path | None) -> None:
    """Show the experiment in PATH, also while it runs.

    \b
    Examples:
      trialyard results trialyard_results/mnist
      trialyard results trialyard_results/mnist --csv > mnist.csv
      trialyard results trialyard_results/mnist --html mnist.html
    """
    import sys

    from trialyard.storage import exports
    from trialyard.storage.results import load

    if as_csv and as_json:
        raise click.UsageError("Give --csv or --json, not both.")
    found = load(path)
    if html:
        _write_page(found, html)
    if as_csv:
        exports.write_csv(found, sys.stdout)
    elif as_json:
        exports.write_json(found, sys.stdout)
    elif not html:
        click.echo(exports.summary(found))


def _write_page(found: "Results", file: Path) -> None:
    from trialyard.model.errors import InvalidRequestError
    from trialyard.web.report import report_page

    if file.resolve().is_relative_to(found.path.resolve()) and file.exists() and file.suffix != ".html":
        raise InvalidRequestError(f"{file} is a part of the experiment. Give --html another file.")
    page = report_page(found._for_pages())
    try:
        file.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InvalidRequestError(f"{file} cannot be written: {error.strerror}.") from None
    click.echo(f"Wrote {file}.", err=True)


COMMANDS = (resume, results)
