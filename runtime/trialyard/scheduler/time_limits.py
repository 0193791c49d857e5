"""A queue's `max_trial_time`: how long one attempt, or one command, may hold its lease."""

from trialyard.model.durations import format_duration
from trialyard.model.slots import Ending, SlotActivity
from trialyard.scheduler.job_table import JobTable
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.state import Lease

_CHECK_SECONDS = 0.5


class TimeLimits:
    def __init__(self, ledger: Ledger, table: JobTable) -> None:
        self._ledger, self._table = ledger, table
        self._check_at = 0.0

    def note_reload(self) -> None:
        """A running trial keeps a limit that was raised or lifted, even if a later reload takes that back."""
        for lease in self._ledger.leases.values():
            if lease.time_limit != lease.limit_at_start:
                lease.limit_at_start, self._ledger.decisions.leases[lease] = lease.time_limit, None

    def expire(self, now: float) -> bool:
        """Returns whether a pass is needed, which asks the adaptive trials in `overdue` to checkpoint."""
        ledger = self._ledger
        # `overdue` must be up to date when a grace period ends, since it decides whether the trial fails.
        if now < self._check_at and all(_is_late(lease, now) for lease in ledger.overdue):
            return False
        self._check_at, before, ledger.overdue = now + _CHECK_SECONDS, ledger.overdue, {}
        has_limits = any(queue.config.max_trial_time for queue in ledger.queues.values())
        late = [lease for lease in ledger.leases.values() if _is_late(lease, now)] if has_limits else []
        for lease in late:
            job = lease.job
            if job.spec.adaptive:
                ledger.overdue[lease] = None
            elif job.spec.pinned:
                limit = format_duration(lease.time_limit)
                reason = f"it held its lease for longer than the max_trial_time of its queue, {limit}"
                self._table.end(job, "failed", reason, now)
            else:
                ledger.end(lease, Ending.TIMED_OUT)
        return ledger.overdue != before or len(late) > len(ledger.overdue)


def _is_late(lease: Lease, now: float) -> bool:
    """Until the driver of a restored lease has reported, the manager does not know which trial it runs."""
    is_running = (
        lease.slot == SlotActivity.RUNNING and lease.runs > 0 and not (lease.ending or lease.is_restored)
    )
    return is_running and 0 < lease.time_limit <= now - lease.since
