"""A queue's `idle_gpu_timeout`: which leases have left all their GPUs idle for that long.

That alone does nothing to them. It only lets any other job that waits for a GPU take them (`rights.py`), so
a lease is asked back only while someone waits whom it would help.
"""

from collections.abc import Collection

from trialyard.model.durations import format_duration
from trialyard.model.slots import Ending
from trialyard.scheduler.job_table import JobTable
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.state import Job, Lease, Node

_CHECK_SECONDS = 0.5


class IdleGpus:
    def __init__(self, ledger: Ledger, table: JobTable) -> None:
        self._ledger, self._table = ledger, table
        self._check_at = 0.0
        self._may_preempt_at: dict[Job, float] = {}

    def note_quiet(self, node: Node, gpu_ids: Collection[str], now: float) -> None:
        quiet = node.by_index(dict.fromkeys(gpu_ids, now))
        node.quiet_since = {index: node.quiet_since.get(index, now) for index in quiet}
        # Until the next check, a pass could otherwise ask for a lease that is at work again.
        idle = self._ledger.with_idle_gpus
        if idle and any(lease in idle and not self._is_idle(lease, now) for lease in node.leases.values()):
            self._check_at = now

    def update(self, now: float) -> bool:
        """Returns whether a pass is needed."""
        ledger, before = self._ledger, self._ledger.with_idle_gpus
        # A lease must leave the set in the tick in which it is used again, since its deadline may be due.
        if now < self._check_at and all(self._is_idle(lease, now) for lease in before if lease.is_warned):
            return False
        self._check_at = now + _CHECK_SECONDS
        has_timeouts = any(queue.config.idle_gpu_timeout for queue in ledger.queues.values())
        nodes = (node for node in ledger.nodes.values() if node.quiet_since) if has_timeouts else ()
        ledger.with_idle_gpus = {
            x: None for node in nodes for x in node.leases.values() if self._is_idle(x, now)
        }
        forgiven = [job for job, until in self._may_preempt_at.items() if until <= now]
        for job in forgiven:
            job.just_lost_idle_gpus = False
            del self._may_preempt_at[job]
        return bool(forgiven) or ledger.with_idle_gpus != before

    def note_taken(self, job: Job, now: float) -> None:
        """A job with a higher priority than the waiting one would otherwise take its GPUs straight back."""
        job.ever_lost_idle_gpus = job.just_lost_idle_gpus = True
        self._may_preempt_at[job] = now + job.queue.config.idle_gpu_timeout

    def end(self, lease: Lease, now: float) -> None:
        """For a lease that was warned, and whose grace period is over."""
        if lease not in self._ledger.with_idle_gpus:
            return
        if lease.job.spec.pinned:
            timeout = format_duration(lease.job.queue.config.idle_gpu_timeout)
            reason = (
                f"its GPUs were idle for the idle_gpu_timeout of its queue, {timeout}, while others waited"
            )
            self._table.end(lease.job, "failed", reason, now)
        else:
            self._ledger.end(lease, Ending.IDLE)
            self.note_taken(lease.job, now)

    def _is_idle(self, lease: Lease, now: float) -> bool:
        timeout, nodes = lease.job.queue.config.idle_gpu_timeout, self._ledger.nodes
        if lease.ending or not timeout or not (gpus := lease.gpus):
            return False
        since = max(lease.granted_at, *(nodes[name].quiet_since.get(index, now) for name, index in gpus))
        return now - since >= timeout
