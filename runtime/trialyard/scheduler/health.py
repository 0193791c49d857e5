"""Node problems: why a node that is alive gets no work.

A problem has two sources. The node's agent reports one, which lasts until the agent withdraws it. Or a driver
reports a fault, such as a slot that could not start. Nobody can withdraw a fault, because a node that gets no
work cannot show that it is well again, so a fault lasts for a limited time.

None of this is stored. After a restart of the manager, agents repeat their problems and faults recur.
"""

from collections.abc import Mapping
from typing import NamedTuple

from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.state import Node

PROBLEM_LENGTH = 300
"""A longer text is cut, since every snapshot and wait reason repeats it."""
FIRST_FAULT_SECONDS, LONGEST_FAULT_SECONDS = 5.0, 60.0
"""A fault keeps work off its node for the first time. Each further one doubles that, up to the longest."""
FAULT_MEMORY_SECONDS = 300.0
"""A node that has taken work for this long without a fault starts again from the first time."""


class _Period(NamedTuple):
    """The time for which a node's latest fault keeps, or kept, work off it."""

    seconds: float
    ends_at: float


class NodeHealth:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._reported: dict[Node, str] = {}
        self._faults: dict[Node, str] = {}
        """The faults whose periods are still running."""
        self._periods: dict[Node, _Period] = {}

    def report(self, node: Node, problem: str) -> None:
        """An empty problem withdraws the agent's last one, but does not end a fault."""
        self._reported[node] = _one_line(problem)
        self._publish(node)

    def report_gpus(self, node: Node, problems: Mapping[int, str]) -> None:
        """They keep work off those devices alone."""
        if (lines := {index: _one_line(text) for index, text in problems.items()}) != node.gpu_problems:
            self._ledger.set_problems(node, node.problem, lines)

    def fault(self, node: Node, problem: str, now: float) -> None:
        last = self._periods.get(node)
        if last and now < last.ends_at:
            # All the slots of a bad node fail at about the same time, and that is one fault, not many.
            return
        repeated = last and now < last.ends_at + FAULT_MEMORY_SECONDS
        seconds = min(2 * last.seconds, LONGEST_FAULT_SECONDS) if last and repeated else FIRST_FAULT_SECONDS
        self._periods[node] = _Period(seconds, now + seconds)
        self._faults[node] = _one_line(problem) or "a slot failed there"
        self._publish(node)

    def expire(self, now: float) -> None:
        if self._faults:
            for node in [node for node in self._faults if self._periods[node].ends_at <= now]:
                del self._faults[node]
                self._publish(node)

    def forget(self, node: Node) -> None:
        """For a node that died."""
        for by_node in (self._reported, self._faults, self._periods):
            by_node.pop(node, None)
        self.report_gpus(node, {})
        self._publish(node)

    def _publish(self, node: Node) -> None:
        problem = self._reported.get(node) or self._faults.get(node, "")
        if problem != node.problem:
            self._ledger.set_problems(node, problem, node.gpu_problems)


def _one_line(text: str) -> str:
    line = " ".join(text[: 2 * PROBLEM_LENGTH].split())
    return line if len(line) <= PROBLEM_LENGTH else f"{line[: PROBLEM_LENGTH - 3]}..."
