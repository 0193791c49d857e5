"""This process's tie to a cluster: which one it is, and Ray's attachment to it."""

import atexit
import os
import socket
import sys
import threading
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from trialyard.client.finding import find_client
from trialyard.client.snapshots import Snapshots
from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.model.messages import WORKER_PROTOCOL
from trialyard.model.quantities import plain
from trialyard.node.home import Home
from trialyard.node.lifecycle import check_may_attach
from trialyard.node.local_nodes import LocalNodes
from trialyard.node.settings import is_local, is_loopback
from trialyard.private_files import ray_tls_variables
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import UnreachableError
from trialyard.rpc.client import Client
from trialyard.rpc.records import node_record, summed
from trialyard.trial.api import CONTEXT_VARIABLE

_FIRST_ANSWER_SECONDS = 4

_lock = threading.RLock()
_stack: list["Connection"] = []


class Connection:
    """Ray is attached only when something is to run, so looking at a cluster stays quick."""

    def __init__(self, client: Client, runtime_env: Mapping[str, Any] | None = None) -> None:
        self.client, self.snapshots = client, Snapshots(client)
        self.cleanup = ExitStack()
        self.runtime_env = runtime_env
        self.ray_arguments: Mapping[str, Any] = {}
        """Those of a script's own `ray.init` that are for its driver."""
        self.lasting = False
        """It belongs to a `with` block, which `shutdown` does not end."""
        self.is_embedded = False
        self._attached_head: str | None = None

    @property
    def has_node(self) -> bool:
        """Whether this process could be a driver. If not, its sweeps are submitted."""
        if self.client.headed_cluster().submits_only:
            return False
        return bool(self._attached_head or self._nodes_here()[1])

    def attach(self) -> str:
        """Makes this process a driver of the cluster's Ray, and returns the id of its node."""
        from trialyard.engine import driver

        with _lock:
            cluster = check_may_attach(self.client.headed_cluster())
            if self._attached_head and not self._is_still_attached(cluster.head_id):
                self.detach()
            if (address := driver.attached_address()) is None:
                loopback = is_loopback(cluster.ray_address)
                node, folder = self._own_node()
                access = self.client.ray_variables | ray_tls_variables(node.tls_folder)
                driver.attach(
                    cluster.ray_address,
                    node.ip,
                    folder,
                    loopback,
                    access,
                    self.runtime_env,
                    self.ray_arguments,
                )
                self._attached_head = cluster.head_id
            elif driver.own_node() not in {node.spec.ray_id for node in self.snapshots.nodes()}:
                raise TrialyardError(
                    f"This process is attached to another Ray cluster, at {address}. Call ray.shutdown() "
                    "first, and use ty.init() in place of ray.init()."
                )
            return driver.own_node()

    def check_version(self) -> None:
        """The workers of another version would crash as they start, with no word of the cause."""
        if (theirs := self.client.cluster().worker_protocol) != WORKER_PROTOCOL:
            which = "a newer" if theirs > WORKER_PROTOCOL else "an older"
            raise TrialyardError(
                f"The cluster at {self.client.address} runs {which} trialyard than this driver. Install the "
                "same version everywhere, and start the head and the nodes again."
            )

    def use_runtime_env(self, runtime_env: Mapping[str, Any] | None) -> None:
        """None keeps the present one. Ray takes it only as it attaches, so another one detaches first."""
        if runtime_env is not None and runtime_env != self.runtime_env:
            self.detach()
            self.runtime_env = runtime_env

    def detach(self) -> None:
        """Leaves alone an attachment that the user made."""
        if self._attached_head:
            from trialyard.engine import driver

            self._attached_head = None
            driver.detach()

    def close(self) -> None:
        with self.cleanup:
            self.detach()
            self.snapshots.close()
            self.client.close()

    def _is_still_attached(self, head_id: str) -> bool:
        """Not if the head, or the node that this driver went through, has been started again."""
        from trialyard.engine import driver

        if self._attached_head != head_id or driver.attached_address() is None:
            return False
        return driver.own_node() in {node.spec.ray_id for node in self.snapshots.living()}

    def _own_node(self) -> tuple[pb.NodeSpec, str | None]:
        """The node to go through, and its folder if Ray could mistake another for it."""
        here, mine = self._nodes_here()
        if not mine:
            which = "only those of other users or containers" if here else "none"
            raise TrialyardError(
                f"This needs a node of its own user on its own machine, and {socket.gethostname()} has "
                f"{which}. Run the script on the head with `trialyard submit`, or join this machine with "
                f"`trialyard start --address {self.client.address} --num-cpus 0 --num-gpus 0 "
                f"--node-ip-address {here[0].ip if here else 'IP'}`."
            )
        spec = max(mine, key=lambda each: each.ray_id == each.head_id)
        record = Home().record(spec.name) if mine != here else None
        return spec, record.ray_folder if record else None

    def _nodes_here(self) -> tuple[list[pb.NodeSpec], list[pb.NodeSpec]]:
        """Those of this machine, and those of them that this user can attach to."""
        here = [node.spec for node in self.snapshots.living() if _is_here(node.spec)]
        return here, [spec for spec in here if _sees_folders(spec) and not _is_another_users(spec.agent_pid)]


