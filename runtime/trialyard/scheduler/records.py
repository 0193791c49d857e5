"""The core's state as plain data, which is what the manager stores and a restart reads back."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from trialyard.model.job_updates import Controls, Progress
from trialyard.model.options import Options
from trialyard.model.quantities import GPU, make_bundle
from trialyard.model.queues import QueueConfig
from trialyard.model.request import Request
from trialyard.model.slots import Ending, Order, SlotActivity
from trialyard.model.specs import JobSpec, NodeSpec, Owner, Submission
from trialyard.scheduler.core import Core
from trialyard.scheduler.free_resources import Piece
from trialyard.scheduler.ledger import Decisions, Ledger
from trialyard.scheduler.state import Ask, DriverState, Hosting, Job, Lease, Node, NodeState, Queue

Record = dict[str, Any]
Row = tuple[str, str, Record | None]
"""A kind, a key, and the record to put there; None deletes."""


def rows_for(core: Core, decisions: Decisions, now: float) -> list[Row]:
    """To be applied in order, in one transaction."""
    rows: list[Row] = [
        ("node", each.spec.name, None) if isinstance(each, Node) else ("job", str(each.number), None)
        for each in decisions.forgotten
    ]
    rows += [
        ("node", node.spec.name, {"spec": asdict(node.spec), "state": node.state}) for node in decisions.nodes
    ]
    rows += [("job", str(job.number), job_to_record(job)) for job in decisions.jobs]
    rows += [("lease", str(lease.id), _lease_record(lease)) for lease in decisions.leases]
    rows += [("lease", str(lease.id), None) for lease in decisions.freed]
    counters = {"next_lease": core.ledger.next_lease, "next_job": core.ledger.next_job, "now": now}
    return [*rows, ("counters", "", counters)]


def restore(queues: Mapping[str, QueueConfig], stored: Iterable[tuple[str, Record]]) -> tuple[Core, float]:
    """The core as it was, from (kind, record) pairs, and the time at which its clock goes on."""
    records: dict[str, list[Record]] = defaultdict(list)
    for kind, record in stored:
        records[kind].append(record)
    core = Core(queues)
    ledger, now = core.ledger, 0.0
    for record in records["counters"]:
        ledger.next_lease, ledger.next_job, now = record["next_lease"], record["next_job"], record["now"]
    for record in records["node"]:
        tuples = {name: tuple(record["spec"].get(name, ())) for name in _NODE_TUPLES}
        spec = NodeSpec(**record["spec"] | tuples)
        ledger.set_state(ledger.add_node(spec), NodeState(record["state"]))
    for record in sorted(records["job"], key=lambda record: record["number"]):
        ledger.jobs[record["number"]] = job_from_record(record, ledger.queues)
    for record in sorted(records["lease"], key=lambda record: record["id"]):
        _restore_lease(ledger, record)
    core.resume(now)
    return core, now


_NODE_TUPLES = ("gpu_ids", "temp_folders", "gpu_models", "gpu_memory_bytes")
_JOB_FIELDS = (
    "number",
    "submitted_at",
    "outcome",
    "outcome_reason",
    "abandoned",
    "revision",
    "running",
    "pending",
)
_LATER_JOB_FIELDS = (
    "exit_status",
    "applied",
    "on_head",
    "submitted_unix",
    "ended_unix",
    "is_past",
    "fitted",
    "driver_node_name",
)
"""Older formats lack these, and a job's owner, controls, progress and hosting."""
_HOSTING_FIELDS = ("drivers", "crashes", "has_run", "is_due", "trials_left")
_LEASE_FIELDS = ("id", "granted_at", "since", "deadline")
_LATER_LEASE_FIELDS = (
    "over_quota",
    "charged_unix",
    "limit_at_start",
    "runs",
    "is_warned",
    "ending_reason",
    "preempted_by",
)


