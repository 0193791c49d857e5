"""The core's state as the messages that clients read."""

from dataclasses import replace

from trialyard.manager.loop import Manager
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler.explain import Explainer
from trialyard.scheduler.state import Job, Node, NodeState

_NODES_WALKED = 20_000
"""A full explanation walks every node, so in a list of jobs only the first get one."""


def node_view(node: Node, usage: pb.Usage | None = None) -> pb.Node:
    total, offered, lives = node.spec.total, node.offered(), node.state != NodeState.DEAD
    reserved = {name: units - node.room.amount(name) for name, units in total.items()}
    return pb.Node(
        spec=convert.node_spec_to(node.spec),
        state=node.state,
        available={name: max(0, offered.amount(name)) if lives else 0 for name in total},
        reserved={name: units for name, units in reserved.items() if units},
        outside=node.outside,
        usage=usage,
    )


def measured_nodes(manager: Manager) -> list[pb.Node]:
    return [
        node_view(node, agent.usage if (agent := manager.agents.get(node.spec.ray_id)) else None)
        for node in manager.core.ledger.nodes.values()
    ]


def queue_views(manager: Manager) -> list[pb.Queue]:
    return [
        pb.Queue(name=queue.name, used=queue.booked.total, **vars(queue.config))
        for queue in manager.core.ledger.queues.values()
        if not queue.retired or queue.booked.total
    ]


def job_view(manager: Manager, job: Job, explainer: Explainer, detailed: bool = True) -> pb.Job:
    return pb.Job(
        id=job.id,
        spec=convert.job_spec_to(replace(job.spec, key="")),
        state=job.state,
        reason=job.outcome_reason,
        running=job.running,
        pending=job.pending,
        waiting_reason=explainer.explain(job, detailed) or "",
        held=job.claimed,
        progress=manager.progress.get(job),
    )


def job_views(manager: Manager) -> list[pb.Job]:
    ledger, explainer = manager.core.ledger, manager.core.explainer()
    views, budget = [], _NODES_WALKED
    for job in ledger.jobs.values():
        views.append(job_view(manager, job, explainer, detailed=budget > 0))
        budget -= (len(ledger.nodes) + 20) * bool(views[-1].waiting_reason)
    return views


def snapshot(manager: Manager) -> pb.Snapshot:
    nodes = [node_view(node) for node in manager.core.ledger.nodes.values()]
    return pb.Snapshot(version=manager.version, nodes=nodes, queues=queue_views(manager))
