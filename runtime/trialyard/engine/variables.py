"""Brings a driver's environment variables to every Ray worker of its leases.

They go through Ray's head, and not in a runtime environment, which Ray logs and puts on command lines.
"""

import json
import os
import uuid
from collections.abc import Collection

import psutil
import ray

from trialyard.engine import ray_private
from trialyard.model.messages import Variables

KEY_VARIABLE = "TRIALYARD_VARIABLES"
NAMESPACE = "trialyard-variables"


class SharedVariables:
    def __init__(self, variables: Variables) -> None:
        self._key, self._data = f"{ray.get_runtime_context().get_job_id()}/{uuid.uuid4().hex}", variables

    def publish(self) -> dict[str, str]:
        """Returns the variable that an actor, and all that it starts, finds them by."""
        ray_private.store_in_head(self._key, json.dumps(self._data).encode(), NAMESPACE)
        return {KEY_VARIABLE: self._key}

    def withdraw(self) -> None:
        ray_private.take_from_head(self._key, NAMESPACE)


def published() -> Variables | None:
    """In a worker: those of its lease's driver."""
    if not (key := os.environ.get(KEY_VARIABLE)) or not (data := ray_private.read_from_head(key, NAMESPACE)):
        return None
    return Variables(*json.loads(data))


def adopt(thread_defaults: Collection[str]) -> None:
    """In a worker. What its own runtime environment names stays, but for the defaults that we set."""
    if not (variables := published()):
        return
    # Ray crashes if it is asked for the runtime environment this early. A worker's parent, which is the
    # raylet or the zygote, has the node's variables.
    nodes = psutil.Process(os.getppid()).environ()
    declared = {name for name, value in os.environ.items() if nodes.get(name) != value} - set(thread_defaults)
    changed = {name: value for name, value in variables.set_by_script.items() if name not in declared}
    of_job = changed | variables.env_vars
    if "OMP_NUM_THREADS" in of_job:
        # MKL and OpenBLAS follow it, as the job expects, only where their own variables are not set.
        for name in thread_defaults:
            os.environ.pop(name, None)
    os.environ.update({**variables.inherited, **os.environ, **of_job})
