"""`trialyard tune`: a script that was written for Ray Tune or Ray Train."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from trialyard.cli import flags


@click.command(context_settings={"allow_interspersed_args": False})
@flags.address_option
@flags.cfg_option
@flags.adaptive_option
@click.argument("script", type=flags.EXISTING_FILE)
@click.argument("arguments", metavar="[ARG]...", nargs=-1, type=click.UNPROCESSED)
def tune(
    address: str | None, options: dict[str, Any], adaptive: bool, script: Path, arguments: tuple[str, ...]
) -> None:
    """Run a Tune or Train script unchanged, scheduled by trialyard.

    It runs as under `python`, and everything after SCRIPT is the script's. With a user's token, or on a
    machine with no node, it runs on the head, as with `submit --tune`, and this command follows it.

    \b
    Examples:
      trialyard tune sweep.py --epochs 20
      trialyard tune -cfg queue=research,priority=5 --adaptive pbt.py
    """
    from trialyard.tune_main import command_line

    flags.use_address(address)
    line = command_line(adaptive, options, [str(script), *arguments])
    os.execv(sys.executable, [sys.executable, *line])
