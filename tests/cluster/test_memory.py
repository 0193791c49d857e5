"""Who pays for memory on real nodes, and what attempts record."""

import os
import textwrap
import time
from contextlib import contextmanager

import psutil
import pytest

import trialyard as ty
from support.cluster import cli, wait_until
from support.hosts import Host
from trialyard.node.cgroup import Cgroup
from trialyard.node.lease_cgroups import LeaseCgroups

pytestmark = pytest.mark.slow

MIB = 2**20
PRELUDE = """
import os, subprocess, sys, time, ray, trialyard as ty
MIB = 2**20
def eat(mib, pause=0.02):
    held = []
    for _ in range(mib // 20):
        held.append(b"x" * (20 * MIB))
        time.sleep(pause)
    return held
def in_child(work):
    if not (pid := os.fork()):
        work()
        os._exit(0)
    return pid
def show(results):
    for trial in results:
        print(trial.config.get("kind"), trial.status, trial.failures, trial.error)
"""


def script(host, source):
    path = host.folder / f"script_{time.monotonic_ns()}.py"
    path.write_text(PRELUDE + textwrap.dedent(source))
    return path


@contextmanager
def in_cgroup(host, limit):
    """Whatever the host starts runs in a cgroup with that limit."""
    cgroups = LeaseCgroups(os.getpid(), Cgroup())
    if not (cgroups.prepare() and cgroups.make(0, limit)):
        pytest.skip("This needs a memory cgroup that it may write.")
    host.prefix = ["sh", "-c", f'echo $$ > {cgroups.folder}/0/cgroup.procs && exec "$@"', "sh"]
    try:
        yield cgroups
    finally:
        cgroups.remove_all()


def test_the_trial_that_eats_the_nodes_memory_is_killed_before_the_kernel_kills_and_the_others_live(tmp_path):
    host = Host(tmp_path)
    with in_cgroup(host, 2500 * MIB) as cgroups, host:
        host.start_head("--port", 0, "--num-cpus", 4)
        host.prefix = []
        innocent = """
            def train(config):
                held = eat(700 if config["kind"] == "large" else 20, 0)
                open(config["kind"], "w").close()
                while not os.path.exists("done"):
                    time.sleep(0.1)
            resources = lambda config: {"memory": "800MiB"} if config["kind"] == "large" else {}
            show(ty.run(train, param_space={"kind": ty.grid_search(["large", "small"])}, resources=resources))
        """
        greedy = """
            def train(config):  # Each of its processes stays smaller than the innocent trial.
                for _ in range(12):
                    in_child(lambda: (eat(300), time.sleep(1000)))
                    time.sleep(0.4)
                time.sleep(1000)
            show(ty.run(train, resources={"memory": "100MiB"}))
            try:
                ray.get(ray.remote(max_retries=0)(eat).remote(4000))
            except ray.exceptions.WorkerCrashedError:
                print("the plain task was killed")
        """
        with host.popen(script(host, innocent)) as others:
            wait_until(lambda: (tmp_path / "large").exists() and (tmp_path / "small").exists(), "both trials")
            printed = host.python(script(host, greedy))
            (tmp_path / "done").touch()
            assert "large completed 0 None\nsmall completed 0 None" in others.communicate(timeout=90)[0]
        assert "failed 1 The trial was killed, since node head ran out of memory" in printed
        assert "had asked for 100 MiB" in printed and "the plain task was killed" in printed
        assert not cgroups.has_killed(0)


