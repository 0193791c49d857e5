"""Search and early stopping by Optuna. The study lives in memory, and is rebuilt from the store on resume."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from random import Random
from typing import Any

import optuna
from optuna.trial import TrialState

from trialyard.interop.refusals import refuse_algorithm
from trialyard.model.checks import PLAIN_TYPES
from trialyard.model.errors import InvalidRequestError, did_you_mean
from trialyard.model.param_space import ParamSpace, SampledValues
from trialyard.model.points import PinnedChoice
from trialyard.model.settings import Settings
from trialyard.model.spaces import Choice, Domain, Float, Integer
from trialyard.search.policy import RandomPolicy
from trialyard.storage.records import CUT_SHORT, FAILED, TrialRow

_PRUNERS: dict[str, Callable[[], Any]] = {
    "asha": lambda: optuna.pruners.SuccessiveHalvingPruner(min_resource=1),
    "median": optuna.pruners.MedianPruner,
}


class OptunaPolicy(RandomPolicy):
    def __init__(self, space: ParamSpace, settings: Settings, sampler: object, pruner: object) -> None:
        super().__init__(space, settings)
        self.learns, self.prunes = sampler is not None, pruner is not None
        # Trials that still run count as poor ones, so that parallel trials do not all try the same.
        tpe = {"tpe": lambda: optuna.samplers.TPESampler(seed=settings.seed % 2**32, constant_liar=True)}
        sampler = _chosen(sampler, "search", tpe, optuna.samplers.BaseSampler)
        pruner = _chosen(pruner, "early_stopping", _PRUNERS, optuna.pruners.BasePruner)
        if settings.metric is None:
            raise InvalidRequestError(
                "search and early_stopping need metric and mode, to know what is better."
            )
        level = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(logging.WARNING)
        self._study = optuna.create_study(
            # Hyperband assigns its brackets by this name.
            study_name="trialyard",
            direction="maximize" if settings.mode == "max" else "minimize",
            sampler=sampler or optuna.samplers.RandomSampler(),
            pruner=pruner or optuna.pruners.NopPruner(),
        )
        optuna.logging.set_verbosity(level)
        self._open: dict[int, optuna.Trial] = {}
        self._steps: dict[int, int] = {}
        self._stopped_at: dict[int, int] = {}
        self._outside: set[int] = set()
        """The unfinished trials of points that lie outside the space, whose scores say nothing about it."""
        self._asked = 0
        self._recalled = False

    def suggest(self, number: int) -> SampledValues:
        if not self.learns:
            return super().suggest(number)
        if self._recalled:
            # A seeded sampler would otherwise repeat the draws that it made before the resume.
            self._study.sampler.reseed_rng()
            self._recalled = False
        return self._ask(number, self.space.fixed_values(number))

    def should_stop(self, number: int, step: int, score: float) -> bool:
        # A restarted trial repeats the steps after its checkpoint, and those have been judged.
        if step <= self._steps.get(number, 0):
            # The attempt may have been lost before the decision to stop it arrived.
            return self._stopped_at.get(number) == step
        self._steps[number] = step
        trial = self._trial(number)
        trial.report(score, step)
        if trial.should_prune():
            self._stopped_at[number] = step
        return self._stopped_at.get(number) == step

    def finish(self, row: TrialRow) -> None:
        trial, score = self._trial(row.number), row.score
        del self._open[row.number]
        self._steps.pop(row.number, None)
        self._stopped_at.pop(row.number, None)
        # The score of a trial that was cut short says more of when that was than of its parameters.
        teaches = row.number not in self._outside and row.pruned != CUT_SHORT and row.status != FAILED
        self._outside.discard(row.number)
        # A sampler that has run out of points calls `study.stop`, which raises outside `optimize`.
        with suppress(RuntimeError):
            if teaches and row.pruned:
                self._study.tell(trial, state=TrialState.PRUNED)
            elif not teaches or score is None or math.isnan(score):
                self._study.tell(trial, state=TrialState.FAIL)
            else:
                self._study.tell(trial, score)

    def recall(self, row: TrialRow, sampled: SampledValues, scores: Iterable[tuple[int, float]]) -> None:
        self._recalled = True
        if self.learns:
            self._ask(row.number, sampled)
            if isinstance(self._study.sampler, optuna.samplers.QMCSampler):
                # It counts its draws, and would otherwise start its sequence again.
                self._trial(row.number).relative_params  # noqa: B018
        for step, score in scores if self.prunes else ():
            self.should_stop(row.number, step, score)
        # It went on at the time, whatever the pruner makes of its steps now.
        self._stopped_at.pop(row.number, None)
        if row.is_finished:
            self.finish(row)

    def _trial(self, number: int) -> optuna.Trial:
        # Optuna's numbers are kept equal to ours, since Hyperband's brackets go by them, also after a resume.
        while self._asked <= number:
            self._open[self._asked] = self._study.ask()
            self._asked += 1
        return self._open[number]

    def _ask(self, number: int, fixed: SampledValues) -> SampledValues:
        """`fixed` holds the values of the grid and the point, or all those of a trial that is recalled."""
        given = {}
        if (point := self.space.point_of(fixed)) and not point.is_inside:
            self._outside.add(number)

        def note(name: str, domain: Domain) -> Any:
            if name in fixed and isinstance(domain, Choice | Float | Integer):
                given[name] = _categories(domain)[fixed[name]] if isinstance(domain, Choice) else fixed[name]
            return fixed.get(name, 0)

        if fixed:
            self.space.complete(fixed, note)
            self._study.enqueue_trial(given)
        trial = self._trial(number)

        def suggest(name: str, domain: Domain) -> Any:
            match domain:
                case Choice():
                    categories = _categories(domain)
                    return categories.index(trial.suggest_categorical(name, categories))
                case Float(lower, upper, log, step):
                    value = trial.suggest_float(name, lower, upper, log=log)
                    return min(max(round(value / step) * step, lower), upper) if step else value
                case Integer(lower, upper, log, step):
                    last = range(lower, upper, step)[-1]
                    return trial.suggest_int(name, lower, last, log=log, step=1 if log else step)
            # Optuna has no distribution for it.
            return None if name in fixed else domain.draw(Random(f"{self._settings.seed}/{number}/{name}"))

        try:
            # Optuna hands a fixed value back as it holds it, such as 1 as 1.0.
            return self.space.complete(fixed, lambda name, domain: fixed.get(name, suggest(name, domain)))
        except ValueError as error:
            sampler = type(self._study.sampler).__name__
            raise InvalidRequestError(
                f"Optuna's {sampler} cannot draw from this param_space: {error}"
            ) from error


def _categories(choice: Choice) -> list[Any]:
    """Real values where Optuna can hold them, since samplers such as GridSampler are given them."""
    # Optuna refuses a parameter whose categories differ from one trial to the next.
    values = list((choice.original if isinstance(choice, PinnedChoice) else choice).values)
    is_plain = all(type(each) in PLAIN_TYPES and each == each for each in values)  # NaN equals nothing.
    return values if is_plain and len(set(values)) == len(values) else list(range(len(values)))


def _chosen(given: object, what: str, shorthands: Mapping[str, Callable[[], Any]], kind: type) -> Any:
    if given is None or isinstance(given, kind):
        return given
    if isinstance(given, str) and given.lower() in shorthands:
        return shorthands[given.lower()]()
    refuse_algorithm(given, what)
    hint = did_you_mean(given, shorthands) if isinstance(given, str) else ""
    noun = kind.__name__.removeprefix("Base").lower()
    raise InvalidRequestError(
        f"{what} must be {', '.join(map(repr, shorthands))} or an Optuna {noun} object, but is "
        f"{given!r}.{hint}"
    )
