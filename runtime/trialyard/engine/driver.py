"""This process as a Ray driver: attaching, and getting code and data to the nodes."""

import hashlib
import logging
import os
from collections.abc import Mapping
from typing import Any

import ray

from trialyard.engine import ray_private
from trialyard.engine.worker_setup import PACKAGE_VARIABLE

RuntimeEnvError: type[Exception] = ray.exceptions.RuntimeEnvSetupError
_INLINE_BYTES = 2**20

_added: set[str] = set()
"""The variables that `attach` has added. They must not outlast it, since the next cluster may differ."""


def cause_of(error: Exception) -> BaseException:
    """What an actor's method raised, if `error` is Ray's report of that."""
    return error.cause if isinstance(error, ray.exceptions.RayTaskError) else error


def attached_address() -> str | None:
    return str(ray.get_runtime_context().gcs_address) if ray.is_initialized() else None


def attach(
    address: str,
    node_ip: str,
    temp_dir: str | None,
    loopback: bool,
    access: Mapping[str, str],
    runtime_env: Mapping[str, Any] | None,
    arguments: Mapping[str, Any] = {},
) -> None:
    """`access` has Ray's variables for its token and TLS. `arguments` are further ones of `ray.init`."""
    _added.update(access.keys() - os.environ.keys())
    os.environ.update(access)
    if "RAY_USE_TLS" in access:
        ray_private.reread_variables()
    given = {"runtime_env": runtime_env, "logging_level": logging.WARNING, **arguments}
    ray_private.connect(address, node_ip, loopback, temp_dir, **given)


def detach() -> None:
    ray.shutdown()
    had_tls = "RAY_USE_TLS" in _added
    while _added:
        os.environ.pop(_added.pop(), None)
    if had_tls:
        ray_private.reread_variables()


def own_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def share(data: bytes) -> Any:
    """An argument that brings `data` to an actor. If it is large, it travels to each node once."""
    # Ray may try to fetch an object from a node that has just died, and then waits 10 s for it.
    return data if len(data) < _INLINE_BYTES else ray.put(data)


class Package:
    """A zip of the user's files that Ray unpacks on each node, for our actors and all that they start."""

    def __init__(self, archive: bytes) -> None:
        self._archive = archive
        self.name = f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:20]}" if archive else ""

    def publish(self) -> dict[str, Any]:
        """Returns the runtime environment of an actor that is about to start."""
        if not self._archive:
            return {}
        ray_private.publish_package(uri := f"gcs://{self.name}.zip", self._archive)
        return {
            "py_modules": [uri, *ray.get_runtime_context().runtime_env.get("py_modules", [])],
            "env_vars": {PACKAGE_VARIABLE: self.name},
        }
