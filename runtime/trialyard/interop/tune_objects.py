"""Tells apart what Ray Tune and RLlib would accept as a trainable, and picks the adapter for each."""

import inspect
import sys
from collections.abc import Iterator
from functools import partial
from types import CodeType, ModuleType
from typing import Any

from ray.tune import Trainable, TuneError
from ray.tune.registry import get_trainable_cls
from ray.tune.trainable import FunctionTrainable as TunesWrapper

from trialyard.interop import tune_private
from trialyard.interop.functions import check_function
from trialyard.interop.tune_resources import from_declared, from_factory
from trialyard.interop.tune_trainables import ClassTrainable, FunctionTrainable
from trialyard.model.errors import InvalidRequestError


def adapt_tune(trainable: Any, param_space: Any, resources: Any) -> tuple[Any, Any, Any, object]:
    """The trainable, the space and the resources as ours, and the user's own function or class."""
    inner, parameters, declared = tune_private.unwrap(trainable)
    resources = from_declared(declared) if resources is None else from_factory(resources)
    if _is_rllib(type(inner), "AlgorithmConfig") or _is_rllib(inner, "Algorithm"):
        from trialyard.interop.rllib import adapt_rllib

        return adapt_rllib(inner, parameters, param_space, resources, declared is not None)
    space = param_space.to_dict() if _is_rllib(type(param_space), "AlgorithmConfig") else param_space
    if isinstance(inner, Trainable):
        name = type(inner).__name__
        raise InvalidRequestError(
            f"The trainable is a {name} that is already built. Pass its class or its AlgorithmConfig, so "
            "that each trial builds its own."
        )
    if _is_subclass(inner, Trainable):
        _check_class(inner)
        if resources is None and inner.default_resource_request.__func__ is not _NO_REQUEST:
            resources = from_declared(inner.default_resource_request)
        return ClassTrainable(inner, parameters), space, resources, inner
    function = partial(inner, **parameters) if parameters else inner
    check_function(function)
    is_tunes = inner is not trainable or declared is not None or _calls_tune(inner, set())
    return FunctionTrainable(function) if is_tunes else function, space, resources, inner


def script_trainables(names: list[str]) -> tuple[dict[str, tuple[Any, dict[str, Any]]], bool]:
    """For a `ScriptTrainable`; and whether they are known to need Ray, which a forked trial does not have."""
    found = {name: tune_private.unwrap(get_trainable_cls(name))[:2] for name in dict.fromkeys(names)}
    for inner, _ in found.values():
        _check_class(inner)
    is_rllib = any(_is_rllib(inner, "Algorithm") for inner, _ in found.values())
    return found, is_rllib or tune_private.has_registered_for_workers()


def _check_class(inner: Any) -> None:
    if _is_subclass(inner, TunesWrapper):
        raise InvalidRequestError(
            f"{inner.__name__} is not supported: it is a trainer of the old Ray Train, or a function with a "
            "mixin, which needs Tune's own session. Pass a plain function, and call trainer.fit() in that."
        )


def registered_trainable(name: str) -> object:
    try:
        return get_trainable_cls(name)
    except TuneError:
        raise InvalidRequestError(
            f"The trainable {name!r} is not the name of an RLlib algorithm or of a registered class. Pass "
            "the function, the class or the AlgorithmConfig itself."
        ) from None


_NO_REQUEST = Trainable.default_resource_request.__func__


def _is_rllib(kind: object, name: str) -> bool:
    """RLlib imports torch, so it is asked only if the user's code has loaded it."""
    return _is_subclass(kind, getattr(sys.modules.get("ray.rllib.algorithms"), name, None))


def _is_subclass(kind: object, base: Any) -> bool:
    return base is not None and isinstance(kind, type) and issubclass(kind, base)


def _calls_tune(function: Any, seen: set[object]) -> bool:
    """Whether it names Tune, or calls a function of its own module that does."""
    while isinstance(function, partial):
        function = function.func
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function) or function in seen:
        return False
    seen.add(function)
    names = set(_names(function.__code__))
    if "ray.tune" in names or {"ray", "tune"} <= names:
        return True
    scope = {name: function.__globals__.get(name) for name in names} | _closed_over(function)
    for value in scope.values():
        if isinstance(value, ModuleType | type) or inspect.isfunction(value):
            home = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
            if f"{home}.".startswith("ray.tune.") or (
                home == function.__module__ and _calls_tune(value, seen)
            ):
                return True
    return False


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _closed_over(function: Any) -> dict[str, Any]:
    try:
        return dict(inspect.getclosurevars(function).nonlocals)
    except ValueError:
        return {}  # A variable of the enclosing function has no value yet.
