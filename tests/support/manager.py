"""A real manager on a thread of this process, with stand-ins for agents and drivers on real streams."""

import asyncio
import json
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import replace

from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from support.cluster import wait_until
from trialyard.cli.main import main
from trialyard.manager.administration import Administration
from trialyard.manager.configuration import Configuration
from trialyard.manager.dashboard.listener import Listener
from trialyard.manager.downloads import Downloads
from trialyard.manager.exec_service import ExecService
from trialyard.manager.history import HistoryService
from trialyard.manager.job_folders import JobFolders
from trialyard.manager.loop import Manager
from trialyard.manager.server import bound_server
from trialyard.manager.service import Service
from trialyard.manager.store import Store
from trialyard.manager.submissions import Submissions
from trialyard.model.errors import TrialyardError
from trialyard.model.options import resolve_options
from trialyard.model.quantities import parse_amounts
from trialyard.model.queues import parse_queues
from trialyard.model.resources import layout_of
from trialyard.model.specs import JobSpec, NodeSpec
from trialyard.processes import new_family
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.client import Client

TOKEN = "the-token-of-this-test"
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, method="GET", body=None, **headers):
    """The status, the headers and the text. An underscore in a header's name stands for a dash."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    try:
        answer = _NO_PROXY.open(urllib.request.Request(url, body, headers, method=method), timeout=60)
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
    def __init__(self, folder, queues=None, token=TOKEN, tls=None, dashboard_port=0, **config):
        self._token, self._tls, self._dashboard_port = token, tls, dashboard_port
        self._path, self._config = folder / "manager.db", {"family": new_family(), "queues": queues, **config}
        self.jobs = folder / "jobs"
        """Where submitted jobs are stored. No driver is ever started for them."""
        self._ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self):
        self._thread.start()
        assert self._ready.wait(60)
        self.client = Client(self.address, self._token)
        return self

    def __exit__(self, *_):
        self.client.close()
        self._loop.call_soon_threadsafe(self._running.cancel)
        self._thread.join()

    async def _serve(self):
        store = Store(self._path)
        self._loop = asyncio.get_running_loop()
        self.manager = manager = Manager(store, parse_queues(self._config["queues"]), self._token)
        folders = JobFolders(self._path.parent)
        configuration = Configuration(manager, folders, self._config)
        parts = [
            service := Service(manager),
            Submissions(manager, folders),
            Downloads(manager),
            configuration,
        ]
        parts += [HistoryService(manager), Administration(manager), ExecService(manager)]
        server, port = await bound_server(parts, manager, "127.0.0.1", 0, self._tls)
        dashboard = Listener(manager, service, self._tls)
        dashboard.listen("127.0.0.1", self._dashboard_port, "127.0.0.1")
        await configuration.start()
        self.address = f"127.0.0.1:{port}"
        self.root, admin = manager.dashboard_root, manager.users.caller_with_whole_token(self._token)
        self.url = f"{self.root}?token={manager.users.dashboard_key_of(admin)}"
        await server.start()
        self._running = asyncio.create_task(self.manager.run())
        self._ready.set()
        try:
            with suppress(asyncio.CancelledError):
                await self._running
        finally:
            await server.stop(None)
            store.close()

    def cli(self, *arguments, status=0):
        """Runs a command in this process, with the cluster's token, and returns all that it printed."""
        env = {"TRIALYARD_ADDRESS": self.address, "TRIALYARD_TOKEN": TOKEN}
        done = CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done.output

    @contextmanager
    def frozen(self):
        thawed = threading.Event()
        self._loop.call_soon_threadsafe(thawed.wait)
        try:
            yield
        finally:
            thawed.set()

    def state(self):
        return json.loads(fetch(self.url.replace("/?", "/state?"))[2])

    def until(self, condition, what):
        """Returns the first state of the dashboard that meets the condition."""
        return wait_until(lambda: condition(state := self.state()) and state, what)

    def node(self, name, cpu=1, gpu=0, labels=None, model="", is_head=False, ip="", **more):
        total = {k: v for k, v in parse_amounts({"CPU": cpu, "GPU": gpu, **more}, name).items() if v}
        spec = NodeSpec(name, f"ray-{name}", total, labels or {}, gpu_ids=tuple(map(str, range(gpu))))
        spec = replace(spec, head_id=spec.ray_id * is_head, ip=ip)
        if model:
            spec = replace(spec, gpu_models=(model,) * gpu, gpu_memory_bytes=(15 * 2**30,) * gpu)
        return StandInAgent(self.client, spec)

    def job(self, name, resources=None, trials=1, adaptive=False, client=None, spec=None, **options):
        spec = JobSpec(f"key-{name}"[:128], name, resolve_options(options), adaptive, **spec or {})
        return StandInDriver(client or self.client, spec, layout_of(resources).request, trials)


