"""The manager's own process, with its store, against simulated agents and drivers on real gRPC streams.

Each agent has a connection of its own and reports its usage every 2 s. Each driver reports a granted lease
as running, and then hands it back; its agent confirms that it is clean. Ray is not started.
Exits with status 1 if a target is missed: 1,000 leases a second; idle, under half a core and 500 MB.
"""

import asyncio
import gc
import resource
import secrets
import statistics
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from dataclasses import replace
from random import Random

import grpc
import psutil
from gpu_trace import read_arguments, write_figures

from trialyard import processes
from trialyard.children import Child
from trialyard.model.quantities import GPU, STEP
from trialyard.model.specs import JobSpec
from trialyard.node.agent import REPORT_SECONDS
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import HEADER, bearer
from trialyard.rpc.client import _CHANNEL_OPTIONS
from trialyard.rpc.manager_pb2_grpc import ResourceManagerStub

LEASES_PER_SECOND, IDLE_CORES, IDLE_MEGABYTES = 1000, 0.5, 500
NODES_PER_JOB, SLOTS = 12, 16
TOKEN = secrets.token_hex(16)


class Peer:
    """One stream on a connection of its own."""

    def __init__(self, address, method, counts):
        self.channel, self.counts = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS), counts
        stub = ResourceManagerStub(self.channel)
        self.call = getattr(stub, method)(metadata=[(HEADER, bearer(TOKEN))], wait_for_ready=True)
        self.writing = asyncio.Lock()

    async def send(self, message):
        async with self.writing:
            await self.call.write(message)


