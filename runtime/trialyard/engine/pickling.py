"""Pickles the user's code for the nodes, and notes what it holds."""

import dis
import functools
import io
import itertools
import operator
import pkgutil
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from trialyard import pickles
from trialyard.engine.annotations import reduce_with_annotations
from trialyard.model.errors import InvalidRequestError
from trialyard.model.script import SCRIPT_NAMES

_GLOBAL_GENERATORS = ("random:_inst", "numpy.random.mtrand:_rand", "torch:default_generator")
"""As after `from random import random`, a script may hold one of these without knowing. A copy of it would
give every trial the same numbers, so the pickle names the trial's own."""
_SENTINELS = ("dataclasses:MISSING",)
"""They are compared with `is`, so a copy would make each field of a dataclass seem to have a default."""
_GENERATOR_TYPES = ("random:Random", "numpy.random:Generator", "numpy.random:RandomState", "torch:Generator")
_REFERENCE_TYPES = ("ray:ObjectRef", "ray.actor:ActorHandle")
_LOOKUPS = frozenset(["globals", "eval"])


@dataclass
class Pickled:
    data: bytes = b""
    holds_references: bool = False
    """To Ray's objects or actors."""
    modules: dict[str, None] = field(default_factory=dict)
    """Those that loading it imports, in order."""
    generators: list[object] = field(default_factory=list)
    """The random generators that it holds copies of."""
    uses_globals: bool = False
    imports_tune: bool = False
    """One of its functions has an import of Ray Tune inside it."""
    globals: dict[str, object] = field(default_factory=dict)
    """Those that its functions refer to, by name."""


@dataclass(frozen=True)
class Call:
    """It is loaded as the result of this call."""

    function: Callable[..., object]
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class _TooLargeError(Exception):
    pass


class _BoundedFile(io.BytesIO):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise _TooLargeError
        return super().write(data)


def pickled(
    value: object, what: str, by_value: Sequence[ModuleType] = (), stand_ins: Mapping[str, Call] = {}
) -> Pickled:
    """What it needs of the modules `by_value` is included, and not imported. `stand_ins` take the place of
    the script's globals of those names.
    """
    found = Pickled()
    # Loading what Ray's copy of cloudpickle wrote imports all of Ray, which slows every slot and every fork.
    with suppress(Exception):
        return _pickled(cloudpickle, value, by_value, stand_ins, io.BytesIO(), Pickled())
    try:
        return _pickled(_cloudpickle_to_use(), value, by_value, stand_ins, io.BytesIO(), found)
    except Exception as error:
        name = next((name for name, each in reversed(found.globals.items()) if not _can_pickle(each)), None)
        advice = (
            f"It uses the global {name}, a {type(found.globals[name]).__name__}. Make or import that inside "
            "the function that uses it."
            if name
            else "Open files, locks and connections inside the trainable, not outside it."
        )
        raise InvalidRequestError(f"{what} cannot be sent to the nodes: {error}. {advice}") from None


def _cloudpickle_to_use() -> Any:
    """Ray's copy, which can pickle Ray's objects. A process that has not imported Ray holds none of those,
    and one that only submits must not load it, so there the plain library serves.
    """
    return getattr(sys.modules.get("ray"), "cloudpickle", cloudpickle)


def _can_pickle(value: object) -> bool:
    with suppress(Exception):
        return bool(_cloudpickle_to_use().dumps(value))
    return False


def pickled_if_small(value: object, by_value: Sequence[ModuleType], limit: int) -> bytes | None:
    """None too if it cannot be pickled."""
    with suppress(Exception):
        return _pickled(cloudpickle, value, by_value, {}, _BoundedFile(limit), Pickled()).data
    return None


