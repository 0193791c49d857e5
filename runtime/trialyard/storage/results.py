"""What a sweep found, read from its store without unpickling anything."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgpack

from trialyard import pickles
from trialyard.model.errors import TrialyardError, did_you_mean
from trialyard.model.messages import trial_id
from trialyard.model.metrics import flattened
from trialyard.model.param_space import ParamSpace
from trialyard.model.settings import BEST, LAST
from trialyard.storage import folder
from trialyard.storage.constants import Unpacker, whole_patch
from trialyard.storage.records import FAILED, PRUNED, AttemptRow, ReportRow, TrialRow
from trialyard.storage.store import Reader, StoredTrial, rescored
from trialyard.storage.trial_files import files_folder
from trialyard.text import stopped_early

if TYPE_CHECKING:
    import pandas

FIELDS = ("id", "config", "status", "metrics", "history", "checkpoint", "error", "failures", "preemptions")

Ranked = TypeVar("Ranked", "Trial", TrialRow)
Fetch = Callable[[str], None]
"""Brings a folder of the experiment from the head, by its name there. The empty name is all of it."""


class Attempt(NamedTuple):
    """One run of a trial's code, from its start or from a checkpoint."""

    number: int
    """From 1."""
    node_name: str
    """For a trial with several bundles, that of the first."""
    started: float
    ended: float | None
    """Both are Unix times. None while it runs, and if its driver died under it."""
    outcome: str
    """`running`, `completed`, `stopped`, `failed`, `preempted`, `lost`, `interrupted`, `paused` or
    `restarted`."""
    peak_memory_bytes: int | None = None
    """Of all its processes on its first node, or of its largest replica. Like the next three, it is None
    while the attempt runs, and if it was not measured.
    """
    cpu_seconds: float | None = None
    gpu_percent: float | None = None
    """How busy its GPUs were on average, the work of trials that share them included."""
    peak_gpu_memory_bytes: int | None = None
    """On one device."""


_SHOWN_FIELDS = 1 + len(Attempt._fields)
"""An `AttemptRow` begins with its trial's number and the fields of `Attempt`."""


class _Source(NamedTuple):
    """What the trials of one `Results` share."""

    path: Path
    space: ParamSpace | None
    configs: Unpacker
    has_driver: bool
    fetch: Fetch | None = None


class Copy(NamedTuple):
    """The store of an experiment that is on the head, without its other files."""

    folder: Path
    has_driver: bool
    fetch: Fetch | None


