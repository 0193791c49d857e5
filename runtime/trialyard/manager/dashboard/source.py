"""What the dashboard reads of the manager. All of it is read between ticks, on the manager's own loop."""

from collections.abc import Mapping
from typing import Protocol

from trialyard.model.quantities import CPU, GPU, MEMORY, STEP, add_into
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler.core import Core
from trialyard.scheduler.state import Node, NodeState


class MeasuredNode(Protocol):
    node: Node
    usage: pb.Usage


class Source(Protocol):
    core: Core
    now: float

    @property
    def agents(self) -> Mapping[str, MeasuredNode]: ...


class Totals:
    """Over the living nodes, in units. `used` lacks what no agent measures."""

    def __init__(self, source: Source) -> None:
        ledger = source.core.ledger
        self.capacity = ledger.pending.capacity
        self.reserved: dict[str, int] = {}
        self.outside: dict[str, int] = {}
        for queue in ledger.queues.values():
            add_into(self.reserved, queue.allocated.total)
        for node in ledger.nodes.values():
            if node.outside and node.state != NodeState.DEAD:
                add_into(self.outside, node.outside)
        agents = source.agents.values()
        gpus = [gpu.percent for each in agents for gpu in each.usage.gpus if gpu.HasField("percent")]
        self.used: dict[str, float] = {
            CPU: sum(each.usage.cpu_percent / 100 * each.node.spec.total.get(CPU, 0) for each in agents),
            MEMORY: sum(each.usage.memory_bytes for each in agents) * STEP,
        } | ({GPU: sum(gpus) / 100 * STEP} if gpus else {})
