"""The cluster and its jobs as text for people: what `status`, `jobs` and `why` print."""

import shutil
import textwrap
from collections.abc import Collection, Iterator, Mapping

from trialyard.client.following import title_of
from trialyard.model.durations import format_duration
from trialyard.model.messages import trial_id
from trialyard.model.quantities import CPU, GPU, MEMORY, format_amount, format_bytes
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.records import ACTIVE, Record, measured_rates
from trialyard.text import brief, counted, local_time, printable, printable_lines, table_lines

_ENDED_JOBS_SHOWN, _REASONS_SHOWN = 5, 20
_ID_LENGTH = len("GPU-12345678")
"""The start of a UUID, which is enough to tell a node's devices apart."""
_JOB_COLUMNS = "JOB NAME STATE QUEUE PRIO RUNNING PENDING KIND OUTSIDE USER SUBMITTED"
_QUEUE_EXTRAS = ("USER LIMIT", "MAX TRIAL TIME", "USERS", "IDLE GPU TIMEOUT")


def status_text(status: Record) -> str:
    nodes = [["NODE", "STATE", "RESOURCE", "TOTAL", "RESERVED", "OUTSIDE", "USED"]]
    for node in status["nodes"]:
        nodes += _node_rows(node)
    if not any(any(node["outside"].values()) for node in status["nodes"]):
        nodes = [row[:5] + row[6:] for row in nodes]
    queues = [["QUEUE", "WEIGHT", "USED", "GUARANTEE", "LIMIT", "MAX PRIORITY", *_QUEUE_EXTRAS]]
    for queue in status["queues"]:
        amounts = [_amounts(queue[key]) for key in ("used", "guarantee", "limit")]
        top = "-" if queue["max_priority"] is None else str(queue["max_priority"])
        longest, idle = (
            format_duration(queue[key]) if queue[key] else "-"
            for key in ("max_trial_time", "idle_gpu_timeout")
        )
        users = "-" if queue["users"] is None else brief(", ".join(queue["users"])) or "admins only"
        extras = _amounts(queue["user_limit"]), longest, users, idle
        queues.append([queue["name"], f"{queue['weight']:g}", *amounts, top, *extras])
    reasons = [job["waiting_reason"] for job in status["jobs"] if job["waiting_reason"]]
    more = len(reasons) - _REASONS_SHOWN
    living = [node for node in status["nodes"] if node["state"] != "dead"]
    problems = [wrapped(line) for node in living for line in problem_lines(node)]
    sections = [
        [f"Cluster at {status['address']}", f"Dashboard: {status['dashboard_url'] or 'none'}"],
        table_lines(nodes),
        *filter(None, [_gpu_lines(living), _enforcement_lines(living), problems]),
        table_lines(_without_empty(queues, _QUEUE_EXTRAS)),
        job_lines(status["jobs"]),
        *([wrapped(reason)] for reason in reasons[:_REASONS_SHOWN]),
        *[[f"{more:,} more wait. `trialyard why JOB` says for what."]] * (more > 0),
    ]
    return "\n\n".join("\n".join(section) for section in sections)


def problem_lines(node: Record) -> list[str]:
    name, lines = node["name"], []
    if node["problem"] != node["driver_problem"]:
        lines.append(f"Node {name} gets no work: {node['problem']}")
    if node["driver_problem"]:
        return [*lines, f"Node {name} gets no GPU work: {node['driver_problem']}"]
    unwell = (gpu for gpu in node["gpus"] if gpu["problem"])
    return lines + [f"GPU {gpu['id']} of node {name} gets no work: it {gpu['problem']}" for gpu in unwell]


def _gpu_lines(nodes: list[Record]) -> list[str]:
    """A row for the devices of a node that are alike. Those of which nothing is known have none."""
    rows = [["NODE", "MODEL", "MEMORY", "GPUS"]]
    for node in nodes:
        alike: dict[tuple[str, int | None], list[str]] = {}
        for gpu in (each for each in node["gpus"] if each["model"]):
            alike.setdefault((gpu["model"], gpu["memory_bytes"]), []).append(gpu["id"][:_ID_LENGTH])
        for (model, size), ids in alike.items():
            rows.append([node["name"], printable(model), format_bytes(size) if size else "-", " ".join(ids)])
    return table_lines(rows) if len(rows) > 1 else []


