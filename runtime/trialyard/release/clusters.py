"""The clusters that tests run on: a fresh local one for each attempt, or one that is there already."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from trialyard.client.finding import require_client
from trialyard.node.lifecycle import attach_env
from trialyard.node.local_nodes import LocalNodes
from trialyard.node.machine import Machine
from trialyard.release.runner import Cluster
from trialyard.release.shape import local_nodes
from trialyard.release.suite import Form
from trialyard.rpc.client import Client
from trialyard.text import counted


@contextmanager
def local_cluster(form: Form, variables: Mapping[str, str]) -> Iterator[Cluster]:
    wait = form.definition.run.wait_for_nodes
    nodes = local_nodes(form.compute, wait.num_nodes if wait else 0, available_memory())
    with _in_environment(variables), LocalNodes(nodes) as local, local.new_client() as client:
        yield _described(client, f"{counted(len(nodes), 'local node')} at {client.address}")


@contextmanager
def existing_cluster(address: str, form: Form, variables: Mapping[str, str]) -> Iterator[Cluster]:
    with require_client(address) as client:
        yield _described(client, f"the one at {client.address}")


def available_memory() -> int:
    machine = Machine()
    return machine.memory - machine.memory_used()


def _described(client: Client, description: str) -> Cluster:
    def alive_nodes() -> int:
        return sum(node.state == "alive" for node in client.status(without_jobs=True).nodes)

    return Cluster(description, attach_env(client), alive_nodes)


@contextmanager
def _in_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Nodes, and so their workers, inherit this process's variables."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
