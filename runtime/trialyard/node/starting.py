"""`trialyard start`: from flags and a config file to a node that outlives the command."""

import itertools
import json
import os
import re
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict

from trialyard.model.checks import whole_number
from trialyard.model.errors import InvalidRequestError
from trialyard.model.limits import check_name
from trialyard.model.queues import parse_queue, parse_queues
from trialyard.node.home import HEAD_CLAIM, Home, new_token
from trialyard.node.lifecycle import StartingNode
from trialyard.node.settings import NodeSettings, check_own_ip, is_local, is_loopback
from trialyard.rpc.client import Client
from trialyard.userfiles.yaml_file import load_model


def _checked_setting(key: str) -> Any:
    def check(value: Any) -> Any:
        parse_queue({key: value})
        return value

    return Annotated[Any, AfterValidator(check)]


def _checked_queue(queue: "_Queue | None") -> Any:
    parse_queue(settings := queue.model_dump(exclude_none=True) if queue else {})
    return settings


class _Queue(BaseModel):
    model_config = ConfigDict(extra="forbid")

    guarantee: _checked_setting("guarantee") = None  # type: ignore[valid-type]
    limit: _checked_setting("limit") = None  # type: ignore[valid-type]
    weight: _checked_setting("weight") = None  # type: ignore[valid-type]
    max_priority: _checked_setting("max_priority") = None  # type: ignore[valid-type]


_QueueName = Annotated[str, AfterValidator(lambda name: check_name(name, "A queue's name"))]


def _checked_folder(path: str) -> str:
    if not path.strip() or "://" in path or "\0" in path:
        raise InvalidRequestError(f"expected a folder of the head, but it is {path!r}.")
    return path


class _Config(BaseModel):
    model_config = ConfigDict(extra="forbid")

    queues: dict[_QueueName, Annotated[_Queue | None, AfterValidator(_checked_queue)]] | None = None
    storage_path: Annotated[str, AfterValidator(_checked_folder)] | None = None
    max_drivers: Annotated[Any, AfterValidator(lambda n: n if n is None else whole_number(n, "it", 1))] = None


def read_config(path: Path) -> dict[str, Any]:
    """The cluster's file, as fields of `NodeSettings`."""
    config = load_model(path, _Config)
    parse_queues(config.queues)
    storage = config.storage_path and os.path.abspath(path.parent / os.path.expanduser(config.storage_path))
    return {"queues": config.queues, "storage_path": storage, "max_drivers": config.max_drivers}


def _check_storage(storage: str) -> None:
    try:
        os.makedirs(storage, exist_ok=True)
        tempfile.TemporaryFile(dir=storage).close()
    except OSError as error:
        raise InvalidRequestError(
            f"storage_path, in the cluster's file, cannot be {storage}: {error.strerror}."
        ) from None


def read_pairs(text: str, flag: str, numbers: bool) -> dict[str, Any]:
    """Reads JSON, or the form `a=1,b=2`, which has no quotes for a shell to strip."""
    example = "a=1,b=2" if numbers else "zone=a,disk=ssd"
    try:
        if text.lstrip().startswith("{"):
            pairs = json.loads(text, object_pairs_hook=list)
        else:
            split = [each.split("=") for each in text.split(",") if each.strip()]
            pairs = [(key.strip(), float(value) if numbers else value.strip()) for key, value in split]
    except (ValueError, RecursionError):
        raise InvalidRequestError(
            f"{flag} takes JSON or the form {example}, but what arrived is {text[:200]!r}. Shells strip "
            f"quotes from JSON, so {flag} {example} is safer."
        ) from None
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise InvalidRequestError(f"{flag} names {max(keys, key=keys.count)!r} twice.")
    return dict(pairs)


@contextmanager
def worker_name(address: str, home: Home) -> Iterator[str]:
    """This machine's name, with a suffix if a living node has that or another `start` is taking it."""
    name = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0]).lstrip("-")[:50] or "node"
    with Client(address, home.token()) as client:
        taken = {node.spec.name for node in client.snapshot().nodes if node.state != "dead"}
    home.create()
    claim = None if name in taken or home.is_running(name) else home.claim(".default-name")
    with claim or nullcontext():
        yield name if claim else f"{name}-{secrets.token_hex(2)}"


def _check_ports(node: NodeSettings) -> None:
    """Given a port that is taken, Ray's head would wait a long time and then fail without naming it."""
    flags = {"--port": node.port, "--ray-port": node.ray_port, "--dashboard-port": node.dashboard_port}
    for (flag, port), (other, its_port) in itertools.combinations(flags.items(), 2):
        if port and port == its_port:
            raise InvalidRequestError(f"{flag} and {other} are both {port}. Each needs a port of its own.")
    for flag in ("--port", "--ray-port"):
        if flags[flag] and not is_local(node.ip, flags[flag]):
            raise InvalidRequestError(
                f"The head cannot listen on {node.ip}:{flags[flag]}: the port is taken. Choose another "
                f"{flag}; 0 picks a free one."
            )


def start_node(node: NodeSettings, home: Home, tied: bool) -> tuple[StartingNode, str]:
    """Returns once it has joined, with the manager's address."""
    check_own_ip(node.ip)
    if node.address and is_loopback(node.ip) and not is_loopback(node.address):
        raise InvalidRequestError(
            f"The head at {node.address} cannot reach this node on {node.ip}. Add --node-ip-address with "
            "this machine's address on their network."
        )
    token, running = home.token(), home.address()
    if not node.address:
        # Running nodes alone are no obstacle: they may have outlived their head, and wait for a new one.
        if running and home.is_running(HEAD_CLAIM):
            raise InvalidRequestError(
                f"A cluster is running here already, at {running}. End it with `trialyard stop`."
            )
        _check_ports(node)
        if node.storage_path:
            _check_storage(node.storage_path)
        token = token or new_token()
    home.create()
    if not node.address:
        home.keep_token(token)
    starting = StartingNode(node, home, token, tied)
    address = starting.ready()
    # Only a token that the head has accepted replaces the kept one, and never that of a running cluster.
    if not running:
        home.keep_token(token)
    return starting, address
