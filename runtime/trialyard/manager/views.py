"""The core's state as the messages that clients read."""

import time
from dataclasses import replace

from trialyard.manager.loop import Manager
from trialyard.manager.peers import WaitReason
from trialyard.manager.trial_sizes import trial_sizes
from trialyard.model.specs import uid_of
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.records import ATTACHED, EXEC, SCRIPT, SWEEP
from trialyard.rpc.waits import wait_causes, wait_text
from trialyard.scheduler.state import Job, Node, NodeState

_NO_REASON = WaitReason()
_NODES_WALKED = 5000
"""A full explanation walks every node, so in a list of jobs only the first get one."""
_EXPLAINING_SHARE = 0.1
"""Of the manager's time, in the long run."""
_CREDIT_SECONDS, _FIRST_CREDIT_SECONDS = 1.0, 10.0


def node_view(node: Node, usage: pb.Usage | None = None) -> pb.Node:
    total, offered, lives = node.spec.total, node.offered(), node.state != NodeState.DEAD
    reserved = {name: units - node.free.amount(name) for name, units in total.items()}
    return pb.Node(
        spec=convert.node_spec_to(node.spec),
        state=node.state,
        available={name: max(0, offered.amount(name)) if lives else 0 for name in total},
        reserved={name: units for name, units in reserved.items() if units},
        outside=node.outside,
        usage=usage,
        problem=node.problem,
        gpu_problems={node.spec.gpu_id(index): text for index, text in node.gpu_problems.items()},
        memory_enforcement=node.memory_enforcement,
    )


def measured_nodes(manager: Manager) -> list[pb.Node]:
    return [
        node_view(node, agent.usage if (agent := manager.agents.get(node.spec.ray_id)) else None)
        for node in manager.core.ledger.nodes.values()
    ]


def queue_views(manager: Manager) -> list[pb.Queue]:
    return [
        pb.Queue(
            name=queue.name,
            used=queue.allocated.total,
            is_restricted=queue.config.users is not None,
            **vars(queue.config),
        )
        for queue in manager.core.ledger.queues.values()
        if not queue.retired or queue.allocated.total
    ]


def kind_of(job: Job) -> str:
    return SCRIPT if job.is_script else SWEEP if job.hosting else EXEC if job.spec.is_exec else ATTACHED


def job_view(manager: Manager, job: Job, reason: WaitReason = _NO_REASON) -> pb.Job:
    cap = job.controls.max_concurrent_trials
    cap = job.spec.max_concurrent_trials if cap is None else cap
    return pb.Job(
        id=job.id,
        spec=convert.job_spec_to(
            replace(
                job.spec, key="", num_samples=job.num_samples, trials=job.trials, max_concurrent_trials=cap
            )
        ),
        state=job.state,
        reason=job.outcome_reason,
        running=job.running,
        pending=job.pending,
        waiting_reason=reason.text,
        wait_causes=reason.causes,
        held=job.charged,
        progress=pb.Progress(**job.progress._asdict()) if job.progress.total else None,
        kind=kind_of(job),
        over=job.is_over,
        exit_status=job.exit_status if job.outcome else 0,
        uid=uid_of(job.spec.key),
        on_head=job.on_head or job.is_kept,
        outside=job.outside,
        user=job.user,
        submitted=job.submitted_unix,
        ended=job.ended_unix,
    )


def full_job_view(manager: Manager, job: Job, reason: WaitReason = _NO_REASON) -> pb.Job:
    view = job_view(manager, job, reason)
    sweeps = manager.jobs.sweeps_of(job)
    view.sweeps.extend(each.id for each in sweeps if each.spec.path)  # A trainer has no experiment.
    sizes, view.sizes_left_out = trial_sizes(job)
    view.sizes.extend(sizes)
    view.over = all(each.is_over for each in (job, *sweeps))
    return view


def without_pause(view: pb.Job) -> pb.Job:
    """For a client from before jobs could be paused. The job's waiting reason still says that it is."""
    if view.state == "paused":
        view.state = "running" if view.running else "waiting"
    return view


def job_views(manager: Manager, all_jobs: bool = False) -> list[pb.Job]:
    ledger, explainer = manager.core.ledger, manager.core.explainer()
    views, budget = [], _NODES_WALKED
    for job in ledger.jobs.values() if all_jobs else manager.core.recent_jobs():
        text = wait_text(job.spec, explainer.explain(job, detailed=budget > 0))
        views.append(job_view(manager, job, WaitReason(text)))
        budget -= (len(ledger.nodes) + 20) * bool(views[-1].waiting_reason)
    return views


class Reasons:
    """Limits the time spent on wait reasons. Each waiting driver asks for its reason every second, which on a
    large cluster would take all of the manager's time.

    Once explaining is over its share by `_CREDIT_SECONDS`, a job gets its last reason again. A job that has
    none yet still gets a full one up to `_FIRST_CREDIT_SECONDS`, and after that only the first line.
    """

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._within_share_at = 0.0
        """When the time that explaining has taken so far will be within its share again."""

    def of(self, job: Job) -> WaitReason:
        started, driver = time.monotonic(), self._manager.drivers.get(job)
        queued = any(ask.unmet for ask in job.asks.values())
        excess = self._within_share_at - started
        if driver and driver.last_reason and queued and excess > _CREDIT_SECONDS:
            return driver.last_reason
        cpu, detailed = time.thread_time(), excess < _FIRST_CREDIT_SECONDS
        wait = self._manager.core.explainer().explain(job, detailed)
        reason = WaitReason(wait_text(job.spec, wait), wait_causes(wait))
        self._within_share_at = (
            max(self._within_share_at, started) + (time.thread_time() - cpu) / _EXPLAINING_SHARE
        )
        if driver:
            driver.last_reason = reason if queued and detailed else None
        return reason


class Snapshots:
    """A version is encoded once for all its readers, and only the nodes that changed are encoded anew."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._version, self._encoded = 0, b""
        self._nodes: dict[Node, tuple[object, bytes]] = {}

    def encoded(self) -> bytes:
        manager = self._manager
        if self._version != manager.version:
            self._nodes = {node: self._node(node) for node in manager.core.ledger.nodes.values()}
            rest = pb.Snapshot(version=manager.version, queues=queue_views(manager)).SerializeToString()
            # In protobuf, messages laid end to end are one message with all their repeated fields.
            self._encoded = b"".join([rest, *(data for _, data in self._nodes.values())])
            self._version = manager.version
        return self._encoded

    def _node(self, node: Node) -> tuple[object, bytes]:
        found = node.problem, node.gpu_problems, node.outside_gpus, node.memory_enforcement
        shown, known = (node.free, node.state, dict(node.outside), found), self._nodes.get(node)
        if known and known[0] == shown:
            return known
        return shown, pb.Snapshot(nodes=[node_view(node)]).SerializeToString()
