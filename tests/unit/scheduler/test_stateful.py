"""Random histories.

After each of their events `FakeCluster` checks that no node or device is overbooked, no request is half
granted, no limit is exceeded and no non-adaptive trial is interrupted.
"""

from dataclasses import replace
from itertools import product
from random import Random

import pytest

from simulation.scenario import USERS, draw_machines, draw_queues, draw_request
from support.core import FakeCluster
from trialyard.model.labels import mismatch
from trialyard.model.quantities import GPU, GPU_MEMORY, STEP, make_bundle
from trialyard.model.request import STRICT_PACK, STRICT_SPREAD
from trialyard.model.slots import Ending, Order
from trialyard.scheduler.events import (
    JobResumed,
    JobSuspended,
    NodeAbsent,
    NodeDrained,
    NodeFault,
    NodeJoined,
    NodeProblem,
    OutsideUse,
)
from trialyard.scheduler.free_resources import SEPARATE_GPU

SEEDS = [*range(50), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(50, 400))]


class History:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.cluster = FakeCluster(*draw_machines(random), queues=draw_queues(random))
        if seed % 3 == 2:
            self.cluster.core.sampling_threshold = 0
        for _ in range(random.randint(5, 40)):
            random.choice([self.submit, self.submit, self.react, self.react, self.finish, self.disturb])()

    def active(self):
        return [sweep for sweep in self.cluster.sweeps if not sweep.job.outcome and not sweep.refusal]

    def submit(self):
        random = self.random
        if len(self.active()) < 6:
            adaptive = random.random() < 0.6
            pinned = not adaptive and random.random() < 0.1
            self.cluster.submit(
                f"sweep-{len(self.cluster.sweeps)}",
                draw_request(random, adaptive),
                1 if pinned else random.randint(1, 5),
                adaptive,
                pinned,
                queue=random.choice(list(self.cluster.queues)),
                priority=random.choice([0, 0, 0, 5, 9]),
                grace_period=4,
                user=random.choice(USERS),
                rate=self.draw_rate() if adaptive else None,
            )

    def draw_rate(self):
        return None

    def react(self):
        for sweep in self.active():
            if self.random.random() < 0.7:
                sweep.obey()
        if self.random.random() < 0.7:
            self.cluster.clean()
        self.cluster.wait(self.random.choice([0, 0.5, 3]))

    def finish(self):
        if running := [(sweep, lease) for sweep in self.active() for lease in sweep.running]:
            sweep, lease = self.random.choice(running)
            sweep.finish(lease)

    def disturb(self):
        cluster, random = self.cluster, self.random
        spec = random.choice(list(cluster.ledger.nodes.values())).spec
        match random.randrange(5):
            case 0:
                cluster.send(NodeDrained(spec.name, random.random() < 0.7))
            case 1:
                cluster.send(OutsideUse({spec.ray_id: {"CPU": 10_000}}))
            case 2:
                cluster.send(NodeAbsent(spec.ray_id))
                cluster.send(NodeJoined(replace(spec, ray_id=spec.ray_id + "+")))
            case 3:
                cluster.restart()
            case 4 if self.active():
                random.choice(self.active()).cancel()

    def calm(self):
        self.cluster.send(OutsideUse({}))
        for name in self.cluster.ledger.nodes:
            self.cluster.send(NodeDrained(name, draining=False))
        self.cluster.settle()


class TroubledHistory(History):
    """Nodes also have problems, and drivers are suspended."""

    def disturb(self):
        cluster, random = self.cluster, self.random
        ray_id = random.choice(list(cluster.ledger.nodes.values())).spec.ray_id
        match random.randrange(4):
            case 0:
                cluster.send(NodeProblem(ray_id, random.choice(["its disk is full", ""])))
            case 1:
                cluster.send(NodeFault(ray_id, "a slot could not start"))
            case 2 if self.active():
                event = random.choice([JobSuspended, JobSuspended, JobResumed])
                cluster.send(event(random.choice(self.active()).number))
            case _:
                super().disturb()

    def calm(self):
        for each in list(self.cluster.ledger.nodes.values()):
            self.cluster.send(NodeProblem(each.spec.ray_id, ""))
        for sweep in self.active():
            self.cluster.send(JobResumed(sweep.number))
        while self.cluster.ledger.with_problem:
            self.cluster.wait(5)
        super().calm()


