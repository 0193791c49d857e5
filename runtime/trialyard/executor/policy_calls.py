"""Answers the controller's questions by calling the trial policy and the user's `resources` function."""

import queue
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from trialyard import pickles
from trialyard.executor import actions as act
from trialyard.executor.events import Event, Judged, TrialRecalled, TrialSuggested
from trialyard.interop.adapt import plain_resources
from trialyard.model.errors import TrialyardError
from trialyard.model.param_space import ParamSpace, SampledValues
from trialyard.model.resources import Layout, layout_of
from trialyard.search.policy import TrialPolicy
from trialyard.storage.configs import Descriptions, config_text
from trialyard.storage.records import ConfigRow
from trialyard.storage.store import StoredTrial


def in_turn(questions: queue.SimpleQueue[act.PolicyAction | None]) -> Iterator[act.PolicyAction]:
    """The questions up to a None. A request for many suggestions is taken one at a time, with the questions
    that have come meanwhile in between, since a running trial waits for each `Judge`.
    """
    undrawn: deque[int] = deque()
    while True:
        for _ in range(questions.qsize() if undrawn else 1):
            if (question := questions.get()) is None:
                return
            if isinstance(question, act.Suggest):
                undrawn += question.numbers
            else:
                yield question
        if undrawn:
            number = undrawn.popleft()
            yield act.Suggest(range(number, number + 1))


class PolicyCalls:
    """These calls run the user's code and may take any time, so they are never made in a tick."""

    def __init__(
        self,
        policy: TrialPolicy,
        space: ParamSpace,
        resources: Layout | Callable[[dict[str, Any]], object],
        adaptive: bool,
    ) -> None:
        self._policy, self._space, self._resources, self._adaptive = policy, space, resources, adaptive
        self._constants: Descriptions = {}

    def answer(self, action: act.PolicyAction) -> Iterator[Event]:
        match action:
            case act.Suggest(numbers):
                for number in numbers:
                    sampled = self._policy.suggest(number)
                    yield TrialSuggested(self._config_row(number, sampled), self._layout(sampled))
            case act.Judge(trial, attempt, step, score):
                yield Judged(trial, attempt, self._policy.should_stop(trial, step, score))
            case act.Learn(row):
                self._policy.finish(row)

    def recall(self, stored: StoredTrial, config: str) -> TrialRecalled:
        row, sampled = stored.row, pickles.load_sampled(stored.sampled)
        scores = ((each.step, each.score) for each in stored.reports if each.score is not None)
        self._policy.recall(row, sampled, scores)
        layout = None if row.is_finished else self._layout(sampled)
        return TrialRecalled(row, ConfigRow(row.number, stored.sampled, config), layout)

    def _config_row(self, number: int, sampled: SampledValues) -> ConfigRow:
        stored = pickles.dump_sampled(sampled)
        # If only plain values were drawn, each object in the configuration is a constant of the space.
        known = self._constants if isinstance(stored, str) else None
        return ConfigRow(number, stored, config_text(self._space.shown_config(sampled), known))

    def _layout(self, sampled: SampledValues) -> Layout | str:
        """Or why there is none, which fails this trial alone."""
        if isinstance(self._resources, Layout):
            return self._resources
        config = self._space.config(sampled)
        try:
            layout = layout_of(plain_resources(self._resources(config)))
        except TrialyardError as error:
            return str(error) or repr(error)
        except Exception as error:
            frames = error.__traceback__ and error.__traceback__.tb_next
            text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
            return f"The resources function failed:\n{text}"
        if layout.request.spare and not self._adaptive:
            return "A range of learners or replicas needs adaptive=True."
        return layout
