"""One life of a node: stay in touch with the manager, report usage, and clean up after leases."""

import logging
import queue
import threading
import time
from collections.abc import Callable

from trialyard.agent.gpus import GpuMeter
from trialyard.agent.machine import Machine
from trialyard.agent.ray_node import RayNode
from trialyard.children import Message
from trialyard.model.errors import TrialyardError
from trialyard.model.specs import NodeSpec
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import SupersededError, UnreachableError
from trialyard.rpc.client import Client, Stream

REPORT_SECONDS = 2.0
_RETRY_SECONDS = 0.2

log = logging.getLogger(__name__)


class Agent:
    def __init__(self, client: Client, spec: NodeSpec, ray: RayNode, machine: Machine) -> None:
        self._client, self._spec, self._ray, self._machine = client, spec, ray, machine
        self._gpus = GpuMeter(spec.gpu_ids)
        self._inbox: queue.SimpleQueue[pb.AgentOrders | TrialyardError | Message | None] = queue.SimpleQueue()
        self._books: pb.RayBooks | None = None

    def run(self, joined: Callable[[], None]) -> None:
        """Returns when the node has to start anew: Ray died, or the manager has given it up."""
        threading.Thread(target=self._hear_launcher, daemon=True).start()
        while True:
            first = pb.AgentReport(
                node=convert.node_spec_to(self._spec), usage=self._usage(), books=self._books
            )
            stream = self._client.run_agent(first)
            threading.Thread(target=self._hear_manager, args=(stream,), daemon=True).start()
            try:
                self._serve(stream, joined)
                log.warning("Ray's processes have died")
                return
            except SupersededError as error:
                log.warning("%s", error)
                return
            except UnreachableError:
                time.sleep(_RETRY_SECONDS)
            finally:
                stream.close()

    def _serve(self, stream: Stream[pb.AgentReport, pb.AgentOrders], joined: Callable[[], None]) -> None:
        unclean: set[int] = set()
        report_at, sweep_pause = time.monotonic() + REPORT_SECONDS, REPORT_SECONDS
        while True:
            try:
                heard = self._inbox.get(timeout=max(0, min(report_at - time.monotonic(), sweep_pause)))
            except queue.Empty:
                heard = {}
            if heard is None:
                return
            if isinstance(heard, TrialyardError):
                raise heard
            report = pb.AgentReport()
            if isinstance(heard, pb.AgentOrders):
                joined()
                unclean.update(heard.clean)
                sweep_pause = 0.002
                if heard.remove_groups:
                    self._ray.launcher.send({"remove_groups": list(heard.remove_groups)})
            elif heard:
                outside = {node: pb.Bundle(amounts=amounts) for node, amounts in heard["outside"].items()}
                self._books = pb.RayBooks(outside=outside, leases=heard["leases"])
                report.books.CopyFrom(self._books)
                report.books.SetInParent()
            if unclean:
                report.cleaned.extend(self._ray.clean(unclean))
                unclean.difference_update(report.cleaned)
            sweep_pause = min(sweep_pause * 1.5, 0.5) if unclean else REPORT_SECONDS
            if time.monotonic() >= report_at:
                report_at = time.monotonic() + REPORT_SECONDS
                if not stream.backlog:
                    report.usage.CopyFrom(self._usage())
            if report.ListFields():
                stream.send(report)

    def _usage(self) -> pb.Usage:
        machine = self._machine
        return pb.Usage(
            cpu_percent=machine.cpu_percent(), memory_bytes=machine.memory_used(), gpus=self._gpus.read()
        )

    def _hear_manager(self, stream: Stream[pb.AgentReport, pb.AgentOrders]) -> None:
        try:
            for orders in stream:
                self._inbox.put(orders)
            self._inbox.put(UnreachableError("The manager closed the stream."))
        except TrialyardError as error:
            self._inbox.put(error)

    def _hear_launcher(self) -> None:
        for books in iter(self._ray.launcher.messages.get, None):
            self._inbox.put(books)
        self._inbox.put(None)
