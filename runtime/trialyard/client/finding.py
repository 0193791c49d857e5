"""Finding the cluster, or the job, that the user means."""

import os
from collections.abc import Callable
from pathlib import Path

from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.node.home import Home
from trialyard.node.settings import parse_address
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.client import Client
from trialyard.storage import folder


def find_client(address: str | None = None) -> Client | None:
    """In order: `address`, TRIALYARD_ADDRESS, the cluster that was started on this machine, the login."""
    home = Home()
    named = address or os.environ.get("TRIALYARD_ADDRESS")
    if named:
        return Client(parsed := parse_address(named), home.token_for(parsed))
    if local := home.address():
        # Its daemon lives, so a manager that does not answer is about to.
        return Client(local, home.token_for(local), patient=True)
    return Client(login.address, home.token_for(login.address)) if (login := home.login()) else None


def folder_or_job(given: str, find: Callable[[], Client | None] = find_client) -> Path | pb.Job:
    """A folder that holds an experiment wins over a job of that name. The client from `find` is closed."""
    try:
        # A bare name is taken for the job itself, if its folder has no experiment yet.
        return folder.existing_folder(given, or_awaiting_pull=os.sep in given)
    except InvalidRequestError as no_folder:
        if not (client := find()):
            raise
        try:
            with client:
                return client.job(given)
        except TrialyardError as no_job:
            raise no_folder if os.sep in given else type(no_job)(f"{no_folder}\n{no_job}") from None


def require_client(address: str | None = None) -> Client:
    if client := find_client(address):
        return client
    raise TrialyardError(
        "No cluster is running on this machine. Start one with `trialyard start --head`, or name another "
        "with `trialyard login`, or with TRIALYARD_ADDRESS and TRIALYARD_TOKEN."
    )