def job_to_record(job: Job) -> Record:
    asks = [
        {"shape": ask.shape, "request": vars(ask.request), "wanted": ask.wanted, "refusal": ask.refusal}
        for ask in job.asks.values()
    ]
    spec = vars(job.spec) | {"options": vars(job.spec.options)}
    record = {name: getattr(job, name) for name in (*_JOB_FIELDS, *_LATER_JOB_FIELDS)}
    if job.controls.revision:
        record["controls"] = vars(job.controls)
    if job.progress.total:
        record["progress"] = job.progress._asdict()
    if hosting := job.hosting:
        record["hosting"] = {name: getattr(hosting, name) for name in (*_HOSTING_FIELDS, "driver")}
        record["submission"] = asdict(hosting.submission)
    return record | {"spec": spec, "owner": vars(job.owner), "asks": asks, "feasible": sorted(job.feasible)}


def job_from_record(record: Record, queues: dict[str, Queue]) -> Job:
    stored = record["spec"]
    given = tuple(stored.get("given_options", ()))
    spec = JobSpec(**stored | {"options": Options(**stored["options"]), "given_options": given})
    # A queue that has left the configuration lives on for its old jobs, but takes no new ones.
    name = spec.options.queue
    queue = queues[name] = queues.get(name) or Queue(name, QueueConfig(), retired=True)
    job = Job(spec=spec, queue=queue, feasible=set(record["feasible"]), **{k: record[k] for k in _JOB_FIELDS})
    job.exit_status, job.owner = int(job.outcome != "finished"), Owner(**record.get("owner", {}))
    for name in record.keys() & _LATER_JOB_FIELDS:
        setattr(job, name, record[name])
    job.progress = Progress(**record.get("progress", {}))
    if controls := record.get("controls"):
        job.controls = Controls(**controls | {"stopped": tuple(controls["stopped"])})
    if hosting := record.get("hosting"):
        submitted = record["submission"]
        submission = Submission(
            **submitted | {"request": submitted["request"] and _request(submitted["request"])}
        )
        job.hosting = Hosting(submission, **hosting | {"driver": DriverState(hosting["driver"])})
    for each in record["asks"]:
        request = _request(each["request"])
        job.asks[each["shape"]] = Ask(job, each["shape"], request, each["wanted"], refusal=each["refusal"])
    job.note_fitted(job.asks.values())
    return job


def _request(record: Record) -> Request:
    bundles = tuple(make_bundle(dict(bundle)) for bundle in record["bundles"])
    selector = tuple((key, value) for key, value in record["selector"])
    fields: Record = record | {"bundles": bundles, "selector": selector}
    return Request(**fields)


def _lease_record(lease: Lease) -> Record:
    return {name: getattr(lease, name) for name in (*_LEASE_FIELDS, *_LATER_LEASE_FIELDS)} | {
        "job": lease.job.number,
        "owed": lease.is_spared_while_starting,
        "shape": lease.ask.shape,
        "pieces": [(piece.node, piece.devices) for piece in lease.pieces],
        "gpu_amounts": [dict(piece.bundle).get(GPU, 0) for piece in lease.pieces],
        "order": lease.order,
        "keep": lease.keep,
        "ending": lease.ending,
        "lost": sorted(lease.lost),
    }


def _restore_lease(ledger: Ledger, record: Record) -> None:
    ask = ledger.jobs[record["job"]].asks[record["shape"]]
    # Only a request by GPU memory needs the amounts, and older formats, which lack them, have none such.
    bundles = ask.request.as_granted(record.get("gpu_amounts") or [0] * len(record["pieces"])).bundles
    places = zip(bundles, record["pieces"], strict=True)
    lease = Lease(
        ask=ask,
        pieces=tuple(Piece(node, bundle, tuple(devices)) for bundle, (node, devices) in places),
        slot=SlotActivity.RUNNING,  # The safe guess, until its driver says.
        order=Order(record["order"]),
        keep=tuple(record["keep"]),
        ending=Ending(record["ending"]) if record["ending"] else None,
        lost=set(record["lost"]),
        is_restored=True,
        is_spared_while_starting=record["owed"],
        **{name: record[name] for name in (*_LEASE_FIELDS, *record.keys() & _LATER_LEASE_FIELDS)},
    )
    if lease.ending:
        lease.uncleaned = set(lease.nodes) - lease.lost
    ledger.enter(lease)
