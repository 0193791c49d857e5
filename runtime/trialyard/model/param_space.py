"""A `param_space`: its grid, and the way from a trial's sampled values to its configuration."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError
from trialyard.model.spaces import GRID_KEY, Choice, Domain, listed

SampledValues = dict[str, Any]
"""By parameter, such as `model/depth`: its value or, for a grid or a choice, the value's position."""

_DATA_LENGTH = 1000


class _Grid(Choice):
    pass


def is_container(value: object) -> bool:
    """A long one is data, which is neither searched for parameters nor copied for each trial."""
    return type(value) in (dict, list, tuple) and len(value) <= _DATA_LENGTH  # type: ignore[arg-type]


class ParamSpace:
    def __init__(self, given: object) -> None:
        if not isinstance(given, Mapping | None):
            raise InvalidRequestError(f"param_space must be a dict, but is {given!r}.")
        self._grids: dict[str, int] = {}
        self._names: set[str] = set()
        self._root = {key: self._read(value, str(key), 1, False) for key, value in (given or {}).items()}

    @property
    def grid_size(self) -> int:
        return math.prod(self._grids.values())

    def grid_values(self, number: int) -> SampledValues:
        """The last grid varies fastest."""
        sampled = {}
        for name, size in reversed(self._grids.items()):
            number, sampled[name] = divmod(number, size)
        return sampled

    def sample(self, choose: Callable[[str, Domain], Any]) -> SampledValues:
        """Asks `choose` for each parameter. One inside a choice is asked for only if it was chosen."""
        sampled: SampledValues = {}

        def remember(name: str, domain: Domain) -> Any:
            return sampled.setdefault(name, choose(name, domain))

        self._build_root(remember)
        return sampled

    def config(self, sampled: SampledValues) -> dict[str, Any]:
        return self._build_root(lambda name, _: sampled[name])

    def _build_root(self, choose: Callable[[str, Domain], Any]) -> dict[str, Any]:
        return {key: _build(value, str(key), choose) for key, value in self._root.items()}

    def _read(self, value: Any, name: str, depth: int, chosen: bool) -> Any:
        if depth > limits.NESTING:
            raise InvalidRequestError(f"param_space nests deeper than {limits.NESTING} levels at {name}.")
        if type(value) is dict and list(value) == [GRID_KEY]:
            if chosen:
                raise InvalidRequestError(
                    f"{name} is a grid inside a grid or a choice. List its combinations in the outer one."
                )
            value = _Grid(tuple(listed(value[GRID_KEY], GRID_KEY)))
            self._grids[name] = len(value.values)
        if isinstance(value, Domain):
            if name in self._names:
                raise InvalidRequestError(f"param_space has two parameters that are both called {name}.")
            self._names.add(name)
        if isinstance(value, Choice):
            options = enumerate(value.values)
            return type(value)(tuple(self._read(v, f"{name}[{i}]", depth + 1, True) for i, v in options))
        if is_container(value):
            return _like(value, [self._read(v, f"{name}/{k}", depth + 1, chosen) for k, v in _items(value)])
        return value


def _build(value: Any, name: str, choose: Callable[[str, Domain], Any]) -> Any:
    if isinstance(value, Choice):
        position = choose(name, value)
        return _build(value.values[position], f"{name}[{position}]", choose)
    if isinstance(value, Domain):
        return choose(name, value)
    if is_container(value):
        return _like(value, [_build(each, f"{name}/{key}", choose) for key, each in _items(value)])
    return value


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(container.items()) if type(container) is dict else enumerate(container)


def _like(container: Any, values: list[Any]) -> Any:
    return dict(zip(container, values, strict=True)) if type(container) is dict else type(container)(values)
