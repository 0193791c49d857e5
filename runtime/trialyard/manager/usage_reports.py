"""What is worked out from the spans of usage: the answer to `trialyard usage`, and users' past use."""

from collections.abc import Callable, Iterable

from trialyard.manager.usage_table import Span
from trialyard.model.errors import InvalidRequestError
from trialyard.model.quantities import CPU, GPU, STEP
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler.past_use import Averages

_NO_OWNER, _EARLIER_JOBS = "(no owner)", "(earlier jobs)"
_EXACT_SECONDS = 180
"""A span from the finest tier is no longer than this. To cut a longer one in proportion is an estimate."""
_Group = tuple[str, int, str]
"""An entry's name, and if it is a job's, that job's number and owner."""
_GROUPS: dict[str, Callable[[Span], _Group]] = {
    "user": lambda span: (span.user or _NO_OWNER, 0, ""),
    "queue": lambda span: (span.queue, 0, ""),
    "job": lambda span: (span.name or _EARLIER_JOBS, span.job, span.user),
}


def usage_report(spans: Iterable[Span], by: str, since: float, until: float) -> pb.UsageReport:
    """The most GPU hours come first, and then the most CPU hours."""
    if not (group_of := _GROUPS.get(by)):
        raise InvalidRequestError(f"Usage is given by {', '.join(_GROUPS)}, not by {by!r:.200}.")
    report = pb.UsageReport()
    reserved: dict[_Group, list[float]] = {}
    used: dict[_Group, float] = {}
    for span in spans:
        start, end = span.start, span.end
        if end <= since or start >= until:
            continue
        part = 1 / 3600
        if start < since or end > until:
            part *= (min(end, until) - max(start, since)) / (end - start)
            report.is_estimate |= end - start > _EXACT_SECONDS
        hours = reserved.setdefault(group := group_of(span), [0, 0])
        hours[0] += span.gpu_seconds * part
        hours[1] += span.cpu_seconds * part
        if span.gpu_seconds_used is not None:
            used[group] = used.get(group, 0) + span.gpu_seconds_used * part
    for (name, job, user), (gpu, cpu) in sorted(reserved.items(), key=lambda pair: pair[1], reverse=True):
        job_id, measured = f"job-{job}" if job else "", used.get((name, job, user))
        report.entries.add(
            name=name, job_id=job_id, user=user, cpu_hours=cpu, gpu_hours=gpu, gpu_hours_used=measured
        )
    return report


def past_use(spans: Iterable[Span], now: float, half_life: float) -> Averages:
    """The moving averages of `scheduler/past_use.py`, as they would be had it been running all along."""
    averages: dict[tuple[str, str], dict[str, float]] = {}
    for span in spans:
        if (seconds := span.end - span.start) > 0:
            newest, oldest = max(0, now - span.end) / half_life, max(0, now - span.start) / half_life
            weight = (0.5**newest - 0.5**oldest) * STEP / seconds
            amounts = averages.setdefault((span.queue, span.user), {CPU: 0, GPU: 0})
            amounts[CPU] += span.cpu_seconds * weight
            amounts[GPU] += span.gpu_seconds * weight
    return averages
