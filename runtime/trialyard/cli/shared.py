"""Options that several commands take."""

import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

COUNT = click.IntRange(1, 10**9)

address_option = click.option(
    "--address",
    metavar="HOST:PORT",
    help="The cluster's manager.  [default: TRIALYARD_ADDRESS, or this machine's]",
)
adaptive_option = click.option(
    "--adaptive", is_flag=True, help="The Tune script's trials checkpoint, so they may be preempted."
)


def use_address(address: str | None) -> None:
    """For a command that finds its cluster as a script does."""
    if address:
        os.environ["TRIALYARD_ADDRESS"] = address


def cfg_option(meaning: str) -> Callable[[Command], Command]:
    text = f"{meaning} `trialyard options` lists them."
    return click.option("-cfg", "--cfg", "overrides", metavar="K=V,K2=V2", multiple=True, help=text)


def trial_option(meaning: str) -> Callable[[Command], Command]:
    """The command gets the trial's number."""
    return click.option("--trial", metavar="ID", callback=_trial_number, help=meaning)


def _trial_number(_: click.Context, __: click.Parameter, given: str | None) -> int | None:
    if given is None:
        return None
    if not (match := re.fullmatch(r"(?:trial-)?([0-9]{1,10})", given.strip())):
        raise click.BadParameter(f"a trial's id is such as trial-00003, or just 3, but this is {given!r}.")
    return int(match[1])
