"""Finding the cluster that the user means, and telling another process where it is."""

import os

from trialyard.cluster.home import Home
from trialyard.cluster.settings import is_loopback, parse_address
from trialyard.model.errors import TrialyardError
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


def attach_env(client: Client) -> dict[str, str]:
    ray_address = client.headed_cluster().ray_address
    return {
        "TRIALYARD_ADDRESS": client.address,
        "TRIALYARD_TOKEN": client.token,
        "RAY_ADDRESS": ray_address,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": client.token,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(not is_loopback(ray_address))),
    }