def _pickled(
    library: Any,
    value: object,
    by_value: Sequence[ModuleType],
    stand_ins: Mapping[str, Call],
    file: io.BytesIO,
    found: Pickled,
) -> Pickled:
    """It fills `found` in as it goes, so that this tells how far a failure had come."""
    kinds, references = (tuple(_loaded(each).values()) for each in (_GENERATOR_TYPES, _REFERENCE_TYPES))
    # In a spawned child the script has another name, which cloudpickle would take for an importable module.
    by_value = [*by_value, main] if (main := sys.modules["__main__"]).__name__ != "__main__" else by_value
    included = {*SCRIPT_NAMES, *(each.__name__ for each in by_value)}
    # A trial takes these from its own import of their module, so a generator among them needs no warning.
    replaced = {
        id(each.arguments[-1]) for each in stand_ins.values() if each.function is pickles.modules_value
    }
    shared = {id(each): name for name, each in _loaded(_GLOBAL_GENERATORS + _SENTINELS).items()}

    class Pickler(library.CloudPickler):  # type: ignore[misc]
        def reducer_override(self, each: object) -> Any:
            found.holds_references |= isinstance(each, references)
            if found.holds_references and library is cloudpickle:
                raise TypeError("Only Ray's own pickler keeps its objects alive.")
            if isinstance(each, CodeType):
                found.uses_globals |= _looks_names_up(each)
                found.imports_tune |= _imports_tune(each)
                # Newer cloudpickles drop the file's name, which tracebacks need.
                make, parts = self.dispatch_table[CodeType](each)
                return make, tuple(each.co_filename if part == "<dynamic-code>" else part for part in parts)
            if id(each) in shared:
                return pkgutil.resolve_name, (shared[id(each)],)
            if reduced := _decorated(each, included):
                return reduced
            if isinstance(each, kinds) and id(each) not in replaced:
                found.generators.append(each)
            elif isinstance(each, ModuleType):
                found.modules[each.__name__] = None
            elif isinstance(each, type | FunctionType | BuiltinFunctionType):
                found.modules[str(each.__module__)] = None
            reduced = reduce_with_annotations(each, super().reducer_override)
            if type(each) is FunctionType and reduced is not NotImplemented:
                # cloudpickle has made this dict of the globals that the function refers to.
                found.globals.update(names := reduced[2][1]["__globals__"])
                if each.__globals__.get("__name__") in SCRIPT_NAMES:
                    names.update({name: stand_ins[name] for name in names.keys() & stand_ins.keys()})
            return reduced

    registered = [each for each in by_value if each.__name__ not in library.list_registry_pickle_by_value()]
    for module in registered:
        library.register_pickle_by_value(module)
    try:
        Pickler(file).dump(value)
    finally:
        for module in registered:
            library.unregister_pickle_by_value(module)
    found.data = file.getvalue()
    return found


def is_generator(value: object) -> bool:
    return isinstance(value, tuple(_loaded(_GENERATOR_TYPES).values()))


def _decorated(each: Any, included: set[str]) -> tuple[Any, ...] | None:
    """How to make again what the decorators of `functools` make, which cloudpickle does not know."""
    if type(each) is functools._lru_cache_wrapper and each.__module__ in included:
        settings = each.cache_parameters()
        return operator.call, (
            Call(functools.lru_cache, (settings["maxsize"], settings["typed"])),
            each.__wrapped__,
        )
    if type(each) is functools.cached_property:
        return functools.cached_property, (each.func,), {"attrname": each.attrname}
    if type(each) is weakref.WeakKeyDictionary:  # `singledispatch` keeps one.
        return weakref.WeakKeyDictionary, (dict(each),)
    return None


def _looks_names_up(code: CodeType) -> bool:
    if {"sys", "modules"} <= set(code.co_names):
        return True
    # Those names include attributes, as in `model.eval()`, so only the instructions can tell.
    return not _LOOKUPS.isdisjoint(code.co_names) and any(
        each.opname in ("LOAD_GLOBAL", "LOAD_NAME") and each.argval in _LOOKUPS
        for each in dis.get_instructions(code)
    )


def _imports_tune(code: CodeType) -> bool:
    if "ray.tune" not in code.co_names and not {"ray", "tune"} <= set(code.co_names):
        return False
    names = [each.argval for each in dis.get_instructions(code) if each.opname.startswith("IMPORT_")]
    return "ray.tune" in names or ("ray", "tune") in itertools.pairwise(names)


def _loaded(names: Sequence[str]) -> dict[str, Any]:
    """Those of the `module:name`s whose module is imported."""
    found = {}
    for name in names:
        module, _, attribute = name.partition(":")
        with suppress(KeyError, AttributeError):
            found[name] = operator.attrgetter(attribute)(sys.modules[module])
    return found
