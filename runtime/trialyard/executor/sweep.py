"""A sweep's trials: which wait, which run, and what each event does to them. It knows no Ray and no slot."""

import heapq
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trialyard.executor import checkpoints, store
from trialyard.executor.configs import config_text, picks_from, picks_value
from trialyard.executor.search import Search
from trialyard.executor.settings import UNLIMITED, Settings
from trialyard.executor.store import Row, Store
from trialyard.model import limits
from trialyard.model.errors import TrialyardError
from trialyard.model.resources import Layout
from trialyard.trial.messages import Outcome, Reported

LOOKAHEAD = 1000
LOSSES = 3
"""A trial whose node is lost so many times in a row may be what kills them."""
_SMOOTHING = 0.2


@dataclass(eq=False)
class Shape:
    """The trials that ask for the same resources."""

    number: int
    layout: Layout
    waiting: list[int] = field(default_factory=list)
    """A heap, so that a trial that was interrupted keeps its place."""
    unfinished: int = 0
    seconds: float | None = None
    """How long its trials have lately taken."""


@dataclass(slots=True)
class Live:
    row: Row
    shape: Shape
    losses: int = 0


class Sweep:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        search: Search,
        layout: Layout | Callable[[dict[str, Any]], Layout],
        on_end: Callable[[Row], None],
    ) -> None:
        self.store, self.settings, self.search = store, settings, search
        self.total = settings.num_samples * search.space.grid_size
        self.live: dict[int, Live] = {}
        self.shapes: dict[Layout, Shape] = {}
        self.ended: Counter[str] = Counter()
        self.best: Row | None = None
        self.suspects: set[int] = set()
        """Unfinished trials that were lost with a node."""
        self.first_report = ""
        self.drawn = 0
        self._layout, self._on_end = layout, on_end
        self._shape_count = 0
        self.only_shape = self._shape(layout) if isinstance(layout, Layout) else None

    @property
    def done(self) -> int:
        return self.drawn - len(self.live)

    @property
    def waiting(self) -> int:
        return sum(len(shape.waiting) for shape in self.shapes.values())

    def recall(self) -> None:
        """Takes over the trials that the store holds."""
        named: set[str] = set()
        for row in self.store.rows():
            self.drawn += 1
            named.update(filter(None, (row.checkpoint, row.best_checkpoint)))
            self.search.recall(row, self.store.scores(row.number))
            if row.is_finished:
                self._count(row)
            else:
                row.status = store.PENDING
                self._admit(row, self.search.space.config(picks_from(row.picks)))
        checkpoints.discard_unnamed(self.store.path, named)

    def draw(self, free_slots: int) -> None:
        # With shapes that depend on the draw, one trial must wait for its shape to be asked for.
        ahead = free_slots + (not self.only_shape) if self.search.learns else LOOKAHEAD
        for _ in range(min(ahead - self.waiting, self.total - self.drawn)):
            if len(self.shapes) >= limits.SHAPES_PER_JOB:
                break
            picks = self.search.draw(self.drawn)
            config = self.search.space.config(picks)
            row = Row(self.drawn, picks_value(picks), config_text(config))
            self.drawn += 1
            self._admit(row, config)

    def take(self, shape: Shape) -> Live:
        return self.live[heapq.heappop(shape.waiting)]

    def start(self, number: int) -> None:
        if trial := self.live.get(number):
            self.store.rewind(trial.row)
            self._set_status(trial.row, store.RUNNING)

    def report(self, event: Reported) -> bool:
        """Returns whether the trial is stopped early."""
        if not (trial := self.live.get(event.trial)):
            if event.checkpoint:
                shutil.rmtree(event.checkpoint, ignore_errors=True)
            return True
        row = trial.row
        if event.metrics is not None:
            self.first_report = self.first_report or event.metrics
            self.store.add_report(row, event.metrics, event.score)
        if event.checkpoint:
            is_best = event.metrics is not None and self.settings.is_better(event.score, row.best_score)
            self.store.add_checkpoint(row, event.checkpoint, is_best)
        if event.verdict and event.score is not None:
            row.pruned = self.search.should_stop(row.number, row.reports, event.score)
        if event.final or row.pruned:
            self._finish(trial, store.COMPLETED if event.final == Outcome.COMPLETED else store.STOPPED)
        return row.pruned

    def end(self, number: int, outcome: Outcome, error: str = "", preempted: bool = False) -> None:
        """An attempt is over. Any outcome but an end or a failure puts the trial back in line."""
        if not (trial := self.live.get(number)):
            return
        row = trial.row
        if outcome in (Outcome.COMPLETED, Outcome.STOPPED):
            return self._finish(trial, outcome.value)
        row.preemptions += preempted
        if outcome == Outcome.FAILED:
            row.failures += 1
            if UNLIMITED != self.settings.max_failures < row.failures:
                return self._finish(trial, store.FAILED, error)
        self._set_status(row, store.PENDING)
        heapq.heappush(trial.shape.waiting, number)

    def lose(self, number: int, cause: str, made_progress: bool) -> None:
        """The attempt went down with its node, which spends no retry."""
        if trial := self.live.get(number):
            trial.losses = 1 if made_progress else trial.losses + 1
            self.suspects.add(number)
            if trial.losses < LOSSES:
                return self.end(number, Outcome.ABORTED)
            trial.row.failures += 1
            error = (
                f"The trial was given up: it was lost {LOSSES} times in a row, and may be the cause. {cause}"
            )
            self._finish(trial, store.FAILED, error)

    def time(self, shape: Shape, seconds: float) -> None:
        before = seconds if shape.seconds is None else shape.seconds
        shape.seconds = before + (seconds - before) * _SMOOTHING

    def refuse(self, shape: Shape, why: str) -> None:
        """Fails the waiting trials of a shape that the cluster can never hold."""
        while shape.waiting:
            self._finish(self.take(shape), store.FAILED, why)

    def _admit(self, row: Row, config: dict[str, Any]) -> None:
        self.store.save(row)
        try:
            shape = self._shape(self._layout if isinstance(self._layout, Layout) else self._layout(config))
        except TrialyardError as error:
            row.status, row.error = store.FAILED, str(error)
            return self._conclude(row)
        self.live[row.number] = Live(row, shape)
        shape.unfinished += 1
        heapq.heappush(shape.waiting, row.number)

    def _shape(self, layout: Layout) -> Shape:
        if layout not in self.shapes:
            self.shapes[layout] = Shape(self._shape_count, layout)
            self._shape_count += 1
        return self.shapes[layout]

    def _set_status(self, row: Row, status: str) -> None:
        row.status = status
        self.store.save(row)

    def _finish(self, trial: Live, status: str, error: str | None = None) -> None:
        self._set_status(trial.row, status)
        trial.row.error = error
        del self.live[trial.row.number]
        self.suspects.discard(trial.row.number)
        trial.shape.unfinished -= 1
        self._conclude(trial.row)

    def forget_shapes(self, in_use: set[Shape]) -> None:
        """Makes room for new shapes. One that comes back gets a new number."""
        self.shapes = {
            layout: shape
            for layout, shape in self.shapes.items()
            if shape.unfinished or shape in in_use or shape is self.only_shape
        }

    def _conclude(self, row: Row) -> None:
        self.search.finish(row)
        self._count(row)
        self._on_end(row)

    def _count(self, row: Row) -> None:
        self.ended[row.status] += 1
        best = self.best.score if self.best else None
        if row.status != store.FAILED and self.settings.is_better(row.score, best):
            self.best = row
