"""How many slots a sweep asks for, and how many trials it sends ahead to each."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from trialyard.executor.slots import Slot
from trialyard.executor.trial_records import Shape
from trialyard.executor.trials import Trials
from trialyard.model import limits
from trialyard.model.quantities import total_of
from trialyard.model.request import Request

_AHEAD_SECONDS = 0.1
_AHEAD_TRIALS = 512
_MOST_WANTED = 2**31


def demands(
    trials: Trials, slots: Iterable[Slot], capacity: Mapping[str, int], undrawn: int
) -> dict[int, tuple[Request, int]]:
    """By shape. Under `max_concurrent_trials`, the shape of the earliest trial is served first."""
    busy: Counter[Shape] = Counter()
    sent_ahead: Counter[Shape] = Counter()
    for slot in slots:
        if slot.tasks:
            busy[slot.shape] += 1
            sent_ahead[slot.shape] += len(slot.tasks) - 1
    allowed = (trials.settings.max_concurrent_trials or _MOST_WANTED) - busy.total()
    wanted = {shape.number: (shape.layout.request, count) for shape, count in busy.items()}
    for shape in sorted(trials.shapes.values(), key=lambda each: each.queue[:1] or [(math.inf, 0)]):
        if shape.number not in wanted and len(wanted) >= limits.SHAPES_PER_JOB:
            continue
        request = shape.layout.request
        waiting = len(shape.queue) + shape.retrying_soon + sent_ahead[shape]
        waiting += undrawn if shape is trials.only_shape else 0
        # One more than could ever fit says as much as any number, and does not change with every trial.
        most = min(capacity.get(name, 0) // amount for name, amount in total_of(request.bundles).items()) + 1
        if (more := min(waiting, allowed, max(1, most - busy[shape]))) > 0:
            allowed -= more
            wanted[shape.number] = (request, busy[shape] + more)
    return dict(sorted(wanted.items()))


def depth(slot: Slot, slots_of_shape: int) -> int:
    """How many tasks the slot should have. Short ones are sent ahead, so that it never waits between two."""
    shape = slot.shape
    if shape.seconds is None or shape.seconds >= _AHEAD_SECONDS or len(slot.places) > 1:
        return 1
    share = (len(shape.queue) + len(slot.tasks)) // slots_of_shape
    return max(1, min(_AHEAD_TRIALS, share, int(_AHEAD_SECONDS / max(shape.seconds, 1e-6))))