class Trial:
    """One configuration, and what became of it."""

    __slots__ = ("_history", "_patch", "_reports", "_row", "_sampled", "_source", "_timeline")

    def __init__(self, stored: StoredTrial, source: _Source, pack: Callable[[object], bytes]) -> None:
        self._row, sampled, self._patch, attempts, reports = stored
        self._source, self._sampled = source, sampled if source.space else ""
        self._reports = tuple([each.metrics for each in reports])
        self._history: list[dict[str, Any]] | None = None
        # Its attempts and the times of its reports, kept as bytes. A long sweep has millions of these
        # numbers, which as Python objects would take more memory than all the rest.
        self._timeline = pack(([row[:_SHOWN_FIELDS] for row in attempts], [each.time for each in reports]))

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """Also takes a trial that format 1 pickled, as part of a stored trainable or for a user."""
        _, slots = state
        if "_source" not in slots:
            return Trial.__init__(self, *_from_format_1(slots), msgpack.packb)
        for name, value in slots.items():
            setattr(self, name, value)

    @property
    def id(self) -> str:
        return trial_id(self._row.number)

    @property
    def config(self) -> dict[str, Any]:
        """From `ty.load`, an object that is not plain data appears as a short description."""
        if space := self._source.space:
            return space.config(pickles.load_sampled(self._sampled))
        return self._source.configs.config(self._patch)

    @property
    def _shown_config(self) -> dict[str, Any]:
        """For tables, where a value that was drawn inside an object gets a column of its own."""
        space = self._source.space
        return space.shown_config(pickles.load_sampled(self._sampled)) if space else self.config

    @property
    def status(self) -> str:
        """`pending`, `running`, `completed`, `stopped` or `failed`."""
        return self._row.as_seen(self._source.has_driver).status

    @property
    def metrics(self) -> dict[str, Any]:
        """The last report; empty if there is none."""
        return json.loads(self._reports[-1]) if self._reports else {}

    @property
    def score(self) -> float | None:
        """Its latest value of the sweep's metric, or with `rank_by="best"` its best. None in place of NaN."""
        return self._row.score

    @property
    def history(self) -> list[dict[str, Any]]:
        """Every report, in order."""
        if self._history is None:
            self._history = json.loads(f"[{','.join(self._reports)}]")
        return self._history

    @property
    def report_times(self) -> list[float | None]:
        """The Unix time of each report in `history`, by its node's clock. None if it was not stored."""
        times: list[float | None] = msgpack.unpackb(self._timeline)[1]
        return times

    @property
    def attempts(self) -> list[Attempt]:
        """Oldest first. Those from before the experiment's store had format 2 are not known."""
        rows = (AttemptRow(*row) for row in msgpack.unpackb(self._timeline)[0])
        return [Attempt._make(row.as_seen(self._source.has_driver)[1:_SHOWN_FIELDS]) for row in rows]

    @property
    def path(self) -> Path:
        """The folder with what its attempts left in their `trial_dir`, and with its own `output.log`."""
        path = self._fetched(str(files_folder(Path(), self._row.number)))
        # For a trial that has neither written nor printed, the driver spares itself the folder.
        if self._row.attempts and not (path / folder.OUTPUT).exists() and self._source.path.exists():
            with suppress(OSError):
                path.mkdir(parents=True, exist_ok=True)
                (path / folder.OUTPUT).touch()
        return path

    @property
    def checkpoint(self) -> Path | None:
        """The latest."""
        return self._fetched(self._row.checkpoint) if self._row.checkpoint else None

    @property
    def best_checkpoint(self) -> Path | None:
        """The one that was reported with the best value of the sweep's metric."""
        return self._fetched(self._row.best_checkpoint) if self._row.best_checkpoint else None

    def _fetched(self, name: str) -> Path:
        if self._source.fetch:
            self._source.fetch(name)
        return self._source.path / name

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


def _from_format_1(slots: dict[str, Any]) -> tuple[StoredTrial, _Source]:
    old, texts = slots["_row"], slots["_reports"]
    row = TrialRow(**{name: value for name, value in vars(old).items() if name in TrialRow._fields})
    reports = [ReportRow(row.number, step, None, None, text) for step, text in enumerate(texts, 1)]
    stored = StoredTrial(row, old.picks, whole_patch(old.config), [], reports)
    return stored, _Source(slots["_path"], slots["_space"], Unpacker({}), has_driver=True)


