"""Parameters that are computed from the others, as Tune's `sample_from` are."""

import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from trialyard.model.errors import InvalidRequestError
from trialyard.model.param_space import Choose, ParamSpace, SampledValues, Template, is_container
from trialyard.model.space_finder import TUNE, SpaceFinder, library_of
from trialyard.model.spaces import Choice, Domain


@dataclass(frozen=True)
class Computed(Domain):
    function: Callable[[dict[str, Any]], Any]


class ComputingSpace(ParamSpace):
    """Takes Tune's spaces too. It samples its computed parameters last, so that their values are stored with
    the trial as any other.
    """

    @staticmethod
    def _translated(value: Any) -> Any:
        kind: type = type(value)
        if library_of(kind) != TUNE:
            return value
        # Tune takes seconds to import, but whoever made this value has paid for that.
        from trialyard.interop.tune_spaces import plain_domain

        return plain_domain(value)

    def sample(self, choose: Choose) -> SampledValues:
        sampled = super().sample(
            lambda name, each: each if isinstance(each, Computed) else choose(name, each)
        )
        while waiting := [name for name, each in sampled.items() if isinstance(each, Computed)]:
            known = sampled | dict.fromkeys(waiting, _Unknown())
            for name in waiting:
                try:
                    sampled[name] = choose(name, _Bound(name, sampled[name], self._config_so_far(known)))
                except _NotYet:
                    continue
                break
            else:
                raise InvalidRequestError(
                    f"The sample_from functions of {', '.join(waiting)} need each other."
                )
        return sampled

    def _config_so_far(self, known: SampledValues) -> dict[str, Any]:
        def fill(template: Template, values: dict[Any, Any]) -> Any:
            filled = template.filled(values)
            return _Incomplete(filled) if any(map(_is_incomplete, values.values())) else filled

        return self._build_root(lambda name, _: known[name], fill)


class _NotYet(BaseException):
    """A function read a parameter that has yet to be computed. Its own `except Exception` lets this pass."""


class _Unknown(Domain):
    """Stands for a parameter that has yet to be computed. It is a `Domain` so that it is found, and its
    function tried again later, if it gets into what a function returns.
    """

    def draw(self, random: random.Random) -> Any:
        raise _NotYet


class _Incomplete(_Unknown):
    """Stands for an object, such as a dataclass, with an `_Unknown` in it. Its other parts can be read."""

    def __init__(self, value: Any) -> None:
        self.__value = _Guarded(value) if isinstance(value, Mapping) else value

    def __getattr__(self, name: str) -> Any:
        return _guarded(getattr(self.__value, name))

    def __getitem__(self, key: Any) -> Any:
        return _guarded(self.__value[key])

    def __iter__(self) -> Iterator[Any]:
        return map(_guarded, self.__value)

    def __len__(self) -> int:
        return len(self.__value)

    def __repr__(self) -> str:
        raise _NotYet


def _is_incomplete(value: Any) -> bool:
    if is_container(value):
        return any(map(_is_incomplete, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _Unknown)


@dataclass(frozen=True)
class _Bound(Domain):
    name: str
    computed: Computed
    config: dict[str, Any]

    def draw(self, random: random.Random) -> Any:
        try:
            with _seeded(random.getrandbits(32)):
                value = _unguarded(self.computed.function(_Guarded(self.config)))
            return self._drawn(value, random)
        except Exception as error:
            raise InvalidRequestError(
                f"The sample_from function of {self.name} failed: {error!r}."
            ) from error

    def _drawn(self, value: Any, random: random.Random) -> Any:
        """What a function returns may have spaces in it in turn."""
        finder = SpaceFinder()
        if not (finder.holds_space(value, self.name) or finder.possible_spaces):
            return value
        space = ComputingSpace({self.name: value})
        if space.grid_values(0):
            raise InvalidRequestError(
                "A grid cannot come from sample_from. List its combinations in one grid."
            )
        for text in space.warnings:
            warnings.warn(text, stacklevel=1)

        def choose(name: str, domain: Domain) -> Any:
            if isinstance(domain, Choice):
                return random.randrange(len(domain.values))
            return (_Bound(name, domain, self.config) if isinstance(domain, Computed) else domain).draw(
                random
            )

        return space._build_root(choose, Template.filled)[self.name]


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
    if type(value) is _Unknown:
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
