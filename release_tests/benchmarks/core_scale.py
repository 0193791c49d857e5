"""What a tick of the scheduling core costs as the cluster and the queue grow tenfold.

Sweeps fill the cluster, half of them adaptive, and more wait. Then trials end one at a time, and now and
then an urgent job arrives. Stand-ins for drivers and agents answer every decision in the next tick.
Exits with status 1 if ten times the nodes or the waiting jobs makes the mean tick three times as dear.
"""

import gc
import sys
from dataclasses import dataclass, replace
from random import Random
from statistics import mean, median, quantiles
from time import process_time

from gpu_trace import read_arguments, write_figures

from trialyard.model.options import Options
from trialyard.model.request import Request
from trialyard.model.slots import Order, SlotActivity
from trialyard.model.specs import JobSpec
from trialyard.scheduler import events
from trialyard.scheduler.policy import default_policy
from trialyard.simulator.fill import core_with

SLOTS = 8
TICK_SECONDS = 0.05
MOST_GROWTH = 3


@dataclass
class Sweep:
    request: Request
    trials: int
    slots: int = SLOTS


class Cluster:
    def __init__(self, nodes, pods):
        self.core, self.pods = core_with(nodes, default_policy()), pods
        self.chance, self.now = Random(0), 0.0
        self.sweeps, self.inbox, self.seconds = {}, [], []
        self.granted = []

    def submit(self, trials, priority=0, request=None):
        name = f"sweep-{len(self.sweeps)}"
        spec = JobSpec(name, name, Options(priority=priority), adaptive=len(self.sweeps) % 2 == 0)
        self.core.handle(events.JobConnected(spec), self.now)
        job = self.core.by_key[name]
        self.sweeps[job] = Sweep(request or self.chance.choice(self.pods), trials)
        self.report(job)
        return job

    def report(self, job, slots=(), returned=()):
        self.inbox.append((job, slots, returned))

    def tick(self):
        inbox, self.inbox, self.now = self.inbox, [], self.now + TICK_SECONDS
        started = process_time()
        for lease in list(self.core.ledger.ending):
            for name in lease.nodes:
                self.core.handle(events.Cleaned(name, (lease.id,)), self.now)
        for job, slots, returned in inbox:
            sweep = self.sweeps[job]
            demand = events.Demand(0, sweep.request, min(sweep.trials, sweep.slots))
            self.core.handle(
                events.JobUpdated(job.number, job.revision + 1, (demand,), slots, returned), self.now
            )
        decisions = self.core.tick(self.now)
        self.seconds.append(process_time() - started)
        for lease in decisions.leases:
            self.obey(lease)

    def obey(self, lease):
        busy = lease.slot == SlotActivity.RUNNING
        if lease.order == Order.EVICT or (lease.order == Order.RETURN and not busy):
            self.report(lease.job, returned=(lease.id,))
        elif lease.order == Order.KEEP and not busy:
            self.report(lease.job, (events.SlotReport(lease.id, SlotActivity.RUNNING, lease.runs + 1),))
            self.granted += [lease] * (not lease.runs)

    def settle(self):
        self.tick()
        while self.inbox or self.core.ledger.ending:
            self.tick()

    def fill(self):
        """Until 50 sweeps have got nothing. Each then runs as many trials at once as it got slots."""
        misses = 0
        while misses < 50:
            job = self.submit(self.chance.randint(SLOTS, 2 * SLOTS))
            self.tick()
            self.sweeps[job].slots = len(job.leases)
            self.report(job)
            misses += not job.leases
        self.settle()

    def end_a_trial(self):
        while (lease := self.chance.choice(self.granted)).ending:
            pass
        sweep = self.sweeps[lease.job]
        sweep.trials -= 1
        if sweep.trials < lease.ask.held or lease.order >= Order.RETURN:
            self.report(lease.job, returned=(lease.id,))
        elif lease.order == Order.PAUSE:
            self.report(lease.job, (events.SlotReport(lease.id, SlotActivity.IDLE, lease.runs),))
        else:
            self.report(lease.job, (events.SlotReport(lease.id, SlotActivity.RUNNING, lease.runs + 1),))


def measure(nodes, pods, waiting, changes):
    cluster = Cluster(nodes, pods)
    cluster.fill()
    for _ in range(waiting):
        cluster.submit(SLOTS)
    cluster.settle()
    gc.collect()
    cluster.seconds, granted, urgent = [], len(cluster.granted), []
    for change in range(changes):
        if change % 20 == 10:
            urgent.append(cluster.submit(1, priority=10))
        else:
            cluster.end_a_trial()
        cluster.settle()
    ticks = [1000 * seconds for seconds in cluster.seconds]
    return {
        "nodes": len(nodes),
        "waiting_jobs": waiting,
        "leases": len(cluster.core.ledger.leases),
        "scheduling_classes": len(cluster.core.ledger.pending.classes),
        "ticks": len(ticks),
        "grants": len(cluster.granted) - granted,
        "urgent_jobs_left_waiting": sum(job.asks[0].unmet for job in urgent if job.asks),
        "median_ms": round(median(ticks), 2),
        "mean_ms": round(mean(ticks), 2),
        "p99_ms": round(quantiles(ticks, n=100)[-1], 2),
        "max_ms": round(max(ticks), 2),
    }


def main():
    smoke, nodes, lists = read_arguments(__doc__)
    pods, few, changes = next(iter(lists.values())), 100 if smoke else 1000, 60 if smoke else 300
    tenfold = [replace(n, name=f"{n.name}-{i}", ray_id=f"{n.name}-{i}") for i in range(10) for n in nodes]
    rows = []
    for machines, waiting in [(nodes, 0), (tenfold, 0), (nodes, few), (nodes, 10 * few), (tenfold, 10 * few)]:
        rows.append(measure(machines, pods, waiting, changes))
        print(", ".join(f"{key} {value:,}" for key, value in rows[-1].items()), flush=True)
    pairs = {"nodes, no queue": (0, 1), "waiting jobs": (2, 3), "nodes, long queue": (3, 4)}
    growth = {name: round(rows[b]["mean_ms"] / rows[a]["mean_ms"], 2) for name, (a, b) in pairs.items()}
    for name, ratio in growth.items():
        print(f"Ten times the {name}: {ratio} x the mean tick")
    write_figures({"rows": rows, "growth": growth})
    if max(growth.values()) >= MOST_GROWTH and not smoke:
        sys.exit("A tick grows with the cluster or the queue.")


if __name__ == "__main__":
    main()
