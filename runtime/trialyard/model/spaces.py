"""Search spaces, with Ray Tune's names and meanings."""

import math
from collections.abc import Iterable, Set
from dataclasses import dataclass
from random import Random
from typing import Any

from trialyard.model.checks import finite_number, whole_number
from trialyard.model.errors import InvalidRequestError

GRID_KEY = "grid_search"


class Domain:
    """A parameter that is drawn afresh for each trial."""

    def draw(self, random: Random) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Float(Domain):
    lower: float
    upper: float
    log: bool = False
    step: float | None = None

    def draw(self, random: Random) -> float:
        if self.log:
            value = math.exp(random.uniform(math.log(self.lower), math.log(self.upper)))
        else:
            value = random.uniform(self.lower, self.upper)
        if self.step:
            value = round(value / self.step) * self.step
        return min(max(value, self.lower), self.upper)


@dataclass(frozen=True)
class Integer(Domain):
    lower: int
    upper: int
    """Excluded."""
    log: bool = False
    step: int = 1

    def draw(self, random: Random) -> int:
        if self.log:
            return min(int(Float(self.lower, self.upper, log=True).draw(random)), self.upper - 1)
        return random.randrange(self.lower, self.upper, self.step)


@dataclass(frozen=True)
class Choice(Domain):
    values: tuple[Any, ...]

    def draw(self, random: Random) -> Any:
        return random.choice(self.values)


def uniform(lower: float, upper: float) -> Domain:
    """A float between `lower` and `upper`."""
    lower = finite_number(lower, "uniform's lower bound", None)
    return Float(lower, finite_number(upper, "uniform's upper bound", lower))


def loguniform(lower: float, upper: float) -> Domain:
    """A float between `lower` and `upper`, uniform in its logarithm."""
    if (lower := finite_number(lower, "loguniform's lower bound", None)) <= 0:
        raise InvalidRequestError(f"loguniform's lower bound must be above 0, but is {lower:g}.")
    return Float(lower, finite_number(upper, "loguniform's upper bound", lower), log=True)


def randint(lower: int, upper: int) -> Domain:
    """An integer from `lower` up to, but not including, `upper`."""
    lower = whole_number(lower, "randint's lower bound", None)
    return Integer(lower, whole_number(upper, "randint's upper bound, which is excluded,", lower + 1))


def choice(values: Iterable[Any]) -> Domain:
    """One of `values`."""
    return Choice(tuple(listed(values, "choice")))


def grid_search(values: Iterable[Any]) -> dict[str, list[Any]]:
    """Each of `values`, in every combination with the other grids."""
    return {GRID_KEY: listed(values, GRID_KEY)}


def listed(values: object, what: str) -> list[Any]:
    if isinstance(values, str | bytes | dict) or not isinstance(values, Iterable):
        raise InvalidRequestError(f"{what} takes a list of values, but got {values!r}.")
    # A set's order differs from one process to the next, and a seed must draw the same values in each.
    if not (items := sorted(values, key=repr) if isinstance(values, Set) else list(values)):
        raise InvalidRequestError(f"{what} needs at least one value.")
    return items
