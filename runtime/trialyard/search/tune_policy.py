"""A searcher or a scheduler of Ray Tune in a sweep of `ty.run`."""

import json
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from trialyard import pickles
from trialyard.interop import tune_algorithms, tune_private
from trialyard.model.messages import trial_id
from trialyard.model.metrics import ITERATION
from trialyard.model.param_space import GIVEN, SampledValues
from trialyard.model.points import read_point
from trialyard.model.settings import Settings
from trialyard.search import questions as ask
from trialyard.search.policy import RandomPolicy
from trialyard.search.scheduling import SchedulingPolicy, log
from trialyard.search.tune_records import CONTINUE, ERROR, TERMINATED, Record
from trialyard.storage import folder
from trialyard.storage.records import FAILED, TrialRow
from trialyard.storage.store import StoredTrial

SEARCHER = "searcher.pickle"
_DRAWN_AHEAD = 200
"""As Tune does for grids and random draws. HyperBand fills its brackets with these."""
_WORK_PER_SAVE = 20
"""Storing the searcher takes at most one part in this many of the time."""


@dataclass
class _TrialClock:
    """A trial's `time_total_s`, by the times of its reports. The time between two attempts does not count."""

    totals: list[float] = field(default_factory=lambda: [0.0])
    """By step, from 0."""
    counted_until: float = 0.0
    """The Unix time of the last report, or of the attempt's start if that is later."""

    def start_attempt(self, at: float, step: int) -> None:
        self.counted_until = at
        del self.totals[step + 1 :]

    def add_report(self, at: float) -> float:
        """Returns the seconds that this step took."""
        seconds, self.counted_until = at - self.counted_until, at
        self.totals.append(self.totals[-1] + seconds)
        return seconds


