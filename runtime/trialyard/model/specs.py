"""What a node and a job say about themselves when they meet the manager."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from trialyard.model.options import Options
from trialyard.model.quantities import Amounts
from trialyard.model.request import Request

INTERFACE_VARIABLE = "TRIALYARD_INTERFACE"
"""In a node's processes, the network interface that has its address."""


@dataclass(frozen=True)
class NodeSpec:
    name: str
    ray_id: str
    """New each time that the node's Ray processes start, which is how a node that came back is told apart."""
    total: Amounts
    labels: Mapping[str, str] = field(default_factory=dict)
    ip: str = ""
    agent_pid: int = 0
    head_id: str = ""
    """The `ray_id` of the head whose Ray cluster this node joined; its own, for the head."""
    ray_address: str = ""
    gpu_ids: tuple[str, ...] = ()
    """What CUDA calls each device."""
    temp_folders: tuple[str, ...] = ()
    """They hold Ray's files and sockets. Empty for a node of an older version."""
    tls_folder: str = ""
    """With TLS, it holds the node's certificate and key."""
    gpu_models: tuple[str, ...] = ()
    gpu_memory_bytes: tuple[int, ...] = ()
    """Both have an entry for each of `gpu_ids`, which is empty or 0 if it is not known, or have none."""
    driver_problem: str = ""
    """Why NVIDIA's driver, which is installed, cannot be used."""

    @property
    def is_head(self) -> bool:
        return self.ray_id == self.head_id

    def gpu_id(self, index: int) -> str:
        """A node need not name its devices."""
        return self.gpu_ids[index] if index < len(self.gpu_ids) else str(index)


def job_number(job_id: str) -> int:
    """0, which no job has, if the text is not an id."""
    return int(match[1]) if (match := re.fullmatch(r"job-([1-9][0-9]{0,16})", job_id)) else 0


def uid_of(key: str) -> str:
    """Names a job in any cluster. Unlike its key, it may be shown."""
    return hashlib.sha256(key.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class JobSpec:
    key: str
    """Chosen by the driver, so that a repeated submit finds the same job."""
    name: str
    options: Options = field(default_factory=Options)
    adaptive: bool = False
    pinned: bool = False
    """A `reserve` call: its lease has no trials to end, so it is never asked back."""
    driver_node: str = ""
    """The `ray_id` of the node that the driver is attached to. Ray ends a driver with its node."""
    path: str = ""
    num_samples: int = 0
    grid_size: int = 0
    """How many trials each further sample adds."""
    trials: int = 0
    """These three are 0 unless the job is a sweep whose driver follows `Controls`."""
    max_concurrent_trials: int = 0
    given_options: tuple[str, ...] = ()
    """The options that were set by `-cfg`. A submitted script's beat those that it gives its sweeps."""
    script: str = ""
    """The id of the submitted script that began this sweep."""
    driver: int = 0
    """Which of its job's drivers this is, from 1, if the head has started it."""
    is_exec: bool = False
    """It is the command of a `trialyard exec`. Such a job is pinned."""
    progress_metric: str = ""
    """If it names one, its elastic trials are sized by what they gain."""


@dataclass(frozen=True)
class Owner:
    """Whose a job is. The manager takes it from the caller's token, so it is no part of `JobSpec`."""

    user: str = ""
    """Empty for a job that was stored before jobs had owners."""
    has_cluster_token: bool = True
    """The job came with the cluster's own token, and `user` is a Unix user."""


@dataclass(frozen=True)
class Submission:
    """What the head knows of a submitted job beside its `JobSpec`."""

    folder: str
    """The job's own, on the head."""
    is_script: bool = False
    request: Request | None = None
    """What each trial needs. None if only a driver can tell."""