@pytest.mark.parametrize("way", ["cgroup", "watch"])
def test_with_enforce_memory_a_request_is_a_limit_for_the_whole_tree(tmp_path, way):
    host = Host(tmp_path)
    if way == "watch":
        if os.geteuid() == 0:
            host.prefix = [
                "unshare",
                "--mount",
                "sh",
                "-c",
                'mount -t tmpfs none /sys/fs/cgroup && exec "$@"',
                "sh",
            ]
    elif not (probe := LeaseCgroups(os.getpid(), Cgroup())).prepare():
        pytest.skip("This needs a memory cgroup that it may write.")
    else:
        probe.remove_all()
    (tmp_path / "cluster.yaml").write_text("enforce_memory: true\n")
    sweep = """
        def train(config):
            if config["kind"] == "alone":
                held = eat(600)
            elif config["kind"] == "child":  # The parent does not mind its child's death.
                os.waitpid(in_child(lambda: (eat(600), time.sleep(2))), 0)
                return {"done": 1}
            elif config["kind"] == "forks":
                held = eat(200, 0)
                for _ in range(5):
                    in_child(lambda: time.sleep(1000))
            elif config["kind"] == "no request":
                held = eat(600, 0)
            time.sleep(2)
        kinds = {"kind": ty.grid_search(["alone", "child", "forks", "no request"])}
        resources = lambda config: {} if config["kind"] == "no request" else {"memory": "300MiB"}
        show(ty.run(train, param_space=kinds, resources=resources, verbose=0))
    """
    reservation = """
        import contextlib, ray, sys
        class Eater:
            def eat(self):
                self.held = b"x" * 2**29
                time.sleep(9)
        with contextlib.redirect_stderr(sys.stdout), contextlib.suppress(ray.exceptions.RayError):
            with ty.reserve({"memory": "300MiB"}) as lease:
                ray.get(lease.start(Eater).eat.remote())
    """
    with host:
        host.start_head("--port", 0, "--num-cpus", 2, "--config", "cluster.yaml")
        host.prefix = []
        wait_until(lambda: host.nodes()["head"]["memory_enforcement"], "the agent to enforce memory")
        if host.nodes()["head"]["memory_enforcement"] != way:
            pytest.skip("This user may make cgroups, and cannot be kept from it.")
        assert f"Memory is enforced on head by {'a cgroup' if way == 'cgroup' else 'the agent'}" in host.cli(
            "status"
        )
        alone, child, *others = host.python(script(host, sweep)).splitlines()
        for line in (alone, child):
            assert "failed 1 The trial was killed" in line and "300 MiB" in line and "enforce_memory" in line
        assert others == ["forks completed 0 None", "no request completed 0 None"]
        eats = ["--memory", "100MiB", "python", "-c", "import time; held = b'x' * 2**29; time.sleep(9)"]
        assert "enforce_memory" in host.cli("exec", *eats, status=1)
        assert "enforce_memory" in host.python(script(host, reservation))
        (tmp_path / "cluster.yaml").write_text("enforce_memory: false\n")
        assert "enforce_memory is now false" in host.cli("reload")
        wait_until(lambda: not host.nodes()["head"]["memory_enforcement"], "the limit to be lifted")
        host.cli("exec", *eats[:-1], "held = b'x' * 2**29")
        family = host.home.record("head").family
    assert not LeaseCgroups(family, Cgroup()).folder.exists()


def test_attempts_record_their_whole_trees_usage_and_the_summary_names_a_smaller_request(cluster, capfd):
    def train(config):
        held = b"x" * (100 * MIB)
        for _ in range(2):
            if not os.fork():
                held = b"y" * (100 * MIB)
                while time.process_time() < 0.5:
                    pass
                time.sleep(1000)
        parent = psutil.Process()
        wait_until(
            lambda: sum(sum(each.cpu_times()[:2]) for each in parent.children()) >= 0.96, "the children"
        )
        time.sleep(2)
        return {"held": len(held)}

    resources = {"cpu": 0.5, "memory": ty.cluster_resources()["memory"] // 3}
    results = ty.run(train, num_samples=3, resources=resources)
    for (attempt,) in (trial.attempts for trial in ty.load(results.path)):
        assert 300 * MIB <= attempt.peak_memory_bytes < 360 * MIB
        assert 0.9 <= attempt.cpu_seconds < 2
        assert (attempt.gpu_percent, attempt.peak_gpu_memory_bytes) == (None, None)
    advice = 'With memory="768MiB", 3 could have run at once instead of 2.'
    assert advice in capfd.readouterr().out and advice in cli(cluster.env, "results", results.path).stdout


def test_what_a_trial_reads_from_rays_object_store_is_not_its_memory(cluster):
    def train(config):
        import numpy
        import ray

        held = ray.get(ray.put(numpy.zeros(config["mib"] * MIB, "uint8")))
        total = int(held.sum())
        time.sleep(2)
        return {"total": total}

    little, much = ty.run(train, param_space={"mib": ty.grid_search([1, 60])})
    assert much.attempts[-1].peak_memory_bytes < little.attempts[-1].peak_memory_bytes + 30 * MIB


@pytest.mark.parametrize("settings", [{}, {"reuse_actors": True}, {"stop": {"held": 1}}], ids=str)
def test_an_attempt_that_is_too_short_to_be_sampled_has_figures_too(cluster, settings):
    def train(config):
        ty.report({"held": len(b"x" * (20 * MIB))})

    for (attempt,) in (trial.attempts for trial in ty.run(train, num_samples=3, **settings)):
        assert 20 * MIB <= attempt.peak_memory_bytes < 60 * MIB and attempt.cpu_seconds > 0
