"""Checks what agents and drivers report, and turns it into the scheduler's events."""

import math

from trialyard.manager.peers import JobPeer
from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError
from trialyard.model.job_updates import Progress
from trialyard.model.slots import Ending, SlotActivity
from trialyard.model.specs import NodeSpec
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler import events

_SLOT_STATES = {state.value: state for state in SlotActivity}
_OUTCOMES = ("finished", "failed", "cancelled")
_ENDINGS_BY_AGENTS = (Ending.OUT_OF_MEMORY, Ending.GPU_LOST, Ending.REBOOKED)


def findings_from(node: NodeSpec, findings: pb.Findings) -> events.NodeFindings:
    if any(each.ending not in _ENDINGS_BY_AGENTS for each in findings.leases_to_end):
        raise InvalidRequestError(f"An agent ends a lease as one of {', '.join(_ENDINGS_BY_AGENTS)}.")
    return events.NodeFindings(
        node.ray_id,
        dict(findings.gpu_problems),
        dict(findings.outside_gpus),
        [
            (x.lease, Ending(x.ending), convert.text_from(x.reason, "a reason"))
            for x in findings.leases_to_end
        ],
        findings.memory_enforcement[: limits.NAME_LENGTH],
    )


def _progress_from(report: pb.JobReport) -> Progress | None:
    """None if it tells of none, as a driver does until it has read its experiment."""
    if not (given := report.progress).total:
        return None
    best = given.best if given.HasField("best") and math.isfinite(given.best) else None
    metric = given.metric[: limits.NAME_LENGTH]
    return Progress(given.total, given.done, given.failed, metric, best, given.best_is_unfinished)


def end_from(peer: JobPeer, report: pb.JobReport) -> events.JobEnded:
    if report.outcome not in _OUTCOMES:
        raise InvalidRequestError(f"A job's outcome is one of {', '.join(_OUTCOMES)}.")
    reason, progress = convert.text_from(report.reason, "a job's reason"), _progress_from(report)
    status = report.exit_status if report.HasField("exit_status") else None
    if report.outcome == "finished" and progress and progress.failed:
        reason, status = f"{reason} {progress.failed:,} of {progress.done:,} trials failed.".strip(), 1
    return events.JobEnded(
        peer.job.number, report.outcome, reason, status, peer.spec.driver, report.applied, progress
    )


def _slot_from(slot: pb.SlotReport) -> events.SlotReport:
    trial = slot.trial if slot.HasField("trial") else None
    speed = convert.speed_from(slot.speed) if slot.HasField("speed") else None
    return events.SlotReport(slot.lease, _SLOT_STATES[slot.state], slot.runs, trial, speed)


def update_from(peer: JobPeer, report: pb.JobReport) -> events.JobUpdated:
    limits.check_count(len(report.demands), limits.SHAPES_PER_JOB, "request shapes in one job")
    if any(slot.state not in _SLOT_STATES for slot in report.slots):
        raise InvalidRequestError("A slot has a state that does not exist.")
    return events.JobUpdated(
        peer.job.number,
        report.revision,
        tuple(events.Demand(d.shape, convert.request_from(d.request), d.wanted) for d in report.demands),
        tuple(map(_slot_from, report.slots)),
        tuple(report.returned),
        report.running,
        report.pending,
        report.applied,
        peer.spec.driver,
        _progress_from(report),
    )
