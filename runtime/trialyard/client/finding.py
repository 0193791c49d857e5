"""Finding the cluster that the user means."""

import os

from trialyard.model.errors import TrialyardError
from trialyard.node.home import Home
from trialyard.node.settings import parse_address
from trialyard.rpc.client import Client


def find_client(address: str | None = None) -> Client | None:
    """In order: `address`, TRIALYARD_ADDRESS, the cluster that was started on this machine."""
    home = Home()
    named = address or os.environ.get("TRIALYARD_ADDRESS")
    if named:
        return Client(parse_address(named), home.token())
    # Its daemon lives, so a manager that does not answer is about to.
    return Client(local, home.token(), patient=True) if (local := home.address()) else None


def require_client(address: str | None = None) -> Client:
    if client := find_client(address):
        return client
    raise TrialyardError(
        "No cluster is running on this machine. Start one with `trialyard start --head`, or name another "
        "with TRIALYARD_ADDRESS and TRIALYARD_TOKEN."
    )
