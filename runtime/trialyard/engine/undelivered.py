"""Keeps a slot's last messages in Ray's head while its driver is suspended, as by Ctrl-Z.

Such a driver cannot hand its slots back. A worker that has finished its trials therefore leaves their
messages here. The head sees that, the manager ends the lease, and the driver collects them when it wakes.
"""

import pickle
from collections import Counter
from typing import NamedTuple

import ray

from trialyard.engine import ray_private
from trialyard.model.messages import Setup
from trialyard.worker.outbox import Undelivered

NAMESPACE = "trialyard"


class _Key(NamedTuple):
    ray_job: str
    lease: int
    rank: int
    world_size: int

    @classmethod
    def of(cls, setup: Setup) -> "_Key":
        return cls(ray.get_runtime_context().get_job_id(), setup.lease, setup.rank, setup.world_size)

    def __str__(self) -> str:
        return "/".join(map(str, self))


def leave(setup: Setup, undelivered: Undelivered) -> None:
    ray_private.store_in_head(str(_Key.of(setup)), pickle.dumps(undelivered), NAMESPACE)


def collect(setup: Setup) -> Undelivered | None:
    """Also removes them."""
    data = ray_private.take_from_head(str(_Key.of(setup)), NAMESPACE)
    return pickle.loads(data) if data else None


def unattended_leases() -> list[int]:
    """Those of which every rank has left its messages. It reads only keys, and so unpickles nothing."""
    ranks = Counter((key.lease, key.world_size) for key in _keys())
    return sorted(lease for (lease, world_size), count in ranks.items() if count == world_size)


def _keys() -> list[_Key]:
    parts = (key.split("/") for key in ray_private.keys_in_head(NAMESPACE))
    return [_Key(job, *map(int, numbers)) for job, *numbers in parts]
