"""A cluster of several nodes on this machine, with this process as its driver."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from trialyard.client import connection
from trialyard.node.local_nodes import LocalNodes


class LocalCluster:
    """A context manager that runs real Ray nodes on loopback, for tests and trying things out.

    Each of `nodes` is a mapping of `name`, `num_cpus`, `num_gpus`, `memory`, `resources`, `labels` and
    `object_store_memory`; the first is the head. `queues` is as in a cluster's config file.
    """

    def __init__(
        self, nodes: Sequence[Mapping[str, Any]] | None = None, queues: Mapping[str, Any] | None = None
    ) -> None:
        self._nodes = LocalNodes(nodes, queues)

    @property
    def address(self) -> str:
        """The manager's."""
        return self._nodes.address

    @property
    def env(self) -> dict[str, str]:
        """The variables that attach another process, to trialyard and to plain Ray."""
        return self._nodes.env

    def add_node(self, **node: Any) -> str:
        """Starts one more node, and returns its name once it has joined."""
        return self._nodes.add_node(**node)

    def kill_node(self, name: str) -> None:
        """Kills the node's agent and Ray processes with SIGKILL, as a power cut would."""
        self._nodes.kill_node(name)

    def __enter__(self) -> Self:
        self._connection = connection.Connection(self._nodes.__enter__().new_client())
        self._connection.lasting = True
        try:
            connection.push(self._connection)
            self._connection.attach()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            connection.pop(self._connection)
        finally:
            self._nodes.__exit__()
