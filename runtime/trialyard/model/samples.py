"""What a node's agent measures of a trial, and tells its supervisor through `node/worker_socket.py`."""

from typing import NamedTuple

AGENT_VARIABLE = "TRIALYARD_AGENT"
"""The name of the agent's abstract socket."""


class Sample(NamedTuple):
    time: float
    """By `time.monotonic`, which all processes of a machine share."""
    seconds: float
    """Since the sample before."""
    memory_bytes: int
    cpus: float
    """How many were busy in those seconds."""
    gpu_percent: float | None
    gpu_memory_bytes: int | None
