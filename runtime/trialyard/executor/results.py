"""What a sweep found, read from its store without unpickling anything."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trialyard.executor import folder, store
from trialyard.executor.configs import config_from, picks_from
from trialyard.model.errors import TrialyardError, did_you_mean
from trialyard.model.param_space import ParamSpace
from trialyard.trial.messages import trial_id
from trialyard.trial.metrics import flattened

if TYPE_CHECKING:
    import pandas

    from trialyard.pages.report import Sweep

FIELDS = ("id", "config", "status", "metrics", "history", "checkpoint", "error", "failures", "preemptions")


class Trial:
    """One configuration, and what became of it."""

    __slots__ = ("_history", "_path", "_reports", "_row", "_space")

    def __init__(
        self, row: store.Row, reports: tuple[str, ...], path: Path, space: ParamSpace | None
    ) -> None:
        self._row, self._reports, self._path, self._space = row, reports, path, space
        self._history: list[dict[str, Any]] | None = None

    @property
    def id(self) -> str:
        return trial_id(self._row.number)

    @property
    def config(self) -> dict[str, Any]:
        """From `ty.load`, an object that is not plain data appears as a short description."""
        return (
            self._space.config(picks_from(self._row.picks)) if self._space else config_from(self._row.config)
        )

    @property
    def status(self) -> str:
        """`pending`, `running`, `completed`, `stopped` or `failed`."""
        return self._row.status

    @property
    def metrics(self) -> dict[str, Any]:
        """The last report; empty if there is none."""
        return json.loads(self._reports[-1]) if self._reports else {}

    @property
    def history(self) -> list[dict[str, Any]]:
        """Every report, in order."""
        if self._history is None:
            self._history = json.loads(f"[{','.join(self._reports)}]")
        return self._history

    @property
    def checkpoint(self) -> Path | None:
        """The latest."""
        return self._path / self._row.checkpoint if self._row.checkpoint else None

    @property
    def best_checkpoint(self) -> Path | None:
        """The one that was reported with the best value of the sweep's metric."""
        return self._path / self._row.best_checkpoint if self._row.best_checkpoint else None

    @property
    def error(self) -> str | None:
        """Why it failed, with the traceback."""
        return self._row.error

    @property
    def failures(self) -> int:
        return self._row.failures

    @property
    def preemptions(self) -> int:
        return self._row.preemptions

    def __repr__(self) -> str:
        return f"Trial({self.id}, {self.status}, config={self.config}, metrics={self.metrics})"


class Results:
    """A sweep's trials, in the order in which they were drawn."""

    def __init__(self, path: Path, trials: list[Trial], settings: dict[str, Any]) -> None:
        self.path, self.trials = path, trials
        self._name: str = settings["name"]
        self._metric: str | None = settings["metric"]
        self._mode: str | None = settings["mode"]

    @property
    def best(self) -> Trial:
        """The trial whose last report is best. Failed trials and NaN are left out."""
        if ranked := self._ranked():
            return ranked[0]
        if self._metric is None:
            raise TrialyardError("This sweep has no best trial, since it was run without metric and mode.")
        if self.trials and all(each.status == store.FAILED for each in self.trials):
            raise TrialyardError(
                f"There is no best trial: all of them failed. The first:\n{self.trials[0].error}"
            )
        names = {name for each in self.trials[:100] for name in flattened(each.metrics)}
        hint = "" if self._metric in names else did_you_mean(self._metric, names)
        raise TrialyardError(
            f"There is no best trial: no trial's last report has a number for {self._metric!r}, failed "
            f"trials aside. Reported: {', '.join(sorted(names)) or 'nothing'}.{hint}"
        )

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row a trial: its last report, and its configuration in columns named `config/...`."""
        try:
            import pandas
        except ImportError:
            raise TrialyardError("to_dataframe needs pandas. Install it with `pip install pandas`.") from None
        return pandas.DataFrame([flat_record(each) for each in self.trials])

    def __len__(self) -> int:
        return len(self.trials)

    def __iter__(self) -> Iterator[Trial]:
        return iter(self.trials)

    def __repr__(self) -> str:
        return f"Results({self._tally()}, path={str(self.path)!r})"

    def _repr_html_(self) -> str:
        from trialyard.pages.report import notebook_table

        return notebook_table(self._for_pages())

    def _for_pages(self) -> "Sweep":
        from trialyard.pages.report import Sweep

        return Sweep(self._name, self._tally(), self._metric, self._mode, self.trials, self._ranked())

    def _tally(self) -> str:
        counts = Counter(each.status for each in self.trials)
        return ", ".join(f"{count:,} {status}" for status, count in counts.most_common()) or "no trials"

    def _ranked(self) -> list[Trial]:
        """The trials that have a score, best first."""
        usable = [each for each in self.trials if each.status != store.FAILED and each._row.score is not None]
        return sorted(usable, key=lambda each: each._row.score or 0, reverse=self._mode == "max")


def flat_record(trial: Trial) -> dict[str, Any]:
    """A metric that is named like one of the trial's own columns goes under `metrics/`."""
    first = {"id": trial.id, "status": trial.status, **flattened(trial.config, "config/")}
    last = {
        "failures": trial.failures,
        "preemptions": trial.preemptions,
        "checkpoint": trial.checkpoint and str(trial.checkpoint),
        "error": trial.error,
    }
    metrics = flattened(trial.metrics).items()
    return first | {f"metrics/{k}" if k in first or k in last else k: v for k, v in metrics} | last


def load(path: str | os.PathLike[str]) -> Results:
    """Reads the experiment in the folder `path`, also while it runs. It needs no cluster."""
    return read_results(folder.existing_folder(path), None)


def read_results(path: Path, space: ParamSpace | None) -> Results:
    """With `space`, configurations hold the very objects that the sweep was given."""
    live = folder.has_driver(path)
    with closing(store.Reader(path)) as reader:
        reader.hold_still()
        settings, trials = reader.meta("settings"), []
        histories = groupby(reader.reports(), itemgetter(0))
        for row in reader.rows():
            row.status = store.PENDING if row.status == store.RUNNING and not live else row.status
            reports = tuple(text for _, text in next(histories)[1]) if row.reports else ()
            trials.append(Trial(row, reports, path, space))
    return Results(path, trials, settings)
