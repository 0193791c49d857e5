"""Nodes, the manager and the whole head under real signals."""

import os
import signal

import psutil
import pytest

import trialyard as ty
from support.cluster import wait_until
from support.hosts import Host
from support.stepping import Stepping, assert_whole
from trialyard import processes

pytestmark = pytest.mark.slow

WORKERS = ("a", "b")


@pytest.fixture(scope="module")
def _started(tmp_path_factory):
    with Host(tmp_path_factory.mktemp("faults")) as host:
        host.start_head("--port", 0, "--num-cpus", 0)
        yield host


@pytest.fixture
def host(_started):
    """A head with no CPU, and two workers with one each. Those that a test killed are started again."""
    for name in WORKERS:
        if not _started.home.is_running(name):
            _started.join(name, "--num-cpus", 1)
    await_nodes(_started)
    yield _started
    _started.await_free()


def await_nodes(host, before=()):
    """Until all are alive, and none has an id from `before`."""
    wait_until(lambda: len(ids := ray_ids(host)) == 3 and not set(ids.values()) & set(before), "the nodes")


def ray_ids(host):
    with host.client() as client:
        return {node.spec.name: node.spec.ray_id for node in client.snapshot().nodes if node.state == "alive"}


def restart_head(host):
    port = host.address.partition(":")[2]
    host.start_head("--port", port, "--ray-port", 0, "--dashboard-port", 0, "--num-cpus", 0)


def test_a_trial_moves_off_a_node_that_loses_power_or_its_agent_and_spends_no_retry(host, tmp_path):
    with Stepping(host, tmp_path / "moved") as sweep:
        sweep.await_stored()
        first = sweep.await_held()
        host.kill(first["node"])
        second = sweep.await_held(2)
        assert host.nodes()[first["node"]]["state"] == "dead"
        host.join(first["node"], "--num-cpus", 1)
        os.kill(host.nodes()[second["node"]]["agent_pid"], signal.SIGKILL)
        sweep.await_held(3)
        assert not processes.is_running(second["pid"])
        sweep.finish()
    assert_whole(ty.load(sweep.path).trials)
    starts = [(note["node"], note["step"]) for note in sweep.notes("start")]
    assert starts == [(first["node"], 0), (second["node"], 2), (first["node"], 2)]


def test_a_lease_on_a_node_that_has_just_died_is_placed_again(host, tmp_path):
    def has_lease_on_a():
        return not host.nodes()["a"]["available"].get("CPU")

    host.cli("drain", "a")
    with Stepping(host, tmp_path / "granted", held=[True, True]) as sweep, host.client() as client:
        sweep.await_held()
        # Until its agent has noticed, the manager grants leases that Ray cannot honour.
        os.kill(host.program("a", "raylet"), signal.SIGSTOP)
        client.drain("a", undo=True)
        wait_until(has_lease_on_a, "a lease on the node")
        host.kill("a")
        sweep.finish()
    assert_whole(ty.load(sweep.path).trials)
    assert {note["node"] for note in sweep.notes("start")} == {"b"}


def test_a_trial_that_keeps_killing_its_node_is_given_up_and_the_nodes_come_back(host):
    script = """
import os, signal, time
import trialyard as ty

def train(config):
    if config["deadly"]:
        os.kill(int(os.environ["RAY_RAYLET_PID"]), signal.SIGKILL)
        time.sleep(600)

ty.run(train, param_space={"deadly": ty.grid_search([True, False])}, name="deadly", storage_path=".")
"""
    host.python("-c", script)
    deadly, harmless = ty.load(host.folder / "deadly")
    assert (deadly.status, harmless.status) == ("failed", "completed")
    assert "given up: it was lost 3 times" in deadly.error
    await_nodes(host)


def test_running_trials_and_the_line_outlive_a_manager_that_is_killed_or_frozen(host, tmp_path):
    nodes = ray_ids(host)
    both = {"resources": {"cpu": 1, "extra_cpu": 1}}
    with Stepping(host, tmp_path / "first", **both) as first:
        first.await_held()
        with Stepping(host, tmp_path / "second", **both) as second:
            wait_until(lambda: host.job("second"), "the second job")
            with Stepping(host, tmp_path / "third", **both) as third:
                wait_until(lambda: host.job("third"), "the third job")
                killed = host.status()["manager_pid"]
                os.kill(killed, signal.SIGKILL)
                wait_until(lambda: not processes.is_running(killed), "its end")
                freeze_until_callers_hang_up(host, host.status()["manager_pid"])
                assert [host.job(each.name)["state"] for each in (first, second, third)] == [
                    "running",
                    "waiting",
                    "waiting",
                ]
                first.finish()
                second.await_held()
                assert not third.notes("start")
                second.finish()
                third.finish()
    for sweep in (first, second, third):
        assert_whole(ty.load(sweep.path).trials)
        assert len(sweep.notes("start")) == 1
    assert ray_ids(host) == nodes


def freeze_until_callers_hang_up(host, manager):
    """That takes longer than a node may stay silent."""
    wait_until(lambda: all(node["usage"]["memory_bytes"] for node in host.nodes().values()), "the agents")
    daemon = psutil.Process(host.home.record("a").pid)
    established = [each for each in daemon.net_connections() if each.status == psutil.CONN_ESTABLISHED]
    # The agent also keeps a connection to its raylet, which stays.
    ends = {each.laddr for each in established if host.address.endswith(f":{each.raddr.port}")}
    assert ends
    os.kill(manager, signal.SIGSTOP)
    try:
        wait_until(
            lambda: not ends & {each.laddr for each in daemon.net_connections()}, "an agent to hang up"
        )
    finally:
        os.kill(manager, signal.SIGCONT)


def test_agents_rejoin_a_head_that_died_whole_and_resume_carries_on(host, tmp_path):
    nodes, daemons = ray_ids(host), [host.home.record(name).pid for name in WORKERS]
    with Stepping(host, tmp_path / "headless", held=[False, True]) as sweep:
        sweep.await_stored()
        wait_until(lambda: ty.load(sweep.path).trials[0].status == "completed", "the first trial")
        old = sweep.await_held()["pid"]
        host.kill("head")
        restart_head(host)
        assert sweep.driver.wait(200) != 0
    await_nodes(host, nodes.values())
    assert not processes.is_running(old)
    sweep.release()

    host.cli("resume", sweep.path)

    assert_whole(ty.load(sweep.path).trials)
    assert sorted(note["step"] for note in sweep.notes("start")) == [0, 0, 2]
    assert [host.nodes()[name]["agent_pid"] for name in WORKERS] == daemons


def test_a_worker_that_is_joining_a_ray_head_as_it_dies_joins_the_next_one(host):
    nodes, gcs = ray_ids(host), host.program("head", "gcs_server")
    launcher = psutil.Process(host.program("a", "raylet")).ppid()
    daemon = psutil.Process(host.home.record("a").pid)
    os.kill(gcs, signal.SIGSTOP)
    os.kill(launcher, signal.SIGTERM)
    wait_until(lambda: {each.pid for each in daemon.children()} - {launcher}, "a new launcher")
    os.kill(gcs, signal.SIGKILL)

    await_nodes(host, nodes.values())

    assert "started again while this node was joining" in (host.home.logs / "agent-a.log").read_text()
