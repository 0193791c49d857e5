"""The node's side of the stream to the manager: it reports usage and health, and takes clean-up orders.

The manager declares a node dead when its reports stop. So the thread that reports only moves messages:
whatever may block on a disk, a GPU or Ray runs on another thread, which posts its result to the inbox.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import closing

from trialyard.model.errors import TrialyardError
from trialyard.model.specs import NodeSpec
from trialyard.node.cleanup import LeaseCleaner
from trialyard.node.health import HealthMonitor
from trialyard.node.lease_watch import LeaseWatch
from trialyard.node.ray_node import RayNode
from trialyard.node.worker_socket import WorkerSocket
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import SupersededError, UnreachableError
from trialyard.rpc.client import Client, Stream

REPORT_SECONDS = 2.0
_RETRY_SECONDS = 0.2

log = logging.getLogger(__name__)


class Agent:
    """Serves one start of the node's Ray. `usage` must not block."""

    def __init__(
        self,
        client: Client,
        spec: NodeSpec,
        ray: RayNode,
        usage: Callable[[], pb.Usage],
        make_watch: Callable[[Callable[[pb.Findings], None]], LeaseWatch],
    ) -> None:
        self._client, self._spec, self._ray, self._usage = client, spec, ray, usage
        self._inbox: queue.SimpleQueue[pb.AgentOrders | pb.AgentReport | TrialyardError | None]
        """Orders to carry out, reports to send, the error that ended the stream, or None: Ray has died."""
        self._inbox = queue.SimpleQueue()
        self._problem = ""
        self._ray_usage: pb.RayBooks | None = None
        self._watch = make_watch(lambda findings: self._inbox.put(pb.AgentReport(findings=findings)))

    def run(self, joined: Callable[[], None]) -> None:
        """Returns when Ray has to be started again: it died, or the manager has declared the node dead."""
        ray, post = self._ray, self._inbox.put
        threading.Thread(target=self._receive_ray_usage, daemon=True).start()
        cleaner = LeaseCleaner(ray.family, ray.temp.scratch, lambda done: post(pb.AgentReport(cleaned=done)))
        health = HealthMonitor(ray.health_checks(), lambda problem: post(pb.AgentReport(problem=problem)))
        workers = WorkerSocket(ray.agent_socket, self._watch)
        with closing(cleaner), closing(health), closing(self._watch), closing(workers):
            while True:
                with closing(self._connect()) as stream:
                    try:
                        self._serve(stream, cleaner, joined)
                        log.warning("Ray's processes have died")
                        return
                    except SupersededError as error:
                        log.warning("%s", error)
                        return
                    except UnreachableError:
                        time.sleep(_RETRY_SECONDS)

    def _connect(self) -> Stream[pb.AgentReport, pb.AgentOrders]:
        """The first report has the node's whole state, since the manager may have been restarted."""
        node = convert.node_spec_to(self._spec)
        stream = self._client.run_agent(
            pb.AgentReport(
                node=node,
                usage=self._usage(),
                books=self._ray_usage,
                problem=self._problem,
                findings=self._watch.findings,
            )
        )
        threading.Thread(target=self._receive_orders, args=(stream,), daemon=True).start()
        return stream

    def _serve(
        self,
        stream: Stream[pb.AgentReport, pb.AgentOrders],
        cleaner: LeaseCleaner,
        joined: Callable[[], None],
    ) -> None:
        report_at = time.monotonic() + REPORT_SECONDS
        while True:
            if time.monotonic() >= report_at:
                report_at = time.monotonic() + REPORT_SECONDS
                if not stream.backlog:
                    stream.send(pb.AgentReport(usage=self._usage()))
            try:
                message = self._inbox.get(timeout=max(0, report_at - time.monotonic()))
            except queue.Empty:
                continue
            if message is None:
                return
            if isinstance(message, TrialyardError):
                raise message
            if isinstance(message, pb.AgentOrders):
                self._watch.follow(message)
                joined()
                if message.clean:
                    cleaner.clean(message.clean)
                if message.remove_groups:
                    self._ray.remove_groups(message.remove_groups)
            else:
                if message.HasField("problem"):
                    self._problem = message.problem
                if message.HasField("books"):
                    self._ray_usage = message.books
                if message.HasField("findings"):  # It may be older than those of the stream's first report.
                    message.findings.CopyFrom(self._watch.findings)
                self._watch.forget(message.cleaned)
                stream.send(message)

    def _receive_orders(self, stream: Stream[pb.AgentReport, pb.AgentOrders]) -> None:
        try:
            for orders in stream:
                self._inbox.put(orders)
            self._inbox.put(UnreachableError("The manager closed the stream."))
        except TrialyardError as error:
            self._inbox.put(error)

    def _receive_ray_usage(self) -> None:
        """Only the head's launcher sends any. On every node, the end of its output means that Ray died."""
        for reading in iter(self._ray.launcher.messages.get, None):
            outside = {node: pb.Bundle(amounts=amounts) for node, amounts in reading["outside"].items()}
            shares = [
                pb.OutsideShare(ray_id=node, lease=n, amounts=held) for node, n, held in reading["shares"]
            ]
            books = pb.RayBooks(
                outside=outside, shares=shares, leases=reading["leases"], unattended=reading["unattended"]
            )
            self._inbox.put(pb.AgentReport(books=books))
        self._inbox.put(None)
