"""Parameters that are computed from the others, as Tune's `sample_from` are."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from trialyard.model.errors import InvalidRequestError
from trialyard.model.param_space import ParamSpace, SampledValues, is_container
from trialyard.model.spaces import Domain


@dataclass(frozen=True)
class Computed(Domain):
    function: Callable[[dict[str, Any]], Any]


class ComputingSpace(ParamSpace):
    """Samples its computed parameters last, so that their values are stored with the trial as any other."""

    def sample(self, choose: Callable[[str, Domain], Any]) -> SampledValues:
        sampled = super().sample(
            lambda name, each: each if isinstance(each, Computed) else choose(name, each)
        )
        while waiting := [name for name, each in sampled.items() if isinstance(each, Computed)]:
            for name in waiting:
                try:
                    sampled[name] = choose(name, _Bound(name, sampled[name], self.config(sampled)))
                except _NotYet:
                    continue
                break
            else:
                raise InvalidRequestError(
                    f"The sample_from functions of {', '.join(waiting)} need each other."
                )
        return sampled


class _NotYet(BaseException):
    """A function read a parameter that has yet to be computed. Its own `except Exception` lets this pass."""


@dataclass(frozen=True)
class _Bound(Domain):
    name: str
    computed: Computed
    config: dict[str, Any]

    def draw(self, random: random.Random) -> Any:
        try:
            with _seeded(random.getrandbits(32)):
                return _unguarded(self.computed.function(_Guarded(self.config)))
        except Exception as error:
            raise InvalidRequestError(
                f"The sample_from function of {self.name} failed: {error!r}."
            ) from error


class _Guarded(dict[str, Any]):
    """Tune's older functions read `spec.config.lr`, and its newer ones `config["lr"]`."""

    def __getitem__(self, key: str) -> Any:
        return self if key == "config" and key not in self else _guarded(super().__getitem__(key))

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(key) from None

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _guarded(value: Any) -> Any:
    if isinstance(value, Computed):
        raise _NotYet
    if not is_container(value):
        return value
    return _Guarded(value) if isinstance(value, dict) else type(value)(map(_guarded, value))


def _unguarded(value: Any) -> Any:
    return {key: _unguarded(value[key]) for key in value} if isinstance(value, _Guarded) else value


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """These functions draw from the global generators, which the sweep's seed must cover but not disturb."""
    import numpy

    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    random.seed(seed)
    numpy.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
