"""Why each elastic trial of a job with a `progress_metric` has its size, for `why` and the job's page."""

from typing import Any

from trialyard.model.slots import Order
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler.speedup import curve_of, resize_cost
from trialyard.scheduler.state import Job, Lease

_SHOWN = 20


def trial_sizes(job: Job) -> tuple[list[pb.TrialSize], int]:
    """Of the largest trials, in the order of their numbers, and how many others there are."""
    leases = [x for x in job.leases.values() if x.is_sized_by_gain and x.trial is not None and x.counted()]
    largest = sorted(leases, key=lambda lease: -lease.size)[:_SHOWN]
    return sorted(map(_size_of, largest), key=lambda each: each.trial), len(leases) - len(largest)


def size_record(size: pb.TrialSize) -> dict[str, Any]:
    return {
        "trial": size.trial,
        "size": size.size,
        "unit": size.unit,
        "reason": size.reason,
        "restart_seconds": size.measured.restart_seconds,
        "measured": sorted(size.measured.rates.items()),
        "fitted": sorted(size.fitted.items()),
    }


def _size_of(lease: Lease) -> pb.TrialSize:
    curve = curve_of(lease)
    return pb.TrialSize(
        trial=lease.trial or 0,
        size=lease.size,
        unit="learner" if lease.ask.request.first_rank else "replica",
        reason=_reason(lease),
        measured=convert.speed_to(lease.speed),
        fitted={size: curve.rate(size) for size in curve.values if lease.speed.rates},
    )


def _reason(lease: Lease) -> str:
    request, rates, size, curve = lease.ask.request, dict(lease.speed.rates), lease.size, curve_of(lease)
    if lease.ending:
        return "It is restarting at another size."
    if lease.order == Order.EVICT and len(lease.keep) == len(lease.pieces):
        return "It grows at its next checkpoint."
    if lease.order == Order.EVICT:
        change = f"shrinks to {len(lease.keep) - request.first_rank}" if lease.keep else "leaves"
        return f"It {change} at its next checkpoint, for {lease.preempted_by}."
    if size not in rates:
        return "Its rate at this size has yet to be measured."
    if len(lease.pieces) == request.largest:
        return "That is the most that it asked for."
    worth = curve.value(size) + resize_cost(lease.speed)
    if any(value > worth for each, value in curve.values.items() if each > size):
        return "It would gain from more, but no more is free for it, or other trials gain more."
    if max(rates) > size:
        return "It gets little or no faster with more, so it has stopped growing and given the rest back."
    return "More would not make it enough faster to pay for a resize, so it has stopped growing."
