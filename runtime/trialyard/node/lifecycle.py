"""Starting and stopping the nodes of one TRIALYARD_HOME."""

import os
import signal
import socket
import time
from contextlib import suppress
from dataclasses import asdict

from trialyard import processes
from trialyard.children import Child
from trialyard.model.errors import InvalidRequestError, TrialyardError, did_you_mean
from trialyard.node.cgroup import Cgroup
from trialyard.node.home import Home, NodeRecord
from trialyard.node.lease_cgroups import LeaseCgroups
from trialyard.node.settings import NodeSettings, is_local, is_loopback
from trialyard.private_files import ray_tls_variables
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import ForbiddenError
from trialyard.rpc.client import Client
from trialyard.trial.scratch import remove_tree

_START_SECONDS = 180
_STOP_SECONDS, _GOODBYE_SECONDS = 15, 3
_NOT_FOR_NODES = (
    "TRIALYARD_ADDRESS",
    "TRIALYARD_TOKEN",
    "TRIALYARD_CONTEXT",
    "RAY_ADDRESS",
    "RAY_AUTH_TOKEN",
)


class StartingNode:
    """Starts a node's daemon.

    With `tied`, the daemon ends when this process does. With `owns_home`, it then removes the home too.
    """

    def __init__(
        self, node: NodeSettings, home: Home, token: str, tied: bool, owns_home: bool = False
    ) -> None:
        self.name, self.driver_problem = node.name, ""
        self._log = home.logs / f"agent-{node.name}.err"
        settings = {"node": asdict(node), "home": str(home.path), "token": token}
        env = {name: value for name, value in os.environ.items() if name not in _NOT_FOR_NODES}
        running = home.is_running(node.name)
        with self._log.open("a" if running else "w") as log:
            self.daemon = Child(
                "trialyard.node.daemon",
                settings | {"tied": tied, "owns_home": owns_home},
                env | {"GRPC_VERBOSITY": "ERROR", "GRPC_ENABLE_FORK_SUPPORT": "0"},
                log,
            )

    def ready(self) -> str:
        """Returns the manager's address once the node has joined. A node that fails to leaves nothing
        behind.
        """
        try:
            joined = self.daemon.ready(f"Node {self.name}", _START_SECONDS)
            self.driver_problem = joined["driver_problem"]
            return str(joined["address"])
        except BaseException as error:
            self.daemon.stop(_STOP_SECONDS)
            if type(error) is TrialyardError:
                ending = self._log.read_text(errors="replace").splitlines()[-6:]
                raise TrialyardError("\n  ".join([f"{error}\n{self._log} ends with:", *ending])) from None
            raise


def stop_nodes(home: Home, name: str | None = None) -> list[str]:
    """Returns the names of the nodes that were running. Those of other hosts are left alone."""
    elsewhere = {record.name: record for record in home.records() if not home.is_here(record)}
    records = [record for record in home.records() if record.name not in elsewhere]
    if name in elsewhere:
        place = place_of(elsewhere[name])
        raise InvalidRequestError(
            f"Node {name} was started on {place}, which shares {home.path}. Stop it there. If that host is "
            f"gone for good, remove nodes/{name}.* in that folder."
        )
    if name is not None:
        names = [record.name for record in records]
        if name not in names:
            raise InvalidRequestError(
                f"No node {name!r} was started under {home.path}.{did_you_mean(name, names)}"
            )
        records = [record for record in records if record.name == name]
    running = [record for record in records if home.is_running(record.name)]
    for number in (signal.SIGTERM, signal.SIGKILL):
        left = [record for record in running if home.is_running(record.name)]
        for record in left:
            with suppress(ProcessLookupError):
                os.kill(record.pid, number)
                os.kill(record.pid, signal.SIGCONT)
        deadline = time.monotonic() + _STOP_SECONDS
        while any(processes.is_running(record.pid) for record in left) and time.monotonic() < deadline:
            time.sleep(0.02)
    stops_head = any(record.head for record in records)
    for record in records:
        # A daemon that got the signal has done both by itself. This is for one that had died, or hung.
        if not stops_head and home.record(record.name):
            say_goodbye(record, home.token())
        clear_away(home, record)
    if stops_head or (name is None and not any(record.head for record in elsewhere.values())):
        home.note_stopped()
    return [record.name for record in running]


def place_of(record: NodeRecord) -> str:
    """For a node that is not this host's."""
    return record.host if record.host not in ("", socket.gethostname()) else "another host or container"


def say_goodbye(record: NodeRecord, token: str) -> None:
    """Has the manager take the node off its list. If it does not answer, the node is listed as dead."""
    if record.address and not record.head:
        with suppress(TrialyardError), Client(record.address, token, _GOODBYE_SECONDS) as client:
            client.remove_node(record.name, record.pid)


def clear_away(home: Home, record: NodeRecord) -> None:
    """Removes whatever a node has left, however it ended."""
    processes.kill_until_gone(lambda mark: mark.family in (record.family, record.family + 1))
    LeaseCgroups(record.family, Cgroup()).remove_all()
    for folder in (*record.folders, str(home.secrets_folder(record.name))):
        remove_tree(folder)
    home.forget(record.name)


def check_may_attach(cluster: pb.Cluster) -> pb.Cluster:
    if cluster.submits_only:
        raise ForbiddenError(
            f"This needs a driver that is attached to Ray, and {cluster.caller.name}'s token can only "
            "submit. Put it in a script, and run that with `trialyard submit` or `trialyard tune`."
        )
    return cluster


def attach_env(client: Client) -> dict[str, str]:
    """The variables that attach another process to this cluster, for trialyard and for plain Ray."""
    ray_address = check_may_attach(client.headed_cluster()).ray_address
    nodes = (node.spec for node in client.snapshot().nodes if node.state != "dead")
    folders = (spec.tls_folder for spec in nodes if os.path.isdir(spec.tls_folder) and is_local(spec.ip))
    return ray_tls_variables(next(folders, "")) | {
        "TRIALYARD_ADDRESS": client.address,
        "TRIALYARD_TOKEN": client.token,
        "RAY_ADDRESS": ray_address,
        **client.ray_variables,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(not is_loopback(ray_address))),
    }
