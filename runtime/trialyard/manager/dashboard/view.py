"""The cluster as the plain data that the page draws. Amounts are in users' terms, and jobs are numbers."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from trialyard.manager.dashboard.history import History
from trialyard.manager.dashboard.source import MeasuredNode, Source, Totals
from trialyard.model.quantities import CPU, GPU, GPU_MEMORY, MEMORY, STEP, describe, from_units
from trialyard.rpc.waits import wait_text
from trialyard.scheduler.state import Job, Node, Queue

IDLE_SECONDS = 10
"""How long a GPU must be both reserved and quiet to count as idle."""
RUNNING_JOBS, WAITING_JOBS, ENDED_JOBS = 100, 100, 10
_OUTSIDE = 0
_NODES_WALKED = 1200
"""A full explanation walks every node, so only the first jobs in the list get one."""

Record = dict[str, Any]


def cluster_view(source: Source, history: History) -> Record:
    ledger, totals = source.core.ledger, Totals(source)
    by_state: dict[str, list[Job]] = {}
    for job in ledger.jobs.values():
        by_state.setdefault(job.state, []).append(job)
    jobs = _jobs(source, history, by_state)
    queued = Counter(job.queue for job in {ask.job for ask in ledger.pending.waiting()})
    holders = {job.number: job.spec.name for job in ledger.jobs.values() if job.leases}
    return {
        "now": history.clock(),
        "totals": [_total(totals, name) for name in (GPU, CPU, MEMORY) if name in totals.capacity],
        "custom_totals": [_total(totals, name) for name in _custom(totals.capacity)],
        "nodes": [
            _node(node, source.agents.get(node.spec.ray_id), source.now) for node in ledger.nodes.values()
        ],
        "names": holders | {_OUTSIDE: "plain Ray jobs"},
        "queues": [
            _queue(queue, totals, queued[queue], is_alone=len(ledger.queues) == 1)
            for queue in ledger.queues.values()
            if not queue.retired or queue.allocated.total
        ],
        "jobs": jobs,
        "jobs_left_out": len(ledger.jobs) - len(jobs),
        "job_states": {state: len(each) for state, each in by_state.items()},
        "interruptions": [each._asdict() for each in history.interruptions],
    }


def _custom(amounts: Mapping[str, int]) -> list[str]:
    return sorted(amounts.keys() - {GPU, CPU, MEMORY, GPU_MEMORY})


def _total(totals: Totals, name: str) -> Record:
    return {
        "name": name,
        "capacity": from_units(totals.capacity[name]),
        "reserved": from_units(totals.reserved.get(name, 0)),
        "outside": from_units(totals.outside.get(name, 0)),
        "used": round(totals.used[name] / STEP, 1) if name in totals.used else None,
    }


def _node(node: Node, agent: MeasuredNode | None, now: float) -> Record:
    spec, usage = node.spec, agent.usage if agent else None
    held: dict[str | int, dict[int, int]] = {}
    """By a resource's name or a GPU's position, and then by job."""
    granted: dict[int, float] = {}
    for lease in node.leases.values():
        number = lease.job.number
        for where, bundle, devices in lease.pieces:
            for name, units in bundle if where == spec.name else ():
                for key in devices if name == GPU else (name,):
                    shares = held.setdefault(key, {})
                    shares[number] = shares.get(number, 0) + (min(units, STEP) if name == GPU else units)
                for device in devices:
                    granted.setdefault(device, lease.granted_at)
    if node.outside or node.outside_gpus:
        guessed = zip(node.free.devices, node.unused().devices, strict=True)
        outside: dict[str | int, int] = {
            n: ours - left for n, (ours, left) in enumerate(guessed) if ours > left
        }
        for key, units in (outside | dict(node.outside.items())).items():
            shares = held.setdefault(key, {})
            # Whose worker is on which device is not known, so a GPU is a job's only if no other can hold it.
            for job, its in node.outside_by_job.items():
                is_all = its.get(GPU) == node.outside.get(GPU)
                if part := its.get(key, 0) if isinstance(key, str) else units * is_all:
                    shares[job.number] = shares.get(job.number, 0) + part
                    units -= part
            if units > 0:
                shares[_OUTSIDE] = units

    def holders(key: str | int) -> list[tuple[int, float]]:
        return [(job, from_units(units)) for job, units in held[key].items()] if key in held else []

    record: Record = {
        "name": spec.name,
        "state": node.state,
        "problem": node.problem,
        "labels": " ".join(f"{key}={value}" for key, value in spec.labels.items()),
        "gpus": [],
        "driver_problem": spec.driver_problem,
        "custom": [
            {"name": name, "total": from_units(spec.total[name]), "holders": holders(name)}
            for name in _custom(spec.total)
        ],
    }
    for name in (CPU, MEMORY):
        if total := spec.total.get(name):
            used = usage and (usage.cpu_percent if name == CPU else 100 * STEP * usage.memory_bytes / total)
            percent = None if used is None else min(100, round(used))
            record[name] = {"total": from_units(total), "holders": holders(name), "used": percent}
    percents = {gpu.id: round(gpu.percent) for gpu in usage.gpus if gpu.HasField("percent")} if usage else {}
    for device in range(len(node.free.devices)):
        name = spec.gpu_id(device)
        gpu: Record = {"id": name, "holders": holders(device), "used": percents.get(name)}
        if spec.gpu_models:
            gpu["model"] = spec.gpu_models[device]
        if spec.gpu_memory_bytes:
            gpu["memory_bytes"] = spec.gpu_memory_bytes[device]
        if device in node.gpu_problems:
            gpu["problem"] = node.gpu_problems[device]
        if agent and device in granted and device in node.quiet_since:
            seconds = now - max(granted[device], node.quiet_since[device])
            gpu["idle"] = round(seconds) if seconds >= IDLE_SECONDS else 0
        record["gpus"].append(gpu)
    return record


def _queue(queue: Queue, totals: Totals, waiting: int, is_alone: bool) -> Record:
    config, used = queue.config, queue.allocated.total

    def borrowed(name: str) -> int:
        """What a guarantee does not name, such as the CPUs beside guaranteed GPUs, goes with what it does."""
        if is_alone or (config.guarantee and name not in config.guarantee):
            return 0
        return max(0, used.get(name, 0) - config.guarantee.get(name, 0))

    resources = [
        {
            "name": name,
            "capacity": from_units(totals.capacity.get(name, 0)),
            "used": from_units(used.get(name, 0)),
            "borrowed": from_units(borrowed(name)),
            "guarantee": from_units(config.guarantee[name]) if name in config.guarantee else None,
            "limit": from_units(config.limit[name]) if name in config.limit else None,
        }
        for name in sorted({*used, *config.guarantee, *config.limit})
    ]
    return {"name": queue.name, "weight": config.weight, "waiting": waiting, "resources": resources}


def _jobs(source: Source, history: History, by_state: dict[str, list[Job]]) -> list[Record]:
    ledger, explainer = source.core.ledger, source.core.explainer()
    running = sorted(by_state.get("running", []), key=lambda job: -job.share)[:RUNNING_JOBS]
    waiting = sorted(by_state.get("waiting", []), key=lambda job: -job.priority)[:WAITING_JOBS]
    waiting += by_state.get("paused", [])[:WAITING_JOBS]
    ended = [job for job in ledger.jobs.values() if job.outcome and not job.is_past]
    ended = sorted(ended, key=lambda job: job.ended_unix)[-ENDED_JOBS:]
    reasons, budget = {job: job.outcome_reason for job in ended}, _NODES_WALKED
    for job in waiting + running:
        if reason := wait_text(job.spec, explainer.explain(job, budget > 0)):
            reasons[job] = reason.removeprefix(f"{job.spec.name}: ")
            budget -= len(ledger.nodes) + 20
    return [
        job_summary(job)
        | {
            "reason": reasons.get(job, ""),
            "best": history.jobs[job].best.points(),
            "leases": history.jobs[job].leases.points(),
        }
        for job in [*sorted(running, key=lambda job: job.number), *waiting, *reversed(ended)]
    ]


def job_summary(job: Job) -> Record:
    progress = job.progress
    return {
        "number": job.number,
        "id": job.id,
        "name": job.spec.name,
        "user": job.user,
        "state": job.state,
        "reason": job.outcome_reason,
        "queue": job.queue.name,
        "priority": job.priority,
        "adaptive": job.spec.adaptive,
        "holds": describe(job.charged) if job.charged else "",
        "running": job.running,
        "total": max(progress.total, job.trials * (not job.outcome)) if job.needs_driver else progress.total,
        "done": progress.done,
        "failed": progress.failed,
        "metric": progress.metric,
        "score": progress.best,
        "best_is_unfinished": progress.best_is_unfinished,
        "submitted": job.submitted_unix or None,
        "ended": job.ended_unix or None,
    }
