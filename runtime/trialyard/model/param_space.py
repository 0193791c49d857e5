"""A `param_space`: its grid, and the way from a trial's sampled values to its configuration.

Experiments store it as a pickle, so one that an older version made lacks the newer attributes.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from trialyard.model import containers, given_configs, limits
from trialyard.model.checks import PLAIN_TYPES
from trialyard.model.errors import InvalidRequestError
from trialyard.model.space_finder import HYPEROPT, OPTUNA, SpaceFinder, is_grid, library_of
from trialyard.model.spaces import GRID_KEY, Choice, Domain, listed

SampledValues = dict[str, Any]
"""By parameter, such as `model/depth`: its value or, for a grid or a choice, the value's position."""

_POINT = "$point"
"""Among the sampled values of a trial that comes from `points_to_evaluate`, the position of its point."""
GIVEN = "$config"
"""Among a trial's sampled values, the whole of a configuration that a searcher or a scheduler has made."""
SKIPPED = "$skipped"
"""And how far its `training_iteration` is ahead of its reports, since it took another trial's checkpoint."""
_DATA_LENGTH = 1000
_WARNINGS = 5
_OUR_SPACES = "ty.uniform, ty.loguniform, ty.randint, ty.choice or ty.grid_search"


class _Grid(Choice):
    pass


class ShownDict(dict[Any, Any]):
    """The parts of an object that values were drawn in. They are stored in full, however many they are."""


class ShownList(list[Any]):
    """The same for a sequence."""


def is_grid_domain(value: object) -> bool:
    return isinstance(value, _Grid)


def is_container(value: object) -> bool:
    """A short dict, list or tuple, of which each trial gets its own copy. A long one is data, and shared."""
    return type(value) in (dict, list, tuple) and len(value) <= _DATA_LENGTH  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Template:
    """Any other object that has spaces in it, such as a dataclass or a long list."""

    blank: Any
    """A copy of the user's object, with None for each of `parts`."""
    parts: dict[Any, Any]
    """Those that each trial gets its own of. The others are shared, so large data costs a trial nothing."""
    size: int
    is_option: bool
    """It is inside a choice or a grid."""

    def filled(self, values: dict[Any, Any]) -> Any:
        return containers.copied(self.blank, values)

    def shown(self, values: dict[Any, Any]) -> Any:
        blank = self.blank
        if self.size - len(values) > _DATA_LENGTH:
            return ShownDict(values)
        shown = containers.parts(blank) | values
        if isinstance(blank, containers.SEQUENCES) and not containers.is_namedtuple(blank):
            return ShownList(shown.values())
        if self.is_option and not isinstance(blank, containers.MAPPINGS):
            # The options may differ in nothing else, as two optimizers that each have a learning rate do.
            shown = {"__type__": blank.func if isinstance(blank, partial) else type(blank)} | shown
        return ShownDict(shown)


Choose = Callable[[str, Domain], Any]
Fill = Callable[[Template, dict[Any, Any]], Any]


class Point(NamedTuple):
    """One of `points_to_evaluate`. It is one sample, and covers the grids that it gives no value for."""

    space: "ParamSpace"
    """The sweep's, with the point's values as constants where they could not have been drawn."""
    sampled: SampledValues
    """Its other values."""
    is_inside: bool
    """The sweep's space could have given this very configuration."""


