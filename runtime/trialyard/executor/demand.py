"""How many slots a sweep asks for, and how many trials it sends ahead to each."""

from collections import Counter
from collections.abc import Iterable, Mapping

from trialyard.executor.slot import Slot
from trialyard.executor.sweep import Shape, Sweep
from trialyard.model.quantities import total_of
from trialyard.model.request import Request

_AHEAD_SECONDS = 0.05
_AHEAD_TRIALS = 256
_MOST_WANTED = 2**31


def demands(
    sweep: Sweep, slots: Iterable[Slot], capacity: Mapping[str, int]
) -> dict[int, tuple[Request, int]]:
    """By shape. Under `max_concurrent_trials`, the shape of the earliest trial is served first."""
    busy: Counter[Shape] = Counter()
    ahead: Counter[Shape] = Counter()
    for slot in slots:
        busy[slot.shape] += bool(slot.trials)
        ahead[slot.shape] += max(0, len(slot.trials) - 1)
    room = (sweep.settings.max_concurrent_trials or _MOST_WANTED) - busy.total()
    wanted = {}
    for shape in sorted(sweep.shapes.values(), key=lambda each: each.waiting[:1]):
        request = shape.layout.request
        more = (
            len(shape.waiting)
            + ahead[shape]
            + (sweep.total - sweep.drawn if shape is sweep.only_shape else 0)
        )
        # One more than could ever fit says as much as any number, and does not change with every trial.
        most = min(capacity.get(name, 0) // amount for name, amount in total_of(request.bundles).items()) + 1
        more = max(0, min(more, room, max(1, most - busy[shape])))
        room -= more
        if busy[shape] + more:
            wanted[shape.number] = (request, busy[shape] + more)
    return dict(sorted(wanted.items()))


def depth(sweep: Sweep, slot: Slot, peers: int) -> int:
    """Short trials are sent ahead, so that a slot never waits for the driver between two."""
    shape = slot.shape
    if shape.seconds is None or sweep.search.learns or sweep.search.prunes:
        return 1
    # When a node is lost, it must be clear which trial was running.
    if len(slot.request.bundles) > 1 or sweep.suspects:
        return 1
    share = (len(shape.waiting) + len(slot.trials)) // peers
    return max(1, min(_AHEAD_TRIALS, share, int(_AHEAD_SECONDS / max(shape.seconds, 1e-6))))
