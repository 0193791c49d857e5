"""A cluster of two nodes, of which one cannot see the driver's folders."""

import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from support.hosts import Host


class BlindHost(Host):
    """A host to which the folder `hidden` looks empty. It shares the network, and the rest of the disk."""

    def __init__(self, folder, hidden):
        super().__init__(folder)
        if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
            pytest.skip("Namespaces need root.")
        cover = 'mount -t tmpfs hidden "$0" && exec "$@"'
        self.prefix = ["unshare", "--mount", "sh", "-c", cover, str(hidden)]


class SeparateNodes(NamedTuple):
    near: Host
    far: BlindHost
    hidden: Path
    """Put projects here: the node `near` sees them, as drivers do, and the node `far` does not."""
    env: dict[str, str]
    """The variables that lead a driver to this cluster."""


@contextmanager
def separate_nodes(folder, cpus=1):
    """Each node has `cpus`, and its name as the label `place`. Both see what is not in `hidden`."""
    hidden = folder / "hidden"
    hidden.mkdir()
    with Host(folder / "near") as near, BlindHost(folder / "far", hidden) as far:
        # With its temporary folder hidden too, `far` cannot use files that were shipped to `near`.
        flags = ("--node-name", "near", "--labels", "place=near", "--temp-dir", hidden / "temp")
        near.start_head("--port", 0, "--num-cpus", cpus, *flags)
        far.address, far.env["TRIALYARD_TOKEN"] = near.address, near.home.token()
        far.join("far", "--num-cpus", cpus, "--labels", "place=far")
        env = near.env | {"TRIALYARD_ADDRESS": near.address, "TRIALYARD_TOKEN": near.home.token()}
        yield SeparateNodes(near, far, hidden, env)
