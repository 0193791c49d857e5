"""The first step of a pass: asks back the leases that must go whether or not another job waits for them."""

from trialyard.model.slots import Order
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.projection import PlannedOrder, ProjectedState
from trialyard.scheduler.quota import add_use, exceeded
from trialyard.scheduler.state import Lease, Queue, Use, amounts_of


class Recalls:
    def __init__(self, ledger: Ledger, projected: ProjectedState) -> None:
        self._ledger, self._projected = ledger, projected

    def run(self) -> None:
        self._clear_draining_nodes()
        self._recall_from_steered_jobs()
        for lease in self._ledger.overdue:
            self._recall(lease, "its queue's max_trial_time")
        if self._ledger.has_quotas:
            self._recall_beyond_limits()
        self._clear_nodes_with_problems()

    def _clear_draining_nodes(self) -> None:
        for node in self._ledger.draining:
            for lease in node.leases.values():
                self._recall(lease, f"the drain of node {node.spec.name}")

    def _recall_from_steered_jobs(self) -> None:
        for job in list(self._ledger.to_recall):
            leases = [each for each in job.leases.values() if job.controls.paused or each.over_quota]
            for lease in leases:
                self._recall(
                    lease, "a pause of its job" if job.controls.paused else "a move to another queue"
                )
            if not leases:
                del self._ledger.to_recall[job]

    def _recall(self, lease: Lease, cause: str) -> None:
        """An adaptive trial checkpoints and leaves, and any other finishes."""
        if not lease.ending and not lease.job.spec.pinned:
            evict = PlannedOrder(Order.EVICT, True, preempted_by=cause)
            self._projected.plan_order(
                lease, evict if lease.job.spec.adaptive else PlannedOrder(Order.RETURN)
            )

    def _recall_beyond_limits(self) -> None:
        """While a queue or a user holds more than a limit that was lowered, no slot of theirs starts a trial.

        Those that finish first are handed back, and the rest carry on once the limit holds. Leases that have
        moved in with their job are recalled by themselves, and must not hold up the others.
        """
        for queue in self._ledger.queues.values():
            if _exceeded_limits(queue, queue.charged):
                leases = [x for x in self._ledger.leases.values() if x.job.queue is queue and not x.ending]
                staying = Use()
                for lease in (x for x in leases if not x.over_quota):
                    add_use(staying, lease.job, amounts_of(lease.pieces), 1)
                beyond = _exceeded_limits(queue, staying)
                for lease in (x for x in leases if not x.job.spec.pinned):
                    if not beyond.get(lease.job.user, set()).isdisjoint(lease.ask.amounts):
                        self._projected.plan_order(lease, PlannedOrder(Order.RETURN))

    def _clear_nodes_with_problems(self) -> None:
        """No trial is interrupted: the problem may pass, and the node may be unable to store a checkpoint."""
        for node in self._ledger.with_problem:
            unwell = {(node.spec.name, index) for index in node.gpu_problems}
            for lease in node.leases.values():
                if (node.problem or unwell.intersection(lease.gpus)) and not (
                    lease.ending or lease.job.spec.pinned
                ):
                    self._projected.plan_order(lease, PlannedOrder(Order.RETURN))


def _exceeded_limits(queue: Queue, use: Use) -> dict[str, set[str]]:
    """By user, the resources of which they or the whole queue hold too much. Others are left out."""
    config = queue.config
    if not ((by_all := exceeded(use.total, config.limit)) or config.user_limit):
        return {}
    by_user = {user: by_all | exceeded(held, config.user_limit) for user, held in use.by_user.items()}
    return {user: names for user, names in by_user.items() if names}
