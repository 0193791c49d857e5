"""Queues' guarantees and limits. They are about amounts only, on whichever nodes."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from trialyard.model.quantities import Amounts, add_into
from trialyard.scheduler.state import Job, Queue, Use


class Excess(NamedTuple):
    resource: str
    borrowing: bool
    """True if non-adaptive work would borrow another queue's guarantee; false if the limit is passed."""


def add_use(use: Use, job: Job, amounts: Amounts, sign: int) -> None:
    add_into(use.total, amounts, sign)
    if not job.spec.adaptive:
        add_into(use.non_adaptive, amounts, sign)


def covered(queue: Queue, amounts: Amounts, use: Amounts) -> bool:
    """Whether work of these amounts is within guarantee when its queue's use, the work included, is `use`."""
    guarantee = queue.config.guarantee
    return any(name in guarantee for name in amounts) and all(
        use.get(name, 0) <= units for name, units in guarantee.items()
    )


def within_guarantee(queue: Queue, amounts: Amounts) -> bool:
    """Whether more work of these amounts would be within the queue's guarantee."""
    return bool(queue.config.guarantee) and covered(queue, amounts, plus(queue.charged.total, amounts))


def plus(first: Amounts, second: Amounts, sign: int = 1) -> dict[str, int]:
    result = dict(first)
    add_into(result, second, sign)
    return result


def unguaranteed(queues: Collection[Queue], capacity: Amounts, name: str) -> int | None:
    """How much of a resource nobody is guaranteed; None if no guarantee names it."""
    guaranteed = sum(queue.config.guarantee.get(name, 0) for queue in queues)
    return max(0, capacity.get(name, 0) - guaranteed) if guaranteed else None


def excess(
    queue: Queue, adaptive: bool, amounts: Amounts, uses: Mapping[Queue, Use], capacity: Amounts
) -> Excess | None:
    """What would forbid the queue these amounts on top of `uses`, which has every queue."""
    config, use = queue.config, uses[queue]
    for name, units in amounts.items():
        if name in config.limit and use.total.get(name, 0) + units > config.limit[name]:
            return Excess(name, borrowing=False)
        beyond = use.non_adaptive.get(name, 0) + units - config.guarantee.get(name, 0)
        if adaptive or beyond <= 0 or (common := unguaranteed(uses.keys(), capacity, name)) is None:
            continue
        others = sum(
            max(0, other_use.non_adaptive.get(name, 0) - other.config.guarantee.get(name, 0))
            for other, other_use in uses.items()
            if other is not queue
        )
        if beyond + others > common:
            return Excess(name, borrowing=True)
    return None