class _Search:
    """What Tune calls a search algorithm: it draws from Tune's searcher, or else from our own policy."""

    def __init__(self, own: RandomPolicy, searcher: Any) -> None:
        self.searcher, self.drawn, self.allowed = searcher, 0, 0
        self.sampled: dict[str, SampledValues] = {}
        self.open: set[str] = set()
        """The trials that the searcher has suggested, and whose end it has yet to hear of."""
        self.has_changed = self._is_exhausted = False
        self._own = own
        self.experiment = Path()

    def next_trial(self) -> Any:
        number, space = self.drawn, self._own.space
        if number >= self.allowed:
            return None
        if not self.searcher or space.point_of(space.fixed_values(number)):
            return self.new_trial(number, self._own.suggest(number))
        suggested = self.searcher.suggest(trial_id(number))
        if suggested is None or suggested == self.searcher.FINISHED:
            self._is_exhausted = suggested is not None
            return None
        self.open.add(trial_id(number))
        self.has_changed = True
        return self.new_trial(number, space.given(self._completed(number, suggested)))

    def new_trial(self, number: int, sampled: SampledValues) -> Any:
        self.drawn, self.sampled[trial_id(number)] = number + 1, sampled
        return tune_private.stub_trial(trial_id(number), self._own.space.config(sampled), self.experiment)

    def on_trial_result(self, name: str, result: dict[str, Any]) -> None:
        if name in self.open and tune_algorithms.has_metrics(result, self.searcher):
            self.searcher.on_trial_result(name, result)

    def on_trial_complete(self, name: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if name in self.open:
            self.open.remove(name)
            self.has_changed = True
            is_usable = result and tune_algorithms.has_metrics(result, self.searcher)
            self.searcher.on_trial_complete(name, result=result if is_usable else None, error=error)

    def is_finished(self) -> bool:
        """Not for having drawn all of `num_samples`, which users may raise."""
        return self._is_exhausted

    def _completed(self, number: int, suggested: dict[str, Any]) -> dict[str, Any]:
        """With the constants, the grids, and whatever else the searcher has left open."""
        space = self._own.space
        known = {key: value for key, value in suggested.items() if key in space.root or "/" in str(key)}
        point, _ = read_point(space, known, f"The suggestion of {type(self.searcher).__name__}")
        sampled = point.space.sample(self._own.drawing(number, space.fixed_values(number) | point.sampled))
        return point.space.config(sampled) | {k: v for k, v in suggested.items() if k not in known}


class TunePolicy(SchedulingPolicy):
    """`own` draws the configurations unless there is a `searcher`, and may stop trials early too."""

    def __init__(self, own: RandomPolicy, settings: Settings, searcher: Any, scheduler: Any) -> None:
        self._own, self._space, self._settings = own, own.space, settings
        tune_algorithms.prepare(searcher, scheduler, own.space, settings, is_sampled=own.learns)
        self._search = _Search(own, searcher)
        scheduler = scheduler or tune_algorithms.FIFOScheduler()
        super().__init__(self._search, scheduler, tune_private.callback_list([]), settings.reuse_actors)
        if not own.learns:
            self.max_pending = tune_private.max_pending(self._search) if searcher else _DRAWN_AHEAD
        self._by_number: dict[int, Record] = {}
        self._drawn_with: dict[int, bytes] = {}
        self._clocks: dict[int, _TrialClock] = {}
        self._ranked: dict[int, dict[str, Any]] = {}
        """By trial, its latest result that has the metrics. Its very last may lack them."""
        self._save_at, self._has_warned = 0.0, False

    def attach(self, experiment: Path, questions: Any, orders: ask.Orders) -> None:
        super().attach(experiment, questions, orders)
        search = self._search
        search.experiment = experiment
        if search.searcher:
            with suppress(FileNotFoundError):
                search.searcher, search.open = pickles.loads((experiment / SEARCHER).read_bytes())

    def recall(self, stored: StoredTrial, sampled: SampledValues) -> None:
        row, search = stored.row, self._search
        self._own.recall(
            row, sampled, ((each.step, each.score) for each in stored.reports if each.score is not None)
        )
        trial, reports = search.new_trial(row.number, sampled), stored.reports
        if row.is_finished:
            trial.set_status(ERROR if row.status == FAILED else TERMINATED)
        else:
            reports = reports[: row.covered]
        clock = _TrialClock()
        for at in (each.time or 0 for each in reports):
            began = max((each.started for each in stored.attempts if each.started <= at), default=at)
            clock.counted_until = max(began, clock.counted_until)
            clock.add_report(at)
        results = [
            {"time_total_s": seconds} | tune_private.flattened(json.loads(each.metrics))
            for each, seconds in zip(reports, clock.totals[1:], strict=True)
        ]
        self.add(trial)
        usable = [each for each in results if tune_algorithms.has_metrics(each, self.scheduler)]
        tune_private.replay_results(self.scheduler, self.view, trial, usable)
        if row.is_finished:
            last = next((each for each in reversed(results) if self._has_metrics(each)), None)
            return search.on_trial_complete(trial.trial_id, last, error=row.status == FAILED)
        record = self._by_number[row.number]
        record.sampled, record.step, self._clocks[row.number] = sampled, row.covered, clock
        if row.checkpoint:
            self._note_latest(record, row.checkpoint, results[-1] if results else {})

    def serve(self) -> None:
        for name in sorted(self._search.open - self._search.sampled.keys()):
            self._search.on_trial_complete(name, error=True)  # Its driver died before it had stored it.
        super().serve()
        self._save_at = 0
        self._after_answer()

    def _answer(self, question: Any) -> None:
        if isinstance(question, ask.Suggest):
            # Users may add samples after the searcher has run out, which the controller must then hear again.
            self._search.allowed, self._has_ended_search = question.numbers.stop, False
        else:
            super()._answer(question)

    def _new_record(self, trial: Any) -> Record:
        record = Record(trial, self._search.drawn - 1)
        self._by_number[record.number] = record
        self._drawn_with[record.number] = self._space.given(trial.config)[GIVEN]
        return record

    def _record_of(self, number: int) -> Record:
        return self._by_number[number]

    def _start_of(self, record: Record) -> tuple[SampledValues, object]:
        sampled = record.sampled or self._search.sampled[record.trial.trial_id]
        given = self._space.given(record.trial.config)
        is_as_drawn = GIVEN not in sampled and given[GIVEN] == self._drawn_with[record.number]
        return sampled if is_as_drawn else sampled | given, None

    def _started(self, record: Record, started: ask.AttemptStarted) -> None:
        self._clocks.setdefault(record.number, _TrialClock()).start_attempt(started.time, started.step)
        super()._started(record, started)

    def _result_of(self, record: Record, question: ask.AttemptReported) -> dict[str, Any]:
        """With what Tune adds to each result, and its schedulers may go by."""
        clock, report = self._clocks[record.number], question.report
        added = {
            "trial_id": record.trial.trial_id,
            "config": record.trial.config,
            "time_this_iter_s": clock.add_report(report.time),
        }
        # A function's own count of its time starts again with each attempt.
        total = {"time_total_s": clock.totals[-1]}
        result: dict[str, Any] = added | json.loads(report.metrics or "{}") | total
        if self._has_metrics(flat := tune_private.flattened(result)):
            self._ranked[record.number] = flat
        return result

    def _has_metrics(self, flat: dict[str, Any]) -> bool:
        return all(
            tune_algorithms.has_metrics(flat, each) for each in (self._search.searcher, self.scheduler)
        )

    def _meets_stop(self, record: Record, result: dict[str, Any], flat: dict[str, Any]) -> bool:
        """`stop` has been applied by the trial itself, so this is left with `early_stopping`."""
        score = flat.get(self._settings.metric or "")
        if (
            record.is_waiting
            and self._own.prunes
            and isinstance(score, int | float)
            and not math.isnan(score)
        ):
            record.is_pruned |= self._own.should_stop(record.number, record.step, score)
        return record.is_pruned

    def _schedulers_decision(self, record: Record, flat: dict[str, Any]) -> Any:
        is_usable = tune_algorithms.has_metrics(flat, self.scheduler)
        return super()._schedulers_decision(record, flat) if is_usable else CONTINUE

    def _final_result(self, record: Record) -> dict[str, Any]:
        if ranked := self._ranked.get(record.number):
            return ranked
        if record.result and not self._has_warned:
            self._has_warned = True
            algorithms = (self._search.searcher, self.scheduler)
            needed = dict.fromkeys(name for each in algorithms for name in tune_algorithms.metrics_of(each))
            log.warning(
                f"No report of {record.trial.trial_id} has {' and '.join(map(repr, needed))}, so the search "
                f"learns nothing from it. It has reported: {', '.join(record.result)}."
            )
        # ASHA and median stopping read these two of any trial that ends.
        return {ITERATION: 0, "time_total_s": 0.0} | dict.fromkeys(
            tune_algorithms.metrics_of(self.scheduler), math.nan
        )

    def _ended(self, record: Record, row: TrialRow) -> None:
        super()._ended(record, row)
        if self._own.learns or self._own.prunes:
            self._own.finish(row)
        for table in (self._clocks, self._ranked, self._drawn_with):
            table.pop(row.number, None)

    def _keep(self, record: Record, stored: str) -> Any:
        return tune_algorithms.Checkpoint.from_directory(self._experiment / stored)

    def _register(self, record: Record, saved: Any) -> None:
        tune_private.set_latest_checkpoint(record.trial, saved)

    def _note_other_report(self, record: Record, question: ask.AttemptReported) -> None:
        """The checkpoint before it is removed, so the scheduler must not hand that to another trial."""
        if stored := question.report.checkpoint:
            self._note_latest(record, stored, record.result or {})

    def _note_latest(self, record: Record, stored: str, result: dict[str, Any]) -> None:
        record.checkpoint = tune_private.training_result(self._keep(record, stored), result)
        self._register(record, record.checkpoint)

    def _after_answer(self) -> None:
        """Unlike our own policies, a searcher cannot be rebuilt from the trials, so it is stored itself."""
        search = self._search
        if search.has_changed and (began := time.monotonic()) >= self._save_at:
            search.has_changed = False
            try:
                data = cloudpickle.dumps((search.searcher, search.open))
            except Exception as error:
                self._save_at = math.inf
                return log.warning(f"The searcher cannot be stored, so a resume starts it afresh: {error!r}")
            with folder.writing(self._experiment):
                (unfinished := self._experiment / f"{SEARCHER}.new").write_bytes(data)
                folder.sync(unfinished)
                unfinished.replace(self._experiment / SEARCHER)
            self._save_at = began + (time.monotonic() - began) * _WORK_PER_SAVE
