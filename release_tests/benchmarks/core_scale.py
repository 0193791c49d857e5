"""What a tick of the scheduling core costs as the cluster and the queue grow tenfold.

Sweeps fill the cluster, half of them adaptive, and more wait. Then trials end one at a time, and now and
then an urgent job arrives. Stand-ins for drivers and agents answer every decision in the next tick.
Exits with status 1 if ten times the nodes or the waiting jobs makes the mean tick three times as dear.

With --against COMMIT, it compares this checkout with that commit instead: each runs in a process of its own,
and they take turns at the same work, so that a machine whose speed drifts slows both. All times are CPU time.
"""

import argparse
import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from random import Random
from statistics import mean, median, quantiles
from time import process_time

from gpu_trace import read_arguments, write_figures

from trialyard.model import slots
from trialyard.model.options import Options
from trialyard.model.quantities import GPU, STEP
from trialyard.model.request import Request
from trialyard.model.slots import Order
from trialyard.model.specs import JobSpec, NodeSpec
from trialyard.scheduler import events
from trialyard.scheduler.policy import default_policy
from trialyard.simulator.fill import arrivals, core_with, offer_each

# This file also runs with the code of earlier commits, in which the enum had another name.
SlotActivity = getattr(slots, "SlotActivity", None) or slots.SlotState

ROOT = Path(__file__).parents[2]
TURNS = 10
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
        self.granted, self.checksum = [], 0

    def submit(self, trials, priority=0, request=None):
        name = f"sweep-{len(self.sweeps)}"
        adaptive = len(self.sweeps) % 2 == 0 or bool(request and request.spare)
        spec = JobSpec(name, name, Options(priority=priority), adaptive=adaptive)
        self.core.handle(events.JobConnected(spec), self.now)
        job = self.core.by_key[name]
        self.sweeps[job] = Sweep(request or self.chance.choice(self.pods), trials)
        self.report(job)
        return job

    def report(self, job, reports=(), returned=()):
        self.inbox.append((job, reports, returned))

    def tick(self):
        inbox, self.inbox, self.now = self.inbox, [], self.now + TICK_SECONDS
        started = process_time()
        for lease in list(self.core.ledger.ending):
            for name in lease.nodes:
                self.core.handle(events.Cleaned(name, (lease.id,)), self.now)
        for job, reports, returned in inbox:
            sweep = self.sweeps[job]
            demand = events.Demand(0, sweep.request, min(sweep.trials, sweep.slots))
            self.core.handle(
                events.JobUpdated(job.number, job.revision + 1, (demand,), reports, returned), self.now
            )
        decisions = self.core.tick(self.now)
        self.seconds.append(process_time() - started)
        self.checksum = checksum_of(decisions.leases, self.checksum)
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

    def some_lease(self):
        while (lease := self.chance.choice(self.granted)).ending:
            pass
        return lease

    def end_a_trial(self):
        lease = self.some_lease()
        sweep = self.sweeps[lease.job]
        sweep.trials -= 1
        if sweep.trials < lease.ask.held or lease.order >= Order.RETURN:
            self.report(lease.job, returned=(lease.id,))
        elif lease.order == Order.PAUSE:
            self.report(lease.job, (events.SlotReport(lease.id, SlotActivity.IDLE, lease.runs),))
        else:
            self.report(lease.job, (events.SlotReport(lease.id, SlotActivity.RUNNING, lease.runs + 1),))


def checksum_of(leases, earlier=0):
    decided = [(x.id, x.job.number, int(x.order), [tuple(piece) for piece in x.pieces]) for x in leases]
    return zlib.crc32(repr(decided).encode(), earlier)


def full_cluster(nodes, pods, waiting):
    cluster = Cluster(nodes, pods)
    cluster.fill()
    for _ in range(waiting):
        cluster.submit(SLOTS)
    cluster.settle()
    gc.collect()
    return cluster


def end_trials_and_send_urgent_jobs(cluster, changes=20):
    """Returns the urgent jobs."""
    urgent = []
    for change in range(changes):
        if change % 20 == 10:
            urgent.append(cluster.submit(1, priority=10))
        else:
            cluster.end_a_trial()
        cluster.settle()
    return urgent


def lengthen_the_queue(cluster):
    """Each new job calls for a pass, and can change nothing: a job with the same request is ahead of it."""
    for _ in range(20):
        waiting = next(job for job in reversed(cluster.sweeps) if not job.leases)
        cluster.submit(SLOTS, request=cluster.sweeps[waiting].request)
        cluster.settle()


def release_leases(cluster):
    """Each takes three ticks or more: the lease ends, its room is granted, and the new slots start."""
    for _ in range(10):
        lease = cluster.some_lease()
        cluster.sweeps[lease.job].slots -= 1
        cluster.report(lease.job, returned=(lease.id,))
        cluster.settle()


def measure(nodes, pods, waiting, changes):
    cluster = full_cluster(nodes, pods, waiting)
    cluster.seconds, granted = [], len(cluster.granted)
    urgent = end_trials_and_send_urgent_jobs(cluster, changes)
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


