"""What Ray Train's controller, which is an actor, and the process that called `fit` tell each other.

    caller of fit --Standing, and the answer to a question--> controller
    caller of fit <--notes----------------------------------- controller

The caller holds the job and its lease. The controller only uses the bundles that it is given.
"""

from typing import Any, NamedTuple


class Room(NamedTuple):
    """Where Train's workers start."""

    placement_group: Any
    bundles: list[int]
    """The index of each worker's bundle."""
    resources: dict[str, float]
    """What each worker takes of its bundle."""
    variables: dict[str, str]


class Standing(NamedTuple):
    """What is true now of the room that was given last."""

    give_way_by: float | None = None
    """The workers are to leave after their next checkpoint, and may be killed at this Unix time."""
    is_lost: bool = False


class NeedsRoom(NamedTuple):
    """A question, answered with a `Room`, or with None if the run is about to be aborted."""


class WorkersFailed(NamedTuple):
    """A question, answered with True if the loss of the room explains the failure."""

    raised: bool
    """The training code raised an error, and no worker died."""


class ReportForTrial(NamedTuple):
    """From Ray's `TuneReportCallback`."""

    metrics: dict[str, Any]


Note = NeedsRoom | WorkersFailed | ReportForTrial
