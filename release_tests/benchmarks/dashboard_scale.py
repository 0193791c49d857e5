"""The page of a job with 10,000 trials and 1,000,000 reports: how soon it can be used, and what viewers cost.

The real manager runs with simulated agents and drivers, and the experiment is written through the real store,
which goes on taking reports. Chromium opens the page. The viewers whose cost is measured make the page's
requests without a browser, since twenty of those would need more than this machine.
Exits with status 1 if a target is missed: usable within 2 s, and ticks under 10% longer.
"""

import asyncio
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from random import Random

import aiohttp
import grpc
import psutil
from gpu_trace import made_up_nodes, made_up_pods, write_figures
from manager_scale import TOKEN, Agent, Driver

from trialyard import processes
from trialyard.children import Child
from trialyard.model.specs import JobSpec
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import HEADER, bearer
from trialyard.rpc.manager_pb2_grpc import ResourceManagerStub
from trialyard.storage.configs import config_text
from trialyard.storage.records import AttemptRow, Batch, ConfigRow, ReportRow, TrialRow
from trialyard.storage.store import Store

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.browser import chromium, complaints

USABLE_SECONDS, TICK_RATIO = 2, 1.1
VIEWERS, RUNNING, PAGE_ROWS = 20, 16, 50
SIGNED_IN = {HEADER: bearer(TOKEN)}


def report(number, step):
    loss = (1 + number % 97 / 10) / step**0.5
    metrics = {"loss": loss, "accuracy": 1 / (1 + loss), "grad_norm": loss * 3, "training_iteration": step}
    return ReportRow(number, step, time.time(), loss, json.dumps(metrics))


def write_experiment(path, trials, reports):
    path.mkdir()
    chance = Random(0)
    with closing(Store(path)) as store:
        store.set_meta(settings={"name": "large", "metric": "loss", "mode": "min"})
        for number in range(trials):
            config = {f"rate_{n}": 10 ** chance.uniform(-5, 0) for n in range(5)}
            config |= {f"choice_{n}": chance.choice(["adam", "sgd", "lion"]) for n in range(5)}
            rows = [report(number, step) for step in range(1, reports + 1)]
            status = "failed" if number % 50 == 49 else "completed"
            error = f"ValueError: trial {number} diverged" if status == "failed" else None
            batch = Batch(configs=[ConfigRow(number, "{}", config_text(config))], reports=rows)
            batch.trials = [
                TrialRow(number, status, error, attempts=1, reports=reports, score=rows[-1].score)
            ]
            batch.attempts = [AttemptRow(number, 1, "node", time.time() - 60, time.time(), status)]
            store.commit(batch)


def keep_reporting(path, started):
    """As a driver does. The trials that run are the best, so every viewer's curves keep changing."""
    with closing(Store(path)) as store:
        rows = sorted(store.rows(), key=lambda row: (bool(row.error), row.score))[:RUNNING]
        while True:
            reports = [report(row.number, row.reports + 1) for row in rows]
            rows = [
                row._replace(status="running", reports=new.step, score=new.score)
                for row, new in zip(rows, reports, strict=True)
            ]
            store.commit(Batch(trials=rows, reports=reports))
            started.set()
            time.sleep(0.25)


@contextmanager
def in_process(target, *arguments):
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=target, args=[*arguments, started := context.Event()])
    process.start()
    try:
        while not started.wait(0.1):
            assert process.is_alive()
        yield process
        assert process.is_alive()
    finally:
        process.kill()
        process.join()


class PacedDriver(Driver):
    """Its trials take a second, so the manager has the same work whether or not it is slowed."""

    async def send_report(self, **fields):
        await asyncio.sleep(1 if "returned" in fields else 0)
        await super().send_report(**fields)


