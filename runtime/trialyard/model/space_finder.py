"""Finds the search spaces inside any object, so that none reaches a trial as a constant.

It follows what pickle would send to the trial. So it sees into every container and class, and does not stray
from a logger or a module into the rest of the program.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from contextlib import suppress
from functools import lru_cache
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

from trialyard.model import limits
from trialyard.model.containers import is_omegaconf, parts
from trialyard.model.spaces import GRID_KEY, Domain

TUNE, OPTUNA, HYPEROPT = "Ray Tune", "Optuna", "hyperopt"
_LIBRARIES = {
    ("ray", "Domain"): TUNE,
    ("optuna", "BaseDistribution"): OPTUNA,
    ("hyperopt", "Apply"): HYPEROPT,
    ("scipy", "rv_frozen"): "scipy.stats",
    ("scipy", "_ProbabilityDistribution"): "scipy.stats",
    ("skopt", "Dimension"): "scikit-optimize",
    ("ConfigSpace", "Hyperparameter"): "ConfigSpace",
    ("nevergrad", "Parameter"): "Nevergrad",
    ("flaml", "Domain"): "FLAML",
    ("syne_tune", "Domain"): "Syne Tune",
}
"""By the package and the name of the base class of their spaces, so that none of them is imported."""

_ATOMS = frozenset([int, float, complex, bool, str, bytes, bytearray, range, type(None)])
_COLLECTIONS = frozenset([list, tuple, set, frozenset, dict])

_ById = dict[int, Any]
"""It holds the objects too, since the id of one that was freed could be given to another."""


@lru_cache(maxsize=1024)
def library_of(kind: Any) -> str | None:
    """The other library that this is a class of search space of, if any."""
    bases = ((str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__)
    return next((_LIBRARIES[base] for base in bases if base in _LIBRARIES), None)


def is_space(value: Any) -> bool:
    """Ours or Tune's, which are the ones that can be drawn."""
    kind: Any = type(value)
    if kind in _COLLECTIONS:
        return kind is dict and is_grid(value)
    return issubclass(kind, Domain) or library_of(kind) == TUNE or is_grid(value)


def is_grid(value: Any) -> bool:
    if not (isinstance(value, dict | Mapping) and len(value) == 1 and GRID_KEY in list(value)):
        return False
    return isinstance(value[GRID_KEY], Iterable) and not isinstance(value[GRID_KEY], str | bytes | Mapping)


class SpaceFinder:
    """It remembers what holds no space, so data that several parameters share is looked at once."""

    def __init__(self) -> None:
        self.possible_spaces: dict[str, Any] = {}
        """By path, what may or may not be meant as a constant: other libraries' spaces, and functions that
        refer to a space. Only the first of each class in a value is here."""
        self._constants: _ById = {}
        self._class_spaces: dict[type, dict[str, Any]] = {}

    def holds_space(self, value: Any, path: str) -> bool:
        if type(value) in _ATOMS:
            return False
        met: _ById = {}
        if any(map(is_space, self._walk(value, met, self._constants))):
            return True
        possible = [each for each in met.values() if type(each) not in _COLLECTIONS and _may_be_space(each)]
        for each in {type(each): each for each in reversed(possible)}.values():
            self.possible_spaces[self.path_to(value, path, _is_this(each))] = each
        self._constants |= met
        return False

    def spaces_in(self, value: Any) -> list[Any]:
        return list(filter(is_space, self._walk(value, {}, self._constants)))

    def path_to(self, value: Any, path: str, is_wanted: Callable[[Any], bool] = is_space) -> str:
        """Of the first wanted object in `value`, as far as the way there has names."""
        above: _ById = {}
        while len(above) < limits.NESTING and not is_wanted(value):
            above[id(value)] = value
            searched = dict(above)
            for key, part in (self._inherited_spaces(value) | parts(value)).items():
                if any(map(is_wanted, self._walk(part, searched, self._constants))):
                    value, path = part, f"{path}/{key}"
                    break
            else:
                break
        return path

    def _walk(self, value: Any, met: _ById, skipped: _ById) -> Iterator[Any]:
        """Breadth first, and each object once. It adds them to `met`."""
        level = [value]
        # An object could make up new parts without end. Pickle gives up on it before this does.
        for _ in range(sys.getrecursionlimit()):
            below: list[Any] = []
            for each in level:
                if (kind := type(each)) in _ATOMS or id(each) in met or id(each) in skipped:
                    continue
                met[id(each)] = each
                yield each
                if kind not in _COLLECTIONS:
                    below += [*_pickled_parts(each), *self._inherited_spaces(each).values()]
                    continue
                below += each
                if kind is dict:
                    below += each.values()
            if not (level := below):
                return

    def _inherited_spaces(self, value: Any) -> dict[str, Any]:
        """Those that are attributes of a class, as in `class Config: lr = ty.uniform(0, 1)`."""
        kind = value if isinstance(value, type) else type(value)
        if kind not in self._class_spaces:
            attributes = {name: each for base in kind.__mro__[::-1] for name, each in vars(base).items()}
            self._class_spaces[kind] = {name: each for name, each in attributes.items() if is_space(each)}
        spaces = self._class_spaces[kind]
        if not spaces or kind is value:
            return spaces
        return {name: each for name, each in spaces.items() if name not in parts(value)}


def _pickled_parts(value: Any) -> list[Any]:
    kind: type = type(value)
    if isinstance(value, type | FunctionType | ModuleType) or library_of(kind):
        return []
    if isinstance(value, MappingProxyType | MappingView):
        return [dict(value) if isinstance(value, MappingProxyType) else list(value)]  # type: ignore[call-overload]
    if is_omegaconf(value):
        return [vars(value).get("_content"), vars(value).get("_val")]
    # What cannot be pickled is refused later, when the space is sent to the nodes.
    with suppress(Exception):
        if hasattr(kind, "__dlpack__") and not getattr(value.dtype, "hasobject", False):
            return []  # An array or a tensor of numbers, which pickling would copy.
        if isinstance(reduced := value.__reduce_ex__(5), tuple):
            _, arguments, state, items, pairs, *_ = (*reduced, None, None, None)
            return [*(each for each in arguments if each is not kind), state, *(items or ()), *(pairs or ())]
    return []


def _may_be_space(value: Any) -> bool:
    if not isinstance(value, FunctionType):
        kind: type = type(value)
        return library_of(kind) is not None
    used = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    used += map(value.__globals__.get, value.__code__.co_names)
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            used.append(cell.cell_contents)
    return any(map(is_space, used))


def _is_this(wanted: object) -> Callable[[object], bool]:
    return lambda each: each is wanted
