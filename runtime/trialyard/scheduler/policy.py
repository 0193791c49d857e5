"""Packing policies: which of the nodes that fit a bundle should get it."""

from collections.abc import Sequence
from typing import Protocol

from trialyard.model.labels import Selector
from trialyard.model.quantities import CPU, Bundle
from trialyard.scheduler.room import Room


class Policy(Protocol):
    epoch: int
    """Scores stay valid until this changes."""

    def observe(self, bundle: Bundle, selector: Selector) -> None:
        """Learns of a bundle that was asked for."""

    def scores(self, rooms: Sequence[Room], bundle: Bundle) -> Sequence[float]:
        """A score for each room, all of which fit the bundle. The lowest wins."""


class BestFit:
    """The node with the least left over, counting 8 GPUs as 128 CPUs."""

    epoch = 0

    def observe(self, bundle: Bundle, selector: Selector) -> None:
        pass

    def scores(self, rooms: Sequence[Room], bundle: Bundle) -> Sequence[float]:
        return [room.amount(CPU) / 128 + sum(room.devices) / 8 for room in rooms]


def default_policy() -> Policy:
    return BestFit()
