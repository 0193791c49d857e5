"""The Ray workers that are in none of this node's leases, as candidates to pay for a shortage of memory."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

import psutil

from trialyard.model.quantities import format_bytes
from trialyard.node.memory_pressure import Candidate
from trialyard.node.process_trees import ProcessTree

_EXIT_SECONDS = 0.5

log = logging.getLogger(__name__)


def workers_among(pids: Iterable[int]) -> Iterator[Candidate]:
    """Each with its descendants."""
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if _has_rays_name(process) and not _has_rays_name(psutil.Process(process.ppid())):
                tree = ProcessTree()
                tree.update([pid, *(child.pid for child in process.children(recursive=True))])
                measure = partial(tree.measure, (), time.monotonic())
                yield Candidate(0, tree.upper_bound(), measure, partial(_kill, tree))


def _has_rays_name(process: psutil.Process) -> bool:
    """Ray names each worker so, and the processes that a worker forks inherit the name. The worker itself is
    the one whose parent, the raylet or the zygote, does not have it.
    """
    return process.name().startswith("ray::")


def _kill(worker: ProcessTree, used: int) -> None:
    """Ray tells its job that the worker has died, and retries its task if it may."""
    killed = []
    for pid in worker.members:
        with suppress(psutil.Error):
            (process := psutil.Process(pid)).kill()
            killed.append(process)
    log.warning(
        "The node ran out of memory, so a Ray worker outside all leases, which used %s, was killed",
        format_bytes(used),
    )
    psutil.wait_procs(killed, _EXIT_SECONDS)
