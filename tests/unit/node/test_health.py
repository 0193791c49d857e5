"""The health monitor and the agent, with stand-ins for Ray and the manager."""

import queue
import threading
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest

from support.cluster import wait_until
from trialyard import processes
from trialyard.model.specs import NodeSpec
from trialyard.node import agent, cleanup
from trialyard.node.cgroup import Cgroup
from trialyard.node.gpu_sampler import GpuSampler
from trialyard.node.gpus import Detected
from trialyard.node.health import Check, HealthMonitor
from trialyard.node.lease_cgroups import LeaseCgroups
from trialyard.node.lease_watch import LeaseWatch
from trialyard.node.machine import Machine
from trialyard.node.memory_pressure import MemoryPressure
from trialyard.rpc import manager_pb2 as pb


@pytest.fixture
def unblock():
    """What hangs in a test waits for this."""
    yield (event := threading.Event())
    event.set()


def test_a_problem_is_reported_once_and_clears_after_two_clean_rounds():
    results, changes = iter(["", "full", "full", "", "full", "", "", "again"]), queue.SimpleQueue()
    with closing(HealthMonitor([Check(lambda: next(results, "again"), 1000, "")], changes.put, 0.05)):
        assert [changes.get(timeout=30) for _ in range(3)] == ["full", "", "again"]


def test_a_check_that_hangs_is_a_problem_is_not_called_again_and_holds_up_no_other(unblock):
    calls, other, changes = [], [""], queue.SimpleQueue()

    def hang():
        calls.append(None)
        unblock.wait()
        return ""

    checks = [Check(hang, 3, "hangs"), Check(lambda: other[0], 1000, "")]
    with closing(HealthMonitor(checks, changes.put, 0.01)):
        assert changes.get(timeout=30) == "hangs"
        other[0] = "full"
        assert changes.get(timeout=30) == "hangs; full"
        assert len(calls) == 1
        unblock.set()
        assert changes.get(timeout=30) == "full"


def test_a_check_that_raises_is_a_problem():
    changes = queue.SimpleQueue()
    with closing(HealthMonitor([Check(lambda: 1 / 0, 1000, "")], changes.put, 0.01)):
        assert "division by zero" in changes.get(timeout=30)


class FakeStream:
    backlog = 0

    def __init__(self, first):
        self.reports, self.orders = [first], queue.SimpleQueue()
        self.send = self.reports.append

    def __iter__(self):
        return iter(self.orders.get, None)

    def close(self):
        self.orders.put(None)


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(agent, "REPORT_SECONDS", 0.02)
    node = SimpleNamespace(streams=[], problem="")
    ray = SimpleNamespace(
        family=(family := processes.new_family()),
        agent_socket=f"test-{family}",
        temp=SimpleNamespace(scratch=tmp_path),
        launcher=SimpleNamespace(messages=queue.SimpleQueue()),
        health_checks=lambda: [Check(lambda: node.problem, 1000, "")],
    )

    def run_agent(first):
        node.streams.append(FakeStream(first))
        return node.streams[-1]

    spec = NodeSpec("a", "id", {}, {}, "127.0.0.1", 1, "id", "", ())
    parts = GpuSampler(Detected([])), MemoryPressure(Machine()), LeaseCgroups(family, Cgroup())
    watch = partial(LeaseWatch, "a", family, [], *parts)
    running = agent.Agent(
        SimpleNamespace(run_agent=run_agent), spec, ray, lambda: pb.Usage(memory_bytes=1), watch
    )
    (thread := threading.Thread(target=running.run, args=[lambda: None], daemon=True)).start()
    wait_until(lambda: node.streams, "a stream")
    yield node
    ray.launcher.messages.put(None)
    thread.join(30)


def test_the_first_report_of_every_stream_has_the_problem(node):
    first = node.streams[0]
    assert first.reports[0].HasField("problem") and first.reports[0].problem == ""
    node.problem = "full"
    wait_until(lambda: any(each.problem for each in first.reports), "the problem")
    first.close()
    wait_until(lambda: len(node.streams) == 2, "a new stream")
    assert node.streams[1].reports[0].problem == "full"


def test_a_scratch_folder_that_is_slow_to_remove_stops_no_report_and_no_other_lease(
    node, tmp_path, monkeypatch, unblock
):
    remove, stream = cleanup.remove_tree, node.streams[0]
    monkeypatch.setattr(
        cleanup, "remove_tree", lambda path: (path.name == "1" and unblock.wait(), remove(path))
    )
    for lease in (1, 2):
        (tmp_path / str(lease)).mkdir()
        stream.orders.put(pb.AgentOrders(clean=[lease]))
    wait_until(lambda: not (tmp_path / "2").exists(), "the second folder to go")
    count = len(stream.reports)
    wait_until(lambda: len(stream.reports) > count + 3, "more reports")
    assert [lease for each in stream.reports for lease in each.cleaned] == [1, 2]
    unblock.set()
    wait_until(lambda: not (tmp_path / "1").exists(), "the first folder to go")
