"""The `runtime_env` argument of `ty.run`: the files and variables that its trials get."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

from trialyard.model.errors import InvalidRequestError, did_you_mean

_ASSIGNED_BY_US = ("CUDA_VISIBLE_DEVICES", "TRIALYARD_*")


@dataclass(frozen=True)
class RuntimeEnv:
    working_dir: str | None = None
    excludes: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    env_vars: dict[str, str] = field(default_factory=dict)


def checked_runtime_env(given: object) -> RuntimeEnv:
    if not isinstance(given, Mapping | None):
        raise InvalidRequestError(f"runtime_env must be a dict, but is {given!r:.200}.")
    known = [each.name for each in fields(RuntimeEnv)]
    for key in given or {}:
        if key not in known:
            hint = did_you_mean(str(key), known) or " Ray's other keys go to ty.init."
            raise InvalidRequestError(f"runtime_env takes {', '.join(known)}, but has {key!r}.{hint}")
    working_dir, excludes, links, env_vars = map((given or {}).get, known)
    return RuntimeEnv(
        None if working_dir is None else _path(working_dir, "working_dir"),
        _paths(excludes, "excludes"),
        _paths(links, "links"),
        _variables(env_vars),
    )


def _path(value: object, what: str) -> str:
    text = str(value) if isinstance(value, str | PurePath) else ""
    if not text or "\0" in text or "://" in text:
        raise InvalidRequestError(
            f"runtime_env's {what} takes paths of this machine, but has {value!r:.200}."
        )
    return text


def _paths(values: object, what: str) -> list[str]:
    if not isinstance(values, list | tuple | None):
        raise InvalidRequestError(
            f"runtime_env's {what} must be a list such as ['data'], but is {values!r:.200}."
        )
    return [_path(each, what) for each in values or ()]


def _variables(given: Any) -> dict[str, str]:
    if not isinstance(given, Mapping | None):
        raise InvalidRequestError(f"runtime_env's env_vars must be a dict, but is a {type(given).__name__}.")
    for name, value in (given or {}).items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise InvalidRequestError(f"env_vars has {name!r:.200}, which cannot be the name of a variable.")
        if not isinstance(value, str) or "\0" in value:
            raise InvalidRequestError(f"env_vars[{name!r}] must be text, but is {value!r:.200}. Quote it.")
        if any(fnmatchcase(name, each) for each in _ASSIGNED_BY_US):
            advice = " Ask for GPUs with resources." * name.startswith("CUDA")
            raise InvalidRequestError(
                f"env_vars cannot set {name}: trialyard sets it for each trial.{advice}"
            )
    return dict(given or {})
