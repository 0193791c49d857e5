"""Notices when trials hold the very resources that their trainers wait for."""

import time
from collections.abc import Sequence

from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.client import Client

_LOOK_SECONDS, _SECONDS_A_WAITING_JOB = 1.5, 0.2
"""Each waiting trainer reads the list of all jobs, so the more of them wait, the less often each does."""
_PATIENCE_SECONDS = 60
"""A drain, a reservation or another job may end and so make room, but it may also last for ever."""
_Kind = pb.WaitCause.Kind
_MAY_PASS = (_Kind.KIND_MISSING_NODES, _Kind.KIND_DRAINING, _Kind.KIND_NODE_PROBLEM)
"""Causes of a wait that may end without any job giving something up."""


class DeadlockWatch:
    """For one wait of one trainer."""

    def __init__(self, client: Client) -> None:
        self._client, self._began = client, time.monotonic()
        self._look_at, self._was_deadlocked = self._began + _LOOK_SECONDS, False

    def must_go_ahead(self, job_id: str) -> bool:
        if time.monotonic() < self._look_at or not job_id:
            return False
        jobs = self._client.status().jobs
        is_deadlocked = must_break_deadlock(self._client.job(job_id), jobs, time.monotonic() - self._began)
        # Only when two looks agree, since the manager learns a moment late that a trial has started or ended.
        is_sure = is_deadlocked and self._was_deadlocked
        pause = _LOOK_SECONDS + _SECONDS_A_WAITING_JOB * sum(job.state == "waiting" for job in jobs)
        self._look_at, self._was_deadlocked = time.monotonic() + pause, is_deadlocked
        return is_sure


def must_break_deadlock(waiting: pb.Job, jobs: Sequence[pb.Job], waited: float) -> bool:
    """A sweep is stuck if all its running trials wait for their trainers. This holds at once if stuck sweeps
    have all that the trainer's job waits for. After a long wait it is enough that they have some of it, and
    that its own sweep is stuck. It holds only for the oldest trainer, since one that goes ahead is enough.
    """
    causes = waiting.wait_causes
    # Room that is only kept for a job ahead in line says nothing of whom that job waits for.
    named = {holder for each in causes if each.kind != _Kind.KIND_RESERVED for holder in each.holders}
    holders = [job for job in jobs if (job.id in named if named else job.held)]
    stuck = [_trainers_if_stuck(holder, jobs) for holder in holders]
    if causes and all(stuck) and not any(each.outside or each.kind in _MAY_PASS for each in causes):
        rivals = [trainer for trainers in stuck for trainer in trainers]
    else:
        waits_for_jobs = named or any(each.kind in (_Kind.KIND_RESERVED, _Kind.KIND_QUOTA) for each in causes)
        if waited < _PATIENCE_SECONDS or not (waits_for_jobs and any(stuck)):
            return False
        own = (job for job in jobs if waiting.spec.name.endswith(name_suffix(job)))
        rivals = [trainer for sweep in own for trainer in _trainers_if_stuck(sweep, jobs)]
    oldest = min(rivals, key=lambda job: (len(job.id), job.id), default=None)
    return oldest is not None and oldest.id == waiting.id


def _trainers_if_stuck(sweep: pb.Job, jobs: Sequence[pb.Job]) -> list[pb.Job]:
    trainers = [job for job in jobs if job.state == "waiting" and job.spec.name.endswith(name_suffix(sweep))]
    return trainers if 0 < sweep.running <= len(trainers) else []


def name_suffix(sweep: pb.Job) -> str:
    """It ends the name of each job that the sweep's trials begin, and is all that ties the two together."""
    return f"@{sweep.id}"
