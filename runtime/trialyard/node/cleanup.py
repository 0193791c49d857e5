"""Cleans up after leases, away from the thread that reports to the manager."""

import glob
import queue
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from trialyard import processes
from trialyard.trial.folder import trials_folder
from trialyard.trial.scratch import remove_tree, storage_problem
from trialyard.worker.writes import JOURNAL, Journal

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.003, 0.5
"""Between kill passes. Most processes are gone in milliseconds, but one that is stuck in I/O may stay."""
_UNCOLLECTED_SECONDS = 3600
"""How long the files of a killed attempt wait for its driver, or for a resume, to fetch them."""
_LOOK_SECONDS = 2


class LeaseCleaner:
    """Calls `on_cleaned` with leases that have no process left, and then removes their scratch folders."""

    def __init__(self, family: int, scratch: Path, on_cleaned: Callable[[set[int]], None]) -> None:
        self._family, self._scratch, self._on_cleaned = family, scratch, on_cleaned
        self._requests: queue.SimpleQueue[set[int] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="lease-cleaner", daemon=True).start()

    def clean(self, leases: Iterable[int]) -> None:
        self._requests.put(set(leases))

    def close(self) -> None:
        self._requests.put(None)

    def _run(self) -> None:
        pending: set[int] = set()
        pause, asked_at = _FIRST_PAUSE_SECONDS, 0.0
        while True:
            with suppress(queue.Empty):
                if (leases := self._requests.get(timeout=pause if pending else None)) is None:
                    return
                pending, pause = pending | leases, _FIRST_PAUSE_SECONDS / 1.5
                asked_at = time.monotonic()
            pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
            if cleaned := self._kill(pending, time.monotonic() < asked_at + processes.TRACKER_SECONDS):
                pending -= cleaned
                self._on_cleaned(cleaned)
            for lease in cleaned:
                # A thread each, so that a folder that takes minutes holds up no other.
                threading.Thread(target=self._remove_files, args=[lease], daemon=True).start()

    def _remove_files(self, lease: int) -> None:
        folder, trials = self._scratch / str(lease), Path(trials_folder(self._scratch, lease))
        # An attempt that ended in an orderly way has left no journal.
        for journal in map(Journal, folder.glob(f"*/{JOURNAL}")):
            journal.read()
            journal.end(was_killed=True)
        remove_tree(folder)
        until = time.monotonic() + _UNCOLLECTED_SECONDS
        while _has_files(trials) and time.monotonic() < until and not storage_problem(self._scratch):
            time.sleep(_LOOK_SECONDS)
        remove_tree(trials)

    def _kill(self, leases: set[int], spare_trackers: bool) -> set[int]:
        """One kill pass. Returns the leases in which it found no process."""
        tags = {processes.lease_tag(lease): lease for lease in leases}
        left = processes.kill_marked(
            lambda mark: mark.family == self._family and mark.lease in tags, spare_trackers
        )
        return leases - {tags[mark.lease] for mark in left}


def _has_files(trials: Path) -> bool:
    """Folders are removed as their files are collected, and `Path.glob` raises if one goes while it looks."""
    return any(glob.iglob("*/*/*", root_dir=trials, include_hidden=True))
