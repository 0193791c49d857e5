"""What a node is started with, checked before any process starts."""

import ipaddress
import re
import socket
from dataclasses import dataclass, field
from typing import Any

import psutil

from trialyard.model import limits
from trialyard.model.checks import finite_number, whole_number
from trialyard.model.errors import InvalidRequestError
from trialyard.model.labels import parse_labels
from trialyard.model.quantities import format_bytes, memory_bytes, parse_custom, plain
from trialyard.model.queues import parse_queues

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 7400
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_SMALLEST_OBJECT_STORE = 75 * 2**20


@dataclass
class NodeSettings:
    """None means detected. Without `address` the node is a head."""

    name: str = "head"
    num_cpus: int | None = None
    num_gpus: int | None = None
    memory: int | str | None = None
    resources: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    object_store_memory: int | str | None = None
    ip: str = LOOPBACK
    temp_dir: str | None = None
    address: str | None = None
    port: int = 0
    ray_port: int = 0
    dashboard_port: int = 0
    dashboard_host: str = LOOPBACK
    tls: bool | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_ca: str | None = None
    config_path: str | None = None
    """The cluster's file, from which the rest come."""
    queues: dict[str, Any] | None = None
    storage_path: str | None = None
    max_drivers: int | None = None
    fair_share_half_life: str | None = None
    enforce_memory: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name):
            raise InvalidRequestError(
                f"A node's name is up to 63 letters, digits, '-', '_' and '.', but this is {self.name!r}."
            )
        self.num_cpus = _capacity(self.num_cpus, "num_cpus")
        self.num_gpus = _capacity(self.num_gpus, "num_gpus")
        limits.check_count(self.num_gpus or 0, limits.GPUS_PER_NODE, "GPUs on one node")
        custom = plain(parse_custom(self.resources, "resources"))
        limits.check_count(len(custom), limits.NAMES_PER_MAPPING - 3, "custom resources on one node")
        self.resources = {name: _capacity(amount, name) for name, amount in custom.items() if amount}
        self.labels = parse_labels(self.labels)
        if self.memory is not None:
            self.memory = _capacity(memory_bytes(self.memory), "memory")
        if self.object_store_memory is not None:
            self.object_store_memory = size = memory_bytes(self.object_store_memory, "object_store_memory")
            if size < _SMALLEST_OBJECT_STORE:
                raise InvalidRequestError(f"object_store_memory is {format_bytes(size)}; Ray needs 75 MiB.")
        parse_queues(self.queues)
        if (self.tls_cert or self.tls_key or self.tls_ca) and (
            self.tls is False or not self.brought_certificate
        ):
            raise InvalidRequestError(
                "--tls-cert, --tls-key and --tls-ca go together, and not with --no-tls."
            )

    @property
    def brought_certificate(self) -> tuple[str, str, str] | None:
        """The files of the certificate, its key and its authority, if the admin has given them."""
        if self.tls_cert and self.tls_key and self.tls_ca:
            return self.tls_cert, self.tls_key, self.tls_ca
        return None


def _capacity(value: object, what: str) -> int | None:
    if value is None:
        return None
    number = finite_number(value, what)
    if number > limits.AMOUNT:
        raise InvalidRequestError(f"{what} is {number:g}; the limit is {limits.AMOUNT:g}.")
    return whole_number(int(number) if number.is_integer() else number, f"A node's {what}")


def parse_address(address: object) -> str:
    """`host:port`, with the default port if there is none."""
    match = isinstance(address, str) and re.fullmatch(r"([A-Za-z0-9_.-]+)(?::(\d{1,5}))?", address.strip())
    if not match or not 0 < int(match[2] or DEFAULT_PORT) < 2**16:
        raise InvalidRequestError(f"An address is HOST:PORT, such as 10.0.0.5:7400, but this is {address!r}.")
    return f"{match[1]}:{match[2] or DEFAULT_PORT}"


def is_loopback(address: str) -> bool:
    host = address.partition(":")[0]
    return host == "localhost" or host.startswith("127.")


def is_local(ip: str, port: int = 0) -> bool:
    """Whether this machine has the address and, if one is given, the port is free."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((ip, port))
        except OSError:
            return False
    return True


def interface_of(ip: str) -> str:
    """Of the loopback addresses, only the first is listed."""
    names = (name for name, its in psutil.net_if_addrs().items() if any(each.address == ip for each in its))
    return next(names, "lo")


def check_own_ip(ip: str) -> None:
    try:
        usable = not ipaddress.IPv4Address(ip).is_unspecified and is_local(ip)
    except ValueError:
        usable = False
    if not usable:
        raise InvalidRequestError(
            f"--node-ip-address must be the IPv4 address at which the other nodes reach this machine, "
            f"and {ip!r} is not one of its addresses."
        )
