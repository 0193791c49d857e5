"""Fetches the files of attempts whose workers were killed before they could send them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from trialyard import processes
from trialyard.model.messages import Message
from trialyard.model.script import Folders
from trialyard.trial.folder import lease_of, left_behind
from trialyard.trial.scratch import remove_tree
from trialyard.worker.pieces import next_chunk
from trialyard.worker.trial_files import kept_files

_ANSWER_SECONDS, _CHECK_SECONDS = 20, 0.2

Attempts = Sequence[tuple[int, int]]
"""Each as its trial and its number."""


@ray.remote(num_cpus=0)
class _Collector:
    """It is in no lease, so the next job need not wait for it."""

    def __init__(self, sweep: str, attempts: Attempts, folders: Folders) -> None:
        self._found = {
            path: (*each, rank) for each in attempts for path, rank in left_behind(sweep, *each).items()
        }
        self._messages = self._read(folders)

    def next_chunk(self) -> list[Message]:
        """Empty at the end. Only then, when the driver has stored all, are the folders removed."""
        if chunk := next_chunk(self._messages):
            return chunk
        for path in self._found:
            remove_tree(path.parent)
            with suppress(OSError):
                path.parents[1].rmdir()
        return []

    def _read(self, folders: Folders) -> Iterator[Message]:
        for path, (trial, attempt, rank) in self._found.items():
            _await_end(lease_of(path))
            yield from kept_files(path, trial, attempt, rank, folders)


def _await_end(lease: int) -> None:
    """The agent is killing the lease's processes too. Until they are gone they may be writing."""
    if own := processes.mark_of():
        processes.kill_until_gone(lambda mark: mark[:2] == (own.family, processes.lease_tag(lease)))


def collect(
    ray_node: str, sweep: str, attempts: Attempts, folders: Folders, may_go_on: Callable[[], bool]
) -> Iterator[list[Message]]:
    """It ends early once `may_go_on` says no, and raises `ConnectionError` if the node does not answer."""
    try:
        collector: Any = _Collector.options(  # type: ignore[attr-defined]
            scheduling_strategy=NodeAffinitySchedulingStrategy(ray_node, soft=False)
        ).remote(sweep, attempts, folders)
        while may_go_on():
            answer, deadline = collector.next_chunk.remote(), time.monotonic() + _ANSWER_SECONDS
            while not ray.wait([answer], timeout=_CHECK_SECONDS)[0]:
                if not may_go_on():
                    return
                if time.monotonic() > deadline:
                    raise ConnectionError(f"no answer within {_ANSWER_SECONDS} s")
            if not (chunk := ray.get(answer)):
                return
            yield chunk
    except ray.exceptions.RayError as error:
        raise ConnectionError(type(error).__name__) from None
