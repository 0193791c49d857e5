"""Why each elastic trial of a job with a `progress_metric` has its size, for `why` and the job's page."""

from trialyard.model.slots import Order
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler.growth import COOLDOWN_SECONDS
from trialyard.scheduler.speedup import curve_of, size_to_keep, would_gain
from trialyard.scheduler.state import Job, Lease

_SHOWN = 20


def trial_sizes(job: Job) -> tuple[list[pb.TrialSize], int]:
    """Of the largest trials, in the order of their numbers, and how many others there are."""
    leases = [x for x in job.leases.values() if x.is_sized_by_gain and x.trial is not None and x.counted()]
    largest = sorted(leases, key=lambda lease: -lease.size)[:_SHOWN]
    return sorted(map(_size_of, largest), key=lambda each: each.trial), len(leases) - len(largest)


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
    if lease.ending:
        return "It is restarting at another size."
    if lease.order == Order.EVICT:
        return _coming_change(lease)
    speed, size = lease.speed, lease.size
    if not speed.rates:
        metric = lease.job.spec.progress_metric
        return (
            f"Its rate has yet to be measured, which takes a few reports in which {metric!r} grows. If this "
            "lasts, look for a warning in its driver's output."
        )
    if size not in dict(speed.rates):
        return "Its rate at this size has yet to be measured."
    if len(lease.pieces) == lease.ask.request.largest:
        return "That is the most that it asked for."
    if lease.awaits_others_since is not None:
        return "It is about to grow, once the trials that shrink for it have reached their checkpoints."
    if speed.expired and not would_gain(lease, speed.expired):
        return "It got little or no faster with more, so it has stopped growing. It may try again."
    if lease.growable_since is not None:
        return "It is about to grow."
    if would_gain(lease) and speed.attempt_seconds < COOLDOWN_SECONDS:
        return "It may gain from more, but has run for only a few seconds at this size."
    if would_gain(lease):
        return (
            "It may gain from more. The rest is beyond its limits, in use by work that has a better claim, "
            "or kept for a trial that grows at its next checkpoint."
        )
    curve = curve_of(lease)
    if any(value > curve.value(size) for each, value in curve.values.items() if each > size):
        return "It may gain a little from more, but for now not enough to pay for a resize."
    if speed.rates[-1][0] > size:
        return "It gets little or no faster with more, so it has stopped growing and given the rest back."
    return "Its curve has levelled off, so it has stopped growing."


def _coming_change(lease: Lease) -> str:
    size = len(lease.keep) - lease.ask.request.first_rank
    if size == lease.size:
        return "It grows at its next checkpoint."
    if size != size_to_keep(lease):
        change = f"shrinks to {size}" if lease.keep else "leaves"
        return f"It {change} at its next checkpoint, for {lease.preempted_by}."
    if size in dict(lease.speed.rates):
        return f"It is about as fast with {size}, so it gives the rest back at its next checkpoint."
    return f"It may be as fast with {size}, and tries that at its next checkpoint."
