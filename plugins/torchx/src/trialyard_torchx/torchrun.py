"""Fits the torchrun command that `dist.ddp` writes to replicas that trialyard starts and ends together.

That command has its replicas find each other at port 29500, and torchrun then picks their ranks. Here two
apps may share a node, only replica 0's checkpoints count, and a resize restarts all replicas. So it gets the
static rendezvous, with the attempt's own port and size, and each replica's number as its rank.
"""

import math
import re
from typing import NamedTuple

from trialyard.model.errors import InvalidRequestError
from trialyard_torchx.replica import NUM_REPLICAS, RANK0_HOST, RANK0_PORT

_DEFAULT_PORTS = ("0", "29500")
_OF_DDP = re.compile(
    r"torchrun --rdzv_backend (?P<backend>\S+)(?P<conf> --rdzv_conf (?P<settings>\S+))?"
    r" --rdzv_endpoint (?:localhost|\$\$\{\$\{rank0_env\}:=localhost\}):(?P<port>\d+)"
    r" --rdzv_id (?P<id>\S+) --nnodes \S+ (?P<workers>--nproc_per_node (?P<count>\S+) --tee \d --role \S+)"
    r"(?: --node_rank \S+)?"
)
_ANY = re.compile(r"\btorchrun\b|\btorch\.distributed\.(run|launch)\b")


class Fitted(NamedTuple):
    arguments: list[str]
    env: dict[str, str]
    """Defaults for the role's variables."""
    warnings: list[str]


def is_torchrun(command: list[str]) -> bool:
    return any(map(_ANY.search, command))


def fitted(arguments: list[str], grace_period: float) -> Fitted | None:
    """None unless these are the arguments of a shell that runs that command."""
    if not (len(arguments) == 2 and arguments[0] == "-c" and (found := _OF_DDP.search(arguments[1]))):
        return None
    if found["backend"] not in ("c10d", "static"):
        raise InvalidRequestError(
            f"rdzv_backend is {found['backend']}, but trialyard itself tells the replicas of each other. "
            "Leave --rdzv_backend out."
        )
    # TorchX's macros turn $$ into the shell's $.
    port = f"$${RANK0_PORT}" if found["port"] in _DEFAULT_PORTS else found["port"]
    command = (
        f"torchrun --rdzv_backend static{found['conf'] or ''} --rdzv_endpoint $${RANK0_HOST}:{port} "
        f"--rdzv_id {found['id']} --nnodes $${NUM_REPLICAS} {found['workers']} --node_rank ${{replica_id}}"
    )
    warnings = [
        f"rdzv_conf's {name} has no effect, since all replicas start together. Only timeout applies."
        for name in re.findall(r"(\w+)=", found["settings"] or "")
        if name != "timeout"
    ]
    # After SIGTERM, torchrun would kill its workers in 30 s, however long they may take to checkpoint.
    env = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(max(30, math.ceil(grace_period)))}
    if found["count"] != "1":
        # torchrun would set this itself, if Ray had not set it to all of the replica's CPUs.
        env["OMP_NUM_THREADS"] = "1"
    return Fitted(
        ["-c", found.string[: found.start()] + command + found.string[found.end() :]], env, warnings
    )
