"""Answers the controller's questions by calling the trial policy and the user's `resources` function."""

import queue
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from trialyard import pickles
from trialyard.executor import events
from trialyard.executor.events import Event, Judged, TrialRecalled, TrialSuggested
from trialyard.interop.adapt import plain_resources
from trialyard.model.errors import TrialyardError
from trialyard.model.messages import Instruction, Outcome
from trialyard.model.param_space import ParamSpace, SampledValues
from trialyard.model.resources import Layout, layout_of
from trialyard.search.policy import TrialPolicy
from trialyard.search.questions import Impossible, Judge, Learn, Question, Suggest
from trialyard.storage.configs import Descriptions, config_text
from trialyard.storage.records import ConfigRow
from trialyard.storage.store import Store, StoredTrial

if TYPE_CHECKING:
    from trialyard.search.scheduling import SchedulingPolicy


def in_turn(questions: queue.SimpleQueue[Question | None]) -> Iterator[Question]:
    """The questions up to a None. A request for many suggestions is taken one at a time, with the questions
    that have come meanwhile in between, since a running trial waits for each `Judge`.
    """
    undrawn: deque[int] = deque()
    while True:
        for _ in range(questions.qsize() if undrawn else 1):
            if (question := questions.get()) is None:
                return
            if isinstance(question, Suggest):
                undrawn += question.numbers
            else:
                yield question
        if undrawn:
            number = undrawn.popleft()
            yield Suggest(range(number, number + 1))


class PolicyCalls:
    """These calls run the user's code and may take any time, so they are never made in a tick.

    It is also the `Orders` of a policy that schedules.
    """

    def __init__(
        self,
        policy: "TrialPolicy | SchedulingPolicy",
        space: ParamSpace,
        resources: Layout | Callable[[dict[str, Any]], object],
        adaptive: bool,
    ) -> None:
        self._policy, self._space, self._resources, self._adaptive = policy, space, resources, adaptive
        self._constants: Descriptions = {}

    def attach(
        self, store: Store, questions: queue.SimpleQueue[Question | None], post: Callable[[Event], None]
    ) -> None:
        self._store, self._questions, self._post = store, questions, post
        if self._policy.schedules:
            self._policy.attach(store.path, questions, self)

    def serve(self, is_over: Callable[[], bool]) -> None:
        """Until the last question, or until no more answers are wanted."""
        if self._policy.schedules:
            return self._policy.serve()
        for question in in_turn(self._questions):
            for event in self.answer(question):
                if is_over():
                    return
                self._post(event)

    def answer(self, action: Question) -> Iterator[Event]:
        assert not self._policy.schedules
        match action:
            case Suggest(numbers):
                for number in numbers:
                    sampled = self._policy.suggest(number)
                    yield TrialSuggested(self._config_row(number, sampled), self._layout(sampled))
            case Judge(trial, attempt, step, score):
                stops = self._policy.should_stop(trial, step, score)
                yield Judged(trial, attempt, Instruction.STOP if stops else Instruction.GO_ON)
            case Learn(row):
                self._policy.finish(row)

    def recall(self, stored: StoredTrial, config: str) -> TrialRecalled:
        row, sampled = stored.row, pickles.load_sampled(stored.sampled)
        scores = ((each.step, each.score) for each in stored.reports if each.score is not None)
        if self._policy.schedules:
            self._policy.recall(stored, sampled)
        else:
            self._policy.recall(row, sampled, scores)
        layout = None if row.is_finished else self._layout(sampled)
        return TrialRecalled(row, ConfigRow(row.number, stored.sampled, config), layout)

    def suggest(self, number: int, sampled: SampledValues, resources: object) -> None:
        self._post(TrialSuggested(self._config_row(number, sampled), self._layout(sampled, resources)))

    def change(
        self, number: int, sampled: SampledValues, resources: object, checkpoint: str | None, covered: int
    ) -> None:
        config, layout = self._config_row(number, sampled), self._layout(sampled, resources)
        self._post(events.TrialChanged(config, layout, checkpoint, covered))

    def release(self, number: int, release: int, max_failures: int | None) -> None:
        self._post(events.TrialReleased(number, release, max_failures))

    def instruct(self, number: int, attempt: int, instruction: Instruction) -> None:
        self._post(Judged(number, attempt, instruction))

    def pause(self, number: int) -> None:
        self._post(events.TrialPaused(number))

    def stop(self, number: int, outcome: Outcome, is_pruned: bool) -> None:
        self._post(events.TrialStopped(number, outcome, is_pruned))

    def end_search(self) -> None:
        self._post(events.SearchEnded())

    def discard(self, checkpoints: list[str]) -> None:
        self._store.discard_checkpoints(checkpoints)

    def _config_row(self, number: int, sampled: SampledValues) -> ConfigRow:
        stored = pickles.dump_sampled(sampled)
        # If only plain values were drawn, each object in the configuration is a constant of the space.
        known = self._constants if isinstance(stored, str) else None
        return ConfigRow(number, stored, config_text(self._space.shown_config(sampled), known))

    def _layout(self, sampled: SampledValues, given: object = None) -> Layout | str:
        """Or why there is none, which fails this trial alone. `given` is as in `Orders`."""
        if isinstance(given, Impossible):
            return given.reason
        if isinstance(self._resources, Layout):
            return self._resources
        try:
            layout = layout_of(plain_resources(given or self._resources(self._space.config(sampled))))
        except TrialyardError as error:
            return str(error) or repr(error)
        except Exception as error:
            frames = error.__traceback__ and error.__traceback__.tb_next
            text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
            return f"The resources function failed:\n{text}"
        if layout.request.spare and not self._adaptive:
            return "A range of learners or replicas needs adaptive=True."
        return layout