# The work that two commits are compared on. Each yields, for one turn after another, the seconds that one
# placement or tick took, and a checksum of all that was decided.


def placements(nodes, pods, smoke):
    """The fill test of packing.py, with another seed in each turn."""
    for chance in map(Random, count()):
        core = core_with(chance.sample(nodes, len(nodes)), default_policy())
        offers = arrivals(pods, sum(node.total.get(GPU, 0) for node in nodes), chance)
        gc.collect()
        started = process_time()
        offer_each(core, offers)
        yield (process_time() - started) / len(core.ledger.leases), checksum_of(core.ledger.leases.values())


def ticks_with_a_long_queue(make_changes, nodes, pods, smoke):
    cluster = full_cluster(nodes, pods, 1000 if smoke else 10_000)
    while True:
        cluster.seconds = []
        make_changes(cluster)
        yield mean(cluster.seconds), cluster.checksum


def ticks_with_elastic_jobs(nodes, pods, smoke):
    """There are four GPUs for each job, which could use 16. One slot ends a trial, and starts the next."""
    jobs = 20 if smoke else 200
    cluster = Cluster([NodeSpec(str(n), str(n), {GPU: 8 * STEP}) for n in range(jobs // 2)], pods)
    for _ in range(jobs):
        cluster.submit(1, request=Request((((GPU, STEP),),), gang=1, spare=15))
    cluster.settle()
    cluster.now += 60  # A lease does not try to grow in its first seconds.
    while True:
        cluster.seconds, lease = [], cluster.some_lease()
        for activity in (SlotActivity.IDLE, SlotActivity.RUNNING):
            cluster.report(lease.job, (events.SlotReport(lease.id, activity, lease.runs),))
            cluster.settle()
        yield mean(cluster.seconds), cluster.checksum


WORK = {
    "a placement": placements,
    "a tick, as trials end and urgent jobs come": partial(
        ticks_with_a_long_queue, end_trials_and_send_urgent_jobs
    ),
    "a tick, with nothing to decide": partial(ticks_with_a_long_queue, lengthen_the_queue),
    "a tick, after a lease is released": partial(ticks_with_a_long_queue, release_leases),
    "a tick, with elastic jobs": ticks_with_elastic_jobs,
}


def serve(nodes, pods, smoke):
    """Takes one turn for each line of standard input, with the code that PYTHONPATH names."""
    assert Path(events.__file__).is_relative_to(os.environ["PYTHONPATH"]), f"{events.__file__} is not on it"
    for work in WORK.values():
        turns = work(nodes, pods, smoke)
        for _ in range(TURNS):
            if not sys.stdin.readline():
                return
            print(json.dumps(next(turns)), flush=True)


def start_server(version):
    return subprocess.Popen(
        [sys.executable, __file__, "--serve", *sys.argv[1:]],
        env=os.environ | {"PYTHONPATH": str(version / "runtime")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def compare(before, after):
    seconds, checksums = {before: [], after: []}, {before: [], after: []}
    for turn in range(TURNS):
        for server in (after, before) if turn % 2 else (before, after):
            print(file=server.stdin, flush=True)
            answer = server.stdout.readline() or sys.exit("One of the versions has failed, as shown above.")
            took, checksum = json.loads(answer)
            seconds[server].append(took)
            checksums[server].append(checksum)
    ratios = [old / new for old, new in zip(seconds[before], seconds[after], strict=True)]
    return {
        "before_ms": round(1000 * median(seconds[before]), 3),
        "after_ms": round(1000 * median(seconds[after]), 3),
        "times_as_fast": round(median(ratios), 2),
        "range": [round(min(ratios), 2), round(max(ratios), 2)],
        "same_decisions": checksums[before] == checksums[after],
    }


def compare_with(commit):
    figures = {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        archive, earlier = Path(folder, "earlier.tar"), Path(folder, "earlier")
        if subprocess.run(["git", "archive", "-o", archive, commit, "runtime"], cwd=ROOT).returncode:
            sys.exit(f"This clone does not have the commit {commit}.")
        shutil.unpack_archive(archive, earlier)
        before, after = (servers.enter_context(start_server(each)) for each in (earlier, ROOT.resolve()))
        for name in WORK:
            figures[name] = compare(before, after)
            print(f"{name}:", ", ".join(f"{key} {value}" for key, value in figures[name].items()), flush=True)
    write_figures(figures)


def measure_growth(nodes, pods, smoke):
    few, changes = 100 if smoke else 1000, 60 if smoke else 300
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


def main():
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--against", metavar="COMMIT")
    parser.add_argument("--serve", action="store_true")
    own, sys.argv[1:] = parser.parse_known_args()
    smoke, nodes, lists = read_arguments(__doc__)
    if own.against:
        compare_with(own.against)
    else:
        (serve if own.serve else measure_growth)(nodes, next(iter(lists.values())), smoke)


if __name__ == "__main__":
    main()
