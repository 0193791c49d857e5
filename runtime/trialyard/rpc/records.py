"""The manager's views as the plain dicts that `status --json` prints and `ty.nodes` returns."""

from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any

from trialyard.model.quantities import add_into, plain
from trialyard.rpc import manager_pb2 as pb

Record = dict[str, Any]
ATTACHED, EXEC, SWEEP, SCRIPT = "attached", "exec", "sweep", "script"
"""The kinds of job. The last two are submitted."""
ACTIVE = ("waiting", "running", "paused")


def is_kept(job: pb.Job) -> bool:
    """Whether the head keeps its files until it is deleted."""
    return job.kind in (SWEEP, SCRIPT) or bool(job.spec.script)


def node_record(node: pb.Node) -> Record:
    spec, usage = node.spec, node.usage
    return {
        "name": spec.name,
        "state": node.state,
        "problem": node.problem or spec.driver_problem,
        "head": spec.ray_id == spec.head_id,
        "ip": spec.ip,
        "ray_node_id": spec.ray_id,
        "agent_pid": spec.agent_pid,
        "labels": dict(sorted(spec.labels.items())),
        "total": plain(spec.total),
        "available": plain(node.available),
        "reserved": plain(node.reserved),
        "outside": plain(node.outside),
        "usage": {
            "cpu_percent": usage.cpu_percent,
            "memory_bytes": usage.memory_bytes,
            "gpus": [{"id": g.id, "percent": g.percent, "memory_bytes": g.memory_bytes} for g in usage.gpus],
        },
        "gpus": [
            {
                "id": each,
                "model": model or None,
                "memory_bytes": size or None,
                "problem": node.gpu_problems.get(each, ""),
            }
            for each, model, size in zip_longest(spec.gpu_ids, spec.gpu_models, spec.gpu_memory_bytes)
        ],
        "driver_problem": spec.driver_problem,
        "memory_enforcement": node.memory_enforcement or None,
    }


def queue_record(queue: pb.Queue) -> Record:
    return {
        "name": queue.name,
        "guarantee": plain(queue.guarantee),
        "limit": plain(queue.limit),
        "weight": queue.weight,
        "max_priority": queue.max_priority if queue.HasField("max_priority") else None,
        "used": plain(queue.used),
        "users": list(queue.users) if queue.is_restricted else None,
        "user_limit": plain(queue.user_limit),
        "max_trial_time": queue.max_trial_time or None,
        "idle_gpu_timeout": queue.idle_gpu_timeout or None,
    }


def job_record(job: pb.Job) -> Record:
    return {
        "id": job.id,
        "name": job.spec.name,
        "state": job.state,
        "reason": job.reason or None,
        "queue": job.spec.options.queue,
        "priority": job.spec.options.priority,
        "adaptive": job.spec.adaptive,
        "running": job.running,
        "pending": job.pending,
        "waiting_reason": job.waiting_reason or None,
        "held": plain(job.held),
        "path": job.spec.path or None,
        "kind": job.kind or ATTACHED,
        "script": job.spec.script or None,
        "trials": job.spec.trials or None,
        "max_concurrent_trials": job.spec.max_concurrent_trials or None,
        "outside": plain(job.outside),
        "user": job.user or None,
        "submitted": job.submitted or None,
        "ended": job.ended or None,
    }


def measured_rates(size: pb.TrialSize) -> list[tuple[int, float]]:
    return sorted([*size.measured.rates.items(), *size.measured.expired.items()])


def size_record(size: pb.TrialSize) -> Record:
    return {
        "trial": size.trial,
        "size": size.size,
        "unit": size.unit,
        "reason": size.reason,
        "restart_seconds": size.measured.restart_seconds,
        "measured": measured_rates(size),
        "fitted": sorted(size.fitted.items()),
    }


def usage_record(entry: pb.UsageReport.Entry) -> Record:
    return {
        "name": entry.name,
        "cpu_hours": entry.cpu_hours,
        "gpu_hours": entry.gpu_hours,
        "gpu_hours_used": entry.gpu_hours_used if entry.HasField("gpu_hours_used") else None,
        "id": entry.job_id or None,
        "user": entry.user or None,
    }


def status_record(address: str, status: pb.Status) -> Record:
    return {
        "address": address,
        "manager_pid": status.manager_pid,
        "dashboard_url": status.dashboard_url,
        "nodes": [node_record(node) for node in status.nodes],
        "queues": [queue_record(queue) for queue in status.queues],
        "jobs": [job_record(job) for job in status.jobs],
    }


def summed(amounts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: dict[str, int] = {}
    for each in amounts:
        add_into(total, each)
    return total
