"""What becomes of leases between two passes, as drivers and agents report on them."""

from trialyard.model.slots import Ending, Order, SlotActivity
from trialyard.scheduler.events import SlotReport
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.state import Job, Lease, Node, NodeState, amounts_of


class LeaseTable:
    def __init__(self, ledger: Ledger) -> None:
        self.changed = False
        """Something has happened since the last pass that calls for another."""
        self.unattended: frozenset[int] = frozenset()
        """As in `events.SlotsUnattended`."""
        self._ledger = ledger
        self._successors: set[Lease] = set()

    def take_successors(self) -> set[Lease]:
        """The leases that have followed a resize since the last call."""
        successors, self._successors = self._successors, set()
        return {lease for lease in successors if not lease.ending}

    def cleaned(self, lease: Lease, node: Node, now: float) -> None:
        if not lease.ending:
            return
        lease.uncleaned.discard(node.spec.name)
        if lease.uncleaned:
            if node.state == NodeState.DEAD:
                self._ledger.leave(lease, node)
            return
        self._ledger.free(lease)
        self.changed = True
        if lease.keep:
            self._grant_successor(lease, now)

    def _grant_successor(self, old: Lease, now: float) -> None:
        """Grants the lease that follows a resize, on the pieces that the old one kept.

        This happens before the pass, so that no other job can take those pieces from a trial that only
        shrank.
        """
        ledger, kept = self._ledger, old.counted()
        if (
            old.ask.unmet
            and ledger.fits(kept)
            and not ledger.excess(old.job.queue, old.job.user, True, amounts_of(kept))
        ):
            self._successors.add(lease := ledger.grant(old.ask, kept, now))
            lease.trial, lease.speed, lease.target_size = old.trial, old.speed, old.target_size
            lease.has_shrunk = lease.size < old.size

    def returned(self, lease: Lease) -> None:
        if lease.order == Order.EVICT:
            self._ledger.end(lease, Ending.RESIZED if lease.keep else Ending.PREEMPTED)
        else:
            self._ledger.end(lease, Ending.RECALLED if lease.order else Ending.RETURNED)
        self.changed = True

    def end_unattended(self, job: Job) -> None:
        """Ends the leases of a suspended job that run no trial, since its driver cannot hand them back.

        A stopped driver cannot report that a trial has ended either, so for a slot that it last reported as
        running, only the head's list of unattended slots can tell.
        """
        if job.spec.pinned:
            return
        for lease in job.leases.values():
            if not lease.ending and (lease.slot != SlotActivity.RUNNING or lease.id in self.unattended):
                self._ledger.end(lease, Ending.UNATTENDED)
                self.changed = True

    def note_slot(self, lease: Lease, report: SlotReport, now: float) -> None:
        if report.runs > lease.runs or report.state == SlotActivity.RUNNING != lease.slot:
            self._note_trial_began(lease, report.runs, now)
        lease.is_restored = False
        self.changed |= report.state != lease.slot
        lease.slot, lease.runs = report.state, report.runs
        if report.trial is not None:
            lease.trial = report.trial
        if report.speed is not None and report.speed != lease.speed:
            lease.speed, self.changed = report.speed, True
        if lease.slot == SlotActivity.IDLE and not lease.job.spec.pinned:
            self._ledger.idle[lease] = None
        else:
            self._ledger.idle.pop(lease, None)

    def _note_trial_began(self, lease: Lease, runs: int, now: float) -> None:
        """Storing every start would cost a write for each trial. So only the first is stored, which is the
        only one of a long job, and any that has another limit than the one before.
        """
        # A trial that a restarted manager hears of may be older than the queue's present limit.
        limit = lease.limit_at_start if lease.is_restored else lease.job.queue.config.max_trial_time
        if limit != lease.limit_at_start or (limit and runs == 1):
            self._ledger.decisions.leases[lease] = None
        lease.since, lease.limit_at_start = now, limit