@asynccontextmanager
async def cluster_with(experiment, nodes):
    """Yields the manager's process, its address, and the dashboard's. The experiment is job-1's."""
    folder, counts, chance = tempfile.mkdtemp(dir=experiment.parent), Counter(), Random(0)
    settings = {
        "family": processes.new_family(),
        "token": TOKEN,
        "store": f"{folder}/db",
        "log": f"{folder}/log",
    }
    settings |= {"host": "127.0.0.1", "port": 0, "dashboard_host": "127.0.0.1", "dashboard_port": 0}
    manager, tasks, pods = Child("trialyard.manager.main", settings), [], made_up_pods()
    try:
        ports = manager.ready("The manager", 60)
        address, head = f"127.0.0.1:{ports['port']}", nodes[0].ray_id
        for spec in nodes:
            await (agent := Agent(address, "RunAgent", counts)).join(replace(spec, head_id=head))
            tasks += map(asyncio.create_task, [agent.report(chance), agent.obey()])
        sweep = Driver(address, "RunJob", counts)
        spec = JobSpec("large", "large", driver_node=head, path=str(experiment))
        await sweep.send(pb.JobReport(spec=convert.job_spec_to(spec)))
        await sweep.call.read()
        for number in range(len(nodes) // 12):
            await asyncio.sleep(0.04)
            driver = PacedDriver(address, "RunJob", counts)
            tasks.append(asyncio.create_task(driver.run(f"job {number}", chance.choice(pods))))
        yield psutil.Process(manager.process.pid), address, f"http://127.0.0.1:{ports['dashboard_port']}/"
    finally:
        for task in tasks:
            task.cancel()
        manager.stop()


_WAIT = """
    const [rows, done] = arguments, times = {};
    const checks = {
        usable: () => document.querySelector("#trials tbody tr") && document.querySelector("#best-config"),
        all_trials: () => document.querySelector("#pages").textContent.includes(`of ${rows}`),
        curves: () => document.querySelector("#curve-plots svg")
            && !document.querySelector("#curves-note").textContent.includes("Reading"),
    };
    (function look() {
        for (const name in checks) if (checks[name]()) times[name] ??= performance.now() / 1000;
        Object.keys(times).length === 3 ? done(times) : requestAnimationFrame(() => setTimeout(look));
    })();
"""


async def first_visit(browser, experiment, trials):
    """On a new manager, so nothing is loaded or cached but the file's pages."""

    def visit(root):
        browser.get("about:blank")
        browser.get(f"{root}jobs/job-1?token={TOKEN}")
        times = browser.execute_async_script(_WAIT, f"{trials:,}")
        assert not (found := complaints(browser)), found
        browser.get("about:blank")
        return times

    async with cluster_with(experiment, made_up_nodes()[:4]) as (_, _, root):
        return await asyncio.to_thread(visit, root)


def view(root, headers, started):
    """Each viewer has the job's page open, and every fourth the cluster's too."""

    async def viewer(session, number, opened):
        async def get(path):
            async with session.get(root + path, raise_for_status=True) as answer:
                return await answer.json()

        await asyncio.sleep(2 * number / VIEWERS)
        version, job, offset = "", "api/jobs/job-1", 0
        while True:
            changes = await get(f"{job}/sweep?since={version}")
            version = changes.get("version", version)
            if changed := [str(each["number"]) for each in changes.get("trials", ())[:PAGE_ROWS]]:
                await get(f"{job}/curves?trials={','.join(changed)}")
            opened.add(number)
            if len(opened) == VIEWERS:
                started.set()
            for _ in range(2):
                await get(job)
                offset = (await get(f"{job}/log?offset={offset}"))["end"]
                if number % 4 == 0:
                    await get("state")
                await asyncio.sleep(1)

    async def all_viewers():
        async with aiohttp.ClientSession(headers=headers) as session:
            opened = set()
            await asyncio.gather(*(viewer(session, number, opened) for number in range(VIEWERS)))

    os.nice(19)  # Real viewers have machines of their own.
    asyncio.run(all_viewers())


async def window(manager, address, root, seconds):
    """The mean tick, the median round trip of a call that is answered after one, and the manager's CPU."""

    async def totals():
        async with aiohttp.request("GET", f"{root}metrics", headers=SIGNED_IN) as answer:
            lines = dict(line.rsplit(" ", 1) for line in (await answer.text()).splitlines())
        ticks = (float(lines[f"trialyard_tick_seconds_{name}"]) for name in ("sum", "count"))
        return *ticks, sum(manager.cpu_times()[:2])

    before, trips, end = await totals(), [], time.monotonic() + seconds
    async with grpc.aio.insecure_channel(address) as channel:
        drain = ResourceManagerStub(channel).Drain
        while (sent := time.monotonic()) < end:
            await drain(pb.DrainRequest(node="node-0", undo=True), metadata=list(SIGNED_IN.items()))
            trips.append(time.monotonic() - sent)
            await asyncio.sleep(0.05)
    took, ticks, cpu = (after - earlier for after, earlier in zip(await totals(), before, strict=True))
    return {
        "tick_ms": 1000 * took / ticks,
        "round_trip_ms": 1000 * statistics.median(trips),
        "cores": cpu / seconds,
    }


async def cost_of_viewers(experiment, stride, pairs, seconds):
    alone, watched = [], []
    async with cluster_with(experiment, made_up_nodes()[::stride]) as (manager, address, root):
        await window(manager, address, root, min(seconds, 3))
        with in_process(view, root, SIGNED_IN) as viewers:
            # Stopped and continued in turns, so that the machine's drift falls on both alike.
            for _ in range(pairs):
                watched.append(await window(manager, address, root, seconds))
                psutil.Process(viewers.pid).suspend()
                await asyncio.sleep(0.5)
                alone.append(await window(manager, address, root, seconds))
                psutil.Process(viewers.pid).resume()
                await asyncio.sleep(0.5)
            (reader,) = manager.children()
            figures = {"reader_megabytes": round(reader.memory_info().rss / 1e6)}
    for name in alone[0]:
        ratios = sorted(round(a[name] / b[name], 2) for a, b in zip(watched, alone, strict=True))
        figures[name] = [
            round(statistics.median(each[name] for each in side), 3) for side in (alone, watched)
        ]
        figures |= {f"{name}_ratio": statistics.median(ratios), f"{name}_ratios": ratios}
    return figures


async def measure(folder, smoke):
    figures, visits = {}, 1 if smoke else 5
    shapes = {"wide": (200, 10)} if smoke else {"wide": (10_000, 100), "long": (20, 50_000)}
    for name, (trials, reports) in shapes.items():
        write_experiment(folder / name, trials, reports)
        with in_process(keep_reporting, folder / name), chromium() as browser:
            times = [await first_visit(browser, folder / name, trials) for _ in range(visits)]
        for key in times[0]:
            figures[f"{name}_{key}_seconds"] = round(statistics.median(each[key] for each in times), 2)
        figures[f"{name}_longest_seconds"] = round(max(each["all_trials"] for each in times), 2)
    with in_process(keep_reporting, folder / "wide"):
        return figures | await cost_of_viewers(folder / "wide", *((40, 1, 1) if smoke else (4, 11, 5)))


def main():
    smoke = "--smoke-test" in sys.argv
    with tempfile.TemporaryDirectory(prefix="dashboard-scale-") as folder:
        figures = asyncio.run(measure(Path(folder), smoke))
    for name, value in figures.items():
        print(f"{name}: {value}")
    write_figures(figures)
    is_met = figures["wide_all_trials_seconds"] < USABLE_SECONDS and figures["tick_ms_ratio"] < TICK_RATIO
    if not (smoke or is_met):
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
