"""This process as a Ray driver: attaching, and getting code and data to the nodes."""

import hashlib
import io
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

import cloudpickle
import ray

from trialyard.engine import ray_private
from trialyard.model.errors import InvalidRequestError

OutOfMemoryError: type[Exception] = ray.exceptions.OutOfMemoryError
RuntimeEnvError: type[Exception] = ray.exceptions.RuntimeEnvSetupError
_INLINE_BYTES = 2**20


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
    token: str,
    runtime_env: Mapping[str, Any] | None,
) -> None:
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token)
    ray_private.connect(
        address, node_ip, loopback, temp_dir, runtime_env=runtime_env, logging_level=logging.WARNING
    )


def detach() -> None:
    ray.shutdown()


def own_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def share(data: bytes) -> Any:
    """An argument that brings `data` to an actor. If it is large, it travels to each node once."""
    # Ray may try to fetch an object from a node that has just died, and then waits 10 s for it.
    return data if len(data) < _INLINE_BYTES else ray.put(data)


def pickled(value: object, what: str, by_value: Any = None) -> tuple[bytes, bool]:
    """Also says whether it holds Ray's objects or actors. The module `by_value` is included whole."""
    # Loading what Ray's copy of cloudpickle wrote imports all of Ray, which slows every slot and every fork.
    with suppress(Exception):
        return _pickled(cloudpickle, value, by_value)
    try:
        return _pickled(ray.cloudpickle, value, by_value)
    except Exception as error:
        raise InvalidRequestError(
            f"{what} cannot be sent to the nodes: {error}. Open files, locks and connections inside the "
            "trainable, not outside it."
        ) from None


def _pickled(library: Any, value: object, by_value: Any) -> tuple[bytes, bool]:
    holds_references = False

    class Pickler(library.CloudPickler):  # type: ignore[misc]
        def reducer_override(self, each: object) -> Any:
            nonlocal holds_references
            holds_references |= isinstance(each, ray.ObjectRef | ray.actor.ActorHandle)
            if holds_references and library is cloudpickle:
                raise TypeError("Only Ray's own pickler keeps its objects alive.")
            if isinstance(each, CodeType):
                # Newer cloudpickles drop the file's name, which tracebacks need.
                make, parts = self.dispatch_table[CodeType](each)
                return make, tuple(each.co_filename if part == "<dynamic-code>" else part for part in parts)
            return super().reducer_override(each)

    file = io.BytesIO()
    if by_value:
        library.register_pickle_by_value(by_value)
    try:
        Pickler(file).dump(value)
    finally:
        if by_value:
            library.unregister_pickle_by_value(by_value)
    return file.getvalue(), holds_references


class Package:
    """A zip of modules that Ray unpacks on each node, for our actors and all that they start."""

    def __init__(self, archive: bytes) -> None:
        self._archive = archive
        self.name = f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:20]}" if archive else ""

    def publish(self) -> dict[str, Any]:
        """Returns the runtime environment of an actor that is about to start."""
        if not self._archive:
            return {}
        ray_private.publish_package(uri := f"gcs://{self.name}.zip", self._archive)
        return {"py_modules": [uri, *ray.get_runtime_context().runtime_env.get("py_modules", [])]}
