"""The fill test of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023), run on the production core."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter, process_time

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError
from trialyard.model.options import DEFAULT_QUEUE
from trialyard.model.quantities import GPU, STEP
from trialyard.model.queues import QueueConfig
from trialyard.model.request import Request
from trialyard.model.specs import JobSpec, NodeSpec
from trialyard.scheduler.core import Core
from trialyard.scheduler.events import Demand, JobConnected, JobUpdated, NodeJoined
from trialyard.scheduler.policy import Policy

DEMAND_PERCENT = 130
MOST_PODS = 1_000_000


@dataclass(frozen=True)
class Fill:
    gpus: float
    gpus_allocated: float
    offered: int
    placed: int
    seconds: float
    """Spent on all the pods offered, those that were dropped included."""
    cpu_seconds: float

    @property
    def gpu_allocation_percent(self) -> float:
        return 100 * self.gpus_allocated / self.gpus

    @property
    def placements_per_second(self) -> float:
        return self.placed / self.seconds


def fill(nodes: Sequence[NodeSpec], pods: Sequence[Request], policy: Policy, seed: int) -> Fill:
    """Offers pods one at a time. One that fits nowhere is dropped, and nothing leaves."""
    capacity = sum(node.total.get(GPU, 0) for node in nodes)
    chance = random.Random(seed)
    core = core_with(chance.sample(nodes, len(nodes)), policy)
    offers = arrivals(pods, capacity, chance)
    started, cpu_started = perf_counter(), process_time()
    offer_each(core, offers)
    seconds, cpu_seconds = perf_counter() - started, process_time() - cpu_started
    free = sum(node.free.amount(GPU) for node in core.ledger.nodes.values())
    placed = len(core.ledger.leases)
    return Fill(capacity / STEP, (capacity - free) / STEP, len(offers), placed, seconds, cpu_seconds)


def core_with(nodes: Sequence[NodeSpec], policy: Policy) -> Core:
    core = Core({DEFAULT_QUEUE: QueueConfig()}, policy)
    for node in nodes:
        core.handle(NodeJoined(node), 0.0)
    core.tick(0.0)
    return core


def arrivals(pods: Sequence[Request], capacity: int, chance: random.Random) -> list[Request]:
    """The pods shuffled, then cut or topped up at random to just within 130% of `capacity` GPU units."""
    if not capacity:
        raise InvalidRequestError(
            "No node has a GPU, and the fill test measures the share of GPUs allocated."
        )
    most, demand = capacity * DEMAND_PERCENT // 100, sum(map(_gpu_units, pods))
    if not demand:
        raise InvalidRequestError(
            "No pod asks for a GPU, so no number of them would fill the cluster's GPUs."
        )
    limits.check_count(len(pods) * most // demand, MOST_PODS, "pods, which it would take to fill these GPUs,")
    offers = chance.sample(pods, len(pods))
    if demand > most:
        while demand > most:
            demand -= _gpu_units(offers.pop())
        return offers
    while (demand := demand + _gpu_units(pod := chance.choice(pods))) <= most:
        offers.append(pod)
    return offers


def offer_each(core: Core, pods: Sequence[Request]) -> None:
    """One tick a pod. Each placed pod has a job of its own, unless that would be too many jobs."""
    per_job = math.ceil(len(pods) / limits.ACTIVE_JOBS)
    job = None
    held: list[Demand] = []
    for number, pod in enumerate(pods, 1):
        if job is None or len(held) == per_job:
            # Pinned, or fair share would ask earlier pods to give way.
            spec = JobSpec(f"pod-{number}", f"pod-{number}", pinned=True)
            core.handle(JobConnected(spec), 0.0)
            job, held = core.by_key[spec.key], []
        # A job states its whole demand, so this also withdraws a pod that was dropped.
        demand = Demand(number, pod, 1)
        core.handle(JobUpdated(job.number, number, (*held, demand)), 0.0)
        if core.tick(0.0).leases:
            held.append(demand)
    if job:
        core.handle(JobUpdated(job.number, len(pods) + 1, tuple(held)), 0.0)


def _gpu_units(pod: Request) -> int:
    return sum(units for bundle in pod.bundles for name, units in bundle if name == GPU)
