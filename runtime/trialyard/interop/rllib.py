"""An RLlib algorithm as a trainable, with the bundles that RLlib itself asks for."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from ray.rllib.algorithms import Algorithm, AlgorithmConfig
from ray.tune.registry import get_trainable_cls, register_env
from ray.tune.search.sample import Domain as TunesDomain

from trialyard.interop import tune_private
from trialyard.interop.computed import ComputingSpace
from trialyard.interop.tune_resources import from_factory
from trialyard.interop.tune_spaces import plain_domain
from trialyard.interop.tune_trainables import ClassTrainable
from trialyard.model.errors import InvalidRequestError, TrialyardError, did_you_mean
from trialyard.model.quantities import CPU, GPU, plain
from trialyard.model.request import PACK, Request
from trialyard.model.resources import Bundles, Layout, Learners, layout_of
from trialyard.model.spaces import GRID_KEY, Choice
from trialyard.trial.api import current_session

_SHAPES_BUNDLES = re.compile(
    "cpus|gpus|learners|runner|worker|aggregator|resources|placement|evaluation|enable_"
)
"""Finds every setting that RLlib's own `default_resource_request` reads."""


@dataclass(frozen=True)
class AlgorithmTrainable(ClassTrainable):
    envs: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Tune's registry ends with its driver, and a resumed sweep needs them too."""

    def __call__(self, config: dict[str, Any]) -> None:
        for name, creator in self.envs.items():
            register_env(name, creator)
        # The lease of a range says how many there are. The checkpoint fits any number.
        learners = current_session("report").setup.learners
        super().__call__(config | {"num_learners": learners} if learners else config)


def adapt_rllib(
    given: Any, parameters: Mapping[str, Any], param_space: Any, resources: Any, declared: bool
) -> tuple[Any, Any, Any, object]:
    """`given` is a config or an `Algorithm` class. `declared` says that `with_resources` has set the
    bundles.
    """
    kind = given.algo_class if isinstance(given, AlgorithmConfig) else given
    kind = get_trainable_cls(kind) if isinstance(kind, str) else kind
    if kind is None:
        raise InvalidRequestError(
            "This AlgorithmConfig names no algorithm. Use one that does, such as PPOConfig()."
        )
    space = _settings(given, param_space)
    if isinstance(resources, Learners):
        layout = layout_of(resources)
        space |= _settings_of(layout)
        resources = _requested(_Requester(kind, layout.request), space)
    elif resources is None:
        resources = _requested(_Requester(kind, None), space)
    elif not declared:
        raise InvalidRequestError(
            f"RLlib asks for its own bundles, so resources cannot be {resources!r}. Leave it out and set "
            "config.learners(...) and config.env_runners(...), or pass ty.Learners(...)."
        )
    envs = _options(space.get("env"))
    creators = {
        name: found for name in envs if isinstance(name, str) and (found := tune_private.registered_env(name))
    }
    origin = next((each for each in (*creators.values(), *envs) if callable(each)), kind)
    return AlgorithmTrainable(kind, parameters, envs=creators), space, resources, origin


def _settings(given: Any, param_space: Any) -> dict[str, Any]:
    if isinstance(param_space, AlgorithmConfig):
        given, param_space = param_space, None
    if not isinstance(param_space, Mapping | None):
        raise InvalidRequestError(
            f"param_space must be a dict or an AlgorithmConfig, but is {param_space!r}."
        )
    if not isinstance(given, AlgorithmConfig):
        return dict(param_space or {})
    settings = given.to_dict()
    # As a dict it means the same to RLlib, and the search spaces in it can be found.
    if dataclasses.is_dataclass(model := settings.get("_model_config")):
        settings["_model_config"] = dict(vars(model))
    for key, value in (param_space or {}).items():
        if key not in settings and not hasattr(given, str(key)):
            hint = did_you_mean(str(key), [name.lstrip("_") for name in settings])
            raise InvalidRequestError(f"param_space names {key!r}, which {type(given).__name__} lacks.{hint}")
        name = f"_{key}" if f"_{key}" in settings else key
        settings[name] = _merged(settings.get(name), value)
    return dict(settings)


def _merged(under: Any, over: Any) -> Any:
    if all(type(each) is dict and GRID_KEY not in each for each in (under, over)):
        return under | {key: _merged(under.get(key), value) for key, value in over.items()}
    return over


def _settings_of(layout: Layout) -> dict[str, Any]:
    """RLlib's names for what a `ty.Learners` says."""
    request = layout.request
    main, runner, learner = (plain(request.bundles[index]) for index in (0, min(1, layout.env_runners), -1))
    settings: dict[str, Any] = {
        "num_learners": request.gang,
        "num_env_runners": layout.env_runners,
        "num_cpus_for_main_process": main.get(CPU, 0),
    }
    roles = {"learner": learner if request.gang else main} | (
        {"env_runner": runner} if layout.env_runners else {}
    )
    for role, amounts in roles.items():
        owner = "for_main_process" if amounts is main else f"per_{role}"
        settings |= {
            f"num_cpus_per_{role}": amounts.get(CPU, 0),
            f"num_gpus_per_{role}": amounts.get(GPU, 0),
            f"custom_resources_{owner}": {name: n for name, n in amounts.items() if name not in (CPU, GPU)},
        }
    return settings


def _options(value: Any) -> list[Any]:
    value = plain_domain(value) if isinstance(value, TunesDomain) else value
    if isinstance(value, Choice):
        return list(value.values)
    return list(value[GRID_KEY]) if isinstance(value, dict) and GRID_KEY in value else [value]


class _RllibBundles(Bundles):
    def __init__(self, layout: Layout) -> None:
        self._layout = layout


@dataclass(frozen=True)
class _Requester:
    kind: Any
    learners: Request | None
    """What `ty.Learners` adds to RLlib's bundles: a range, labels and `colocate`."""

    def __call__(self, config: dict[str, Any]) -> Bundles:
        try:
            factory = self.kind.default_resource_request(config)
        except Exception as error:
            raise InvalidRequestError(f"RLlib refuses this config: {error}") from error
        request = layout_of(from_factory(factory)).request
        if self.learners:
            request = replace(self.learners, bundles=request.bundles)
        elif request.strategy == PACK and self.kind.default_resource_request.__func__ is _OWN_REQUEST:
            request = replace(request, gang=config.get("num_learners", 0))
        return _RllibBundles(Layout(request))


_OWN_REQUEST = Algorithm.default_resource_request.__func__


def _requested(requester: _Requester, space: dict[str, Any]) -> Any:
    """One request for all trials if it can be, since that is validated before any starts."""
    searched, random = ComputingSpace(space), Random(0)
    sampled = searched.sample(lambda _, domain: 0 if isinstance(domain, Choice) else domain.draw(random))
    is_own = requester.kind.default_resource_request.__func__ is _OWN_REQUEST
    if sampled and (not is_own or any(_SHAPES_BUNDLES.search(name.partition("/")[0]) for name in sampled)):
        return requester
    try:
        return requester(searched.config(sampled))
    except TrialyardError:
        if not sampled:
            raise
        return requester  # It may be this draw alone that RLlib refuses.
