"""Queues' guarantees and limits. They are about amounts only, on whichever nodes."""

from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import NamedTuple

from trialyard.model.quantities import Amounts, add_into
from trialyard.scheduler.state import Job, Queue, Use


class Quota(Enum):
    LIMIT = auto()
    USER_LIMIT = auto()
    BORROWING = auto()
    """Non-adaptive work would borrow another queue's guarantee."""


class Excess(NamedTuple):
    resource: str
    quota: Quota


def add_use(use: Use, job: Job, amounts: Amounts, sign: int) -> None:
    add_into(use.total, amounts, sign)
    if not job.spec.adaptive:
        add_into(use.non_adaptive, amounts, sign)
    add_into(own := use.by_user.setdefault(user := job.owner.user, {}), amounts, sign)
    if not own:
        del use.by_user[user]


def covered(queue: Queue, amounts: Amounts, use: Amounts) -> bool:
    """Whether work of these amounts is within guarantee when its queue's use, the work included, is `use`."""
    guarantee = queue.config.guarantee
    return any(name in guarantee for name in amounts) and all(
        use.get(name, 0) <= units for name, units in guarantee.items()
    )


def within_guarantee(queue: Queue, amounts: Amounts) -> bool:
    """Whether more work of these amounts would be within the queue's guarantee."""
    return bool(queue.config.guarantee) and covered(queue, amounts, plus(queue.charged.total, amounts))


def plus(first: Amounts, second: Amounts) -> dict[str, int]:
    result = dict(first)
    add_into(result, second)
    return result


def unguaranteed(queues: Collection[Queue], capacity: Amounts, name: str) -> int | None:
    """How much of a resource nobody is guaranteed; None if no guarantee names it."""
    guaranteed = sum(queue.config.guarantee.get(name, 0) for queue in queues)
    return max(0, capacity.get(name, 0) - guaranteed) if guaranteed else None


def excess(
    queue: Queue, user: str, adaptive: bool, amounts: Amounts, uses: Mapping[Queue, Use], capacity: Amounts
) -> Excess | None:
    """What would forbid the user these amounts in the queue, on top of `uses`, which has every queue."""
    config, use = queue.config, uses[queue]
    for name, units in amounts.items():
        if name in config.limit and use.total.get(name, 0) + units > config.limit[name]:
            return Excess(name, Quota.LIMIT)
        if name in config.user_limit and use.of(user).get(name, 0) + units > config.user_limit[name]:
            return Excess(name, Quota.USER_LIMIT)
        beyond = use.non_adaptive.get(name, 0) + units - config.guarantee.get(name, 0)
        if adaptive or beyond <= 0 or (common := unguaranteed(uses.keys(), capacity, name)) is None:
            continue
        others = sum(
            max(0, other_use.non_adaptive.get(name, 0) - other.config.guarantee.get(name, 0))
            for other, other_use in uses.items()
            if other is not queue
        )
        if beyond + others > common:
            return Excess(name, Quota.BORROWING)
    return None


def exceeded(use: Amounts, limit: Amounts) -> set[str]:
    """The resources of which more is held than the limit allows, as after it was lowered."""
    return {name for name, units in limit.items() if use.get(name, 0) > units}
