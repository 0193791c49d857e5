"""Random clusters, queues and sweeps, small enough to be crowded."""

from random import Random

from trialyard.model.errors import TrialyardError
from trialyard.model.options import Options
from trialyard.model.quantities import CPU, GPU, STEP
from trialyard.model.queues import QueueConfig
from trialyard.model.request import STRATEGIES, Request
from trialyard.model.resources import Bundles, Learners, Replicas, Resources, ResourceSpec, layout_of
from trialyard.model.specs import JobSpec, NodeSpec
from trialyard.scheduler.core import Core
from trialyard.scheduler.events import NodeJoined
from trialyard.scheduler.validation import dry_run
from trialyard.simulator.fault_driver import Sweep, Trial


def draw_machines(random: Random) -> list[NodeSpec]:
    machines = []
    for name in "abc"[: random.randint(1, 3)]:
        gpus = random.choice([0, 1, 2, 2])
        amounts = {CPU: random.choice([2, 3, 4]), GPU: gpus, "license": random.choice([0, 1])}
        total = {key: amount * STEP for key, amount in amounts.items() if amount}
        labels = {"zone": random.choice(["east", "west"])}
        machines.append(NodeSpec(name, name, total, labels, gpu_ids=tuple(f"GPU-{i}" for i in range(gpus))))
    return machines


def draw_queues(random: Random) -> dict[str, object]:
    """As in cluster.yaml."""
    settings = [
        {"weight": 2},
        {"guarantee": {CPU: 1}},
        {"guarantee": {CPU: 2}, "limit": {CPU: 4}},
        {"guarantee": {GPU: 1}},
        {"limit": {CPU: 3, GPU: 1}},
    ]
    return {name: random.choice(settings) for name in ["red", "blue"][: random.randint(0, 2)]}


def draw_request(random: Random, adaptive: bool) -> Request:
    count = (1, random.randint(2, 4)) if adaptive else 2
    form: ResourceSpec
    match random.randrange(10):
        case 0 | 1:
            form = Resources(cpu=random.choice([0.5, 1]), gpu=random.choice([0.25, 0.5, 0.75, 1, 2]))
        case 2:
            form = Bundles([{CPU: 1}, {CPU: random.randint(1, 2)}], random.choice(STRATEGIES))
        case 3:
            form = Learners(
                count, gpus_per_learner=random.choice([0, 0.5, 1]), colocate=random.random() < 0.3
            )
        case 4 | 5:
            form = Replicas(count)
        case 6:
            particular: list[ResourceSpec] = [{"license": 1}, {"label_selector": {"zone": "west"}}]
            form = random.choice(particular)
        case _:
            form = Resources(cpu=random.choice([1, 1, 2, 3]))
    return layout_of(form).request


def draw_sweeps(
    random: Random, machines: list[NodeSpec], queues: dict[str, QueueConfig], until: float
) -> list[Sweep]:
    whole = Core(queues)
    for machine in machines:
        whole.handle(NodeJoined(machine), 0)
    sweeps = []
    for index in range(random.randint(2, 4)):
        adaptive = random.random() < 0.6
        pinned = not adaptive and random.random() < 0.15
        options = Options(
            random.choice(list(queues)), random.choice([0, 0, 0, 5, 9]), 2, random.choice([0, 10, 10])
        )
        requests = [draw_request(random, adaptive) for _ in range(1 if pinned else random.choice([1, 1, 2]))]
        trials = [
            Trial(random.randrange(len(requests)), random.choice([0.5, 2, 4, 10]), random.random() < 0.2)
            for _ in range(1 if pinned else random.randint(1, 5))
        ]
        spec = JobSpec("", f"sweep-{index}", options, adaptive, pinned)
        feasible = [_feasible(whole, spec, request) for request in requests]
        sweeps.append(Sweep(spec, requests, feasible, trials, random.uniform(0, until)))
    return sweeps


def _feasible(whole: Core, spec: JobSpec, request: Request) -> bool:
    try:
        return not dry_run(whole.ledger, request, spec.adaptive, spec.options).missing
    except TrialyardError:
        return False
