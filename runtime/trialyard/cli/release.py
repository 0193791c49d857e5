"""`trialyard release`: validate, list and run release tests."""

from pathlib import Path

import click

from trialyard.cli import flags
from trialyard.cli.shared import echo_json


@click.group()
def release() -> None:
    """Validate, list and run release tests written in Ray's format.

    \b
    Examples:
      trialyard release validate release_tests.yaml
      trialyard release run release_tests.yaml --smoke-test
    """


@release.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=flags.EXISTING_FILE)
@flags.json_option
def validate(files: tuple[Path, ...], as_json: bool) -> None:
    """Check tests and their compute files, without starting anything.

    The exit status is 1 if there is an error.

    \b
    Example:
      trialyard release validate release_tests.yaml release_data_tests.yaml
    """
    from dataclasses import asdict

    from trialyard.release.display import finding_lines
    from trialyard.release.suite import load_suite
    from trialyard.text import counted

    suite = load_suite(files)
    errors = len(suite.errors)
    if as_json:
        findings = [asdict(finding) for finding in suite.findings]
        echo_json({"tests": len(suite.tests), "findings": findings})
    else:
        _echo(finding_lines(suite.findings))
        counts = {"test": len(suite.tests), "error": errors, "warning": len(suite.findings) - errors}
        click.echo(", ".join(counted(count, noun) for noun, count in counts.items()))
    raise SystemExit(1 if errors else 0)


@release.command("list")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=flags.EXISTING_FILE)
@click.option("--name", "names", multiple=True, help="A part of a test's name, or a pattern such as '*.gce'.")
@click.option("--group", "groups", multiple=True, help="Only this group.")
@click.option("--team", "teams", multiple=True, help="Only this team.")
@click.option("--frequency", "frequencies", multiple=True, help="Only this frequency.")
@flags.json_option
def list_tests(files: tuple[Path, ...], as_json: bool, **filters: tuple[str, ...]) -> None:
    """List the tests, with their variations and matrices expanded.

    A filter may be given more than once, ignores letter case, and takes * and ?.

    \b
    Example:
      trialyard release list release_tests.yaml --team rllib --frequency nightly
    """
    from trialyard.release.display import finding_lines, listed_lines, listed_record
    from trialyard.release.selection import filtered
    from trialyard.release.suite import load_suite
    from trialyard.text import counted

    suite = load_suite(files)
    tests = filtered(suite.tests, **filters)
    if as_json:
        echo_json(list(map(listed_record, tests)))
    elif tests:
        _echo(listed_lines(tests))
    click.echo(f"{len(tests):,} of {counted(len(suite.tests), 'test')}", err=True)
    # These errors may have kept tests out of the list.
    if errors := suite.errors_for([]):
        _echo(finding_lines(errors), err=True)
        raise SystemExit(1)


@release.command("run")
@click.argument("file", type=flags.EXISTING_FILE)
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--smoke-test", is_flag=True, help="Run each test's smoke form.")
@flags.address_defaulting_to("a fresh cluster for each test")
@click.option(
    "--output",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="For logs and reports.  [default: trialyard_results/release-TIME]",
)
def run_tests(
    file: Path, names: tuple[str, ...], smoke_test: bool, address: str | None, output: Path | None
) -> None:
    """Validate tests, and run them one after another.

    They are all those in FILE, or those that NAMEs pick. The exit status is 1 if a test has an error or does
    not pass.

    \b
    Examples:
      trialyard release run release_tests.yaml --smoke-test
      trialyard release run release_tests.yaml 'train_*' --address 10.0.0.5:7400
    """
    import time
    from functools import partial

    from trialyard.node.settings import parse_address
    from trialyard.release.batch import run_batch
    from trialyard.release.clusters import existing_cluster, local_cluster
    from trialyard.release.display import finding_lines
    from trialyard.release.selection import named
    from trialyard.release.suite import load_suite
    from trialyard.text import counted

    open_cluster = partial(existing_cluster, parse_address(address)) if address else local_cluster
    suite = load_suite([file])
    # An error of the whole file may be why a name is not found.
    tests = [] if suite.errors_for([]) else named(suite.tests, names)
    if errors := suite.errors_for(tests):
        _echo(finding_lines(errors), err=True)
        raise click.ClickException(f"{counted(len(errors), 'error')}, so nothing was run.")
    if not tests:
        raise click.UsageError(f"{file} holds no tests.")
    chosen = {test.name for test in tests}
    _echo(finding_lines(finding for finding in suite.findings if finding.test in chosen), err=True)
    results = run_batch(
        [form for test in tests if (form := test.smoke if smoke_test else test.full)],
        open_cluster,
        output or Path("trialyard_results", time.strftime("release-%Y%m%d-%H%M%S")),
        suite_name=file.stem,
        smoke_test=smoke_test,
        say=click.echo,
    )
    raise SystemExit(0 if all(result.status == "passed" for result in results) else 1)


def _echo(lines: list[str], err: bool = False) -> None:
    for line in lines:
        click.echo(line, err=err)
