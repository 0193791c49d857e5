"""`trialyard start`: from flags and a config file to a node that outlives the command."""

import itertools
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from trialyard.model.errors import InvalidRequestError
from trialyard.node.home import HEAD_CLAIM, Home
from trialyard.node.lifecycle import StartingNode
from trialyard.node.settings import NodeSettings, check_own_ip, is_local, is_loopback
from trialyard.node.tls import head_token
from trialyard.rpc.access import ForbiddenError, UnreachableError
from trialyard.rpc.client import Client
from trialyard.rpc.tokens import Token, job_number_in, new_secret, parse_token

_ASK_SECONDS = 5


@contextmanager
def worker_name(address: str, home: Home) -> Iterator[str]:
    """This machine's name, with a suffix if a living node has that or another `start` is taking it."""
    name = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0]).lstrip("-")[:50] or "node"
    with Client(address, _joining_token(address, home)) as client:
        taken = {node.spec.name for node in client.snapshot().nodes if node.state != "dead"}
    home.create()
    claim = None if name in taken or home.is_running(name) else home.claim(f".default-{name}")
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
    if node.address:
        token = _joining_token(node.address, home)
        _check_may_join(node, node.address, token)
        home.create()
    else:
        # Running nodes alone are no obstacle: they may have outlived their head, and wait for a new one.
        if (running := home.address()) and home.is_running(HEAD_CLAIM):
            raise InvalidRequestError(
                f"A cluster is running here already, at {running}. End it with `trialyard stop`."
            )
        _check_ports(node)
        if node.storage_path:
            from trialyard.manager.configuration import check_storage  # It loads all of the manager.

            check_storage(vars(node))
        earlier = _token_for_head(node, home)
        home.create()
        token = str(head_token(node, home, earlier))
    starting = StartingNode(node, home, token, tied)
    return starting, starting.ready()


def _token_for_head(node: NodeSettings, home: Home) -> Token:
    """Its prefix says whether the head last used TLS."""
    given, kept = parse_token(home.token() or new_secret()), parse_token(home.kept_token())
    if number := job_number_in(given.secret):
        raise InvalidRequestError(
            f"TRIALYARD_TOKEN is that of job-{number}, and cannot be a head's. Unset it."
        )
    has_flag = node.tls is not None or node.brought_certificate
    if home.authority.exists() and not (has_flag or kept.secret or given.prefix):
        raise InvalidRequestError(
            f"This head has used TLS, and {home.token_file}, which says whether it still does, is gone. Give "
            "--tls or --no-tls."
        )
    # TRIALYARD_TOKEN may bring a new secret, and that must not turn TLS off.
    return given._replace(prefix=kept.prefix or given.prefix)


def _joining_token(address: str, home: Home) -> str:
    return home.token() or home.token_for(address)


def _check_may_join(node: NodeSettings, address: str, token: str) -> None:
    """Ray would take a wrong token for a head that does not answer, and wait a long time."""
    has_tls = bool(parse_token(token).prefix)
    wants_tls = bool(node.brought_certificate) or node.tls
    if wants_tls not in (None, has_tls):
        raise InvalidRequestError(
            f"A node uses TLS if its head does, and this token is for a head with{'out' * (not has_tls)} "
            "TLS. Leave out the flags for TLS, or take the token that the head has now."
        )
    # The daemon waits for a head that is not up yet.
    with suppress(UnreachableError), Client(address, token, _ASK_SECONDS) as client:
        if (cluster := client.cluster()).submits_only or client.is_of_a_job:
            raise ForbiddenError(
                f"A node needs the cluster's own token, and this one is {cluster.caller.name}'s. Set "
                "TRIALYARD_TOKEN to the content of the file `token` in the head's TRIALYARD_HOME."
            )