def _is_here(node: pb.NodeSpec) -> bool:
    """Every machine has 127.0.0.1, as does one that reaches a head on loopback through an SSH tunnel. So for
    such a node it also asks whether Ray's port is taken.
    """
    host, _, port = node.ray_address.rpartition(":")
    is_tunnelled = is_loopback(host) and port.isdecimal() and is_local(host, int(port))
    return is_local(node.ip) and not is_tunnelled


def _sees_folders(node: pb.NodeSpec) -> bool:
    """A container may share a node's network and not its files. Ray would abort for lack of its sockets."""
    return all(map(os.path.isdir, node.temp_folders))


def _is_another_users(pid: int) -> bool:
    """Root can use any node."""
    try:
        return os.geteuid() not in (0, os.stat(f"/proc/{pid}").st_uid)
    except OSError:
        return False


def push(connection: Connection) -> None:
    """Makes it the current one until `pop`."""
    with _lock:
        if _stack:
            _stack[-1].detach()
        _stack.append(connection)


def pop(connection: Connection) -> None:
    with _lock:
        if connection in _stack:
            _stack.remove(connection)
            connection.close()


def current() -> Connection:
    with _lock:
        return _stack[-1] if _stack else _connect(None, {}, None)


def existing() -> Connection | None:
    """As `current`, but None where that would start an embedded cluster."""
    with _lock:
        if not _stack:
            if not (client := find_client()):
                return None
            client.close()
        return current()


def existing_client() -> Client | None:
    """A new client of the cluster that `existing` would give, for the caller to close."""
    with _lock:
        return Client(_stack[-1].client.address, _stack[-1].client.token) if _stack else find_client()


def started() -> Connection:
    """For what needs a cluster that outlives this process."""
    if not (found := existing()) or found.is_embedded:
        raise TrialyardError(
            "No cluster is running on this machine, and an embedded one would end with this process. Start "
            "one with `trialyard start --head`, or name one with TRIALYARD_ADDRESS and TRIALYARD_TOKEN."
        )
    return found


def _connect(address: str | None, node: dict[str, Any], runtime_env: Mapping[str, Any] | None) -> Connection:
    if CONTEXT_VARIABLE in os.environ:
        raise TrialyardError(
            "A trial cannot use the cluster as a driver does. Ask for its resources in ty.run."
        )
    if client := find_client(address):
        if node:
            _warn_ignored(node, client)
        connection = Connection(client, runtime_env)
    else:
        _refuse_foreign_ray()
        with ExitStack() as cleanup:
            head = {"num_gpus": None, "object_store_memory": None} | node
            local = cleanup.enter_context(LocalNodes([head]))
            connection = Connection(local.new_client(), runtime_env)
            connection.cleanup, connection.is_embedded = cleanup.pop_all(), True
    try:
        _check_reachable(connection.client)
    except BaseException:
        connection.close()
        raise
    connection.client.patient = True
    push(connection)
    atexit.register(_close_at_exit, connection, os.getpid())
    return connection


def _check_reachable(client: Client) -> None:
    """Raises unless the manager answers. It waits long enough for one to restart, and no longer, since the
    address may be wrong.
    """
    if client.patient:
        client.cluster()
        return
    with Client(client.address, client.token, _FIRST_ANSWER_SECONDS, patient=True) as brief:
        with suppress(UnreachableError):
            brief.cluster()
            return
        # Only a call that does not wait learns why the connection fails, such as for its certificate.
        brief.patient = False
        brief.cluster()


def _close_at_exit(connection: Connection, owner: int) -> None:
    if os.getpid() == owner:
        pop(connection)


def _refuse_foreign_ray() -> None:
    if "ray" in sys.modules:
        from trialyard.engine import driver

        if address := driver.attached_address():
            raise TrialyardError(
                f"This process is attached to a Ray cluster at {address} that trialyard does not manage. Use "
                "ty.init() in place of ray.init(), and call it before any other call to Ray."
            )


