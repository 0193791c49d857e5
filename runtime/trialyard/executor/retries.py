"""When a trial or a slot that failed is tried again, when it is given up, and who is to blame."""

from collections.abc import Sequence
from typing import NamedTuple

from trialyard.executor.events import Breakage
from trialyard.model.settings import UNLIMITED

_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 0.25, 60
_FAILURES_FOR_ONE_SECOND = 4
SHORT_DELAY_SECONDS = 2
"""For a retry that is due this soon the sweep keeps a slot, since starting another would take as long."""

LOSSES = 3
"""A trial that is lost with its node so many times in a row may be what kills them."""
_FAULTS_OF_ONE_NODE = 10
_FAILED_STARTS, _FAILED_STARTS_ON_FEW_NODES = 3, 10


class Loss(NamedTuple):
    node: str
    is_fault: bool
    """The node lives, but its scratch folder was full or gone."""


def may_retry(failures: int, max_failures: int) -> bool:
    return max_failures == UNLIMITED or failures <= max_failures


def failures_in_a_row(before: int, has_saved: bool) -> int:
    """A trial that stores a checkpoint between its failures is getting on, so its delay stays within 1 s."""
    return min(before + 1, _FAILURES_FOR_ONE_SECOND) if has_saved else before + 1


def retry_delay(failures_in_a_row: int) -> float:
    """The first retry is at once, since most failures are accidents. After that the delay doubles."""
    if failures_in_a_row <= 1:
        return 0
    return min(_FIRST_DELAY_SECONDS * 2.0 ** min(failures_in_a_row - 2, 20), _LONGEST_DELAY_SECONDS)


def is_likely_cause(losses: Sequence[Loss], nodes_in_cluster: int) -> bool:
    """Whether a trial with these losses in a row should be given up.

    A node with a nearly full disk is let back in after a while, and may then get the same trial again. That
    says nothing against the trial for as long as other nodes might run it, but it must end some time.
    """
    one_bad_node = len(set(losses)) == 1 and losses[0].is_fault and nodes_in_cluster > 1
    return len(losses) >= (_FAULTS_OF_ONE_NODE if one_bad_node else LOSSES)


class Starts:
    """A sweep's slots that have failed to start since one last did. The cause is the node's, such as a broken
    installation, or the sweep's, such as a runtime environment that no node could set up.
    """

    def __init__(self) -> None:
        self._has_ever_started = False
        self._rounds: list[float] = []
        self._nodes: set[str] = set()

    def succeeded(self) -> None:
        self._has_ever_started, self._rounds, self._nodes = True, [], set()

    def failed(self, node: str, opened_at: float, now: float) -> None:
        self._nodes.add(node)
        # Slots that were opened together and fail together count once.
        if not self._rounds or opened_at >= self._rounds[-1]:
            self._rounds.append(now)

    def is_hopeless(self, nodes_in_cluster: int) -> bool:
        """A sweep that has run before gets more tries while only a few nodes have failed it. It must still
        end some time, since those may be all the nodes that it can use, and each try closes them to others.
        """
        is_widespread = len(self._nodes) >= min(_FAILED_STARTS, nodes_in_cluster)
        blames_sweep = is_widespread or not self._has_ever_started
        return len(self._rounds) >= (_FAILED_STARTS if blames_sweep else _FAILED_STARTS_ON_FEW_NODES)

    def blames_node(self, breakage: Breakage, nodes_in_cluster: int) -> bool:
        """A blamed node gets no work from any job for a while, so a broken sweep must not blame all."""
        return (
            breakage == Breakage.SCRATCH or self._has_ever_started or len(self._nodes) == 1 < nodes_in_cluster
        )