class ParamSpace:
    points: tuple[Point, ...] = ()
    warnings: tuple[str, ...] = ()
    """About values that reach the trials as constants, but may be meant as spaces."""

    def __init__(self, given: object) -> None:
        if not isinstance(given, Mapping | None):
            raise InvalidRequestError(f"param_space must be a dict, but is {given!r}.")
        reader, root = _Reader(self._translated), dict((given or {}).items())
        reader.check_keys(root, "param_space")
        self._root = {key: reader.read(value, str(key), (), False) for key, value in root.items()}
        self._grids = reader.grids
        self.warnings = tuple(
            _warning(*each) for each in list(reader.finder.possible_spaces.items())[:_WARNINGS]
        )

    @property
    def grid_size(self) -> int:
        return math.prod(self._grids.values())

    def grid_values(self, number: int) -> SampledValues:
        """The last grid varies fastest."""
        sampled = {}
        for name, size in reversed(self._grids.items()):
            number, sampled[name] = divmod(number, size)
        return sampled

    def trial_count(self, num_samples: int) -> int:
        """Every point is run, even if there are more of them than samples."""
        drawn = max(0, num_samples - len(self.points))
        return sum(point.space.grid_size for point in self.points) + drawn * self.grid_size

    def fixed_values(self, number: int) -> SampledValues:
        """What trial `number` has before anything is drawn: its place in the grid, and its point's values."""
        for position, point in enumerate(self.points):
            if number < (size := point.space.grid_size):
                return point.sampled | point.space.grid_values(number) | {_POINT: position}
            number -= size
        return self.grid_values(number)

    def point_of(self, sampled: SampledValues) -> Point | None:
        return self.points[sampled[_POINT]] if self.points and _POINT in sampled else None

    def complete(self, fixed: SampledValues, choose: Choose) -> SampledValues:
        """As `sample`, for a trial with these `fixed_values`. `choose` is asked for those too."""
        if point := self.point_of(fixed):
            return point.space.sample(choose) | {_POINT: fixed[_POINT]}
        return self.sample(choose)

    def sample(self, choose: Choose) -> SampledValues:
        """Asks `choose` for each parameter. One inside a choice is asked for only if it was chosen."""
        sampled: SampledValues = {}

        def remember(name: str, domain: Domain) -> Any:
            return sampled.setdefault(name, choose(name, domain))

        self._build_root(remember, lambda *_: None)
        return sampled

    def config(self, sampled: SampledValues) -> dict[str, Any]:
        return self._config(sampled, Template.filled)

    def shown_config(self, sampled: SampledValues) -> dict[str, Any]:
        """For the store and for tables: each object that values were drawn in is a dict or a list here."""
        return self._config(sampled, Template.shown)

    def given(self, config: dict[str, Any]) -> SampledValues:
        """The sampled values that stand for this very configuration, whether or not the space has it."""
        return {GIVEN: given_configs.dumps(config, self.objects)}

    @cached_property
    def objects(self) -> list[object]:
        """The constants and options that all trials share, and that are not plain values."""
        return [each for value in self._root.values() for each in _objects(value)]

    @property
    def root(self) -> dict[Any, Any]:
        """The tree of constants, containers, templates and domains that configurations are built from."""
        return self._root

    def with_root(self, root: dict[Any, Any], fixed: SampledValues) -> "ParamSpace":
        """A copy with another tree. Its grids are those of that tree which `fixed` has no value for."""
        other, grids = copy.copy(self), dict[str, int]()

        def note(name: str, domain: Domain) -> Any:
            if isinstance(domain, _Grid) and name not in fixed:
                grids[name] = len(domain.values)
            return 0

        other._root, other._grids = root, grids
        other._build_root(note, lambda *_: None)
        return other

    def _config(self, sampled: SampledValues, fill: Fill) -> dict[str, Any]:
        if GIVEN in sampled:
            config: dict[str, Any] = given_configs.loads(sampled[GIVEN], self.objects)
            return config
        space = point.space if (point := self.point_of(sampled)) else self
        return space._build_root(lambda name, _: sampled[name], fill)

    def _build_root(self, choose: Choose, fill: Fill) -> dict[str, Any]:
        return {key: _build(value, str(key), choose, fill) for key, value in self._root.items()}

    @staticmethod
    def _translated(value: Any) -> Any:
        """A subclass turns the spaces of another library into ours here."""
        return value


