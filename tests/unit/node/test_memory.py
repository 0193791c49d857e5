"""Measuring a trial's memory, choosing who pays for a shortage, and the files of a lease's cgroup."""

import errno
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from trialyard.model.errors import InvalidRequestError
from trialyard.node.cgroup import Cgroup
from trialyard.node.lease_cgroups import LeaseCgroups
from trialyard.node.memory_pressure import Candidate, MemoryPressure
from trialyard.node.process_trees import ProcessTree

MIB, GIB = 2**20, 2**30
FAMILY_TREE = """
import mmap, os, sys
def child(then):
    if not os.fork():
        kept = then()
        os.write(1, f"{os.getpid()}\\n".encode())
        sys.stdin.read()
        os._exit(0)
def trial():
    own = b"t" * (60 * 2**20)
    with open(sys.argv[1], "w+b") as file:
        file.write(own)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0)
    mapped.find(b"absent")
    for _ in range(3):
        child(lambda: None)
    return own, mapped
libraries = b"l" * (100 * 2**20)
child(trial)
sys.stdin.read()
"""


def test_shared_pages_count_once_and_neither_mapped_files_nor_the_fork_servers_pages_do(tmp_path):
    command = [sys.executable, "-c", FAMILY_TREE, tmp_path / "data"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        tree = ProcessTree()
        tree.update([int(server.stdout.readline()) for _ in range(4)])
        assert tree.resident > 4 * 160 * MIB and tree.estimate == 0
        assert 60 * MIB <= tree.measure([server.pid], 0) == tree.estimate < 80 * MIB


def victims(left, *trials, largest_of_other_nodes=0):
    """On a node of 100 GiB. Each trial is a name, and in GiB its request, its use and its resident size."""
    killed = []
    MemoryPressure(SimpleNamespace(memory=100 * GIB, memory_left=lambda: left * GIB)).relieve(
        [
            Candidate(asked * GIB, resident * GIB, lambda n=used: n * GIB, lambda _, n=name: killed.append(n))
            for name, asked, used, resident in trials
        ],
        largest_of_other_nodes * GIB,
    )
    return killed


def test_the_trial_that_is_most_over_its_request_pays_and_not_the_largest():
    trials = ("large", 60, 62, 62), ("forks", 1, 5, 40), ("over", 4, 20, 20), ("no request", 0, 10, 10)
    assert victims(3, *trials) == ["over"]
    assert victims(6, *trials) == []


def test_nobody_is_killed_for_a_shortage_that_others_have_caused():
    assert victims(3, ("within", 60, 59, 59), ("tiny", 0, 0.1, 0.1)) == []
    assert victims(0.1, ("a", 0, 1, 1), ("b", 0, 1, 1)) == []
    assert victims(3, ("small", 0, 5, 5), largest_of_other_nodes=80) == []


def test_many_small_trials_that_fill_the_node_together_lose_their_largest():
    assert victims(3, ("largest", 0, 0.3, 0.3), *[("other", 0, 0.2, 0.2)] * 400) == ["largest"]


@pytest.mark.parametrize(
    ("variable", "value", "is_short"),
    [("RAY_memory_usage_threshold", "0.9", True), ("RAY_memory_usage_threshold", "0.95", False)],
)
def test_rays_threshold_is_followed(monkeypatch, variable, value, is_short):
    monkeypatch.setenv(variable, value)
    machine = SimpleNamespace(memory=100 * GIB, memory_left=lambda: 8 * GIB)
    assert (MemoryPressure(machine).seconds_of_room() == 0) == is_short
    monkeypatch.setenv("RAY_memory_monitor_refresh_ms", "0")
    assert MemoryPressure(machine).seconds_of_room() > 0
    monkeypatch.setenv(variable, "95")
    with pytest.raises(InvalidRequestError, match=r"a share such as 0\.95"):
        MemoryPressure(machine)


@pytest.fixture
def service(tmp_path, monkeypatch):
    """A cgroup of version 2, which as the kernel does refuses a controller while it has processes."""
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/service\n")
    (folder := tmp_path / "sys/fs/cgroup/service").mkdir(parents=True)
    (folder / "cgroup.subtree_control").touch()
    write = Path.write_text

    def write_text(path, text):
        if path == folder / "cgroup.subtree_control" and not (folder / "trialyard-node").exists():
            raise OSError(errno.EBUSY, "busy")
        write(path, text)

    monkeypatch.setattr(Path, "write_text", write_text)
    return folder, LeaseCgroups(2, Cgroup(tmp_path))


def test_in_version_2_the_node_moves_down_to_limit_its_leases(service):
    folder, cgroups = service
    (folder / "cgroup.procs").write_text(f"{os.getpid()}\n")
    assert cgroups.prepare() and cgroups.make(7, GIB)
    lease = folder / "trialyard-2/7"
    assert (folder / "trialyard-node/cgroup.procs").read_text() == str(os.getpid())
    assert [(lease / name).read_text() for name in ("memory.max", "memory.swap.max")] == [str(GIB), "0"]
    assert not cgroups.has_killed(7)
    (lease / "memory.events").write_text("oom 1\noom_kill 1\n")
    assert cgroups.has_killed(7)


def test_a_cgroup_that_other_processes_share_is_left_as_it_is(service):
    folder, cgroups = service
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        (folder / "cgroup.procs").write_text(f"{os.getpid()}\n{other.pid}\n")
        assert not cgroups.prepare()
    assert not any(each.is_dir() for each in folder.iterdir())
