"""The trial policy's interface, and the default policy: the grid, with seeded random draws."""

import sys
from collections.abc import Iterable
from random import Random
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from trialyard.interop.refusals import is_tunes_searcher, refuse_scheduler
from trialyard.model.errors import InvalidRequestError
from trialyard.model.param_space import Choose, ParamSpace, SampledValues
from trialyard.model.settings import Settings
from trialyard.model.spaces import Choice, Domain
from trialyard.storage.records import TrialRow

if TYPE_CHECKING:
    from trialyard.search.tune_policy import TunePolicy


class OfTuneScript(NamedTuple):
    """Stored as the search of a sweep that a Tune script has run, and that only the script can take up."""

    path: str


class TrialPolicy(Protocol):
    """It may run the user's code, so the controller never calls it. Its calls come one at a time.

    A policy that also pauses trials and chooses which run next is a `SchedulingPolicy` instead.
    """

    learns: bool
    """Its suggestions depend on results, so each is asked for as late as it can be."""
    prunes: bool
    """It judges reports. Without this, no trial waits for `should_stop`."""
    schedules: Literal[False]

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
    schedules: Literal[False] = False

    def __init__(self, space: ParamSpace, settings: Settings) -> None:
        self.space, self._settings = space, settings

    def suggest(self, number: int) -> SampledValues:
        fixed = self.space.fixed_values(number)
        return self.space.complete(fixed, self.drawing(number, fixed))

    def drawing(self, number: int, fixed: SampledValues) -> Choose:
        random: Random | None = None

        def choose(name: str, domain: Domain) -> Any:
            nonlocal random
            if name in fixed:
                return fixed[name]
            random = random or Random(f"{self._settings.seed}/{number}")
            return random.randrange(len(domain.values)) if isinstance(domain, Choice) else domain.draw(random)

        return choose

    def should_stop(self, number: int, step: int, score: float) -> bool:
        return False

    def finish(self, row: TrialRow) -> None:
        pass

    def recall(self, row: TrialRow, sampled: SampledValues, scores: Iterable[tuple[int, float]]) -> None:
        pass


def make_policy(
    space: ParamSpace, settings: Settings, search: object, pruner: object, scheduler: object = None
) -> "TrialPolicy | TunePolicy":
    if isinstance(search, OfTuneScript):
        raise InvalidRequestError(
            f"{settings.name} was run by a Ray Tune script, whose callbacks and algorithms are not stored. "
            f"To carry on, have the script call tune.Tuner.restore({search.path!r}, trainable)."
        )
    searcher = search if is_tunes_searcher(search) else None
    own = _own_policy(space, settings, None if searcher else search, pruner)
    if searcher is None and scheduler is None:
        return own
    if "ray.tune" not in sys.modules:
        refuse_scheduler(scheduler)
    from trialyard.search.tune_policy import TunePolicy

    return TunePolicy(own, settings, searcher, scheduler)


def _own_policy(space: ParamSpace, settings: Settings, sampler: object, pruner: object) -> RandomPolicy:
    if sampler is None and pruner is None:
        return RandomPolicy(space, settings)
    from trialyard.search.optuna_policy import OptunaPolicy

    return OptunaPolicy(space, settings, sampler, pruner)
