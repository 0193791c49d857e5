"""The trainable of a Tune script, as it runs in a trial.

Unlike those of `ty.run`, it decides nothing itself: each result goes to the driver with its real objects and
all the keys that Tune adds, and the driver says when to save, pause or stop.
"""

import asyncio
import inspect
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from numbers import Number, Real
from pathlib import Path
from typing import Any

from ray.tune import Checkpoint, PlacementGroupFactory, Trainable
from ray.tune.trainable import FunctionTrainable

from trialyard.interop import tune_private
from trialyard.interop.tune_resources import all_bundles
from trialyard.interop.tune_session import SESSION, TrialInfo, in_trial_dir, wants_trial_dir
from trialyard.model import given_configs
from trialyard.model.errors import InvalidRequestError
from trialyard.model.messages import Outcome
from trialyard.model.metrics import encode, plain_metrics
from trialyard.trial.api import current_session
from trialyard.trial.session import Session

TRIAL_INFO = "$tune"
"""Among a trial's sampled values, what `trial_info` gives."""
COUNTERS = ".trialyard-counters.json"
"""In our copy of a checkpoint, and in no other, the counts that the results after it go on from."""
_ONLY_COUNTS = "alone"
"""Among those counts, it says that the folder has nothing else, and is no checkpoint to the trial."""
_TRAINS_CHECKPOINT = "checkpoint_path"
"""What `TuneReportCallback` adds to a report for which Ray Train has stored a checkpoint."""
_SHORT_TEXT = 200
_RESULTS_BETWEEN_WAITS = 100
"""A function waits for the driver at least this often, so that it cannot fill a slow driver's memory."""


def is_function(kind: Any) -> bool:
    return issubclass(kind, FunctionTrainable)


def trial_info(trial: Any, only_stop_decides: bool) -> str:
    """With `only_stop_decides`, a function waits for the driver only at a result that meets `stop`."""
    bounds = trial.stopping_criterion
    is_plain = all(isinstance(key, str) and isinstance(each, int | float) for key, each in bounds.items())
    factory = trial.placement_group_factory
    names = [trial.trial_id, str(trial), trial.experiment_dir_name]
    how = [trial.trainable_name, trial.log_to_file, trial.export_formats]
    how.append(bounds if only_stop_decides and is_plain else None)
    return json.dumps([names, all_bundles(factory), factory.strategy, *how])


def counters_file(result: Mapping[str, Any] | None, added: Mapping[str, Any] = {}) -> bytes:
    return encode(plain_metrics({**tune_private.counters_of(result or {}), **added})).encode()


def holds_only_counts(checkpoint: Path) -> bool:
    counters = checkpoint / COUNTERS
    return counters.exists() and _ONLY_COUNTS in json.loads(counters.read_bytes())


@dataclass(frozen=True)
class ScriptTrainable:
    by_name: Mapping[str, tuple[Any, Mapping[str, Any]]]
    """The function or the class, and what `with_parameters` gave it. An experiment may have several."""
    own_folder: bool = field(default_factory=wants_trial_dir)

    def __call__(self, config: dict[str, Any]) -> None:
        session = current_session("report")
        names, bundles, strategy, name, log_files, exports, bounds = json.loads(session.sampled[TRIAL_INFO])
        SESSION.info = TrialInfo._make([*names, PlacementGroupFactory(bundles, strategy)])
        inner, parameters = self.by_name[name]
        try:
            with in_trial_dir(self.own_folder) as folder:
                kind, given = (inner, parameters) if isinstance(inner, type) else (_Counter, {})
                instance = tune_private.build(kind, config, given, SESSION.info, folder, log_files)
                try:
                    attempt = _Attempt(session, instance)
                    if kind is _Counter:
                        attempt.run_function(partial(inner, **parameters), bounds)
                    else:
                        attempt.run_class()
                finally:
                    if exports and session.outcome == Outcome.STOPPED:
                        instance.export_model(exports)
                    instance.stop()
        except Exception as error:
            # For `Result.error`. The driver makes do with the text of one that cannot be pickled.
            with suppress(Exception):
                session.tell_policy(given_configs.dumps(error, ()))
            raise


class _Counter(Trainable):  # type: ignore[misc]
    """Has Tune add its keys to the results of a function."""

    metrics: dict[str, Any]

    def step(self) -> dict[str, Any]:
        return self.metrics

    def load_checkpoint(self, checkpoint: object) -> None:
        pass


