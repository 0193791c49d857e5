"""`points_to_evaluate`: configurations, whole or in part, that a sweep runs first.

Each becomes a `Point` of the space. A value that the space could have drawn is kept as a sampled value, so
that a sampler can learn from it. Any other is written into the point's own copy of the space, as a constant.
"""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

from trialyard.model import containers, limits
from trialyard.model.errors import InvalidRequestError, nearest
from trialyard.model.param_space import ParamSpace, Point, SampledValues, Template, is_container
from trialyard.model.space_finder import SpaceFinder
from trialyard.model.spaces import Choice, Domain, Float, Integer

_WARNINGS = 5


@dataclass(frozen=True)
class PinnedChoice(Choice):
    """A choice in a point's copy of the space, with the point's values laid over one of its options."""

    original: Choice


def with_points(space: ParamSpace, given: object) -> ParamSpace:
    if given is None:
        return space
    if not isinstance(given, list | tuple):
        raise InvalidRequestError(
            f"points_to_evaluate must be a list of dicts, such as [{{'lr': 0.1}}], but is {given!r:.200}."
        )
    points, unknown = [], dict[str, None]()
    for index, each in enumerate(given):
        point, names = read_point(space, each, f"points_to_evaluate[{index}]")
        points.append(point)
        unknown |= dict.fromkeys(names)
    extended = copy.copy(space)
    extended.points = tuple(points)
    extended.warnings += tuple(
        f"points_to_evaluate has {name}, which param_space lacks. Only the points that give it get it."
        for name in list(unknown)[:_WARNINGS]
    )
    return extended


def read_point(space: ParamSpace, given: object, what: str) -> tuple[Point, list[str]]:
    """Also returns the names of those of its values that the space lacks."""
    if not isinstance(given, Mapping):
        raise InvalidRequestError(f"{what} must be a dict such as {{'lr': 0.1}}, but is {given!r:.200}.")
    if (finder := SpaceFinder()).holds_space(values := dict(given), what):
        raise InvalidRequestError(
            f"{finder.path_to(values, what)} is a search space, but a point holds values. Leave the key "
            "out, and it is drawn from param_space."
        )
    merger = _PointMerger(what)
    own = space.with_root(merger.merged(space.root, values, ""), merger.sampled)
    # With no space at all, the points are meant to be the whole configurations.
    return Point(own, merger.sampled, not merger.is_outside), merger.unknown if space.root else []


