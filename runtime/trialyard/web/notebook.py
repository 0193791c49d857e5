"""A sweep's best trials as a table for notebooks, which run no script of ours."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from trialyard.model.metrics import flattened
from trialyard.text import brief, printable
from trialyard.web import render

ROWS, PARAMETERS, METRICS = 20, 24, 12


class Trial(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def status(self) -> str: ...
    @property
    def _shown_config(self) -> dict[str, Any]: ...
    @property
    def score(self) -> float | None: ...
    @property
    def metrics(self) -> dict[str, Any]: ...
    @property
    def preemptions(self) -> int: ...


@dataclass(frozen=True)
class Sweep:
    name: str
    tally: str
    metric: str | None
    trials: Sequence[Trial]
    ranked: Sequence[Trial]
    """Those that have a score, best first."""
    remark: str
    """About the best trial, or empty."""


def notebook_table(sweep: Sweep) -> str:
    ranked = {trial.id for trial in sweep.ranked}
    trials = [*sweep.ranked, *(trial for trial in sweep.trials if trial.id not in ranked)][:ROWS]
    configs = [{k: _simple(v) for k, v in flattened(trial._shown_config).items()} for trial in trials]
    reports = [flattened(trial.metrics) for trial in trials]
    # Settings that never change give way to those that do, if there is not room for all.
    parameters = sorted(
        _names(configs), key=lambda name: len({repr(each.get(name)) for each in configs}) == 1
    )
    first = [sweep.metric] if sweep.metric else []
    others = [name for name in _names(reports) if name != sweep.metric]
    rows = [
        [
            trial.id,
            trial.status,
            *(_score(trial, report.get(name, "")) for name in first),
            *(config.get(name, "") for name in parameters[:PARAMETERS]),
            *(report.get(name, "") for name in others[:METRICS]),
            trial.preemptions,
        ]
        for trial, config, report in zip(trials, configs, reports, strict=True)
    ]
    columns = [*first, *(f"config/{name}" for name in parameters[:PARAMETERS]), *others[:METRICS]]
    return render.fragment(
        "notebook",
        name=printable(sweep.name),
        sweep=sweep,
        columns=["trial", "status", *map(brief, columns), "preemptions"],
        rows=[list(map(brief, row)) for row in rows],
        rows_left_out=len(sweep.trials) - len(trials),
        columns_left_out=len(parameters[PARAMETERS:]) + len(others[METRICS:]),
    )


def _score(trial: Trial, last: object) -> object:
    """`last` is what the last report has for the metric, which may be NaN, text, or the score as an int."""
    return last if trial.score is None or trial.score == last else trial.score


def _simple(value: object) -> object:
    """A configuration may hold any object, such as a whole data set."""
    if isinstance(value, int | float | str | None):
        return value
    return getattr(value, "__qualname__", None) or brief(value, 200)


def _names(records: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record))