class Results:
    """A sweep's trials, in the order in which they were drawn."""

    def __init__(
        self,
        path: Path,
        trials: list[Trial],
        settings: dict[str, Any],
        ended_by: str = "",
        fetch: Fetch | None = None,
        advice: Sequence[str] = (),
    ) -> None:
        self._advice = advice
        self._path, self.trials, self._ended_by, self._fetch = path, trials, ended_by, fetch
        self._name: str = settings["name"]
        self._metric: str | None = settings["metric"]
        self._mode: str | None = settings["mode"]
        self._rank_by: str = settings.get("rank_by", LAST)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also takes what format 1 pickled, which ranked by the last report alone."""
        vars(self).update({"_rank_by": LAST, "_ended_by": "", "_fetch": None, "_advice": ()} | state)
        if "path" in state:
            self._path = vars(self).pop("path")
        if self._metric and "_rank_by" not in state:
            for trial in self.trials:
                trial._row = rescored(trial._row, trial._reports, self._metric)

    @property
    def path(self) -> Path:
        """The experiment's folder. That of a submitted job is fetched whole when this is first used."""
        if self._fetch:
            self._fetch("")
        return self._path

    @path.setter
    def path(self, path: Path) -> None:
        self._path, self._fetch = path, None

    @property
    def best(self) -> Trial:
        """The trial with the best `score`. Failed trials and NaN are left out."""
        if ranked := self._ranked():
            return ranked[0]
        if self._metric is None:
            raise TrialyardError("This sweep has no best trial, since it was run without metric and mode.")
        if self.trials and all(each.status == FAILED for each in self.trials):
            raise TrialyardError(
                f"There is no best trial: all of them failed. The first:\n{self.trials[0].error}"
            )
        names = {name for each in self.trials[:100] for name in _reported_names(each)}
        hint = "" if self._metric in names else did_you_mean(self._metric, names)
        raise TrialyardError(
            f"There is no best trial: no trial has a score for {self._metric!r}, failed trials and NaN "
            f"aside. Reported: {', '.join(sorted(names)) or 'nothing'}.{hint}"
        )

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row a trial: its configuration in columns named `config/...`, its last report and its score."""
        try:
            import pandas
        except ImportError:
            raise TrialyardError("to_dataframe needs pandas. Install it with `pip install pandas`.") from None
        records, columns = self._table()
        return pandas.DataFrame(records, columns=columns)

    def __len__(self) -> int:
        return len(self.trials)

    def __iter__(self) -> Iterator[Trial]:
        return iter(self.trials)

    def __repr__(self) -> str:
        ended = f", ended={self._ended_by!r}" if self._ended_by else ""
        return f"Results({self._tally()}{ended}, path={str(self._path)!r})"

    def _repr_html_(self) -> str:
        from trialyard.web.notebook import Sweep, notebook_table

        ranked = self._ranked()
        remark = self._remark(ranked)
        return notebook_table(Sweep(self._name, self._tally(), self._metric, self.trials, ranked, remark))

    def _table(self) -> tuple[list[dict[str, Any]], list[str]]:
        """A record for each trial, and the names of all their columns."""
        records = [_flat_record(each) for each in self.trials]
        columns = list(dict.fromkeys(name for record in records for name in record))
        if self._metric and records:
            # A metric that is called `score` keeps its column.
            columns.append("trial/score" if "score" in columns else "score")
            for record, trial in zip(records, self.trials, strict=True):
                record[columns[-1]] = trial.score
        return records, columns

    def _remark(self, ranked: list[Trial]) -> str:
        return remark_on_best(ranked[0]._row if ranked else None, self._rank_by, self._ended_by)

    def _tally(self) -> str:
        counts = Counter(each.status for each in self.trials)
        return ", ".join(f"{count:,} {status}" for status, count in counts.most_common()) or "no trials"

    def _ranked(self) -> list[Trial]:
        return best_first(self.trials, self._mode)


def best_first(trials: Sequence[Ranked], mode: str | None) -> list[Ranked]:
    """Only those that have a score, and have not failed."""
    usable = [each for each in trials if each.status != FAILED and each.score is not None]
    return sorted(usable, key=lambda each: each.score or 0, reverse=mode == "max")


def remark_on_best(best: TrialRow | None, rank_by: str | None, ended_by: str) -> str:
    """What to know before trusting the best trial. Mostly empty."""
    if not (best and best.pruned):
        return ended_by
    early = stopped_early(trial_id(best.number), best.reports, best.pruned == PRUNED and rank_by != BEST)
    return f"{ended_by} {early}".lstrip()


def _reported_names(trial: Trial) -> set[str]:
    return {name for text in trial._reports[-100:] for name in flattened(json.loads(text))}


def _flat_record(trial: Trial) -> dict[str, Any]:
    """A metric that is named like one of the trial's own columns goes under `metrics/`."""
    first = {"id": trial.id, "status": trial.status, **flattened(trial._shown_config, "config/")}
    last = {
        "failures": trial.failures,
        "preemptions": trial.preemptions,
        "checkpoint": trial._row.checkpoint and str(trial._source.path / trial._row.checkpoint),
        "error": trial.error,
    }
    metrics = flattened(trial.metrics).items()
    return first | {f"metrics/{k}" if k in first or k in last else k: v for k, v in metrics} | last


def load(path: str | os.PathLike[str]) -> Results:
    """Reads the experiment in the folder `path`, also while it runs. It needs no cluster."""
    return read_results(folder.existing_folder(path), None)


def read_results(path: Path, space: ParamSpace | None, copy: Copy | None = None) -> Results:
    """With `space`, configurations hold the very objects that the sweep was given."""
    stored_in, has_driver, fetch = copy or (path, folder.has_driver(path), None)
    with closing(Reader(stored_in)) as reader:
        source, pack = _Source(path, space, reader.configs, has_driver, fetch), msgpack.Packer().pack
        trials = [Trial(each, source, pack) for each in reader.trials()]
        return Results(path, trials, reader.meta("settings"), reader.sweep.ended_by, fetch, reader.advice)
