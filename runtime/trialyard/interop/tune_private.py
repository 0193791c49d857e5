"""Every use of a name that Ray Tune does not promise to keep. tests/frameworks/test_tune_private.py
covers each.
"""

import importlib
import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.tune import registry
from ray.tune.result import TRIAL_INFO

_WRAPPERS = "ray.tune.trainable.util"


class Unwrapped(NamedTuple):
    """A function or class from inside `with_parameters` and `with_resources`, and what they added."""

    inner: Any
    parameters: dict[str, Any]
    resources: Any


def unwrap(trainable: Any) -> Unwrapped:
    """The parameters come as values: as Ray objects, they would end with this driver and prevent a resume."""
    parameters: dict[str, Any] = {}
    resources = None
    while True:
        is_class = isinstance(trainable, type)
        if resources is None and not is_class:
            resources = getattr(trainable, "_resources", None)
        if getattr(trainable, "__module__", None) != _WRAPPERS:
            return Unwrapped(trainable, parameters, resources)
        wrapper = trainable
        if is_class:
            wrapper = trainable.setup if "setup" in vars(trainable) else trainable.default_resource_request
        held = inspect.getclosurevars(wrapper).nonlocals
        if resources is None:
            resources = held.get("pgf")
        for key in held.get("keys", ()):
            parameters[key] = _parameter(held["parameter_registry"], held["prefix"] + key)
        trainable = trainable.__base__ if is_class else held["trainable"]


def _parameter(held: Any, key: str) -> Any:
    return held.to_flush[key] if key in held.to_flush else ray.get(held.references[key])


def set_session(session: object) -> None:
    """`tune.report`, `get_checkpoint` and `get_context` then go to it."""
    module: Any = importlib.import_module("ray.train._internal.session")
    module._session = session
    # One that `unwrap` could not reach may have been pickled before Ray was attached, which Tune never does.
    registry._ParameterRegistry.get = _parameter


def build(
    kind: Any, config: dict[str, Any], parameters: Mapping[str, Any], info: object, folder: Path
) -> Any:
    """An instance of a `Trainable` class, with its `logdir` in `folder` and not in the user's home."""
    module: Any = importlib.import_module("ray.tune.trainable.trainable")
    home, find_address = module.DEFAULT_STORAGE_PATH, ray.util.get_node_ip_address
    module.DEFAULT_STORAGE_PATH = str(folder)
    # Outside an actor, Ray would find this node's address by the route to a public DNS server.
    ray.util.get_node_ip_address = partial(find_address, os.environ.get("RAY_ADDRESS"))
    try:
        instance = kind.__new__(kind)
        if parameters:
            instance.setup = partial(instance.setup, **parameters)
        instance.__init__(config=config | {TRIAL_INFO: info})
    finally:
        module.DEFAULT_STORAGE_PATH, ray.util.get_node_ip_address = home, find_address
    return instance


def restore(instance: Any, checkpoint: object, counters: Mapping[str, Any]) -> None:
    """Given a bare checkpoint, `restore` would count iterations and time from zero again."""
    result = importlib.import_module("ray.train._internal.checkpoint_manager")._TrainingResult
    instance.restore(result(checkpoint=checkpoint, metrics=dict(counters)))


def registered_env(name: str) -> Callable[..., Any] | None:
    """What `tune.register_env` was given for this name."""
    known = registry._global_registry
    return known.get(registry.ENV_CREATOR, name) if known.contains(registry.ENV_CREATOR, name) else None
