"""What each Ray worker of a lease does as it starts, the workers of a trial's own tasks and actors
included.
"""

import os

from trialyard import processes

MARK_VARIABLE = "TRIALYARD_MARK"


def join() -> None:
    lease, part = map(int, os.environ[MARK_VARIABLE].split("/"))
    processes.join_lease(lease, part)
