"""The rows of an experiment's store, and the contract of whatever stores them. Nothing here does I/O."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from trialyard.model.messages import trial_id
from trialyard.model.quantities import plain
from trialyard.model.request import Request

PENDING, RUNNING, COMPLETED, STOPPED, FAILED = "pending", "running", "completed", "stopped", "failed"
PRUNED, CUT_SHORT = 1, 2
TUNE_FOLDER = "Tune's folder"
"""Among a sweep's described arguments, if it is that of a script for Ray Tune."""


class AttemptOutcome(StrEnum):
    RUNNING = "running"
    COMPLETED = "completed"
    STOPPED = "stopped"
    FAILED = "failed"
    PREEMPTED = "preempted"
    """It gave way to other work, or was killed for not doing so in time."""
    LOST = "lost"
    """Its node died, or could no longer run it."""
    INTERRUPTED = "interrupted"
    """Its driver was interrupted or died, or its job was paused."""
    PAUSED = "paused"
    """The sweep's scheduler paused it."""
    RESTARTED = "restarted"
    """It turned out to use Ray, which a forked process cannot, so the next attempt runs in an actor."""


class ConfigRow(NamedTuple):
    """What a trial is. It is written again only if a scheduler changes the configuration."""

    trial: int
    sampled: str | bytes
    """The sampled values, from which the search space rebuilds the configuration with its real objects."""
    config: str
    """The configuration as JSON, for readers that must not unpickle the search space."""


class TrialRow(NamedTuple):
    """What has become of a trial so far."""

    number: int
    status: str = PENDING
    error: str | None = None
    failures: int = 0
    preemptions: int = 0
    pruned: int = 0
    """`PRUNED` if the trial policy stopped it early, and `CUT_SHORT` if a user or a bound did."""
    attempts: int = 0
    reports: int = 0
    score: float | None = None
    """What ranks it: its latest or its best value of the sweep's metric, as `rank_by` says. NaN is read back
    as None."""
    covered: int = 0
    """How many reports the latest checkpoint covers. The next attempt replaces those after them."""
    covered_score: float | None = None
    """What `score` was after those reports."""
    checkpoints: int = 0
    """How many it has ever stored, which numbers the next."""
    checkpoint: str | None = None
    best_checkpoint: str | None = None
    best_score: float | None = None
    """The value that was reported with the best checkpoint."""

    @property
    def is_finished(self) -> bool:
        return self.status not in (PENDING, RUNNING)

    def as_seen(self, has_driver: bool) -> "TrialRow":
        """A driver that was killed has left its trials stored as running."""
        return self._replace(status=PENDING) if self.status == RUNNING and not has_driver else self


class AttemptRow(NamedTuple):
    trial: int
    number: int
    node_name: str
    started: float
    ended: float | None
    outcome: str
    peak_memory_bytes: int | None = None
    """These four are the fields of `Usage`, and are stored when the attempt ends."""
    cpu_seconds: float | None = None
    gpu_percent: float | None = None
    peak_gpu_memory_bytes: int | None = None
    resources: str | None = None
    """The amounts of each bundle that it was given, as JSON: pairs of a count and the amounts."""
    cause: str | None = None
    """For people: who preempted it, or else why it did not complete."""

    def as_seen(self, has_driver: bool) -> "AttemptRow":
        """A driver that was killed has left its attempts stored as running."""
        was_cut_off = self.outcome == AttemptOutcome.RUNNING and not has_driver
        return self._replace(outcome=AttemptOutcome.INTERRUPTED.value) if was_cut_off else self


class ReportRow(NamedTuple):
    trial: int
    step: int
    time: float | None
    score: float | None
    metrics: str


class SweepRow(NamedTuple):
    """What has become of the sweep as a whole."""

    cancelled: tuple[int, ...] = ()
    """The trials that users have stopped. Some may not have been drawn yet."""
    seconds_used: float = 0.0
    """Of `time_budget_s`."""
    failed_before: int = 0
    """The trials that had failed when the sweep was reopened, which `max_failed_trials` does not count."""
    ended_by: str = ""
    """If a bound has ended the sweep, the sentence that says so."""


@dataclass(slots=True)
class Batch:
    """Changes that are stored together or not at all, in the order of these fields."""

    kept_checkpoints: list[tuple[str, str]] = field(default_factory=list)
    """The name under which each arrived, and the name that it gets."""
    configs: list[ConfigRow] = field(default_factory=list)
    changed_configs: list[ConfigRow] = field(default_factory=list)
    trials: list[TrialRow] = field(default_factory=list)
    attempts: list[AttemptRow] = field(default_factory=list)
    rewinds: list[tuple[int, int]] = field(default_factory=list)
    """A trial, and the step after which its stored reports are dropped."""
    reports: list[ReportRow] = field(default_factory=list)
    dropped_from: int | None = None
    """The trials from this number on are removed. None of them has ever started."""
    settings: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    """Of both, only those that have changed."""
    sweep: SweepRow | None = None
    outdated_checkpoints: list[str] = field(default_factory=list)
    """Removed only once the rows that stop naming them are durable."""


class Storage(Protocol):
    """An experiment has one writer. Each driver that opens it gets a higher epoch than the one before."""

    def commit(self, batch: Batch) -> None:
        """When it returns, the batch survives a power cut. Its driver never writes a finished trial again.

        Raises a `TrialyardError`, having stored nothing, if the disk fails or a later epoch has begun.
        """


def resources_text(request: Request) -> str:
    groups = [(len(list(alike)), plain(bundle)) for bundle, alike in groupby(request.bundles)]
    return json.dumps(groups, separators=(",", ":"))


def checkpoint_name(trial: int, serial: int) -> str:
    return f"{trial_id(trial)}/checkpoint_{serial:06d}"
