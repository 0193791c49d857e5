"""`trialyard reload`: new settings for a running head."""

from pathlib import Path

import click

from trialyard.cli.shared import address_option


@click.command()
@address_option
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A file of this machine.  [default: the head reads its own again]",
)
def reload(address: str | None, config: Path | None) -> None:
    """Have the head take its configuration afresh. No job is harmed, and a bad file changes nothing.

    \b
    Examples:
      trialyard reload
      trialyard reload --config cluster.yaml
    """
    import json

    from trialyard.client.finding import require_client
    from trialyard.text import printable
    from trialyard.userfiles.cluster_file import read_config

    path = str(config.absolute()) if config else ""
    sent = json.dumps(read_config(config)) if config else None
    with require_client(address) as client:
        answer = client.reload(sent, path)
    for line in (f"Reloaded {path or answer.path}.", *(answer.changes or ["Nothing has changed."])):
        click.echo(printable(line))
    warnings = list(answer.warnings)
    if path and answer.path != path:
        place = answer.path or "the head"
        warnings.append(
            f"The head does not have this file, so its next start forgets it. Copy it to {place}."
        )
    for warning in warnings:
        click.echo(printable(f"Warning: {warning}"), err=True)