class Agent(Peer):
    async def join(self, spec):
        gpus = tuple(map(str, range(spec.total.get(GPU, 0) // STEP)))
        self.spec = replace(spec, gpu_ids=gpus)
        await self.send(pb.AgentReport(node=convert.node_spec_to(self.spec)))
        await self.call.read()

    async def report(self, chance):
        await asyncio.sleep(chance.uniform(0, REPORT_SECONDS))
        while True:
            gpus = [pb.GpuUsage(id=n, percent=chance.randrange(101)) for n in self.spec.gpu_ids]
            usage = pb.Usage(cpu_percent=chance.uniform(0, 100), memory_bytes=2**33, gpus=gpus)
            await self.send(pb.AgentReport(usage=usage))
            await asyncio.sleep(REPORT_SECONDS)

    async def obey(self):
        while True:
            if clean := (await self.call.read()).clean:
                await self.send(pb.AgentReport(cleaned=clean))
                self.counts["released"] += len(clean)


class Driver(Peer):
    keeps = False
    """Its trials do not end."""
    revision = 0

    async def send_report(self, **fields):
        self.revision += 1
        await self.send(pb.JobReport(revision=self.revision, demands=[self.demand], **fields))

    async def run(self, name, request):
        self.demand, seen = pb.Demand(request=convert.request_to(request), wanted=SLOTS), set()
        await self.send_report(spec=convert.job_spec_to(JobSpec(name, name)))
        while not ((update := await self.call.read()).outcome and update.released):
            if update.refusals:
                sys.exit(f"{request} fits no node of this list.")
            new = [each.id for each in update.leases if each.order != pb.ORDER_ENDED and each.id not in seen]
            seen = (seen | set(new)) - {each.id for each in update.leases if each.order == pb.ORDER_ENDED}
            if new:
                self.counts["granted"] += len(new)
                await self.send_report(
                    slots=[pb.SlotReport(lease=n, state=pb.SLOT_STATE_RUNNING, runs=1) for n in new]
                )
                if not self.keeps:
                    await self.send_report(returned=new)


class Meter:
    def __init__(self, pid, counts, seconds):
        self.process, self.counts, self.seconds = psutil.Process(pid), counts, seconds

    def read(self):
        return Counter(self.counts, seconds=time.monotonic(), cpu=sum(self.process.cpu_times()[:2]))

    async def window(self):
        """How much each count, and the manager's CPU time, rose a second."""
        before = self.read()
        await asyncio.sleep(self.seconds)
        rise = self.read() - before
        return Counter({name: amount / rise["seconds"] for name, amount in rise.items()})

    def megabytes(self):
        return round(self.process.memory_info().rss / 1e6)


async def look(url, took):
    """As an open dashboard does."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(url, headers={HEADER: bearer(TOKEN)})
    while True:
        started = time.monotonic()
        await asyncio.to_thread(lambda: opener.open(request, timeout=60).read())
        took.append(time.monotonic() - started)
        await asyncio.sleep(1)


async def measure(pid, ports, nodes, pods, seconds):
    address, counts, chance = f"127.0.0.1:{ports['port']}", Counter(), Random(0)
    meter, figures = Meter(pid, counts, seconds), {"nodes": len(nodes)}
    async with asyncio.TaskGroup() as group:
        background = []

        async def start(spec):
            agent = Agent(address, "RunAgent", counts)
            await agent.join(spec)
            background.extend(map(group.create_task, [agent.report(chance), agent.obey()]))

        started = time.monotonic()
        await asyncio.gather(*map(start, nodes))
        figures["join_seconds"] = round(time.monotonic() - started, 1)
        await asyncio.sleep(REPORT_SECONDS)
        figures["idle_cores"] = round((await meter.window())["cpu"], 3)
        figures["idle_megabytes"] = meter.megabytes()

        drivers = [Driver(address, "RunJob", counts) for _ in range(max(1, len(nodes) // NODES_PER_JOB))]
        jobs = [
            group.create_task(each.run(f"job {n}", chance.choice(pods))) for n, each in enumerate(drivers)
        ]
        await asyncio.sleep(REPORT_SECONDS)
        windows = [await meter.window() for _ in range(3)]
        rates = [round(min(each["granted"], each["released"])) for each in windows]
        figures |= {"jobs": len(jobs), "leases_per_second": statistics.median(rates), "each_window": rates}
        figures["busy_cores"] = round(statistics.median(each["cpu"] for each in windows), 2)
        figures["cpu_ms_per_lease"] = round(
            1000 * sum(each["cpu"] for each in windows) / max(1, sum(rates)), 3
        )

        for driver in drivers:
            driver.keeps = True
        await asyncio.sleep(REPORT_SECONDS)
        took = []
        background.append(group.create_task(look(f"http://127.0.0.1:{ports['dashboard_port']}/state", took)))
        figures["watched_cores"] = round((await meter.window())["cpu"], 3)
        figures["watched_leases"] = counts["granted"] - counts["released"]
        figures["dashboard_ms"] = round(1000 * statistics.median(took))

        for driver in drivers:
            await driver.send_report(outcome="finished")
        await asyncio.wait_for(asyncio.gather(*jobs), 60)
        figures |= {"leases": counts["granted"], "last_megabytes": meter.megabytes()}
        await check_ledger(address, len(nodes), counts)
        for task in background:
            task.cancel()
    return figures


async def check_ledger(address, nodes, counts):
    async with grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS) as channel:
        status = await ResourceManagerStub(channel).GetStatus(
            pb.GetStatusRequest(), metadata=[(HEADER, bearer(TOKEN))]
        )
    free = sum(node.state == "alive" and not node.reserved for node in status.nodes)
    if free != nodes or counts["granted"] != counts["released"]:
        sys.exit(f"At the end {free} of {nodes} nodes are alive and free, with leases {dict(counts)}.")


def main():
    smoke, nodes, lists = read_arguments(__doc__)
    pods = next(iter(lists.values()))
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # The simulated peers share this machine, so they should cost as little as they can.
    gc.freeze()
    gc.set_threshold(20_000)
    with tempfile.TemporaryDirectory(prefix="manager-scale-") as folder:
        settings = {"family": processes.new_family(), "token": TOKEN, "queues": None}
        settings |= {"host": "127.0.0.1", "port": 0, "dashboard_host": "127.0.0.1", "dashboard_port": 0}
        manager = Child(
            "trialyard.manager.main", settings | {"store": f"{folder}/db", "log": f"{folder}/log"}
        )
        try:
            ports = manager.ready("The manager", 60)
            run = measure(manager.process.pid, ports, nodes, pods, 1 if smoke else 6)
            figures = asyncio.run(asyncio.wait_for(run, 600))
        finally:
            manager.stop()
    for name, value in figures.items():
        print(f"{name}: {value}")
    write_figures(figures)
    megabytes = max(figures["idle_megabytes"], figures["last_megabytes"])
    is_quiet = figures["idle_cores"] < IDLE_CORES and megabytes < IDLE_MEGABYTES
    if not smoke and not (is_quiet and figures["leases_per_second"] >= LEASES_PER_SECOND):
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
