"""Tune's two kinds of trainable, each run as a function of a config."""

import asyncio
import inspect
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ray.tune import Checkpoint, Trainable

from trialyard.interop import tune_private
from trialyard.interop.tune_session import SESSION, in_trial_dir, wants_trial_dir
from trialyard.model.metrics import plain_metrics
from trialyard.trial.api import current_session
from trialyard.trial.session import Session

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
            instance = tune_private.build(self.kind, config, self.parameters, SESSION.current_info(), folder)
            try:
                if checkpoint := SESSION.loaded_checkpoint:
                    tune_private.restore(
                        instance, checkpoint, checkpoint.get_metadata().get(_COUNTERS_KEY, {})
                    )
                self._train(instance, session, folder.parent)
            finally:
                instance.stop()

    def _train(self, instance: Any, session: Session, scratch: Path) -> None:
        can_save = self.kind.save_checkpoint is not Trainable.save_checkpoint and not session.setup.rank
        save_at = -math.inf
        for metrics, done in _results(instance):
            began, saved = time.monotonic(), partial(_saved, instance, metrics, scratch)
            wanted = (
                done or began > save_at or metrics.get("should_checkpoint") or session.would_stop(metrics)
            )
            if not (can_save and (wanted or session.should_checkpoint())):
                session.saver = saved if can_save else nullcontext
                session.report(metrics, returned=done)
                continue
            with saved() as folder:
                session.report(metrics, folder, returned=done)
            save_at = began + (time.monotonic() - began) * (1 + _WORK_PER_SAVE)


@contextmanager
def _saved(instance: Any, metrics: Mapping[str, Any], scratch: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        instance.save(folder)
        Checkpoint.from_directory(folder).update_metadata({_COUNTERS_KEY: tune_private.counters_of(metrics)})
        yield folder


def _results(instance: Any) -> Iterator[tuple[dict[str, Any], bool]]:
    done = False
    while not done:
        # Tune copies the whole config into each result; the trial already has it.
        metrics = plain_metrics({key: value for key, value in instance.train().items() if key != "config"})
        done = bool(metrics["done"])
        yield metrics, done