class _Reader:
    """Checks what the user gave, and makes of it the tree that `_build` walks for each trial."""

    def __init__(self, translated: Callable[[Any], Any]) -> None:
        self.grids: dict[str, int] = {}
        self.finder = SpaceFinder()
        self._names: set[str] = set()
        self._translated = translated

    def read(self, value: Any, name: str, above: tuple[Any, ...], chosen: bool) -> Any:
        """`above` has the containers that it is in, and `chosen` says that one is a choice or a grid."""
        if len(above) >= limits.NESTING:
            raise InvalidRequestError(f"param_space nests deeper than {limits.NESTING} levels at {name}.")
        if type(value) in PLAIN_TYPES:
            return value
        value = self._translated(value)
        if is_grid(value) or (type(value) is dict and list(value) == [GRID_KEY]):
            if chosen:
                raise InvalidRequestError(
                    f"{name} is a grid inside a grid or a choice. List its combinations in the outer one."
                )
            value = _Grid(tuple(listed(value[GRID_KEY], GRID_KEY)))
            self.grids[name] = len(value.values)
        inside = (*above, value)
        if isinstance(value, Domain):
            if name in self._names:
                raise InvalidRequestError(f"param_space has two parameters that are both called {name}.")
            self._names.add(name)
            if not isinstance(value, Choice):
                return value
            options = enumerate(value.values)
            return type(value)(tuple(self.read(v, f"{name}[{i}]", inside, True) for i, v in options))
        if is_container(value):
            self.check_keys(value, name)
            return _like(value, [self.read(v, f"{name}/{k}", inside, chosen) for k, v in _items(value)])
        # Deeper down, these may be the input of a search that the trial runs itself, so they only warn.
        kind: type = type(value)
        if not above and (library := library_of(kind)) in (OPTUNA, HYPEROPT):
            raise InvalidRequestError(
                f"{name} is a search space of {library}, which trialyard cannot draw. Use {_OUR_SPACES}."
            )
        return self._template(value, name, above, chosen) if self.finder.holds_space(value, name) else value

    def check_keys(self, value: Any, name: str) -> None:
        if isinstance(value, containers.MAPPINGS) and self.finder.holds_space(list(value), name):
            raise InvalidRequestError(
                f"A key of {name} is or holds a search space, and only values are drawn. Use a ty.choice of "
                "whole dicts."
            )

    def _template(self, value: Any, name: str, above: tuple[Any, ...], chosen: bool) -> Template:
        if any(value is each for each in above):
            raise InvalidRequestError(
                f"The search space at {self.finder.path_to(value, name)} cannot be drawn: {name} refers back "
                "to an object that it is a part of. Keep the spaces in a dict, and build that object in the "
                "trainable."
            )
        if not containers.can_copy(value):
            raise self._refusal(value, name)
        self.check_keys(value, name)
        parts = containers.parts(value)
        is_short = len(parts) <= _DATA_LENGTH
        own = {
            key: self.read(part, f"{name}/{key}", (*above, value), chosen)
            for key, part in parts.items()
            if (is_short and is_container(part)) or self.finder.holds_space(part, f"{name}/{key}")
        }
        # A subclass may refuse to be copied or changed, or keep the space somewhere beside its parts.
        with suppress(Exception):
            value = containers.copied(value, dict.fromkeys(own))
            if not self.finder.holds_space(value, name):
                return Template(value, own, len(parts), chosen)
        raise self._refusal(value, name)

    def _refusal(self, value: Any, name: str) -> InvalidRequestError:
        kind = value.__name__ if isinstance(value, type) else type(value).__name__
        why = ""
        if dataclasses.is_dataclass(type(value)) and not containers.can_copy(value):
            why = ", since its __post_init__ or __init__ has seen the space in place of a value"
        return InvalidRequestError(
            f"The search space at {self.finder.path_to(value, name)} cannot be drawn inside the {kind} at "
            f"{name}{why}. Keep the spaces in a dict, a list or a plain dataclass, and build the {kind} in "
            "the trainable."
        )


def warnings_about_trainable(trainable: object, param_space: object) -> tuple[str, ...]:
    """For a space that is bound to the trainable, as by `functools.partial`, in place of being a parameter.

    It is not refused, since the trainable may be a method of an object that keeps spaces for other sweeps.
    """
    finder = SpaceFinder()
    if not (bound := finder.spaces_in(trainable)):
        return ()
    drawn = set(map(id, finder.spaces_in(param_space)))
    if not (undrawn := set(map(id, bound)) - drawn):
        return ()
    path = finder.path_to(trainable, "trainable", lambda each: id(each) in undrawn)
    return (
        f"The search space at {path} is not drawn: every trial gets the space itself. Only those in "
        "param_space are drawn, so move it there.",
    )


def _warning(path: str, value: object) -> str:
    kind: type = type(value)
    if library := library_of(kind):
        return (
            f"{path} in param_space is a distribution of {library}, which is not drawn: every trial gets the "
            f"object itself. To search over it, use {_OUR_SPACES}."
        )
    return (
        f"{path} in param_space is a function that refers to a search space, which is not drawn there. To "
        "search over it, make it a parameter of its own, or an argument of a functools.partial."
    )


def _build(value: Any, name: str, choose: Choose, fill: Fill) -> Any:
    if isinstance(value, Choice):
        position = choose(name, value)
        return _build(value.values[position], f"{name}[{position}]", choose, fill)
    if isinstance(value, Domain):
        return choose(name, value)
    if is_container(value):
        return _like(value, [_build(each, f"{name}/{key}", choose, fill) for key, each in _items(value)])
    if isinstance(value, Template):
        return fill(value, {k: _build(each, f"{name}/{k}", choose, fill) for k, each in value.parts.items()})
    return value


def _objects(value: Any) -> Iterator[object]:
    if isinstance(value, Choice | Template) or is_container(value):
        parts = value.values if isinstance(value, Choice) else getattr(value, "parts", value)
        for each in parts.values() if isinstance(parts, dict) else parts:
            yield from _objects(each)
    elif type(value) not in PLAIN_TYPES:
        yield value


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(container.items()) if type(container) is dict else enumerate(container)


def _like(container: Any, values: list[Any]) -> Any:
    return dict(zip(container, values, strict=True)) if type(container) is dict else type(container)(values)
