"""A timed workload: its file, and the training that each of its jobs does."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError, did_you_mean
from trialyard.simulator.application import Application, Spread, TrainingStep
from trialyard.simulator.tables import Row, number, read_table, whole

NODES, GPUS_PER_NODE = 16, 4
GPUS = NODES * GPUS_PER_NODE
STALL_SECONDS = 30
"""A job that starts, is resized or moves holds its GPUs this long before it trains."""
MOST_JOBS = 2000
_LATEST_SECONDS = 10**8
_COLUMNS = ("name", "time", "application", "num_replicas", "batch_size"), ()


@dataclass(frozen=True)
class Listed:
    """A row of the workload's file."""

    name: str
    submitted_at: float
    application: Application
    gpus: int
    batch: int


def read_workload(path: Path, traces: Path) -> list[Listed]:
    """In the order of submission."""
    folders = {each.name: each for each in traces.iterdir() if (each / "placements.csv").is_file()}
    if not folders:
        hint = f" Did you mean {traces / 'traces'}?" if (traces / "traces").is_dir() else ""
        raise InvalidRequestError(
            f"{traces} has no folder with a placements.csv, one for each application.{hint}"
        )
    applications: dict[str, Application] = {}
    names: set[str] = set()

    def listed(row: Row) -> Listed:
        if (name := row["name"]) in names:
            raise InvalidRequestError(f"the job {name!r} is listed twice. Give each its own name.")
        names.add(name)
        limits.check_count(len(names), MOST_JOBS, "jobs in a workload")
        if (kind := row["application"]) not in folders:
            raise InvalidRequestError(
                f"there are no traces of the application {kind[:40]!r}.{did_you_mean(kind, folders)} "
                f"{traces} has {', '.join(sorted(folders))}."
            )
        applications[kind] = applications.get(kind) or Application(folders[kind])
        gpus, batch = whole(row, "num_replicas"), whole(row, "batch_size")
        return _checked(Listed(name, number(row, "time"), applications[kind], gpus, batch))

    return sorted(read_table(path, *_COLUMNS, listed), key=lambda each: each.submitted_at)


def _checked(job: Listed) -> Listed:
    batches = job.application.batches
    if job.submitted_at > _LATEST_SECONDS:
        raise InvalidRequestError(
            f"time is {job.submitted_at:g}, but counts seconds from the start: at most {_LATEST_SECONDS:,}."
        )
    if not 1 <= job.gpus <= GPUS:
        raise InvalidRequestError(f"num_replicas is {job.gpus}, but the cluster has from 1 to {GPUS} GPUs.")
    if not batches[0] <= job.batch <= batches[-1]:
        raise InvalidRequestError(
            f"batch_size is {job.batch}, but {job.application.name} was measured only from {batches[0]} to "
            f"{batches[-1]}."
        )
    return job


class Training:
    """One job as it runs. Only the replay reads it: a scheduler learns of it what the job reports."""

    def __init__(self, listed: Listed, chooses_batch: bool) -> None:
        application = self._application = listed.application
        self.listed = listed
        self.chooses_batch = chooses_batch and application.is_elastic
        self._batch = application.batches[0] if self.chooses_batch else listed.batch
        most = (application.batches[-1] if self.chooses_batch else listed.batch) // application.least_per_gpu
        self.most_gpus = max(1, min(GPUS, most)) if application.is_elastic else 1
        self.nodes: Sequence[int] = ()
        """The node of each of its GPUs."""
        self.now = listed.submitted_at
        self.stalled_until = 0.0
        self.progress = self.samples = self.gpu_seconds = 0.0
        self.starts = 0
        self.ended_at: float | None = None
        self._epoch = 0
        self._spread: Spread = ()

    def move_to(self, nodes: Sequence[int]) -> None:
        self.nodes, self._spread = nodes, tuple(Counter(nodes).values())
        if nodes:
            self.stalled_until, self.starts = self.now + STALL_SECONDS, self.starts + 1
            self._choose_batch()

    def run_until(self, time: float) -> None:
        began, epoch_ends = self.now, self._application.epoch_ends
        self.now = min(time, max(self.now, self.stalled_until)) if self.nodes else time
        while self.now < time and self.ended_at is None:
            step = self._step()
            rate = self._progress_rate(step, step.batch)
            if self.progress + rate * (time - self.now) < epoch_ends[self._epoch]:
                seconds = time - self.now
                self.progress += rate * seconds
            else:
                seconds = round((epoch_ends[self._epoch] - self.progress) / rate)
                self.progress, self._epoch = epoch_ends[self._epoch], self._epoch + 1
                if self._epoch == len(epoch_ends):
                    self.ended_at = self.now + seconds
                else:
                    self._choose_batch()
            self.now += seconds
            self.samples += seconds * step.batch / step.seconds
        self.gpu_seconds += (self.now - began) * len(self.nodes)

    def _step(self) -> TrainingStep:
        if step := self._application.step(self._spread, self._batch):
            return step
        raise InvalidRequestError(
            f"The traces of {self._application.name} cannot tell the speed of {self.listed.name}, with a "
            f"batch of {self._batch} on {len(self.nodes)} GPUs of {len(self._spread)} nodes."
        )

    def _progress_rate(self, step: TrainingStep, judged_by_batch: int) -> float:
        statistics = self._application.statistics(judged_by_batch, self._epoch)
        return self._application.progress_per_step(step.batch, statistics) / step.seconds

    def _choose_batch(self) -> None:
        """A job can measure the gradients only of the batch that it has, so it judges all by those."""
        if not self.chooses_batch:
            return
        application, gpus = self._application, len(self.nodes)
        rates = {
            batch: self._progress_rate(step, self._batch)
            for batch in application.batches
            if math.ceil(batch / gpus) >= application.least_per_gpu
            and (step := application.step(self._spread, batch))
        }
        self._batch = max(rates, key=rates.__getitem__, default=self._batch)