class MeasuredHistory(TroubledHistory):
    """Most elastic jobs also name a progress metric."""

    def draw_rate(self):
        exponent = self.random.choice([None, 0, 0.5, 1])
        return None if exponent is None else lambda size: size**exponent

    def react(self):
        for sweep in self.active():
            sweep.measure()
        super().react()


def would_fit(cluster, request, gone=()):
    """Tries every node for every bundle, as if the pieces in `gone` were free."""
    free_by_node = {name: each.free for name, each in cluster.ledger.nodes.items()}
    for name, bundle, devices in gone:
        free_by_node[name] = free_by_node[name].give(bundle, devices)
    gang = request.bundles[len(request.bundles) - request.gang :]
    if gang and (GPU_MEMORY in dict(gang[0]) or 0 < dict(gang[0]).get(GPU, 0) < STEP):
        separate = tuple(make_bundle(dict(each) | {SEPARATE_GPU: 1}) for each in gang)
        apart = replace(request, bundles=request.bundles[: -len(gang)] + separate)
        request = apart if fits_on(cluster.ledger.empty.free_by_node, apart) else request
    return fits_on(free_by_node, request)


def fits_on(free_by_node, request):
    names = [name for name, free in free_by_node.items() if not mismatch(request.selector, free.labels)]
    for nodes in product(names, repeat=len(request.bundles)):
        spread, ranks = len(set(nodes)), nodes[len(nodes) - request.gang :]
        if spread != {STRICT_PACK: 1, STRICT_SPREAD: len(nodes)}.get(request.strategy, spread):
            continue
        if request.colocate and len(set(ranks)) > 1:
            continue
        placed = list(zip(nodes, request.bundles, strict=True))
        if all(free_by_node[name].take_all(bundle for at, bundle in placed if at == name) for name in nodes):
            return True
    return False


def asked_back(lease):
    """What it gives, as parts that could each be spared: the lease, or single pieces if it only shrinks."""
    if lease.keep:
        return [[piece] for index, piece in enumerate(lease.pieces) if index not in lease.keep]
    return [list(lease.pieces)] if lease.order == Order.EVICT else []


@pytest.mark.parametrize("seed", SEEDS)
def test_an_urgent_job_interrupts_only_whom_it_needs_and_only_if_it_then_starts(seed):
    history = History(seed)
    cluster = history.cluster
    history.calm()
    for _ in range(2):
        for sweep in history.active():
            sweep.trials = len(sweep.running)
            sweep.update()
        cluster.pass_time(20)
    for _ in range(4):
        request = draw_request(history.random, adaptive=False)
        leases = list(cluster.ledger.leases.values())
        unprotected = [x for x in leases if x.job.spec.adaptive and not x.job.queue.config.guarantee]
        could_start = would_fit(cluster, request, [piece for lease in unprotected for piece in lease.pieces])
        if would_fit(cluster, request):
            continue
        urgent = cluster.submit("urgent", request, adaptive=True, priority=100)
        parts = [part for lease in leases for part in asked_back(lease)]
        assert parts or not could_start
        assert would_fit(cluster, request, [piece for part in parts for piece in part]) == bool(parts)
        for spared in parts:
            assert not would_fit(cluster, request, [p for part in parts if part is not spared for p in part])
        if parts:
            before = len(cluster.freed)
            cluster.settle()
            assert urgent.held == 1
            assert Ending.KILLED not in [lease.ending for lease in cluster.freed[before:]]
            return
        urgent.cancel()


@pytest.mark.parametrize("seed", SEEDS)
def test_left_alone_the_cluster_comes_to_rest(seed):
    cluster = History(seed).cluster
    cluster.pass_time(40)
    granted = cluster.ledger.next_lease
    cluster.pass_time(20)
    assert cluster.ledger.next_lease == granted
    assert all(lease.order <= Order.RETURN for lease in cluster.ledger.leases.values())


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("make_history", [History, TroubledHistory, MeasuredHistory])
def test_once_load_stops_every_feasible_job_runs_and_all_is_free_again(make_history, seed):
    history = make_history(seed)
    history.calm()
    while active := history.active():
        assert any(sweep.running for sweep in active), [sweep.why() for sweep in active]
        for sweep in active:
            assert sweep.held >= sweep.trials or "\n  " in sweep.why()
            assert "nobody" not in (sweep.why() or "")
        history.finish()
        history.cluster.pass_time(1)
    assert history.cluster.all_free()
