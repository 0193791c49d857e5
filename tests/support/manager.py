"""A real manager on a thread of this process, with stand-ins for agents and drivers on real streams."""

import asyncio
import json
import threading
import urllib.error
import urllib.request
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families

from support.cluster import wait_until
from trialyard.manager.loop import Manager
from trialyard.manager.server import bound_server
from trialyard.manager.service import Service
from trialyard.manager.store import Store
from trialyard.model.errors import TrialyardError
from trialyard.model.options import resolve_options
from trialyard.model.quantities import parse_amounts
from trialyard.model.queues import parse_queues
from trialyard.model.resources import layout_of
from trialyard.model.specs import JobSpec, NodeSpec
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.client import Client

TOKEN = "the-token-of-this-test"
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, method="GET", **headers):
    """The status, the headers and the text."""
    try:
        answer = _NO_PROXY.open(urllib.request.Request(url, headers=headers, method=method), timeout=60)
    except urllib.error.HTTPError as refusal:
        answer = refusal
    with answer:
        return answer.status, answer.headers, answer.read().decode()


def scrape(dashboard_url):
    """Returns a function from a series's name and labels to its value."""
    text = fetch(dashboard_url.replace("/?", "/metrics?"))[2]
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(each.name, frozenset(each.labels.items())): each.value for each in samples}
    return lambda name, **labels: values.get((f"trialyard_{name}", frozenset(labels.items())))


class LiveManager:
    def __init__(self, folder, queues=None):
        self._path, self._queues = folder / "manager.db", parse_queues(queues)
        self._ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self):
        self._thread.start()
        assert self._ready.wait(60)
        self.client = Client(self.address, TOKEN)
        return self

    def __exit__(self, *_):
        self.client.close()
        self._loop.call_soon_threadsafe(self._running.cancel)
        self._thread.join()

    async def _serve(self):
        store = Store(self._path)
        self._loop, self.manager = asyncio.get_running_loop(), Manager(store, self._queues)
        server, port = await bound_server(Service(self.manager), TOKEN, "127.0.0.1", 0)
        self.manager.dashboard.listen("127.0.0.1", 0, TOKEN)
        self.address, self.url = f"127.0.0.1:{port}", self.manager.dashboard.url("127.0.0.1")
        self.root = self.url.partition("?")[0]
        await server.start()
        self._running = asyncio.create_task(self.manager.run())
        self._ready.set()
        with suppress(asyncio.CancelledError):
            await self._running
        await server.stop(None)
        self.manager.dashboard.close()
        store.close()

    def state(self):
        return json.loads(fetch(self.url.replace("/?", "/state?"))[2])

    def until(self, condition, what):
        """Returns the first state of the dashboard that meets the condition."""
        return wait_until(lambda: condition(state := self.state()) and state, what)

    def node(self, name, cpu=1, gpu=0, labels=None, **more):
        total = {k: v for k, v in parse_amounts({"CPU": cpu, "GPU": gpu, **more}, name).items() if v}
        spec = NodeSpec(name, f"ray-{name}", total, labels or {}, gpu_ids=tuple(map(str, range(gpu))))
        return StandInAgent(self.client, spec)

    def job(self, name, resources=None, trials=1, adaptive=False, **options):
        spec = JobSpec(f"key-{name}"[:128], name, resolve_options(options), adaptive)
        return StandInDriver(self.client, spec, layout_of(resources).request, trials)


class _StandIn:
    def __init__(self, stream):
        self.stream, self.error, self._heard = stream, None, threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()
        assert self._heard.wait(60)

    def _listen(self):
        try:
            for message in self.stream:
                self._hear(message)
                self._heard.set()
        except TrialyardError as error:
            self.error = error
        self._heard.set()


class StandInAgent(_StandIn):
    """Reports its `usage` twice a second, and cleans up at once."""

    def __init__(self, client, spec):
        self.usage = pb.Usage()
        super().__init__(client.run_agent(pb.AgentReport(node=convert.node_spec_to(spec))))
        threading.Thread(target=self._report, daemon=True).start()

    def measure(self, cpu_percent=0, memory_bytes=0, gpus=()):
        gpus = [pb.GpuUsage(id=str(index), percent=percent) for index, percent in enumerate(gpus)]
        self.usage = pb.Usage(cpu_percent=cpu_percent, memory_bytes=memory_bytes, gpus=gpus)

    def _report(self):
        while not self.error and not threading.Event().wait(0.5):
            self.stream.send(pb.AgentReport(usage=self.usage))

    def _hear(self, orders):
        if orders.clean:
            self.stream.send(pb.AgentReport(cleaned=orders.clean))


class StandInDriver(_StandIn):
    """Its trials run at once and never end, but it hands back a lease that is evicted."""

    def __init__(self, client, spec, request, trials):
        self._request, self._wanted, self._revision = convert.request_to(request), trials, 0
        self._lock = threading.RLock()
        self.leases = {}
        super().__init__(client.run_job(self._report(spec=convert.job_spec_to(spec))))

    def tell(self, **fields):
        with self._lock:
            self.stream.send(self._report(**fields))

    def want(self, trials):
        with self._lock:
            self._wanted = trials
            self.tell(returned=list(self.leases)[trials:])

    def _report(self, **fields):
        self._revision += 1
        return pb.JobReport(
            revision=self._revision,
            demands=[pb.Demand(request=self._request, wanted=self._wanted)],
            slots=[pb.SlotReport(lease=n, state=pb.SLOT_STATE_RUNNING, runs=1) for n in self.leases],
            running=len(self.leases),
            pending=max(0, self._wanted - len(self.leases)),
            **fields,
        )

    def _hear(self, news):
        with self._lock:
            self.leases |= {lease.id: lease for lease in news.leases}
            self.leases = {n: lease for n, lease in self.leases.items() if lease.order != pb.ORDER_ENDED}
            if news.leases:
                self.tell(returned=[n for n, lease in self.leases.items() if lease.order == pb.ORDER_EVICT])
