"""When the node is short of memory, and who pays for that. It takes the place of Ray's memory monitor, and
follows that monitor's variables.
"""

import os
import re
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from trialyard.model.errors import InvalidRequestError
from trialyard.node.machine import Machine

_THRESHOLD_VARIABLE, _REFRESH_VARIABLE = "RAY_memory_usage_threshold", "RAY_memory_monitor_refresh_ms"
_FASTEST_GROWTH = 4 * 2**30
"""In bytes a second, about what one process can touch."""
_SHORTEST_PAUSE_SECONDS = 0.02
_OTHER_NODES_SECONDS = 1


class Candidate(NamedTuple):
    """A lease's trial, or a Ray worker outside all leases, which counts as having asked for nothing."""

    requested: int
    upper_bound: int
    """On what it uses. It is quick to read, unlike what `measure` returns."""
    measure: Callable[[], int]
    kill: Callable[[int], None]
    """It is given what was measured."""


class MemoryPressure:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._spared_since = machine, 0.0
        total, given = machine.memory, os.environ.get(_THRESHOLD_VARIABLE)
        # On a small node, a twentieth would be gone between two looks.
        self._reserve = max(total * 0.05, min(total * 0.15, 512 * 2**20))
        if given:
            if not re.fullmatch(r"0?\.\d+|1(\.0*)?", given):
                raise InvalidRequestError(
                    f"{_THRESHOLD_VARIABLE} must be a share such as 0.95, but is {given!r}."
                )
            self._reserve = total * (1 - float(given))
        self._is_off = os.environ.get(_REFRESH_VARIABLE) == "0"

    def seconds_of_room(self) -> float:
        """For how long the node cannot run short. It is 0 if it has."""
        if self._is_off:
            return float("inf")
        room = self._machine.memory_left() - self._reserve
        return max(_SHORTEST_PAUSE_SECONDS, room / _FASTEST_GROWTH) if room > 0 else 0

    def relieve(self, candidates: Iterable[Candidate], largest_of_other_nodes: int) -> None:
        """Kills the one that is most over its request.

        If all that they are over by together would make little difference, the memory is held by processes
        that are not the cluster's, and nobody is killed.
        """
        wanted = min(self._reserve - self._machine.memory_left(), self._reserve / 2)
        worst, its_use, its_excess, total_excess = None, 0, 0, 0
        for each in sorted(candidates, key=lambda each: each.requested - each.upper_bound):
            if each.upper_bound - each.requested <= (its_excess if total_excess >= wanted else 0):
                break
            excess = (used := each.measure()) - each.requested
            total_excess += max(0, excess)
            if excess > its_excess:
                worst, its_use, its_excess = each, used, excess
        if not worst or total_excess < wanted:
            return
        now = time.monotonic()
        if largest_of_other_nodes > its_use:
            # Nodes share this machine. The larger trial's agent, which knows its request, goes first.
            if now > self._spared_since + 2 * _OTHER_NODES_SECONDS:
                self._spared_since = now
            if now < self._spared_since + _OTHER_NODES_SECONDS:
                return
        if not self.seconds_of_room():
            worst.kill(its_use)
