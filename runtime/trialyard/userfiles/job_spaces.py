"""A job file's `param_space`, where `{loguniform: [a, b]}` stands for `ty.loguniform(a, b)`."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, suppress
from difflib import get_close_matches
from typing import Any

from trialyard.model import spaces
from trialyard.model.errors import InvalidRequestError
from trialyard.userfiles.mistakes import describe

Place = tuple[Hashable, ...]
Locator = Callable[[Place], AbstractContextManager[None]]
"""Its block's `InvalidRequestError` is kept as a mistake at that place in the file."""

_RANGES: dict[str, Callable[[Any, Any], spaces.Domain]] = {
    "uniform": spaces.uniform,
    "loguniform": spaces.loguniform,
    "randint": spaces.randint,
}
_LISTS: dict[str, Callable[[Any], Any]] = {"choice": spaces.choice, spaces.GRID_KEY: spaces.grid_search}
_KINDS = [*_RANGES, *_LISTS]
_TYPO_SIMILARITY = 0.75
"""How like a kind of space a key must be to be refused as a typo. It is above difflib's usual cutoff, since
any other key is a constant of the user's own."""


def read_space(value: Any, place: Place, at: Locator) -> Any:
    """`place` is that of a parameter, or of something inside one."""
    if isinstance(value, list):
        return [read_space(each, (*place, index), at) for index, each in enumerate(value)]
    if not isinstance(value, dict):
        return value
    inner = {key: read_space(each, (*place, key), at) for key, each in value.items()}
    with at(place):
        return _domain(inner)
    return None


def parameter_names(space: Any, prefix: str = "") -> Iterator[str]:
    """Every name that some trial's configuration could have."""
    if options := options_of(space):
        for option in options.values():
            yield from parameter_names(option, prefix)
    elif isinstance(space, dict):
        for key, value in space.items():
            yield f"{prefix}{key}"
            yield from parameter_names(value, f"{prefix}{key}/")


def names_for_command(space: Any, points: list[Any], num_samples: int) -> set[str]:
    """The parameters that a command may use, in a sweep with these `points_to_evaluate`."""
    names = set(parameter_names(space))
    if len(points) >= num_samples:
        # No trial is drawn beside the points, so each has the names that all of those have.
        names |= set.intersection(*(set(parameter_names(point)) for point in points))
    return names


def options_of(space: Any) -> dict[Place, Any]:
    """The values of a choice or a grid, each by its place inside that. Empty for anything else."""
    if isinstance(space, spaces.Choice):
        return {("choice", index): each for index, each in enumerate(space.values)}
    if isinstance(space, dict) and list(space) == [spaces.GRID_KEY]:
        return {(spaces.GRID_KEY, index): each for index, each in enumerate(space[spaces.GRID_KEY])}
    return {}


def unquoted(value: Any) -> Any:
    """For places where only a number makes sense: "2" is 2."""
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return kind(value)
    return value


def _domain(mapping: dict[Any, Any]) -> Any:
    kinds = [key for key in mapping if key in _KINDS and isinstance(mapping[key], list)]
    if len(mapping) != 1:
        if kinds:
            other = next(key for key in mapping if key != kinds[0])
            raise InvalidRequestError(f"{kinds[0]} must stand alone, but has {other!r} beside it.")
        return mapping
    ((key, given),) = mapping.items()
    if key in _LISTS:
        return _LISTS[key](given)
    if key in _RANGES:
        if not isinstance(given, list) or len(given) != 2:
            found = f"a list of {len(given)}" if isinstance(given, list) else describe(given)
            raise InvalidRequestError(f"{key} takes [lower, upper], but is given {found}.")
        return _RANGES[key](*map(unquoted, given))
    near = (
        [spaces.GRID_KEY]
        if key == "grid"
        else get_close_matches(str(key).lower(), _KINDS, 1, _TYPO_SIMILARITY)
    )
    if near and isinstance(given, list):
        raise InvalidRequestError(f"there is no search space {key!r}. Did you mean {near[0]!r}?")
    return mapping