def _enforcement_lines(nodes: list[Record]) -> list[str]:
    lines = []
    for way, words in (
        ("cgroup", "a cgroup for each slot"),
        ("watch", "the agent's watch, since it may make no cgroup"),
    ):
        if names := [node["name"] for node in nodes if node["memory_enforcement"] == way]:
            lines.append(wrapped(f"Memory is enforced on {brief(', '.join(names), 200)} by {words}."))
    return lines


def job_lines(jobs: list[Record], with_all: bool = False) -> list[str]:
    ended = [job for job in jobs if job["state"] not in ACTIVE]
    rows = [_JOB_COLUMNS.split()]
    for job in [
        *(job for job in jobs if job["state"] in ACTIVE),
        *(ended if with_all else ended[-_ENDED_JOBS_SHOWN:]),
    ]:
        counts = [str(job[key]) for key in ("priority", "running", "pending")]
        kind = f"{'sweep' if job['path'] else 'trainer'} of {job['script']}" if job["script"] else job["kind"]
        later = (
            _amounts(job["outside"]),
            job["user"] or "-",
            local_time(job["submitted"]) if job["submitted"] else "-",
        )
        rows.append([job["id"], brief(job["name"], 26), job["state"], job["queue"], *counts, kind, *later])
    more = ["`trialyard jobs --all` lists the earlier ones too."] * (len(rows) - 1 < len(jobs))
    return [*table_lines(_without_empty(rows, ["OUTSIDE"])), *more] if jobs else ["No jobs."]


def _without_empty(rows: list[list[str]], optional: Collection[str]) -> list[list[str]]:
    """Leaves out the optional columns in which no row has a value."""
    columns = [each for each in zip(*rows, strict=True) if each[0] not in optional or set(each[1:]) - {"-"}]
    return list(map(list, zip(*columns, strict=True)))


def ending_text(job: pb.Job) -> str:
    return f"{title_of(job)} has ended: {job.state}. {printable_lines(job.reason)}".strip()


def size_lines(job: pb.Job) -> Iterator[str]:
    for each in job.sizes:
        yield f"  {trial_id(each.trial)} has {counted(each.size, each.unit)}. {each.reason}"
        if rates := measured_rates(each):
            curve = ", ".join(f"{float(f'{rate:.3g}'):,.15g} with {size}" for size, rate in rates)
            cost = f"A resize costs {each.measured.restart_seconds:.1f} s."
            yield f"    Measured {job.spec.progress_metric} a second: {curve}. {cost}"
    if job.sizes_left_out:
        yield f"  Smaller trials that are left out: {job.sizes_left_out:,}."


def wrapped(reason: str) -> str:
    lines = printable_lines(reason).split("\n")
    return "\n".join(
        textwrap.fill(
            line,
            shutil.get_terminal_size((100, 24)).columns,
            subsequent_indent="    ",
            break_on_hyphens=False,
        )
        for line in lines
    )


def _node_rows(node: Record) -> list[list[str]]:
    if node["state"] == "dead":
        return [[node["name"], "dead", *[""] * 5]]
    usage = node["usage"]
    used = {CPU: f"{usage['cpu_percent']:.0f}%", MEMORY: format_bytes(usage["memory_bytes"])}
    if usage["gpus"]:
        used[GPU] = " ".join(f"{gpu['percent']:.0f}%" for gpu in usage["gpus"])
    rows = []
    for name in node["total"]:
        amounts = [_number(name, node[key].get(name, 0)) for key in ("total", "reserved", "outside")]
        rows.append(["", "", name, *amounts, used.get(name, "-")])
    rows = rows or [["", "", *["-"] * 5]]
    rows[0][:2] = node["name"], node["state"]
    return rows


def _number(name: str, amount: float) -> str:
    return format_bytes(amount) if name == MEMORY and amount else f"{amount:g}"


def _amounts(amounts: Mapping[str, float]) -> str:
    return ", ".join(f"{format_amount(name, amount)} {name}" for name, amount in amounts.items()) or "-"
