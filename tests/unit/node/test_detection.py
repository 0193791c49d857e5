"""What a node takes itself to have, from made-up kernel files."""

import os
from types import SimpleNamespace

import psutil
import pytest

from trialyard.node.cgroup import Cgroup
from trialyard.node.machine import Machine

GIB = 2**30
V2 = "0::/pod/box"
V1 = "4:memory:/pod/box\n2:cpu,cpuacct:/pod/box\n0::/"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a machine that is seen from a container on a host of 192 CPUs and 512 GiB."""

    def make(membership, files, affinity=192):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)))
        monkeypatch.setattr(os, "cpu_count", lambda: 192)
        memory = SimpleNamespace(total=512 * GIB, available=500 * GIB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
        paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (paths | {"proc/self/cgroup": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return Machine(Cgroup(tmp_path))

    return make


@pytest.mark.parametrize(
    ("membership", "files", "affinity", "cpus"),
    [
        (V2, {"pod/box/cpu.max": "200000 100000"}, 192, 2),
        (V2, {"cpu.max": "200000 100000"}, 192, 2),
        (V2, {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "300000 100000"}, 192, 3),
        (V2, {"pod/box/cpu.max": "800000 100000"}, 2, 2),
        (V2, {"pod/box/cpu.max": "250000 100000"}, 192, 2),
        (V2, {"pod/box/cpu.max": "50000 100000"}, 192, 1),
        (V2, {}, 192, 192),
        (V1, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 192, 2),
        (V1, {"cpu/pod/box/cpu.cfs_quota_us": -1, "cpu/pod/box/cpu.cfs_period_us": 100000}, 192, 192),
    ],
)
def test_cpus_are_the_least_of_every_quota_and_the_affinity(machine, membership, files, affinity, cpus):
    assert machine(membership, files, affinity).cpus == cpus


@pytest.mark.parametrize(
    ("membership", "files", "limit", "used"),
    [
        (
            V2,
            {"memory.max": 4 * GIB, "memory.current": 3 * GIB, "memory.stat": f"inactive_file {GIB}"},
            4,
            2,
        ),
        (V2, {"pod/box/memory.max": "max", "pod/memory.max": 8 * GIB, "pod/box/memory.current": GIB}, 8, 1),
        (V2, {"memory.max": "max", "memory.current": GIB}, 512, 12),
        (V1, {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.usage_in_bytes": GIB}, 4, 1),
        (V1, {"memory/memory.limit_in_bytes": 2**63 - 4096}, 512, 12),
    ],
)
def test_memory_and_its_use_are_the_containers_if_it_has_a_limit(machine, membership, files, limit, used):
    found = machine(membership, files)
    assert (found.memory, found.memory_used()) == (limit * GIB, used * GIB)


def test_cpu_use_in_a_container_is_a_share_of_its_quota(machine, tmp_path, monkeypatch):
    monkeypatch.setattr("trialyard.node.machine.time", SimpleNamespace(monotonic=iter([0, 10]).__next__))
    found = machine(V2, {"cpu.max": "200000 100000", "cpu.stat": "usage_usec 1000000"})
    (tmp_path / "sys/fs/cgroup/cpu.stat").write_text("usage_usec 6000000\n")
    assert found.cpu_percent() == 25


def test_file_cache_is_never_taken_for_a_shortage_and_the_tightest_cgroup_counts(machine):
    cache = f"inactive_file {GIB}\nactive_file {2 * GIB}"
    own = {"pod/box/memory.max": 4 * GIB, "pod/box/memory.current": 4 * GIB, "pod/box/memory.stat": cache}
    assert machine(V2, own).memory_left() == 3 * GIB
    assert machine(V2, {"pod/memory.max": 8 * GIB, "pod/memory.current": 7 * GIB}).memory_left() == GIB