class _StandIn:
    def __init__(self, stream):
        self.stream, self.error, self._received = stream, None, threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()
        assert self._received.wait(60)

    def _listen(self):
        try:
            for message in self.stream:
                self._receive(message)
                self._received.set()
        except TrialyardError as error:
            self.error = error
        self._received.set()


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

    def _receive(self, orders):
        if orders.clean:
            self.stream.send(pb.AgentReport(cleaned=orders.clean))


class StandInDriver(_StandIn):
    """Its trials run at once and never end, but it hands back a lease that is evicted."""

    def __init__(self, client, spec, request, trials):
        self._request, self._wanted, self._revision = convert.request_to(request), trials, 0
        self._lock = threading.RLock()
        self.leases = {}
        super().__init__(client.run_job(self._report(spec=convert.job_spec_to(spec))))

    def send(self, **fields):
        with self._lock:
            self.stream.send(self._report(**fields))

    def want(self, trials):
        with self._lock:
            self._wanted = trials
            self.send(returned=list(self.leases)[trials:])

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

    def _receive(self, update):
        with self._lock:
            self.leases |= {lease.id: lease for lease in update.leases}
            self.leases = {n: lease for n, lease in self.leases.items() if lease.order != pb.ORDER_ENDED}
            if update.leases:
                self.send(returned=[n for n, lease in self.leases.items() if lease.order == pb.ORDER_EVICT])


class SteppedManager:
    """The real service and tick, with no sockets and no clock: nothing happens except in `step`.

    So a test decides exactly which messages, and which starts and ends of streams, share a tick.
    """

    def __init__(self, folder, queues=None):
        self._runner, self._store, self._queues = asyncio.Runner(), Store(folder / "manager.db"), queues
        self.manager, self.service = self._runner.run(self._start())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._runner.close()
        self._store.close()

    async def _start(self):
        manager = Manager(self._store, parse_queues(self._queues), TOKEN)
        self._caller = manager.users.caller(TOKEN)
        return manager, Service(manager)

    def read(self):
        """The streams' tasks get as far as they can without a tick."""

        async def spin():
            for _ in range(20):
                await asyncio.sleep(0)

        self._runner.run(spin())

    def tick(self, seconds=0):
        self.manager.now += seconds
        return self.manager._tick()

    def step(self, seconds=0):
        """Two ticks, as a stream's first message takes one to be accepted and one to be applied."""
        for each in (seconds, 0):
            self.read()
            self.tick(each)
        self.read()

    def agent(self, name, cpu=1, head=False, gpus=0, **fields):
        ray_id, total = f"ray-{name}", parse_amounts({"CPU": cpu, "GPU": gpus}, name)
        spec = NodeSpec(name, ray_id, total, head_id=ray_id * head, gpu_ids=tuple(map(str, range(gpus))))
        return self._open(self.service.RunAgent, pb.AgentReport(node=convert.node_spec_to(spec), **fields))

    def driver(self, name, trials=1, revision=1, **fields):
        spec = convert.job_spec_to(JobSpec(f"key-{name}", name, resolve_options({})))
        first = pb.JobReport(spec=spec, revision=revision, demands=demand(trials), **fields)
        return self._open(self.service.RunJob, first)

    def job(self, name):
        return self._runner.run(self.service.GetJob(pb.JobName(job=name), self._caller, None))

    def usage(self, request):
        return self._runner.run(HistoryService(self.manager).GetUsage(request, self._caller, None))

    def node(self, name):
        return self.manager.core.ledger.nodes[name]

    def _open(self, method, first):
        stream = SteppedStream(first)
        stream.task = self._runner.get_loop().create_task(method(stream.reports(), self._caller, stream))
        return stream


def demand(trials, resources=None, shape=0):
    return [pb.Demand(shape=shape, request=convert.request_to(layout_of(resources).request), wanted=trials)]


class SteppedStream:
    def __init__(self, first):
        self.task, self.received, self._unread = None, [], asyncio.Queue()
        self.send(first)

    @property
    def leases(self):
        """The last that was said of each."""
        return {lease.id: lease for update in self.received for lease in update.leases}

    def send(self, report):
        self._unread.put_nowait(report)

    def break_off(self):
        """gRPC cancels a call's task when its connection is lost."""
        self.task.cancel()

    async def reports(self):
        while True:
            yield await self._unread.get()

    async def write(self, message):
        self.received.append(message)
