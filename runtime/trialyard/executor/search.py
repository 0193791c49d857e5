"""Where a sweep's configurations come from: the grid and seeded draws, or Optuna."""

from collections.abc import Iterable
from random import Random
from typing import Any

from trialyard.executor.settings import Settings
from trialyard.executor.store import Row
from trialyard.model.param_space import ParamSpace, Picks
from trialyard.model.spaces import Choice, Domain


class Search:
    """Trial `n` depends on the seed and `n` alone, so a resumed sweep has the very same trials."""

    learns = False
    """Its draws depend on results, so each is made as late as it can be."""
    prunes = False

    def __init__(self, space: ParamSpace, settings: Settings) -> None:
        self.space, self._settings = space, settings

    def draw(self, number: int) -> Picks:
        grid = self.space.grid_picks(number)
        random: Random | None = None

        def choose(name: str, domain: Domain) -> Any:
            nonlocal random
            if name in grid:
                return grid[name]
            random = random or Random(f"{self._settings.seed}/{number}")
            return random.randrange(len(domain.values)) if isinstance(domain, Choice) else domain.draw(random)

        return self.space.pick(choose)

    def should_stop(self, number: int, step: int, score: float) -> bool:
        """Hears of a report."""
        return False

    def finish(self, row: Row) -> None:
        """Hears of a trial's end."""

    def recall(self, row: Row, scores: Iterable[tuple[int, float]]) -> None:
        """Hears of a trial that an earlier driver drew."""


def make_search(space: ParamSpace, settings: Settings, sampler: object, pruner: object) -> Search:
    if sampler is None and pruner is None:
        return Search(space, settings)
    from trialyard.executor.study import StudySearch

    return StudySearch(space, settings, sampler, pruner)
