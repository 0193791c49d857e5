"""Random clusters of elastic jobs with random speed-up curves, among jobs that name no progress metric.

After each event `FakeCluster` checks that nothing is overbooked, no limit is passed, no lease is below its
minimum, and no trial is evicted without a cause.
"""

import math
from random import Random

import pytest

from support.core import FakeCluster, node
from trialyard.model.quantities import GPU, STEP
from trialyard.model.resources import Learners, Replicas
from trialyard.model.slots import Ending
from trialyard.scheduler.events import SlotReport
from trialyard.scheduler.speedup import curve_of

SEEDS = [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 40))]
QUEUES = {
    "weighty": {"weight": 2},
    "capped": {"limit": {"GPU": 6}, "user_limit": {"GPU": 4}},
    "owner": {"guarantee": {"GPU": 4}},
}


def draw_rate(random):
    serial, knee = random.choice([0, 0.02, 0.2, 1]), random.choice([2, 4, 64, 64])
    bumps = [random.uniform(0.8, 1) if random.random() < 0.3 else 1 for _ in range(33)]
    return lambda size: bumps[size] / (serial + (1 - serial) / min(size, knee))


def draw_resources(random, sizes, is_varied):
    usual = [Replicas(sizes, gpu=1), Learners(sizes, gpus_per_learner=1)]
    varied = [
        Replicas(sizes, gpu=2),
        Replicas(sizes, gpu=0.5),
        Learners(sizes, gpus_per_learner=1, colocate=True),
    ]
    return random.choice(usual + varied * is_varied)


def busy_cluster(seed, is_varied=False):
    """Unless `is_varied`, each job has one trial, which grows by one GPU on any node."""
    random = Random(seed)
    nodes = [node(name, 64, random.choice([4, 4, 8])) for name in "abcde"[: random.randint(4, 5)]]
    cluster = FakeCluster(*nodes, queues=QUEUES)
    is_mixed = random.random() < 0.5
    for number in range(random.randint(2, 6)):
        sizes = random.choice([1, 1, 2]), random.choice([4, 16, 32])
        queue = random.choice(["default", "default", "weighty", "owner"]) if is_mixed else "default"
        cluster.run(
            f"job-{number}",
            draw_resources(random, sizes, is_varied),
            random.choice([1, 1, 2]) if is_varied else 1,
            adaptive=True,
            rate=draw_rate(random) if number < 2 or random.random() < 0.7 else None,
            user=random.choice(["ada", "ben"]),
            queue="capped" if is_mixed and number == 1 else queue,
            priority=random.choice([0, 0, 5]) * is_mixed,
        ).restart_seconds = random.choice([1, 30])
        cluster.train(random.choice([0, 20, 100]))
    return cluster


def hopes(sweep):
    """How much faster its curve says that one more GPU would make it."""
    (lease,) = sweep.leases
    if len(lease.pieces) == sweep.request.largest:
        return 1
    return curve_of(lease).rate(lease.size + 1) / curve_of(lease).rate(lease.size) if sweep.rate else 2


def owned(sweep):
    """The GPUs that its queue holds, if that is the one with a guarantee."""
    return sweep.job.queue.charged.total.get(GPU, 0) / STEP if sweep.job.queue.name == "owner" else math.inf


@pytest.mark.parametrize("seed", SEEDS)
def test_no_rule_of_sharing_is_broken(seed):
    cluster = busy_cluster(seed)
    cluster.train(300)
    assert all(Ending.KILLED not in sweep.endings for sweep in cluster.sweeps)
    grown = [
        each for each in cluster.sweeps if each.held and each.sizes[0] > each.request.gang and owned(each) > 4
    ]
    for keen in (each for each in cluster.sweeps if each.job.queue.name != "capped"):
        standing = keen.job.queue, keen.job.priority
        equals = [each for each in grown if (each.job.queue, each.job.priority) == standing]
        if not keen.held:
            assert sum(each.sizes[0] - each.request.gang for each in equals) < keen.request.gang
        # A job that names no metric always wants more, and one that does if that is plainly worth a resize.
        elif hopes(keen) > 1.4 and not any(
            x.job.queue is keen.job.queue and not x.held for x in cluster.sweeps
        ):
            assert not grown or (
                owned(keen) >= 4 and keen.job.priority <= min(each.job.priority for each in grown)
            )
            by_share = [x for x in equals if x.job.user == keen.job.user and not (x.rate and keen.rate)]
            assert all(x.sizes[0] <= keen.sizes[0] + 1 for x in by_share)


@pytest.mark.parametrize("seed", SEEDS)
def test_sizes_settle_when_rates_do(seed):
    cluster = busy_cluster(seed, is_varied=seed % 2)
    cluster.train(200)
    cluster.train(8 * 3600, step=120)
    assert max(len(sweep.endings) for sweep in cluster.sweeps) <= 40
    cluster.train(200 * 3600, step=7200)
    granted = cluster.ledger.next_lease
    cluster.train(60 * 3600, step=7200)
    assert cluster.ledger.next_lease == granted


def misread(sweep, factor):
    (lease,) = sweep.leases
    rates = tuple((size, size * factor if size == lease.size else rate) for size, rate in lease.speed.rates)
    sweep.update(
        [SlotReport(lease.id, lease.slot, lease.runs, lease.trial, lease.speed._replace(rates=rates))]
    )


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_noise_in_the_rates_causes_no_resize(seed):
    random, cluster = Random(seed), FakeCluster(node("a", 64, 16))
    sweeps = [
        cluster.run(name, Replicas((1, 16), gpu=1), adaptive=True, rate=lambda size: size) for name in "abc"
    ]
    cluster.train(200)
    granted = cluster.ledger.next_lease
    for _ in range(30):
        for sweep in sweeps:
            misread(sweep, random.uniform(0.97, 1.03))
        cluster.wait(10)
        cluster.settle()
    assert cluster.ledger.next_lease == granted
