"""Whom the agent kills when its node is short, with real processes on a node whose memory is made up."""

import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from support.cluster import wait_until
from trialyard import processes
from trialyard.node.gpu_sampler import GpuSampler
from trialyard.node.gpus import Detected
from trialyard.node.lease_watch import LeaseWatch
from trialyard.node.memory_pressure import MemoryPressure
from trialyard.rpc import manager_pb2 as pb

MIB = 2**20
SMALL, LARGE = "held = b'x' * 40 * 2**20", "held = b'x' * 200 * 2**20"
SHARED = "held = mmap.mmap(-1, 200 * 2**20)\nfor _ in range(200): held.write(b'x' * 2**20)"
RAY_WORKER = f"""
open("/proc/self/comm", "w").write("raylet")
if os.fork():
    sys.exit(-os.waitstatus_to_exitcode(os.wait()[1]))
open("/proc/self/comm", "w").write("ray::task")
{LARGE}
"""


class Node:
    def __init__(self, stack):
        self.stack, self.family = stack, processes.new_family()

    def start(self, lease, source):
        command = [
            sys.executable,
            "-uc",
            f"import mmap, os, sys\ninput()\n{source}\nprint()\nsys.stdin.read()",
        ]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.stack.enter_context(process)
        processes.set_mark(processes.Mark(self.family, processes.lease_tag(lease), 1), process.pid)
        process.stdin.write(b"\n")
        process.stdout.readline()
        return process

    def run_short(self, leases, *trials):
        """Until one of `trials` has ended. Returns for each whether it was killed."""

        def is_short():
            return all(each.poll() is None for each in trials)

        machine = SimpleNamespace(memory=2000 * MIB, memory_left=lambda: (200 if is_short() else 2000) * MIB)
        sampler, pressure = GpuSampler(Detected([])), MemoryPressure(machine)
        watch = LeaseWatch("a", self.family, [], sampler, pressure, None, lambda _: None)
        with closing(watch):
            watch.follow(pb.AgentOrders(leases=[pb.NodeLease(id=each) for each in leases]))
            wait_until(lambda: not is_short(), "a kill")
        return [abs(each.poll() or 0) == signal.SIGKILL for each in trials]


@pytest.fixture
def node():
    with ExitStack() as stack:
        yield Node(stack)


def test_a_trial_pays_for_the_shared_memory_that_it_has_filled(node):
    assert node.run_short([1, 2], node.start(1, SMALL), node.start(2, SHARED)) == [False, True]


def test_a_trials_ray_worker_pays_on_a_node_where_its_lease_has_no_bundle(node):
    assert node.run_short([1], node.start(1, SMALL), node.start(2, RAY_WORKER)) == [False, True]
