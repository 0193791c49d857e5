"""The scheduler's wait reasons as text for people, and as messages for drivers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from trialyard.model.durations import format_duration
from trialyard.model.quantities import CPU, GPU, GPU_MEMORY, MEMORY, describe
from trialyard.model.specs import JobSpec
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler import waits
from trialyard.scheduler.waits import HolderStatus

_CAUSES_LISTED = 6
"""For each request shape. Rarer causes are summed up, so that an answer does not grow with the cluster."""
_HOLDERS_LISTED = 3

_KINDS: dict[type, pb.WaitCause.Kind.ValueType] = {
    waits.MissingNodes: pb.WaitCause.KIND_MISSING_NODES,
    waits.QueueLimit: pb.WaitCause.KIND_QUOTA,
    waits.UserLimit: pb.WaitCause.KIND_QUOTA,
    waits.AboveLimit: pb.WaitCause.KIND_QUOTA,
    waits.MayNotBorrow: pb.WaitCause.KIND_QUOTA,
    waits.WrongLabel: pb.WaitCause.KIND_LABEL,
    waits.TooSmall: pb.WaitCause.KIND_TOO_SMALL,
    waits.Draining: pb.WaitCause.KIND_DRAINING,
    waits.HasProblem: pb.WaitCause.KIND_NODE_PROBLEM,
    waits.Reserved: pb.WaitCause.KIND_RESERVED,
    waits.NoFit: pb.WaitCause.KIND_NO_FIT,
    waits.Held: pb.WaitCause.KIND_HELD,
}
_NOTES_WITHOUT_PRIORITY = {
    HolderStatus.ITSELF: "this job",
    HolderStatus.PINNED: "a reservation, held until its block ends",
    HolderStatus.EXEC: "a command, held until it exits",
}
"""For holders whose queue and priority say nothing about the wait."""
_STATUS_NOTES = {
    HolderStatus.ENDING: "; its processes are being ended",
    HolderStatus.SUSPENDED: "; its driver is suspended",
    HolderStatus.EVICTING: "; it has been asked to checkpoint",
    HolderStatus.WARNED: "; its GPUs are idle, and it has been told to give them up",
    HolderStatus.GIVES_WAY: "; it gives way as its trials end",
    HolderStatus.GUARANTEED: "; within its queue's guarantee",
    HolderStatus.STAYS: "",
}


def wait_text(job: JobSpec, wait: waits.Wait | None) -> str:
    """Empty if nothing waits. A job that holds all it asked for is simply running, so that is empty too."""
    if wait is None or isinstance(wait, waits.OwnSlots):
        return ""
    if isinstance(wait, waits.Suspended):
        return f"{job.name}: its driver is suspended, as by Ctrl-Z, and gets no slots until it carries on."
    if isinstance(wait, waits.Paused):
        return f"{job.name}: paused. `trialyard resume {wait.job_id}` carries on."
    if isinstance(wait, waits.NoDriver):
        full = f"The head runs {wait.max_drivers} such jobs, which is max_drivers in the cluster's file."
        why = full if wait.max_drivers else "The head's own node is not up."
        return f"{job.name}: waiting for its driver to be started, {_ordinal(wait.position)} in line. {why}"
    pinned = "1 command" if job.is_exec else "1 reservation"
    what = pinned if job.pinned else f"{wait.trials} trial{'s' * (wait.trials != 1)}"
    lines = [f"{job.name}: {what} waiting, {_ordinal(wait.position)} in line."]
    for shape in wait.shapes:
        if len(wait.shapes) == 1:
            lines[0] += f" Each needs {shape.request}."
        else:
            lines.append(f"Some need {shape.request}.")
        lines += [f"  {line}" for line in _cause_lines(shape.causes)]
    if wait.shares:
        lines.append(f"  {_shares_text(job.options.queue, wait.shares)}")
    if wait.needs_half_life:
        lines.append(
            "  a slot changes hands only if that evens the shares out; with fair_share_half_life in the "
            "cluster's file, users take turns"
        )
    return "\n".join(lines)


def _shares_text(queue: str, shares: Sequence[waits.UserShare]) -> str:
    parts = (
        f"{each.user or 'unknown'} holds {_percent(each.held)}"
        + f" + {_percent(each.past)} for past use" * bool(each.past)
        for each in shares
    )
    return f"shares in queue {queue}, of which the smallest goes first: {', '.join(parts)}"


def _percent(share: float) -> str:
    if 0 < share < 1e-6:
        return "under 0.0001%"
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def wait_causes(wait: waits.Wait | None) -> list[pb.WaitCause]:
    """Empty if nothing waits, if the wait has no detail, or if the driver, who reads these, is suspended."""
    if isinstance(wait, waits.OwnSlots):
        return [pb.WaitCause(kind=pb.WaitCause.KIND_OWN_SLOTS)]
    if isinstance(wait, waits.InQueue):
        return [message for shape in wait.shapes for message in _cause_messages(shape.causes)]
    return []


class _Summary(NamedTuple):
    """What a `WaitCause` message keeps of a cause."""

    kind: pb.WaitCause.Kind.ValueType
    holders: tuple[str, ...] = ()
    outside: bool = False


def _summary(cause: waits.Cause) -> _Summary:
    kind = _KINDS[type(cause)]
    if isinstance(cause, waits.Held | waits.QueueLimit | waits.UserLimit | waits.MayNotBorrow):
        outside = isinstance(cause, waits.Held) and (cause.outside or bool(cause.data_of))
        return _Summary(kind, tuple([holder.id for holder in cause.holders.first]), outside)
    return _Summary(kind, (cause.job_id,) if isinstance(cause, waits.Reserved) else ())


def _cause_messages(causes: Mapping[waits.Cause, int]) -> list[pb.WaitCause]:
    """Rare causes are merged by kind, never dropped: a driver must see that another job is in its way."""
    counts: Counter[_Summary] = Counter()
    for cause, nodes in causes.items():
        counts[_summary(cause)] += nodes
    ranked = counts.most_common()
    messages = [pb.WaitCause(nodes=nodes, **each._asdict()) for each, nodes in ranked[:_CAUSES_LISTED]]
    rare = ranked[_CAUSES_LISTED:]
    for kind in dict.fromkeys(each.kind for each, _ in rare):
        alike = {each: nodes for each, nodes in rare if each.kind == kind}
        holders = list(dict.fromkeys(holder for each in alike for holder in each.holders))[:_HOLDERS_LISTED]
        outside = any(each.outside for each in alike)
        messages.append(pb.WaitCause(kind=kind, nodes=sum(alike.values()), holders=holders, outside=outside))
    return messages


def _cause_lines(causes: Mapping[waits.Cause, int]) -> list[str]:
    living = sum(causes.values())
    if not living:
        return [_cause_text(cause) for cause in causes]
    # Causes that read the same, as with two holders of one name, share a line.
    counts: Counter[str] = Counter()
    for cause, nodes in causes.items():
        counts[_cause_text(cause)] += nodes
    listed = counts.most_common(_CAUSES_LISTED)
    lines = [f"{nodes} of {living} nodes: {text}" for text, nodes in listed]
    if rest := living - sum(nodes for _, nodes in listed):
        # A problem needs someone's attention, so it is not hidden among the nodes that are merely busy.
        problems = [_cause_text(cause) for cause in causes if isinstance(cause, waits.HasProblem)]
        unlisted = [text for text in problems if text not in dict(listed)]
        if with_problem := sum(counts[text] for text in unlisted):
            lines.append(
                f"{with_problem} of {living} nodes: {unlisted[0]}{' (and others)' * (len(unlisted) > 1)}"
            )
        if rest > with_problem:
            lines.append(f"{rest - with_problem} of {living} nodes: held by other jobs")
    return lines


def _cause_text(cause: waits.Cause) -> str:
    match cause:
        case waits.Held():
            holders = [_holders_text(cause.holders)] if cause.holders.first else []
            if cause.data_of:
                holders.append(f"the Ray Data tasks of {', '.join(cause.data_of)} (outside any lease)")
            if cause.outside:
                holders.append("Ray jobs outside trialyard")
            note = "; what is free is split over devices" if cause.split else ""
            return f"{_plural(cause.resource)} held by {' and '.join(holders)}{note}"
        case waits.MissingNodes(refusal, dead):
            lost = f" Dead: {', '.join(dead)}." if dead else ""
            return f"waiting for nodes to join: {refusal.splitlines()[0]}{lost}"
        case waits.QueueLimit():
            limit = describe({cause.resource: cause.limit})
            return f"queue {cause.queue} is at its limit of {limit}, held by {_holders_text(cause.holders)}"
        case waits.UserLimit():
            limit, held_by = describe({cause.resource: cause.limit}), _holders_text(cause.holders)
            user = cause.user or "unknown"
            return f"user {user} is at the user_limit of queue {cause.queue}, {limit}, held by {held_by}"
        case waits.AboveLimit():
            setting = "user_limit" if cause.is_user_limit else "limit"
            return (
                f"that is above the {setting} of queue {cause.queue}, which has been lowered to "
                f"{describe({cause.resource: cause.limit})}; it waits until that is raised, or until the job "
                "is moved to another queue"
            )
        case waits.MayNotBorrow():
            what, held_by = _plural(cause.resource), _holders_text(cause.holders)
            if not cause.guaranteed_to_others:
                return f"all the {what} are held by {held_by}"
            return (
                f"the rest of the {what} is guaranteed to other queues, and only adaptive work may "
                f"borrow it; what non-adaptive work may use is held by {held_by}"
            )
        case waits.WrongLabel(key, wanted):
            return f"label {key}={wanted} does not match"
        case waits.TooSmall(resource, total) if resource == GPU_MEMORY:
            return (
                f"too small, with {describe({resource: total})} on its largest device"
                if total
                else "no GPU whose memory is known"
            )
        case waits.TooSmall(resource, total):
            return f"too small, with {describe({resource: total})} in all"
        case waits.Draining():
            return "draining"
        case waits.HasProblem(problem):
            return f"has a problem: {problem}"
        case waits.Reserved():
            return f"free room is kept for {cause.job_name}, which is ahead in line"
        case waits.NoFit():
            return "free, but the rest of the request has no room elsewhere"


def _holders_text(holders: waits.Holders) -> str:
    more = [f"{holders.more} more"] if holders.more else []
    return ", ".join([*map(_holder_text, holders.first), *more]) or "nobody"


@lru_cache(maxsize=1024)
def _holder_text(holder: waits.Holder) -> str:
    user = f"user {holder.other_user}, " * bool(holder.other_user)
    limit = f"; max_trial_time is {format_duration(holder.time_limit)}" if holder.time_limit else ""
    if holder.status in _NOTES_WITHOUT_PRIORITY:
        return f"{holder.name} ({user}{_NOTES_WITHOUT_PRIORITY[holder.status]}{limit})"
    queue = f"queue {holder.other_queue}, " if holder.other_queue else ""
    adaptive, note = "adaptive" if holder.adaptive else "not adaptive", _STATUS_NOTES[holder.status]
    return f"{holder.name} ({user}{queue}priority {holder.priority}, {adaptive}{note}{limit})"


def _plural(name: str) -> str:
    return f"{name}s" if name in (CPU, GPU) else name if name == MEMORY else f"resource {name}"


def _ordinal(number: int) -> str:
    suffix = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{suffix}"
