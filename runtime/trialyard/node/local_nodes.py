"""Several real nodes on this machine, under a home of their own, that end with the process that made them."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from trialyard.model.errors import InvalidRequestError, TrialyardError, did_you_mean
from trialyard.node.home import Home
from trialyard.node.lifecycle import StartingNode, attach_env, clear_away, stop_nodes
from trialyard.node.settings import NodeSettings
from trialyard.rpc.client import Client
from trialyard.rpc.tokens import new_secret

_KEYS = ("name", "num_cpus", "num_gpus", "memory", "resources", "labels", "object_store_memory")
_OBJECT_STORE = 2**30
_STARTING_AT_ONCE = 8


class LocalNodes:
    """A context manager. It does not attach this process to them; `LocalCluster` does."""

    def __init__(
        self, nodes: Sequence[Mapping[str, Any]] | None = None, queues: Mapping[str, Any] | None = None
    ) -> None:
        if nodes is None:
            nodes = [{"num_gpus": None, "object_store_memory": None}]
        if not isinstance(nodes, list | tuple) or not nodes:
            raise InvalidRequestError(f"nodes must be a list such as [{{'num_cpus': 2}}], but is {nodes!r}.")
        self._planned = [_settings(node, index) for index, node in enumerate(nodes)]
        self._planned[0] = replace(self._planned[0], queues=None if queues is None else dict(queues))
        names = [node.name for node in self._planned]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InvalidRequestError(f"Two nodes are named {twice[0]!r}.")
        self._nodes: dict[str, StartingNode] = {}
        self._count = len(names)
        self._token = new_secret()
        self._client: Client | None = None

    @property
    def address(self) -> str:
        """The manager's."""
        return self._manager().address

    @property
    def env(self) -> dict[str, str]:
        """The variables that attach another process, to trialyard and to plain Ray."""
        return attach_env(self._manager())

    def __enter__(self) -> Self:
        self._home = Home(Path(tempfile.mkdtemp(prefix="trialyard-home-")))
        self._home.create()
        try:
            head, *workers = self._planned
            self._client = Client(self._start(head).ready(), self._token, patient=True)
            for first in range(0, len(workers), _STARTING_AT_ONCE):
                for node in [self._start(each) for each in workers[first : first + _STARTING_AT_ONCE]]:
                    node.ready()
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def new_client(self) -> Client:
        return Client(self.address, self._token, patient=True)

    def add_node(self, **node: Any) -> str:
        """Starts one more node, and returns its name once it has joined."""
        settings = _settings(node, self._count)
        self._manager()
        if settings.name in self._nodes:
            raise InvalidRequestError(f"A node is already named {settings.name!r}.")
        self._count += 1
        try:
            self._start(settings).ready()
        except BaseException:
            del self._nodes[settings.name]
            raise
        return settings.name

    def kill_node(self, name: str) -> None:
        """Kills the node's agent and Ray processes with SIGKILL, as a power cut would."""
        if name not in self._nodes:
            raise InvalidRequestError(f"There is no node {name!r}.{did_you_mean(name, self._nodes)}")
        daemon, record = self._nodes.pop(name).daemon, self._home.record(name)
        daemon.process.kill()
        daemon.stop()
        if record:
            clear_away(self._home, record)

    def _manager(self) -> Client:
        if self._client is None:
            raise TrialyardError("The cluster is not running. Use it in a `with` block.")
        return self._client

    def _start(self, node: NodeSettings) -> StartingNode:
        joining = replace(node, address=self._client.address) if self._client else node
        self._nodes[node.name] = StartingNode(joining, self._home, self._token, True, not self._client)
        return self._nodes[node.name]

    def _close(self) -> None:
        if self._client:
            self._client.close()
        for node in self._nodes.values():
            node.daemon.process.terminate()
        stop_nodes(self._home)
        for node in self._nodes.values():
            node.daemon.stop(patience=5)
        self._client, self._nodes = None, {}
        shutil.rmtree(self._home.path, ignore_errors=True)


def _settings(node: object, index: int) -> NodeSettings:
    if not isinstance(node, Mapping):
        raise InvalidRequestError(
            f"A node is a mapping such as {{'name': 'a', 'num_cpus': 2}}, not {node!r}."
        )
    for key in node.keys() - _KEYS:
        raise InvalidRequestError(f"A node has no setting {key!r}.{did_you_mean(str(key), _KEYS)}")
    # The nodes share one machine, so they cannot each be given all of its GPUs.
    defaults = {
        "name": f"node-{index}" if index else "head",
        "num_gpus": 0,
        "object_store_memory": _OBJECT_STORE,
    }
    return NodeSettings(**{**defaults, **node})
