"""Random clusters, queues and sweeps, small enough to be crowded."""

from collections import Counter
from dataclasses import dataclass, field, replace
from random import Random

from simulation.storage import Experiment
from trialyard.model.errors import TrialyardError
from trialyard.model.options import Options
from trialyard.model.quantities import CPU, GPU, STEP
from trialyard.model.queues import QueueConfig, parse_queues
from trialyard.model.request import STRATEGIES, Request
from trialyard.model.resources import Bundles, Layout, Learners, Replicas, Resources, ResourceSpec, layout_of
from trialyard.model.settings import Settings
from trialyard.model.specs import JobSpec, NodeSpec, Owner
from trialyard.scheduler.core import Core
from trialyard.scheduler.events import Configured, NodeJoined
from trialyard.scheduler.validation import dry_run

MOST_ADDED = 3
"""Samples that a user may add to one sweep."""
USERS = ("ada", "ada", "ben", "cy")
_CONTESTANTS = ("ada", "ada", "ada", "ben")
MAX_DRIVERS = (1, 2, 8)
HALF_LIVES = (0, 0, 20, 3600)
TIME_LIMITS = (1, 2, 4)


@dataclass(frozen=True)
class Script:
    """What a trial's code does."""

    shape: int
    steps: int
    step_seconds: float
    saves_every: int
    deaf: bool
    """It never checkpoints, so only the end of its grace period stops it."""
    returns_report: bool
    raises: int
    """How many times it fails, each time at the step `raises_at`."""
    raises_at: int
    pruned_at: int
    """The step at which the policy stops it, if the policy prunes."""
    uses_ray: bool


@dataclass
class Sweep:
    spec: JobSpec
    settings: Settings
    layouts: list[Layout]
    feasible: list[bool]
    """By layout, on the whole cluster."""
    scripts: list[Script]
    learns: bool
    prunes: bool
    submitted_at: float
    experiment: Experiment = field(default_factory=Experiment)
    raised: Counter[int] = field(default_factory=Counter)
    is_submitted: bool = False
    owner: Owner = field(default_factory=Owner)
    began: dict[int, tuple[int, float]] = field(default_factory=dict)
    """By trial, the lease of its latest attempt and when that really started."""
    killed: Counter[int] = field(default_factory=Counter)
    """By trial, how often for its time or its memory."""
    stopped: set[int] = field(default_factory=set)
    """The trials that its user has asked to stop."""


def draw_machines(random: Random) -> list[NodeSpec]:
    machines = []
    for name in "abc"[: random.randint(1, 3)]:
        gpus = random.choice([0, 1, 2, 2])
        amounts = {CPU: random.choice([2, 3, 4]), GPU: gpus, "license": random.choice([0, 1])}
        total = {key: amount * STEP for key, amount in amounts.items() if amount}
        labels = {"zone": random.choice(["east", "west"])}
        ids, sizes = [f"GPU-{i}" for i in range(gpus)], random.choices([16 * 2**30, 40 * 2**30], k=gpus)
        machines.append(
            NodeSpec(name, name, total, labels, gpu_ids=tuple(ids), gpu_memory_bytes=tuple(sizes))
        )
    return machines


def draw_queues(random: Random) -> dict[str, object]:
    """As in cluster.yaml."""
    settings = [
        {"weight": 2},
        {"guarantee": {CPU: 1}},
        {"guarantee": {CPU: 2}, "limit": {CPU: 4}},
        {"guarantee": {GPU: 1}},
        {"limit": {CPU: 3, GPU: 1}},
        {"user_limit": {CPU: 2, GPU: 1}},
    ]
    return {name: random.choice(settings) for name in ["red", "blue"][: random.randint(0, 2)]}


def draw_configuration(random: Random) -> Configured:
    queues = parse_queues(draw_queues(random))
    if random.random() < 0.2:
        queues["default"] = QueueConfig(user_limit={CPU: random.randint(2, 3) * STEP})
    for name in (each for each in queues if random.random() < 0.25):
        queues[name] = replace(queues[name], max_trial_time=random.choice(TIME_LIMITS))
    for name in (each for each in queues if random.random() < 0.6):
        queues[name] = replace(queues[name], idle_gpu_timeout=1)
    past_use = {("default", random.choice(USERS)): {CPU: random.randint(0, 8) * STEP}}
    return Configured(queues, random.choice(MAX_DRIVERS), random.choice(HALF_LIVES), past_use)


