"""A sweep as a page of plots, and as a table for notebooks."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from trialyard.model.metrics import ITERATION, flattened, number_at
from trialyard.text import brief, printable, printable_lines
from trialyard.web import plots, render

TABLE_ROWS, NOTEBOOK_ROWS = 2000, 20
CURVES, CURVE_POINTS, CURVE_METRICS = 200, 200, 6
DOTS, PARAMETERS = 1000, 24
_METRIC_COLUMNS, _ERRORS, _ERROR_LENGTH = 12, 10, 4000
_COLOURED = 5

T = TypeVar("T")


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
    def history(self) -> list[dict[str, Any]]: ...
    @property
    def error(self) -> str | None: ...
    @property
    def preemptions(self) -> int: ...


@dataclass(frozen=True)
class Sweep:
    name: str
    tally: str
    metric: str | None
    mode: str | None
    trials: Sequence[Trial]
    ranked: Sequence[Trial]
    """Those that have a score, best first."""
    rank_by: str
    remark: str
    """About the best trial, or empty."""

    def best_first(self) -> list[Trial]:
        ranked = {trial.id for trial in self.ranked}
        return [*self.ranked, *(trial for trial in self.trials if trial.id not in ranked)]


class Cell(NamedTuple):
    text: str
    number: str = ""
    """In full, to sort by."""


class Table(NamedTuple):
    columns: list[str]
    rows: list[list[Cell]]
    left_out: int


def report_page(sweep: Sweep) -> str:
    ordered = sweep.best_first()
    metrics = _metric_names(sweep, ordered[:CURVES])
    failed = [trial for trial in sweep.trials if trial.error]
    return render.page(
        "report",
        ("report.js",),
        name=printable(sweep.name),
        sweep=sweep,
        best=_best(sweep),
        colours={trial.id: f"c{rank}" for rank, trial in enumerate(sweep.ranked[:_COLOURED])},
        curves=_curves(ordered[:CURVES], metrics),
        curve_trials=min(len(ordered), CURVES),
        scatters=_scatters(sweep, ordered, metrics[0]) if metrics else [],
        dot_trials=min(len(ordered), DOTS),
        table=_table(sweep, TABLE_ROWS),
        errors=[(t.id, printable_lines(str(t.error)[-_ERROR_LENGTH:].strip())) for t in failed[:_ERRORS]],
        failed=len(failed),
        area=plots,
    )


def notebook_table(sweep: Sweep) -> str:
    table = _table(sweep, NOTEBOOK_ROWS)
    return render.fragment("notebook", name=printable(sweep.name), sweep=sweep, table=table)


def _best(sweep: Sweep) -> dict[str, Any] | None:
    if not sweep.ranked:
        return None
    trial = sweep.ranked[0]
    config = list(flattened(trial._shown_config).items())[:PARAMETERS]
    return {
        "id": trial.id,
        "score": brief(trial.score),
        "config": [(brief(name), brief(value)) for name, value in config],
    }


def _metric_names(sweep: Sweep, trials: Sequence[Trial]) -> list[str]:
    """The sweep's own, then the other numbers that these trials reported last, commonest first."""
    reported = (flattened(trial.metrics).items() for trial in trials)
    counts = Counter(k for items in reported for k, v in items if isinstance(v, int | float))
    others = [name for name, _ in counts.most_common() if name not in (sweep.metric, ITERATION)]
    return [sweep.metric, *others] if sweep.metric else others


def _curves(trials: Sequence[Trial], metrics: list[str]) -> list[plots.Plot]:
    reports = {trial.id: _thinned(list(enumerate(trial.history, 1)), CURVE_POINTS) for trial in trials}
    drawn = []
    for metric in metrics[:CURVE_METRICS]:
        by_trial = {
            trial: curve
            for trial, steps in reports.items()
            if (curve := [(n, v) for n, report in steps if (v := _score(report, metric)) is not None])
        }
        if any(len(curve) > 1 for curve in by_trial.values()):
            drawn.append(plots.curves(brief(metric), by_trial))
    return drawn


def _scatters(sweep: Sweep, ordered: list[Trial], metric: str) -> list[plots.Plot]:
    usable = sweep.ranked or [trial for trial in ordered if not trial.error]
    trials = [*usable[:_COLOURED], *_thinned(usable[_COLOURED:], DOTS - _COLOURED)]
    by_parameter: dict[str, dict[str, tuple[Any, float]]] = {}
    for trial in trials:
        score = trial.score if sweep.metric else _score(trial.metrics, metric)
        if score is not None and plots.plottable(score):
            for name, value in flattened(trial._shown_config).items():
                by_parameter.setdefault(name, {})[trial.id] = (_simple(value), score)
    varied = [(name, dots) for name, dots in by_parameter.items() if _varies(v for v, _ in dots.values())]
    return [plots.scatter(brief(name), brief(metric), dots) for name, dots in varied[:PARAMETERS]]


def _table(sweep: Sweep, most: int) -> Table:
    trials = sweep.best_first()[:most]
    configs = [{k: _simple(v) for k, v in flattened(trial._shown_config).items()} for trial in trials]
    reports = [flattened(trial.metrics) for trial in trials]
    # Settings that never change give way to those that do, if there is not room for all.
    parameters = sorted(_names(configs), key=lambda name: not _varies(each.get(name) for each in configs))
    parameters = parameters[:PARAMETERS]
    first = [sweep.metric] if sweep.metric else []
    others = [name for name in _names(reports) if name != sweep.metric][:_METRIC_COLUMNS]
    rows = [
        [
            Cell(trial.id),
            Cell(trial.status),
            *(_score_cell(trial, report.get(name, "")) for name in first),
            *(_cell(config.get(name, "")) for name in parameters),
            *(_cell(report.get(name, "")) for name in others),
            _cell(trial.preemptions),
        ]
        for trial, config, report in zip(trials, configs, reports, strict=True)
    ]
    columns = [*first, *(f"config/{name}" for name in parameters), *others]
    names = ["trial", "status", *map(brief, columns), "preemptions"]
    return Table(names, rows, len(sweep.trials) - len(trials))


def _score_cell(trial: Trial, last: object) -> Cell:
    """`last` is what the last report has for the metric, which may be NaN, text, or the score as an int."""
    return _cell(last if trial.score is None or trial.score == last else trial.score)


def _cell(value: object) -> Cell:
    return Cell(brief(value), repr(value) if plots.plottable(value) else "")


def _score(report: dict[str, Any], metric: str) -> float | None:
    try:
        value = number_at(report, metric)
    except OverflowError:
        return None
    return value if plots.plottable(value) else None


def _simple(value: object) -> object:
    """A configuration may hold any object, such as a whole data set."""
    if isinstance(value, int | float | str | None):
        return value
    return getattr(value, "__qualname__", None) or brief(value, 200)


def _names(records: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record))


def _varies(values: Iterable[object]) -> bool:
    return len(set(map(repr, values))) > 1


def _thinned(items: Sequence[T], most: int) -> Sequence[T]:
    """Evenly spaced, with the first and the last."""
    if len(items) <= most:
        return items
    return [items[math.ceil(index * (len(items) - 1) / (most - 1))] for index in range(most)]