def _warn_ignored(node: Mapping[str, Any], client: Client) -> None:
    warnings.warn(
        f"{', '.join(node)}: ignored, since they shape an embedded cluster and this driver uses the one at "
        f"{client.address}.",
        stacklevel=3,
    )


def init(
    address: str | None = None,
    *,
    num_cpus: int | None = None,
    num_gpus: int | None = None,
    resources: Mapping[str, float] | None = None,
    runtime_env: Mapping[str, Any] | None = None,
) -> None:
    """Attaches this process, and plain Ray in it, to a cluster, as the first call that needs one would.

    The cluster is the one at `address`, or at TRIALYARD_ADDRESS, or the one that was started on this machine,
    or that of `trialyard login`. Failing those it is an embedded one with the given resources, which ends
    with this process.

    On a machine with no node, or with a user's token, it only chooses the cluster, and Ray is not attached.
    """
    if not isinstance(runtime_env, Mapping | None):
        raise InvalidRequestError(f"runtime_env must be a dict, as for ray.init, but is {runtime_env!r}.")
    given = {"num_cpus": num_cpus, "num_gpus": num_gpus, "resources": resources}
    node = {name: value for name, value in given.items() if value is not None}
    with _lock:
        if not _stack:
            connection = _connect(address, node, runtime_env)
        else:
            connection = _stack[-1]
            if address and address != connection.client.address:
                raise TrialyardError(
                    f"This process uses {connection.client.address}. Call ty.shutdown() first."
                )
            if node:
                _warn_ignored(node, connection.client)
            connection.use_runtime_env(runtime_env)
        if connection.has_node:
            connection.attach()
        elif connection.runtime_env:
            raise InvalidRequestError(
                f"{socket.gethostname()} has no node of the cluster that this token may attach to, so its "
                "sweeps run on the head, where the runtime_env of ty.init would not apply. Give it to ty.run."
            )


def init_for_ray(
    address: str | None,
    node: dict[str, Any],
    runtime_env: Mapping[str, Any] | None,
    arguments: dict[str, Any],
) -> None:
    """What `ray.init` does after `patch_tune`. `node` shapes an embedded cluster."""
    from trialyard.engine import driver

    with _lock:
        # After `ray.shutdown`, a script expects a cluster of the shape that it asks for now.
        if _stack and _stack[-1].is_embedded and driver.attached_address() is None:
            shutdown()
        if address:
            _check_ray_address(address)
        if _stack and node:
            _warn_ignored(node, _stack[-1].client)
        connection = _stack[-1] if _stack else _connect(None, node, runtime_env)
        connection.use_runtime_env(runtime_env)
        if arguments != connection.ray_arguments:
            connection.detach()
            connection.ray_arguments = arguments
        if not connection.has_node:
            check_may_attach(connection.client.cluster())
            raise TrialyardError(
                f"A Ray script needs a node of the cluster on its machine, and {socket.gethostname()} has "
                "none. `trialyard tune SCRIPT` runs it on the head."
            )
        connection.attach()


def _check_ray_address(address: str) -> None:
    if client := existing_client():
        with client:
            if address in (client.address, client.cluster().ray_address):
                return
    raise InvalidRequestError(
        f"ray.init(address={address!r}) names a cluster that is not trialyard's. Leave the address out, "
        "or make it 'auto', and unset RAY_ADDRESS. TRIALYARD_ADDRESS chooses the cluster."
    )


def shutdown() -> None:
    """Detaches this process from its cluster, and ends that cluster if it is embedded."""
    with _lock:
        if _stack and _stack[-1].lasting:
            _stack[-1].detach()
        elif _stack:
            pop(_stack[-1])


def cluster_resources() -> dict[str, float]:
    """The total over the living nodes, with Ray's keys."""
    return plain(summed(node.spec.total for node in current().snapshots.living()))


def available_resources() -> dict[str, float]:
    """What is neither leased nor used by plain Ray jobs. As in Ray, a used-up resource is left out."""
    return plain(summed(node.available for node in current().snapshots.living()))


def nodes() -> list[dict[str, Any]]:
    """Every node, dead ones too, as `trialyard status --json` gives it."""
    connection = current()
    is_cached = connection.snapshots.is_cached
    found = connection.snapshots.nodes() if is_cached else connection.client.status(without_jobs=True).nodes
    return [node_record(node) for node in found]
