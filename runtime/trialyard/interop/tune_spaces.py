"""Tune's search spaces as ours, and ours as Tune's for its searchers.

Those of Tune's that Optuna can search become our own kinds; Tune draws the rest.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from ray.tune.search import sample

from trialyard.interop.computed import Computed
from trialyard.model import spaces
from trialyard.model.errors import InvalidRequestError
from trialyard.model.param_space import ParamSpace, Template, is_container, is_grid_domain


def plain_domain(domain: Any) -> Any:
    if isinstance(domain, sample.Function):
        return Computed(_SampleFrom(domain.func, domain.pass_config))
    sampler, step = domain.get_sampler(), None
    if type(sampler) is sample.Quantized:
        sampler, step = sampler.get_sampler(), sampler.q
    log = isinstance(sampler, sample.LogUniform)
    if type(domain) is sample.Categorical and domain.is_grid():
        return spaces.grid_search(domain.categories)
    if log or isinstance(sampler, sample.Uniform):
        if type(domain) is sample.Categorical:
            return spaces.choice(domain.categories)
        if type(domain) is sample.Float:
            (spaces.loguniform if log else spaces.uniform)(domain.lower, domain.upper)
            return spaces.Float(float(domain.lower), float(domain.upper), log, step and float(step))
        if type(domain) is sample.Integer and step in (None, 1):
            spaces.randint(domain.lower, domain.upper)
            return spaces.Integer(int(domain.lower), int(domain.upper), log)
        if type(domain) is sample.Integer and not log:
            return _multiples(domain.lower, domain.upper, int(step or 1))
    return _DrawnByTune(domain)


def searched_space(space: ParamSpace, searcher: str) -> dict[str, Any]:
    """The parts of it that a searcher is to choose. Grids and `sample_from` stay ours to fill in."""

    def convert(value: Any, name: str) -> Any:
        if is_grid_domain(value) or isinstance(value, Computed):
            return None
        if isinstance(value, spaces.Choice):
            if any(convert(each, name) or isinstance(each, Computed) for each in value.values):
                raise InvalidRequestError(
                    f"{searcher} cannot search {name}, a choice with further spaces inside. Make each a "
                    "parameter of its own, or use search='tpe'."
                )
            return sample.choice(value.values)
        if isinstance(value, spaces.Domain):
            return _tunes_domain(value)
        parts = value.parts if isinstance(value, Template) else value
        if not (is_container(value) or isinstance(value, Template)):
            return None
        keys = parts if isinstance(parts, dict) else range(len(parts))
        found = {key: domain for key in keys if (domain := convert(parts[key], f"{name}/{key}"))}
        if found and not isinstance(parts, dict):
            return [found.get(index, each) for index, each in enumerate(parts)]
        return found

    return {key: domain for key, value in space.root.items() if (domain := convert(value, str(key)))}


def _tunes_domain(domain: Any) -> Any:
    if isinstance(domain, spaces.Float):
        made = (sample.loguniform if domain.log else sample.uniform)(domain.lower, domain.upper)
        return made.quantized(domain.step) if domain.step else made
    if isinstance(domain, spaces.Integer) and domain.step > 1:
        return sample.qrandint(domain.lower, range(domain.lower, domain.upper, domain.step)[-1], domain.step)
    if isinstance(domain, spaces.Integer):
        return (sample.lograndint if domain.log else sample.randint)(domain.lower, domain.upper)
    return domain.domain


def _multiples(lower: int, upper: int, step: int) -> spaces.Domain:
    """With a step above 1, Tune includes the upper bound."""
    first = math.ceil(lower / step) * step
    if first > upper:
        raise InvalidRequestError(f"qrandint({lower}, {upper}, {step}) holds no multiple of {step}.")
    return spaces.Integer(first, int(upper) + 1, step=step)


@dataclass(frozen=True)
class _DrawnByTune(spaces.Domain):
    domain: Any

    def draw(self, random: Random) -> Any:
        return self.domain.sample(random_state=random.getrandbits(64))


@dataclass(frozen=True)
class _SampleFrom:
    function: Callable[..., Any]
    takes_config: bool

    def __call__(self, config: dict[str, Any]) -> Any:
        value = self.function(config) if self.takes_config else self.function()
        # Tune draws its own space here, so that a stored sweep's seed keeps giving the same values. Spaces in
        # what it draws, and all others, are drawn by the caller.
        return value.sample(config) if isinstance(value, sample.Domain) else value