def draw_request(random: Random, adaptive: bool) -> Request:
    return _draw_layout(random, adaptive).request


def _draw_layout(random: Random, adaptive: bool) -> Layout:
    count = (1, random.randint(2, 4)) if adaptive else 2
    form: ResourceSpec
    match random.randrange(12):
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
        case 7:
            form = Resources(cpu=0.5, gpu_memory=random.choice(["8GiB", "12GiB", "30GiB"]))
        case 8:
            form = Replicas(count, cpu=0.5, gpu_memory=random.choice(["8GiB", "20GiB"]))
        case _:
            form = Resources(cpu=random.choice([1, 1, 2, 3]))
    return layout_of(form)


def _draw_script(random: Random, shapes: int, is_quick: bool) -> Script:
    steps = random.randint(1, 4)
    return Script(
        shape=random.randrange(shapes),
        steps=steps,
        step_seconds=random.choice([0.002, 0.002, 0.002, 0.5] if is_quick else [0.1, 0.5, 1, 2.5]),
        saves_every=random.choice([1, 1, 2]),
        deaf=random.random() < 0.2,
        returns_report=random.random() < 0.5,
        raises=random.choice([0, 0, 0, 0, 1, 3, 7]),
        raises_at=random.randint(1, steps),
        pruned_at=random.randint(1, 8),
        uses_ray=random.random() < 0.03,
    )


def whole_cluster(machines: list[NodeSpec], queues: dict[str, QueueConfig]) -> Core:
    whole = Core(queues)
    for machine in machines:
        whole.handle(NodeJoined(machine), 0)
    return whole


def draw_sweeps(
    random: Random, machines: list[NodeSpec], queues: dict[str, QueueConfig], until: float
) -> list[Sweep]:
    whole = whole_cluster(machines, queues)
    sweeps, is_alone = [], random.random() < 0.2
    # Fair share decides only between equals who want the same, which chance alone seldom brings together.
    is_contest = not is_alone and random.random() < 0.2
    for index in range(4 if is_contest else random.randint(2, 4)):
        adaptive = random.random() < 0.6
        pinned = not adaptive and random.random() < 0.15
        options = Options(
            random.choice(list(queues)), random.choice([0, 0, 0, 5, 9]), 2, random.choice([0, 10, 10])
        )
        layouts = [_draw_layout(random, adaptive) for _ in range(1 if pinned else random.choice([1, 1, 2]))]
        # Many quick trials, so that some are sent ahead.
        is_quick = random.random() < 0.2
        count = random.randint(6, 14) if is_quick else random.randint(1, 5)
        if is_contest:
            options, layouts = Options("default", 0, 2, 10), [layout_of(Resources(cpu=1))]
            pinned, is_quick, count = False, False, random.randint(3, 4) if index < 3 else 6
        scripts = [_draw_script(random, len(layouts), is_quick) for _ in range(count + MOST_ADDED)]
        if is_contest:
            scripts = [replace(each, step_seconds=1.5, raises=0) for each in scripts]
        spec = JobSpec("", f"sweep-{index}", options, adaptive, pinned)
        cap, max_failures = random.choice([None, None, 1, 2]), random.choice([0, 2, -1])
        cap = None if is_contest else cap
        settings = Settings(
            spec.name, count, "m", "max", adaptive, options, cap, max_failures, False, {}, None, 0, 0
        )
        if adaptive and count % 2:
            spec, settings = replace(spec, progress_metric="step"), replace(settings, progress_metric="step")
        feasible = [is_feasible(whole, spec, layout.request) for layout in layouts]
        learns, prunes = random.random() < 0.2, random.random() < 0.2
        sweep = Sweep(spec, settings, layouts, feasible, scripts, learns, prunes, random.uniform(0, until))
        sweep.experiment.settings, sweep.is_submitted = settings, not pinned and random.random() < 0.4
        sweep.owner = Owner(
            "ada" if is_alone else _CONTESTANTS[index] if is_contest else random.choice(USERS)
        )
        sweeps.append(sweep)
    return sweeps


def is_feasible(whole: Core, spec: JobSpec, request: Request) -> bool:
    try:
        return not dry_run(whole.ledger, request, spec.adaptive, spec.options).missing
    except TrialyardError:
        return False
