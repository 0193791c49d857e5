"""What a year of history costs the manager: its start, `trialyard usage`, and its rate of leases.

The history is written through the manager's own store: 1,000,000 leases of 60,000 jobs that 40 users have
submitted. The rate is measured as in manager_scale.py, on this store and on an empty one in turns.
Exits with status 1 if the start or `usage` takes 2 s, or the rate is more than 10% below the empty store's.
"""

import argparse
import asyncio
import gc
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from random import Random
from statistics import median

from gpu_trace import made_up_nodes, made_up_pods, write_figures
from manager_scale import TOKEN, Agent, Driver, Meter

from trialyard import processes
from trialyard.children import Child
from trialyard.manager.store import Store
from trialyard.manager.usage_table import Span
from trialyard.model.queues import QueueConfig
from trialyard.model.specs import JobSpec, Owner, Submission
from trialyard.scheduler.state import Hosting, Job, Queue

LEASES, JOBS, USERS, YEAR = 1_000_000, 60_000, 40, 365 * 86400
MOST_SECONDS, LEAST_RATIO = 2, 0.9


def history(jobs, leases):
    """Each job, and a span for each of its leases. A job's leases lie within a few hours."""
    chance, queue, first = Random(0), Queue("default", QueueConfig()), time.time() - YEAR - 86400
    for number in range(1, jobs + 1):
        start, owner = first + YEAR * number / jobs, Owner(f"user-{chance.randrange(USERS)}", False)
        spec = JobSpec(f"key-{number}", f"sweep-{number}", path=f"/data/jobs/sweep-{number}/experiment")
        job = Job(number, spec, queue, 0, owner, start, start + 4 * 3600, outcome="finished")
        job.hosting = Hosting(Submission(f"/data/jobs/sweep-{number}"))
        spans = []
        for _ in range(leases * number // jobs - leases * (number - 1) // jobs):
            at, seconds = start + chance.uniform(0, 3 * 3600), chance.uniform(10, 1800)
            hours = 4 * seconds, seconds, seconds * chance.random()
            spans.append(Span(number, owner.user, queue.name, spec.name, at, at + seconds, *hours))
        yield job, spans


def write_history(path, jobs, leases):
    """Returns the GPU hours in it."""
    hours, rest = 0, history(jobs, leases)
    with closing(Store(path)) as store:
        store.commit([("counters", "", {"next_lease": leases + 1, "next_job": jobs + 1, "now": YEAR})])
        while batch := list(islice(rest, 200)):
            spans = [span for _, its_own in batch for span in its_own]
            store.commit([], spans, [job for job, _ in batch])
            hours += sum(span.gpu_seconds for span in spans) / 3600
    return hours


@contextmanager
def manager_on(store, folder):
    """On a copy of the store. Yields its process, its address, and the seconds that it took to start."""
    own = Path(tempfile.mkdtemp(dir=folder))
    if store:
        shutil.copy(store, own / "db")
    settings = {"family": processes.new_family(), "token": TOKEN, "fair_share_half_life": "7d"}
    settings |= {"host": "127.0.0.1", "port": 0, "dashboard_host": "127.0.0.1", "dashboard_port": 0}
    started = time.monotonic()
    manager = Child("trialyard.manager.main", settings | {"store": f"{own}/db", "log": f"{own}/log"})
    try:
        port = manager.ready("The manager", 60)["port"]
        yield manager.process, f"127.0.0.1:{port}", time.monotonic() - started
    finally:
        manager.stop()


def command(address, *arguments):
    """The seconds that it takes, its Python's start included, and what it prints."""
    env, started = os.environ | {"TRIALYARD_ADDRESS": address, "TRIALYARD_TOKEN": TOKEN}, time.monotonic()
    printed = subprocess.check_output([sys.executable, "-m", "trialyard", *arguments], env=env, text=True)
    return time.monotonic() - started, printed


async def under_load(pid, address, nodes, seconds):
    counts, chance, pods = Counter(), Random(0), made_up_pods()
    agents = [Agent(address, "RunAgent", counts) for _ in nodes]
    await asyncio.gather(*map(Agent.join, agents, nodes))
    drivers = [Driver(address, "RunJob", counts) for _ in range(len(nodes) // 12)]
    work = [each for agent in agents for each in (agent.report(chance), agent.obey())]
    work += [each.run(f"job {n}", chance.choice(pods)) for n, each in enumerate(drivers)]
    async with asyncio.TaskGroup() as group:
        tasks = list(map(group.create_task, work))
        await asyncio.sleep(seconds / 3)
        window = await Meter(pid, counts, seconds).window()
        for task in tasks:
            task.cancel()
    await asyncio.gather(*(each.channel.close() for each in (*agents, *drivers)))
    rate = min(window["granted"], window["released"])
    return {"leases_per_second": rate, "cpu_ms_per_lease": 1000 * window["cpu"] / max(rate, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke-test", dest="smoke", action="store_true", help="a hundredth of it, once")
    smoke = parser.parse_args().smoke
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    scale, nodes, runs = 100 if smoke else 1, made_up_nodes()[:: 50 if smoke else 4], {}
    with tempfile.TemporaryDirectory(prefix="long-history-") as folder:
        hours = write_history(store := Path(folder, "db"), JOBS // scale, LEASES // scale)
        gc.freeze()
        figures = {"leases": LEASES // scale, "store_megabytes": round(store.stat().st_size / 1e6)}
        for _ in range(1 if smoke else 15):
            for name, source in (("empty", None), ("full", store)):
                with manager_on(source, folder) as (process, address, start_seconds):
                    taken = {"start_seconds": start_seconds}
                    taken["usage_seconds"], printed = command(address, "usage", "--csv")
                    total = sum(float(line.split(",")[2]) for line in printed.splitlines()[1:])
                    if source and abs(total / hours - 1) > 1e-9:
                        sys.exit(f"The history holds {hours} GPU hours, and `usage` gives {total}.")
                    taken["usage_by_job_seconds"] = command(address, "usage", "--by", "job", "--csv")[0]
                    taken |= asyncio.run(under_load(process.pid, address, nodes, 0.5 if smoke else 4))
                for key, value in taken.items():
                    runs.setdefault(f"{name}_{key}", []).append(value)
    figures |= {key: round(median(values), 3) for key, values in runs.items()}
    pairs = zip(runs["full_leases_per_second"], runs["empty_leases_per_second"], strict=True)
    ratios = [round(full / empty, 2) for full, empty in pairs]
    figures |= {"rate_ratio": median(ratios), "each_rate_ratio": ratios}
    for name, value in figures.items():
        print(f"{name}: {value}")
    write_figures(figures)
    slowest = max(figures[f"full_{name}_seconds"] for name in ("start", "usage", "usage_by_job"))
    if not smoke and (slowest >= MOST_SECONDS or figures["rate_ratio"] < LEAST_RATIO):
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
