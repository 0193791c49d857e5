"""`trialyard tune`: a script that was written for Ray Tune or Ray Train."""

import os
import sys
from pathlib import Path

import click

from trialyard.cli.shared import adaptive_option, address_option, cfg_option, use_address


@click.command(context_settings={"allow_interspersed_args": False})
@address_option
@cfg_option("Scheduler options.")
@adaptive_option
@click.argument("script", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", metavar="[ARG]...", nargs=-1, type=click.UNPROCESSED)
def tune(
    address: str | None, overrides: tuple[str, ...], adaptive: bool, script: Path, arguments: tuple[str, ...]
) -> None:
    """Run SCRIPT, written for Ray Tune or Ray Train, as `python` would, with trialyard as its scheduler.

    Everything after SCRIPT is the script's. With a user's token, or on a machine with no node, it runs on the
    head, as with `submit --tune`, and this command follows it.

    \b
    Examples:
      trialyard tune sweep.py --epochs 20
      trialyard tune -cfg queue=research,priority=5 --adaptive pbt.py
    """
    from trialyard.model.options import cast_options
    from trialyard.tune_main import command_line

    use_address(address)
    line = command_line(adaptive, cast_options(",".join(overrides)), [str(script), *arguments])
    os.execv(sys.executable, [sys.executable, *line])
