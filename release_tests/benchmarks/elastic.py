"""The mean time that jobs take on the Pollux paper's workloads, and what a tick costs with elastic trials.

Without the data's folder, it measures only the tick.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import mean
from time import process_time

from gpu_trace import write_figures

from trialyard.model.job_updates import Speed
from trialyard.model.quantities import GPU, STEP, make_bundle
from trialyard.model.request import Request
from trialyard.model.slots import Order, SlotActivity
from trialyard.model.specs import JobSpec, NodeSpec
from trialyard.scheduler import events
from trialyard.scheduler.policy import default_policy
from trialyard.simulator.fill import core_with
from trialyard.simulator.replay import replay
from trialyard.simulator.workload import read_workload

REPLAYS = {
    "Tiresias": {"policy": "tiresias"},
    "listed batch": {},
    "listed batch, 5% noise": {"noise": 0.05},
    "listed batch, events": {"in_rounds": False},
    "best batch": {"chooses_batch": True},
    "best batch, 5% noise": {"chooses_batch": True, "noise": 0.05},
    "best batch, events": {"chooses_batch": True, "in_rounds": False},
}
OTHER_LOADS = (0.5, 1, 2)


def replay_each(workloads, names):
    figures = {}
    for name in names:
        began, results = process_time(), [replay(each, **REPLAYS[name]) for each in workloads]
        found = figures[name] = {
            "mean_seconds": round(mean(each.mean_completion_seconds for each in results)),
            "p99_seconds": round(mean(each.p99_completion_seconds for each in results)),
            "gpu_hours": round(mean(each.gpu_hours for each in results)),
            "restarts_a_job": round(sum(each.restarts for each in results) / sum(map(len, workloads)), 1),
            "each": [round(each.mean_completion_seconds) for each in results],
            "seconds_a_replay": round((process_time() - began) / len(results), 1),
        }
        print(f"{name}: {found}", flush=True)
    return figures


def drawn_workload(jobs, load, seed):
    """As many jobs as a published one has, drawn from theirs, arriving evenly at random in 8 hours / load."""
    chance = Random(seed)
    times = sorted(chance.randrange(int(8 * 3600 / load)) for _ in range(160))
    return [replace(chance.choice(jobs), name=str(n), submitted_at=time) for n, time in enumerate(times)]


def tick_milliseconds(jobs, metric):
    """On a full cluster with four GPUs for each job, after one job's slot has changed."""
    core = core_with([NodeSpec(str(n), str(n), {GPU: 8 * STEP}) for n in range(jobs // 2)], default_policy())
    demands, chance = (
        (events.Demand(0, Request((make_bundle({GPU: STEP}),), gang=1, spare=15), 1),),
        Random(0),
    )
    for number in range(jobs):
        core.handle(
            events.JobConnected(JobSpec(str(number), "job", adaptive=True, progress_metric=metric)), 0
        )
    exponents = {job: chance.uniform(0.3, 1) for job in core.ledger.jobs.values()}

    def report(job, now, activity=SlotActivity.RUNNING):
        leases = [lease for lease in job.leases.values() if not lease.ending]
        sizes = sorted({1, 4, *(lease.size for lease in leases)})
        speed = Speed(tuple((size, size ** exponents[job]) for size in sizes), 5) if metric else None
        slots = tuple(events.SlotReport(lease.id, activity, 1, 0, speed) for lease in leases)
        returned = tuple(lease.id for lease in leases if lease.order == Order.EVICT)
        core.handle(events.JobUpdated(job.number, job.revision + 1, demands, slots, returned), now)

    for now in range(0, 120, 3):
        for job in exponents:
            report(job, now)
        for lease in list(core.ledger.ending):
            for node in lease.nodes:
                core.handle(events.Cleaned(node, (lease.id,)), now)
        core.tick(now)
    began = process_time()
    for activity in (SlotActivity.IDLE, SlotActivity.RUNNING) * 10:
        report(core.ledger.jobs[1], 120, activity)
        core.tick(120)
    return round((process_time() - began) / 20 * 1000, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="a folder with workloads/ and traces/")
    parser.add_argument("--smoke-test", dest="smoke", action="store_true", help="the tick with few jobs")
    given, figures = parser.parse_args(), {}
    for jobs in (20,) if given.smoke else (20, 200):
        found = {"by gain": tick_milliseconds(jobs, "samples"), "by share": tick_milliseconds(jobs, "")}
        figures[f"tick_ms_with_{jobs}_trials"] = found
        print(f"A tick with {jobs} elastic trials, in ms: {found}", flush=True)
    if given.data:
        paths = sorted((given.data / "workloads").glob("*.csv"))
        published = [read_workload(path, given.data / "traces") for path in paths]
        figures["published"] = replay_each(published, REPLAYS)
        for load in OTHER_LOADS:
            print(f"Drawn anew, at {load} times the load:")
            jobs = [job for workload in published for job in workload]
            drawn = [drawn_workload(jobs, load, seed) for seed in range(100, 105)]
            figures[f"load_{load}"] = replay_each(drawn, ("Tiresias", "listed batch", "best batch"))
    write_figures(figures)


if __name__ == "__main__":
    main()