@dataclass
class _PointMerger:
    """Lays one point over the tree of a space."""

    what: str
    sampled: SampledValues = field(default_factory=dict)
    is_outside: bool = False
    """The space could not have given one of its values."""
    contradicts: bool = False
    """It differs from the space in a constant or a key, and not just in a value where one is drawn."""
    unknown: list[str] = field(default_factory=list)

    def merged(self, parts: dict[Any, Any], given: Mapping[Any, Any], prefix: str) -> dict[Any, Any]:
        merged = dict(parts)
        for key, value in _nested(given, parts).items():
            name = f"{prefix}{key}"
            if key in parts:
                merged[key] = self._laid_over(parts[key], value, name)
                continue
            if near := nearest(str(key), [str(each) for each in parts if each not in given]):
                raise InvalidRequestError(
                    f"{self.what} has {name!r}, which param_space lacks. Did you mean {prefix + near!r}? "
                    "If it is a parameter of its own, give it a value in param_space too."
                )
            self.unknown.append(name)
            self.contradicts = True
            merged[key] = self._constant(value)
        return merged

    def _laid_over(self, node: Any, value: Any, name: str) -> Any:
        if isinstance(node, Choice):
            return self._chosen(node, value, name)
        if isinstance(node, Domain):
            if not _could_draw(node, value):
                return self._constant(value)
            self.sampled[name] = value
            return node
        if isinstance(node, Template):
            return self._laid_over_object(node, value, name)
        if is_container(node) and type(node) is dict and isinstance(value, Mapping):
            return self.merged(node, value, f"{name}/")
        if is_container(node) and type(node) is not dict and _is_sequence(value, len(node)):
            return type(value)(
                self.merged(dict(enumerate(node)), dict(enumerate(value)), f"{name}/").values()
            )
        if not _is_same(node, value):
            self.is_outside = self.contradicts = True
        return self._checked(value)

    def _laid_over_object(self, template: Template, value: Any, name: str) -> Any:
        constants = containers.parts(template.blank)
        if type(value) is type(template.blank) and containers.parts(value).keys() == constants.keys():
            value = containers.parts(value)
        elif not isinstance(value, Mapping):
            self.contradicts = True
            return self._constant(value)
        known = len(self.unknown)
        merged = self.merged(constants | template.parts, value, f"{name}/")
        if merged.keys() != constants.keys() and not isinstance(template.blank, containers.MAPPINGS):
            raise InvalidRequestError(
                f"{self.what} has {self.unknown[known]!r}, which the {type(template.blank).__name__} at "
                f"{name} lacks. It has {', '.join(map(str, constants))}."
            )
        own = {
            k: v
            for k, v in merged.items()
            if k in template.parts or k not in constants or v is not constants[k]
        }
        return replace(template, parts=own)

    def _chosen(self, choice: Choice, value: Any, name: str) -> Any:
        """The option that is this value, or else the first whose constants agree with it, which then gives
        what the value leaves out. Failing that, the value as it is.
        """
        equal = [position for position, each in enumerate(choice.values) if _is_same(each, value)]
        fitting, mistake, knows_keys = [], None, False
        for position in equal[:1] or range(len(choice.values)):
            inner = _PointMerger(self.what)
            try:
                option = inner._laid_over(choice.values[position], value, f"{name}[{position}]")
            except InvalidRequestError as error:
                mistake = error
                continue
            knows_keys |= isinstance(option, dict | Template) and option is not value and not inner.unknown
            if not inner.contradicts:
                fitting.append((position, option, inner))
        if not fitting:
            # What looks like a misspelt key of one option may be a key of another.
            if mistake and not knows_keys:
                raise mistake
            return self._constant(value)
        position, option, inner = min(fitting, key=lambda each: each[2].is_outside)
        self.sampled |= {name: position} | inner.sampled
        self.is_outside |= inner.is_outside
        return PinnedChoice((*choice.values[:position], option, *choice.values[position + 1 :]), choice)

    def _constant(self, value: Any) -> Any:
        self.is_outside = True
        return self._checked(value)

    def _checked(self, value: Any, depth: int = 1) -> Any:
        """Each trial gets a copy of its containers, which must therefore end somewhere."""
        if depth >= limits.NESTING:
            raise InvalidRequestError(f"{self.what} nests deeper than {limits.NESTING} levels.")
        for part in containers.parts(value).values() if is_container(value) else ():
            self._checked(part, depth + 1)
        return value


def _nested(given: Mapping[Any, Any], parts: dict[Any, Any]) -> dict[Any, Any]:
    """`{"model/depth": 3}`, as results and Optuna name a parameter, is `{"model": {"depth": 3}}`."""
    nested = dict(given)
    for key in given:
        head, slash, rest = key.partition("/") if isinstance(key, str) else (key, "", "")
        if slash and key not in parts and head in parts and isinstance(nested.get(head, {}), Mapping):
            nested[head] = {**nested.get(head, {}), rest: nested.pop(key)}
    return nested


def _is_sequence(value: Any, length: int) -> bool:
    return type(value) in (list, tuple) and len(value) == length


def _could_draw(domain: Domain, value: Any) -> bool:
    if isinstance(value, bool):
        return False
    if isinstance(domain, Integer):
        return isinstance(value, Integral) and int(value) in range(domain.lower, domain.upper, domain.step)
    return (
        isinstance(domain, Float) and isinstance(value, Real) and domain.lower <= float(value) <= domain.upper
    )


def _is_same(one: Any, other: Any) -> bool:
    """1 is the same as 1.0, but not as True."""
    if one is other:
        return True
    # The comparison of two arrays has no single truth value.
    with suppress(Exception):
        return isinstance(one, bool) == isinstance(other, bool) and bool(one == other)
    return False
