"""The arguments of a sweep that are objects, as text for its page. Pages never unpickle anything."""

import pprint
import re
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from trialyard.executor.code import Plan
from trialyard.model.checks import PLAIN_TYPES
from trialyard.model.param_space import ParamSpace, Template, is_container, is_grid_domain
from trialyard.model.runtime_env import RuntimeEnv
from trialyard.model.script import Folders
from trialyard.model.spaces import Choice, Domain, Float, Integer
from trialyard.search.policy import OfTuneScript
from trialyard.storage.configs import described
from trialyard.storage.records import TUNE_FOLDER

_LENGTH = 50_000


def described_arguments(
    trainable: Any, space: ParamSpace, plan: Plan, env: RuntimeEnv, kept: Folders
) -> dict[str, str]:
    if isinstance(plan.search, OfTuneScript):
        space_is = "It is in the script, as are the searcher and the scheduler."
        return {
            "trainable": repr(_shown(trainable)),
            "param_space": space_is,
            TUNE_FOLDER: plan.search.path,
        }
    # The values of variables may be secrets, as may the login in the address of a package.
    pip = [re.sub(r"://[^/@\s]+@", "://", line) for line in env.pip]
    shown_env = asdict(env) | {"env_vars": list(env.env_vars), "pip": pip}
    # By its attribute, since importing `Command` would slow the start of every sweep.
    is_command = hasattr(type(trainable), "command_line")
    given = {
        "trainable": _Text(trainable.command_line) if is_command else trainable,
        "param_space": space.root,
        "points_to_evaluate": space.points
        and _Text(f"{len(space.points):,} points, which are the first trials"),
        **plan._asdict(),
        "runtime_env": {name: value for name, value in shown_env.items() if value},
        "chdir_to_trial_dir": kept.start_in_trial_dir,
    }
    texts = {}
    for name, value in given.items():
        if value is not None and not (is_container(value) and not value):
            text = pprint.pformat(_shown(value), width=60, sort_dicts=False)
            texts[name] = text if len(text) <= _LENGTH else f"{text[:_LENGTH]}\n[The rest is left out.]"
    return texts


class _Text:
    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def _shown(value: Any) -> Any:
    if type(value) is str and len(value) > _LENGTH:
        return _Text(f"<str of {len(value)}>")
    if type(value) in PLAIN_TYPES or isinstance(value, _Text):
        return value
    if isinstance(value, Domain):
        return _Text(_domain(value))
    if isinstance(value, Template):
        return _Text(f"{type(value.blank).__name__} with {_shown(value.parts)}")
    if not is_container(value):
        # A user's own `__repr__` or `__getattr__` may raise, which is no reason not to run their sweep.
        with suppress(Exception):
            return _Text(re.sub(r" object at 0x[0-9a-f]+", "", str(described(value))))
        return _Text(f"<{type(value).__name__}>")
    if isinstance(value, dict):
        return {key: _shown(each) for key, each in value.items()}
    return type(value)(map(_shown, value))


def _domain(domain: Domain) -> str:
    if isinstance(domain, Choice):
        return f"{'grid_search' if is_grid_domain(domain) else 'choice'}({_shown(list(domain.values))})"
    if not isinstance(domain, Float | Integer):
        return "<drawn or computed by Ray Tune>"
    kind, usual_step = ("uniform", None) if isinstance(domain, Float) else ("randint", 1)
    step = [] if domain.step == usual_step else [domain.step]
    bounds = ", ".join(map(repr, [domain.lower, domain.upper, *step]))
    return f"{'q' * len(step)}{'log' * domain.log}{kind}({bounds})"