class _Attempt:
    def __init__(self, session: Session, instance: Any) -> None:
        self._session, self._instance = session, instance
        self._last_result: dict[str, Any] = {}
        self._bounds: dict[str, float] | None = None
        if folder := session.checkpoint:
            counters = {}
            with suppress(FileNotFoundError):  # It has none if the trial gave it to `ty.report`.
                counters = json.loads((folder / COUNTERS).read_bytes())
                (folder / COUNTERS).unlink()
            tune_private.restore(instance, Checkpoint.from_directory(folder), counters)
            if counters.get(_ONLY_COUNTS):
                session.checkpoint = None
        self._has_checkpoint = bool(session.checkpoint)

    def run_class(self) -> None:
        session, instance = self._session, self._instance
        session.saver = self._saved
        can_save = type(instance).save_checkpoint is not Trainable.save_checkpoint
        while True:
            self._send(instance.train(), None)
            if can_save and session.should_checkpoint():
                with self._saved() as folder:
                    session.save(folder)
                session.leave(Outcome.PAUSED)

    def run_function(self, function: Callable[..., Any], bounds: dict[str, float] | None) -> None:
        SESSION.reporter, self._reported_at, self._bounds = self._report, time.time(), bounds
        returned = function(self._instance.config)
        returned = asyncio.run(returned) if inspect.iscoroutine(returned) else returned
        for output in filter(None, returned if inspect.isgenerator(returned) else [returned]):
            if not isinstance(output, dict | Number):
                raise InvalidRequestError(
                    f"A trainable returns or yields a dict or a number, but this one gave {output!r:.200}."
                )
            self._report(output if isinstance(output, dict) else {tune_private.UNNAMED_METRIC: output}, None)

    def _report(self, metrics: Mapping[str, Any], checkpoint: Any) -> None:
        """The driver puts in `checkpoint_dir_name`, since it gives the checkpoint its place."""
        instance, now = self._instance, time.time()
        added = {"timestamp": int(now), "checkpoint_dir_name": None}
        added |= {"should_checkpoint": True} if checkpoint else {}
        instance.metrics = {"time_this_iter_s": now - self._reported_at, **metrics, **added}
        self._reported_at, result = now, instance.train()
        self._has_checkpoint |= bool(checkpoint)
        if _TRAINS_CHECKPOINT in metrics and not self._has_checkpoint:
            # Ray Train goes on from a checkpoint of its own. If the next attempt counted from zero, the
            # driver would take its first results for repeats.
            with self._new_folder() as folder:
                (folder / COUNTERS).write_bytes(counters_file(result, {_ONLY_COUNTS: True}))
                return self._send(result, folder)
        if not checkpoint:
            return self._send(result, None)
        with checkpoint.as_directory() as own, self._new_folder() as folder:
            # The copy that `report` takes follows these links, and the user's folder gains no file.
            for entry in Path(own).absolute().iterdir():
                (folder / entry.name).symlink_to(entry)
            (folder / COUNTERS).write_bytes(counters_file(result))
            self._send(result, folder)

    def _send(self, result: dict[str, Any], checkpoint: Path | None) -> None:
        session, self._last_result = self._session, result
        assert session.space
        payload = given_configs.dumps(result, session.space.objects)
        flat = tune_private.flattened({key: value for key, value in result.items() if key != "config"})
        waits = (
            bool(checkpoint)
            or session.reports % _RESULTS_BETWEEN_WAITS == _RESULTS_BETWEEN_WAITS - 1
            or self._may_end_at(flat)
        )
        session.report(_for_our_store(flat), checkpoint, payload=payload, waits=waits)

    def _may_end_at(self, flat: dict[str, Any]) -> bool:
        if self._bounds is None or flat["done"]:
            return True
        values = ((flat.get(name, -math.inf), bound) for name, bound in self._bounds.items())
        return any(not isinstance(value, Real) or float(value) >= bound for value, bound in values)

    @contextmanager
    def _saved(self) -> Iterator[Path]:
        with self._new_folder() as folder:
            self._instance.save(str(folder))
            (folder / COUNTERS).write_bytes(counters_file(self._last_result))
            yield folder

    @contextmanager
    def _new_folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=Path(SESSION.trial_dir).parent) as folder:
            yield Path(folder)


def _for_our_store(flat: Mapping[str, Any]) -> dict[str, Any]:
    """A result's numbers and short texts, for `status` and the dashboard. Tune sets no limit on the rest."""
    return {
        key: value
        for key, value in flat.items()
        if isinstance(value, Number)
        or getattr(value, "shape", None) == ()
        or (isinstance(value, str) and len(value) <= _SHORT_TEXT)
    }
