"""The trial policy's interface, and the default policy: the grid, with seeded random draws."""

from collections.abc import Iterable
from random import Random
from typing import Any, Protocol

from trialyard.model.param_space import ParamSpace, SampledValues
from trialyard.model.settings import Settings
from trialyard.model.spaces import Choice, Domain
from trialyard.storage.records import TrialRow


class TrialPolicy(Protocol):
    """It may run the user's code, so the controller never calls it. Its calls come one at a time."""

    learns: bool
    """Its suggestions depend on results, so each is asked for as late as it can be."""
    prunes: bool
    """It judges reports. Without this, no trial waits for `should_stop`."""

    def suggest(self, number: int) -> SampledValues:
        """Called once for each trial, in the order of their numbers."""

    def should_stop(self, number: int, step: int, score: float) -> bool:
        """Judges a report. After a restart, a trial repeats the steps that followed its checkpoint."""

    def finish(self, row: TrialRow) -> None:
        """Called once when a trial has ended, if the policy learns or prunes."""

    def recall(self, row: TrialRow, sampled: SampledValues, scores: Iterable[tuple[int, float]]) -> None:
        """On a resume, called first of all for each stored trial, with its score at each step."""


class RandomPolicy:
    """Trial `n` depends on the seed and `n` alone, so a resumed sweep has the very same trials."""

    learns = prunes = False

    def __init__(self, space: ParamSpace, settings: Settings) -> None:
        self.space, self._settings = space, settings

    def suggest(self, number: int) -> SampledValues:
        fixed = self.space.fixed_values(number)
        random: Random | None = None

        def choose(name: str, domain: Domain) -> Any:
            nonlocal random
            if name in fixed:
                return fixed[name]
            random = random or Random(f"{self._settings.seed}/{number}")
            return random.randrange(len(domain.values)) if isinstance(domain, Choice) else domain.draw(random)

        return self.space.complete(fixed, choose)

    def should_stop(self, number: int, step: int, score: float) -> bool:
        return False

    def finish(self, row: TrialRow) -> None:
        pass

    def recall(self, row: TrialRow, sampled: SampledValues, scores: Iterable[tuple[int, float]]) -> None:
        pass


def make_policy(space: ParamSpace, settings: Settings, sampler: object, pruner: object) -> TrialPolicy:
    if sampler is None and pruner is None:
        return RandomPolicy(space, settings)
    from trialyard.search.optuna_policy import OptunaPolicy

    return OptunaPolicy(space, settings, sampler, pruner)
