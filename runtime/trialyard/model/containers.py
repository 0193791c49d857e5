"""The objects that search spaces can be drawn in: how to list their parts, and copy them with other parts."""

import copy
import dataclasses
from argparse import Namespace
from collections import UserDict, deque
from contextlib import suppress
from functools import partial
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any

MAPPINGS = (dict, UserDict, MappingProxyType)
SEQUENCES = (list, tuple, deque)


def parts(value: Any) -> dict[Any, Any]:
    """By key, position or attribute. It takes any object, so that a refusal can name a path through it."""
    if isinstance(value, MAPPINGS):
        return dict(value.items())
    if is_namedtuple(value):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, SEQUENCES):
        return dict(enumerate(value))
    if isinstance(value, partial):
        return dict(enumerate(value.args)) | value.keywords
    if is_omegaconf(value):
        return parts(vars(value).get("_content"))
    if hasattr(type(value), "flat") and hasattr(type(value), "dtype"):  # A numpy array.
        return dict(enumerate(value.flat))
    found = dict(getattr(value, "__dict__", {}))
    for kind in () if isinstance(value, type) else type(value).__mro__:
        for name, slot in vars(kind).items():
            if isinstance(slot, MemberDescriptorType) and name != "__dict__":
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found


def can_copy(value: Any) -> bool:
    """Whether a copy with other parts is what its class would have made of those parts.

    That cannot be known of a class with code of its own that ran when the object was made. It saw the space
    in place of a value, and may have derived other attributes from it.
    """
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        # The `dataclass` decorator compiles the `__init__` that it writes from a string.
        source = getattr(getattr(kind.__init__, "__code__", None), "co_filename", None)
        return source == "<string>" and not hasattr(kind, "__post_init__")
    is_known = isinstance(value, (*MAPPINGS, list, deque, Namespace, SimpleNamespace))
    return is_known or kind in (tuple, partial) or is_namedtuple(value)


def copied(value: Any, changes: dict[Any, Any]) -> Any:
    """A shallow copy of an object for which `can_copy` holds, with some of its `parts` replaced."""
    if isinstance(value, tuple | MappingProxyType | partial):
        return _remade(value, parts(value) | changes)
    if (made := copy.copy(value)) is value:
        raise TypeError("It is its own copy, so changing that would change the user's object.")
    for key, part in changes.items():
        if isinstance(made, dict | UserDict):
            # A dict whose keys can be read as attributes may hold each value in both places.
            attributes = getattr(made, "__dict__", {})
            if key in attributes and attributes[key] is made[key]:
                attributes[key] = part
            made[key] = part
        elif isinstance(made, list | deque):
            made[key] = part
        else:
            object.__setattr__(made, key, part)  # A frozen dataclass refuses plain assignment.
    return made


def is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")


def is_omegaconf(value: object) -> bool:
    """Hydra's configs. Each of their nodes also refers to its parent, which is no part of it."""
    return str(type(value).__module__).startswith("omegaconf.") and "_parent" in getattr(
        value, "__dict__", {}
    )


def _remade(value: Any, new: dict[Any, Any]) -> Any:
    if isinstance(value, MappingProxyType):
        return MappingProxyType(new)
    if isinstance(value, partial):
        arguments = [new.pop(position) for position in range(len(value.args))]
        made = partial(value.func, *arguments, **new)
        vars(made).update(vars(value))
        return made
    return value._make(new.values()) if is_namedtuple(value) else tuple(new.values())
