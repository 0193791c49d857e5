"""How fast one kind of job trains, by the measurements of Qiao et al., "Pollux" (OSDI 2021)."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.interpolate import LinearNDInterpolator
from scipy.spatial import QhullError

from trialyard.model.errors import InvalidRequestError
from trialyard.simulator.tables import Row, number, read_table, whole

Spread = tuple[int, ...]
"""How many GPUs a job has on each of its nodes."""

_TIMING = ("local_bsz", "step_time", "sync_time")
_PLACEMENTS, _SCALABILITY = ("placement", *_TIMING), ("num_nodes", "num_replicas", *_TIMING)
_LARGEST_BATCH_PER_GPU = {"yolov3": 8}
"""The paper's own exception: its replay does not use the larger batches that were measured."""
_ON_ONE_GPU = ("ncf",)
"""The paper never resizes these, nor changes their batch."""


class _Timing(NamedTuple):
    batch_per_gpu: int
    step_seconds: float
    sync_seconds: float
    """The part of the step in which gradients are exchanged."""


class _Epoch(NamedTuple):
    progress: float
    """From the start of training to the epoch's end."""
    grad_sqr: float
    grad_var: float


class TrainingStep(NamedTuple):
    batch: int
    """What was asked for, rounded so that it divides evenly over the GPUs."""
    seconds: float


class Application:
    def __init__(self, folder: Path) -> None:
        self.name, self._folder = folder.name, folder
        self._by_spread: dict[Spread, list[_Timing]] = defaultdict(list)
        for spread, timing in sorted(read_table(folder / "placements.csv", _PLACEMENTS, (), _placement)):
            self._by_spread[spread].append(timing)
        self._by_counts = read_table(folder / "scalability.csv", _SCALABILITY, (), _scalability)
        self._epochs = _read_validations(folder)
        self.batches = sorted(self._epochs)
        self.epoch_ends = [min(x.progress for x in same) for same in zip(*self._epochs.values(), strict=True)]
        per_gpu = [timing.batch_per_gpu for timings in self._by_spread.values() for timing in timings]
        self.least_per_gpu = min(per_gpu)
        self._most_per_gpu = _LARGEST_BATCH_PER_GPU.get(self.name, max(per_gpu))
        self.is_elastic = self.name not in _ON_ONE_GPU
        self.step: Callable[[Spread, int], TrainingStep | None] = cache(self._step)
        """None if nothing near it was measured."""
        self.statistics: Callable[[int, int], tuple[float, float]] = cache(self._statistics)

    def progress_per_step(self, batch: int, statistics: tuple[float, float]) -> float:
        """A step of the smallest batch makes 1. A larger one makes more, the noisier the gradients are."""
        grad_sqr, grad_var = statistics
        return (grad_var + grad_sqr) / (grad_var * self.batches[0] / batch + grad_sqr)

    def _statistics(self, batch: int, epoch: int) -> tuple[float, float]:
        rows = [self._epochs[each][epoch] for each in self.batches]
        grad_sqr = np.interp(batch, self.batches, [row.grad_sqr for row in rows])
        return float(grad_sqr), float(np.interp(batch, self.batches, [row.grad_var for row in rows]))

    def _step(self, spread: Spread, batch: int) -> TrainingStep | None:
        """A batch that is too large for the GPUs takes several passes, of which only the last exchanges."""
        gpus = sum(spread)
        per_gpu = math.ceil(batch / gpus)
        passes = math.ceil(per_gpu / self._most_per_gpu)
        if gpus == 1 and batch > self.batches[0]:
            passes = max(passes, 2)  # A lone GPU needs two in order to measure the noise of its gradients.
        per_pass = min(math.ceil(per_gpu / passes), self.batches[-1] // (gpus * passes))
        step, sync = self._timing(spread, per_pass)
        return (
            None
            if math.isnan(step)
            else TrainingStep(gpus * passes * per_pass, step + (passes - 1) * (step - sync))
        )

    def _timing(self, spread: Spread, batch_per_gpu: int) -> tuple[float, float]:
        rotation = min(spread[first:] + spread[:first] for first in range(len(spread)))
        if timings := self._by_spread.get(rotation):
            batches, *columns = zip(*timings, strict=True)
            step, sync = (np.interp(batch_per_gpu, batches, each, math.nan, math.nan) for each in columns)
        else:
            step, sync = self._interpolator([len(spread), sum(spread), batch_per_gpu])[0]
        return float(step), float(sync)

    @cached_property
    def _interpolator(self) -> LinearNDInterpolator:
        """Over the number of nodes, the number of GPUs and the batch of each."""
        alike = defaultdict(list)
        for spread, timings in self._by_spread.items():
            for timing in timings:
                alike[len(spread), sum(spread), timing.batch_per_gpu].append(timing[1:])
        points = [(key, np.mean(seconds, axis=0)) for key, seconds in sorted(alike.items())]
        points += [((*counts, timing.batch_per_gpu), timing[1:]) for counts, timing in self._by_counts]
        try:
            return LinearNDInterpolator(*map(np.array, zip(*points, strict=True)))
        except QhullError:
            raise InvalidRequestError(
                f"{self._folder} has too few kinds of placement to estimate the speed of the others."
            ) from None


def _placement(row: Row) -> tuple[Spread, _Timing]:
    if not re.fullmatch("[1-9]+", text := row["placement"]):
        raise InvalidRequestError(f"placement is {text[:40]!r}, but must be a digit for each node's GPUs.")
    return tuple(map(int, text)), _timing(row)


def _scalability(row: Row) -> tuple[tuple[int, int], _Timing]:
    return (whole(row, "num_nodes"), whole(row, "num_replicas")), _timing(row)


def _timing(row: Row) -> _Timing:
    timing = _Timing(whole(row, "local_bsz"), number(row, "step_time"), number(row, "sync_time"))
    if not (timing.batch_per_gpu and timing.step_seconds):
        raise InvalidRequestError("local_bsz and step_time must be above 0.")
    return timing


def _epoch(row: Row) -> _Epoch:
    epoch = _Epoch(*(number(row, column) for column in _Epoch._fields))
    if not (epoch.grad_sqr or epoch.grad_var):
        raise InvalidRequestError("grad_sqr and grad_var cannot both be 0.")
    return epoch


def _read_validations(folder: Path) -> dict[int, Sequence[_Epoch]]:
    epochs: dict[int, Sequence[_Epoch]] = {
        int(match[1]): read_table(path, _Epoch._fields, (), _epoch)
        for path in folder.iterdir()
        if (match := re.fullmatch(r"validation-([1-9][0-9]*)\.csv", path.name))
    }
    if not epochs:
        raise InvalidRequestError(f"{folder} has no file named validation-BATCH.csv.")
    if len(set(map(len, epochs.values()))) > 1:
        raise InvalidRequestError(f"The validation files in {folder} differ in their number of epochs.")
    return epochs
