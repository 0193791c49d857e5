"""Preempts the sweep that a test runs in its own thread."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import trialyard as ty
from support.cluster import wait_until


@contextmanager
def urgent_work(resources, when, until=lambda: True, then=lambda: None):
    """Once `when` holds, takes `resources` at a high priority and keeps them until `until` holds.

    `then` is called whatever happens, so that it can let the sweep end.
    """

    def work():
        try:
            wait_until(when, "the moment to preempt", 200)
            with ty.reserve(resources, options={"queue": "owner", "priority": 10}):
                wait_until(until, "the moment to give the room back", 200)
        finally:
            then()

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        yield
        working.result()


def history(path):
    """The first trial's reports so far."""
    try:
        trials = ty.load(path).trials
    except ty.TrialyardError:
        return []
    return trials[0].history if trials else []
