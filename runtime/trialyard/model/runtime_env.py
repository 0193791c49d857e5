"""The `runtime_env` argument of `ty.run`: the files, variables and packages that its trials get."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

from trialyard.model.errors import InvalidRequestError, did_you_mean

_ASSIGNED_BY_US = ("CUDA_VISIBLE_DEVICES", "TRIALYARD_*")
_NO_CHECK = [("pip_check", False), ("pip_check", "false")]


@dataclass(frozen=True)
class RuntimeEnv:
    working_dir: str | None = None
    excludes: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    env_vars: dict[str, str] = field(default_factory=dict)
    pip: list[str] = field(default_factory=list)
    """The lines of a requirements file."""


def checked_runtime_env(given: object) -> RuntimeEnv:
    if not isinstance(given, Mapping | None):
        raise InvalidRequestError(f"runtime_env must be a dict, but is {given!r:.200}.")
    known = [each.name for each in fields(RuntimeEnv)]
    for key in given or {}:
        if key not in known:
            hint = did_you_mean(str(key), known) or " Ray's other keys go to ty.init."
            raise InvalidRequestError(f"runtime_env takes {', '.join(known)}, but has {key!r}.{hint}")
    working_dir, excludes, links, env_vars, pip = map((given or {}).get, known)
    return RuntimeEnv(
        None if working_dir is None else _path(working_dir, "working_dir"),
        _paths(excludes, "excludes"),
        _paths(links, "links"),
        _variables(env_vars),
        _requirements(pip),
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


def _requirements(given: object) -> list[str]:
    if isinstance(given, Mapping):
        # Ray's form. Its check is off by default, so a dict that turns it off asks for nothing.
        others = [key for key in given if key != "packages" and (key, given[key]) not in _NO_CHECK]
        if others or "packages" not in given:
            has = f"has {others[0]!r:.200}" if others else "lacks it"
            raise InvalidRequestError(
                f"As a dict, runtime_env's pip takes only 'packages', but it {has}. Options such as "
                "--no-index go into the list of requirements."
            )
        given = given["packages"]
    if isinstance(given, str | PurePath):
        return [f"-r {shlex.quote(_path(given, 'pip'))}"]
    if not isinstance(given, list | tuple | None):
        raise InvalidRequestError(
            "runtime_env's pip must be a list such as ['numpy==2.1.0'], or the path of a requirements file "
            f"or pyproject.toml, but is a {type(given).__name__}."
        )
    for each in given or ():
        if not isinstance(each, str | PurePath) or "\0" in str(each):
            raise InvalidRequestError(
                f"runtime_env's pip takes requirements such as 'numpy==2.1.0', but has {each!r:.200}."
            )
    # A Path drops the `./` that tells a folder from the name of a package.
    return [f"./{n}" if isinstance(n, PurePath) and not n.is_absolute() else str(n) for n in given or ()]


def _variables(given: Any) -> dict[str, str]:
    if not isinstance(given, Mapping | None):
        raise InvalidRequestError(f"runtime_env's env_vars must be a dict, but is a {type(given).__name__}.")
    for name, value in (given or {}).items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise InvalidRequestError(f"env_vars has {name!r:.200}, which cannot be the name of a variable.")
        if not isinstance(value, str) or "\0" in value:
            raise InvalidRequestError(f"env_vars[{name!r}] must be text, but is {value!r:.200}. Quote it.")
        if any(fnmatchcase(name, each) for each in _ASSIGNED_BY_US):
            advice = " Ask for GPUs with resources." if name.startswith("CUDA") else ""
            raise InvalidRequestError(
                f"env_vars cannot set {name}: trialyard sets it for each trial.{advice}"
            )
    return dict(given or {})
