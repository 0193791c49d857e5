"""Tune's two kinds of trainable, each run as a function of a config."""

import asyncio
import inspect
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ray.tune import Checkpoint, Trainable

from trialyard.interop import tune_private
from trialyard.interop.tune_session import SESSION, in_trial_dir, wants_trial_dir
from trialyard.model.metrics import ITERATION, plain_metrics
from trialyard.trial.api import current_session
from trialyard.trial.session import Session

_COUNTERS = (ITERATION, "time_total_s", "timesteps_total", "episodes_total")
_COUNTERS_KEY = "trialyard_counters"
_WORK_PER_SAVE = 10
"""A class is saved again once it has trained for so many times as long as the last save took."""


@dataclass(frozen=True)
class FunctionTrainable:
    function: Callable[[dict[str, Any]], Any]
    own_folder: bool = field(default_factory=wants_trial_dir)

    def __call__(self, config: dict[str, Any]) -> object:
        with in_trial_dir(self.own_folder):
            returned = self.function(config)
            if not inspect.isgenerator(returned):
                return asyncio.run(returned) if inspect.iscoroutine(returned) else returned
            for metrics in filter(None, returned):
                SESSION.report(metrics)
        return None


@dataclass(frozen=True)
class ClassTrainable:
    kind: Any
    parameters: Mapping[str, Any]
    own_folder: bool = field(default_factory=wants_trial_dir)

    def __call__(self, config: dict[str, Any]) -> None:
        session = current_session("report")
        with in_trial_dir(self.own_folder) as folder:
            instance = tune_private.build(self.kind, config, self.parameters, _TrialInfo.current(), folder)
            try:
                if checkpoint := SESSION.loaded_checkpoint:
                    tune_private.restore(
                        instance, checkpoint, checkpoint.get_metadata().get(_COUNTERS_KEY, {})
                    )
                self._train(instance, session, str(folder))
            finally:
                instance.stop()

    def _train(self, instance: Any, session: Session, scratch: str) -> None:
        can_save = self.kind.save_checkpoint is not Trainable.save_checkpoint and not session.setup.rank
        save_at = -math.inf
        for metrics, done in _results(instance):
            began = time.monotonic()
            wanted = (
                done or began > save_at or metrics.get("should_checkpoint") or session.would_stop(metrics)
            )
            if not (can_save and (wanted or session.should_checkpoint())):
                session.report(metrics, returned=done)
                continue
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                instance.save(folder)
                counters = {name: metrics[name] for name in _COUNTERS if name in metrics}
                Checkpoint.from_directory(folder).update_metadata({_COUNTERS_KEY: counters})
                session.report(metrics, folder, returned=done)
            save_at = began + (time.monotonic() - began) * (1 + _WORK_PER_SAVE)


@dataclass(frozen=True)
class _TrialInfo:
    """A plain copy, since a `Trainable` may pickle itself into its checkpoint."""

    trial_id: str
    trial_name: str
    experiment_name: str
    trial_resources: Any

    @classmethod
    def current(cls) -> "_TrialInfo":
        return cls(SESSION.trial_id, SESSION.trial_name, SESSION.experiment_name, SESSION.trial_resources)


def _results(instance: Any) -> Iterator[tuple[dict[str, Any], bool]]:
    done = False
    while not done:
        # Tune copies the whole config into each result; the trial already has it.
        metrics = plain_metrics({key: value for key, value in instance.train().items() if key != "config"})
        done = bool(metrics["done"])
        yield metrics, done
