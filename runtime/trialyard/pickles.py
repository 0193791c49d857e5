"""Loads the pickles that experiments store, also those that name code which has since moved."""

import importlib
import io
import json
import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import IO, Any

from trialyard.model.checks import PLAIN_TYPES

_MOVED = {
    "cluster.connection": "client.connection",
    "cluster.local": "client.local",
    "executor.reserve": "client.reserve",
    "executor.validation": "client.validation",
    "jobs.command": "worker.command",
}
"""The modules that a released version may have named in a pickle, and where their contents are now. The
public functions are here because a trainable's pickle names each one that it imported directly."""

_RENAMED = {
    ("interop.adapt", "_hearing"): ("trialyard.interop.adapt", "_with_tune_session"),
}

_MAKERS = ("_make_function", "_make_skeleton_class", "_make_skeleton_enum")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "subimport" and module.endswith("cloudpickle"):
            return _import_module
        package, _, inner = module.partition(".")
        if package == "trialyard" and inner:
            module, name = _RENAMED.get((inner, name), (f"{package}.{_MOVED.get(inner, inner)}", name))
        return super().find_class(module, name)


class _WatchingUnpickler(_Unpickler):
    """Steps in where cloudpickle makes the functions and classes that it stored by value."""

    globals_of: Callable[[dict[str, Any]], dict[str, Any]]
    on_made: Callable[[Any], object]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name not in _MAKERS or not module.endswith("cloudpickle"):
            return found
        globals_of, on_made = self.globals_of, self.on_made

        def make(first: Any, second: Any, *rest: Any) -> Any:
            on_made(made := found(first, globals_of(second) if name == "_make_function" else second, *rest))
            return made

        return make


def _import_module(name: str) -> ModuleType:
    """With a function that uses `trialyard`, cloudpickle stores each of our modules whose name is also a name
    in its code, such as `cluster` in `scipy.cluster`. The function has no use for them, so they may be gone.
    """
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("trialyard."):
            return importlib.import_module("trialyard")
        raise


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


def load_code(
    file: IO[bytes], globals_of: Callable[[dict[str, Any]], dict[str, Any]], on_made: Callable[[Any], object]
) -> Any:
    """For what came by value, `globals_of` replaces each function's globals, and `on_made` sees each
    function and class.
    """
    unpickler = _WatchingUnpickler(file)
    unpickler.globals_of, unpickler.on_made = globals_of, on_made
    return unpickler.load()


def modules_value(module: str, name: str, drivers: object) -> object:
    """Pickles call this. The driver's value serves on a node that cannot import the module."""
    return getattr(sys.modules.get(module), name, drivers)


def drivers_value(places: list[tuple[str, str]], value: object) -> object:
    """Pickles call this. It makes `value` a global of these modules too, in place of their own."""
    for module, name in places:
        if module in sys.modules:
            setattr(sys.modules[module], name, value)
    return value


def dump_sampled(sampled: dict[str, Any]) -> str | bytes:
    """A trial's sampled values as JSON, and as a pickle only if JSON would change one of them."""
    is_plain = all(type(each) in PLAIN_TYPES for each in sampled.values())
    return json.dumps(sampled) if is_plain else pickle.dumps(sampled)


def load_sampled(stored: str | bytes) -> dict[str, Any]:
    sampled: dict[str, Any] = json.loads(stored) if isinstance(stored, str) else loads(stored)
    return sampled
