"""Options that several commands take."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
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


def refuse_inside_users_job(command: str) -> None:
    """For a command that acts on TRIALYARD_HOME without asking the head. A job's processes have their node's
    home, so a slip in one user's shell would otherwise stop the node, or log its admin out.
    """
    from trialyard.model.errors import InvalidRequestError, TrialyardError
    from trialyard.rpc.tokens import job_number_in

    # The token is not parsed, since `stop` must work even if it is damaged.
    secret = os.environ.get("TRIALYARD_TOKEN", "").strip().rpartition("~")[2]
    if not (number := job_number_in(secret)):
        return
    from trialyard.client.finding import require_client  # It loads gRPC, which is slow.

    with suppress(TrialyardError), require_client() as client:
        if client.cluster().caller.admin:
            return
    raise InvalidRequestError(
        f"This runs inside job-{number}, where `trialyard {command}` would act on the node itself, which is "
        f"for an admin. To end the job, exit its shell or run `trialyard cancel job-{number}`."
    )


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
