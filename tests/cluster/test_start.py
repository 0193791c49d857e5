"""Clusters that `trialyard start` makes, and the one that a script gets when there is none."""

import json
import os
import shutil
import signal
import socket
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest

from support.cluster import wait_until
from support.hosts import SMALL, Host
from support.stepping import Stepping
from trialyard import processes
from trialyard.manager.store import STOPPED, Store

pytestmark = pytest.mark.slow

AGREEMENT = """
import ray, trialyard as ty, sys, time

def counted(resources):
    return {name: resources.get(name, 0) for name in ("CPU", "license")}

ty.init()
for line in sys.stdin:
    deadline = time.monotonic() + 60
    while counted(ray.available_resources()) != counted(ty.available_resources()):
        assert time.monotonic() < deadline, (ray.available_resources(), ty.available_resources())
        time.sleep(0.05)
    print(counted(ray.available_resources()), flush=True)
"""


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """A head, and a worker that joined from a home that did not exist and under the default name."""
    folder = tmp_path_factory.mktemp("started")
    (folder / "cluster.yaml").write_text("queues:\n  research: {weight: 2}\n")
    with Host(folder / "head") as head, Host(folder / "worker") as worker:
        head.start_head("--port", 0, "--num-cpus", 1, "--config", folder / "cluster.yaml")
        worker.address = head.address
        worker.env["TRIALYARD_TOKEN"] = head.home.token()
        flags = ("--num-cpus", 2, "--resources", "license=2", "--labels", "zone=west")
        worker.cli("start", "--address", head.address, *SMALL, *flags, "--temp-dir", folder / ("long" * 20))
        del worker.env["TRIALYARD_TOKEN"]
        yield head, worker


def test_status_on_any_node_shows_what_each_has_and_uses(started):
    head, worker = started
    found = json.loads(worker.cli("status", "--json"))
    nodes = {node["name"]: node for node in found["nodes"]}
    (record,) = worker.home.records()

    assert found["address"] == head.address
    assert nodes.keys() == {"head", record.name}
    joined = nodes[record.name]
    assert (joined["state"], joined["agent_pid"], joined["labels"]) == ("alive", record.pid, {"zone": "west"})
    assert (joined["total"]["CPU"], joined["total"]["license"]) == (2, 2)
    assert joined["usage"]["memory_bytes"] > 0
    assert all(word in head.cli("status") for word in ("RESERVED", "license", "research"))


def test_rays_books_agree_with_the_managers_during_a_sweep_and_after(started, tmp_path):
    head, _ = started
    with head.popen("-c", AGREEMENT, stdin=-1, stderr=None) as watcher:

        def agreed():
            print(file=watcher.stdin, flush=True)
            return watcher.stdout.readline().strip()

        with Stepping(head, tmp_path / "agree", [True] * 3, resources={"cpu": 1, "license": 1}) as sweep:
            sweep.await_held(2)
            assert agreed() == "{'CPU': 1.0, 'license': 0}"
            sweep.finish()
        assert agreed() == "{'CPU': 3.0, 'license': 2.0}"


def test_a_cluster_listens_on_loopback_and_keeps_its_token_out_of_sight(started):
    token = started[0].home.token()
    for host in started:
        (record,) = host.home.records()
        assert stat.S_IMODE(host.home.token_file.stat().st_mode) == 0o600
        for pid in host.pids(record.name):
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                assert token not in " ".join(process.cmdline())
                for each in process.net_connections():
                    assert each.laddr.ip.endswith("127.0.0.1"), (process, each)
        for folder in map(Path, [host.home.logs, *record.folders]):
            assert stat.S_IMODE(folder.stat().st_mode) == 0o700
            for path in filter(Path.is_file, folder.rglob("*")):
                assert token.encode() not in path.read_bytes(), path


def test_a_start_that_cannot_work_says_why_and_harms_nothing(started, tmp_path):
    head, worker = started
    join, before = ("start", "--address", head.address, *SMALL), head.nodes().keys()
    with Host(tmp_path) as stranger, socket.create_server(("127.0.0.1", 0)) as taken:
        assert "refused the token" in stranger.cli(*join, status=1)
        assert "port is taken" in stranger.cli("start", "--head", "--port", taken.getsockname()[1], status=2)
        assert not stranger.home.records()
    assert "running here already" in head.cli("start", "--head", "--port", 0, status=2)
    assert "already named 'head'" in worker.cli(*join, "--node-name", "head", status=2)
    assert [node["state"] for node in head.nodes().values()] == ["alive"] * len(before)


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="It acts as a second user.")
def test_another_user_of_the_heads_machine_submits_or_drives_through_a_node_of_their_own(started):
    head, _ = started
    script = (
        "import trialyard as ty; print(ty.run(lambda config: {'x': 7}, verbose=0).trials[0].metrics['x'])"
    )
    with tempfile.TemporaryDirectory() as folder, Host(Path(folder)) as colleague:
        os.chown(folder, 12345, 12345)
        # It may read anything, since Python may be installed under root's home.
        reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        colleague.prefix = ["setpriv", "--reuid=12345", "--regid=12345", "--clear-groups", *reading]
        colleague.address = head.address
        colleague.env |= {
            "HOME": folder,
            "TRIALYARD_TOKEN": head.home.token(),
            "TRIALYARD_ADDRESS": head.address,
        }
        reserves = "import trialyard as ty; ty.reserve().__enter__()"
        assert "only those of other users" in colleague.python("-c", reserves, status=1)
        assert "7" in colleague.python("-c", script).split()
        colleague.join("colleague", "--num-cpus", 0)
        assert "7" in colleague.python("-c", script).split()
        assert [job["kind"] for job in head.status()["jobs"][-2:]] == ["sweep", "attached"]


def test_a_blocking_node_ends_with_its_command_however_that_ends(started):
    head, _ = started
    command = ("-m", "trialyard", "start", "--address", head.address, *SMALL, "--block", "--node-name")
    with ExitStack() as stack:
        blocked = {
            number: stack.enter_context(head.popen(*command, number.name))
            for number in (signal.SIGTERM, signal.SIGKILL)
        }
        for process in blocked.values():
            stack.callback(process.kill)
        for number, process in blocked.items():
            assert "has joined" in process.stdout.readline()
            pids, folders = head.pids(number.name), head.home.record(number.name).folders
            process.send_signal(number)
            assert process.wait(60) == (0 if number == signal.SIGTERM else -number)
            await_gone(pids, folders)


def await_gone(pids, folders):
    wait_until(lambda: not any(map(processes.is_running, pids)), "its processes to end")
    assert not any(map(os.path.exists, folders))


def is_noted_as_stopped(host):
    with closing(Store(host.home.manager_store)) as store:
        return store.record(STOPPED) is not None


def test_clusters_that_start_at_once_do_not_clash_and_stop_ends_one_whole_and_no_other(tmp_path):
    with Host(tmp_path / "one") as one, Host(tmp_path / "two") as two, ThreadPoolExecutor() as pool:
        list(pool.map(lambda host: host.start_head("--port", 0, "--num-cpus", 1), (one, two)))
        list(pool.map(lambda _: one.cli("start", "--address", one.address, *SMALL, "--num-cpus", 0), "ab"))
        assert (len(one.nodes()), len(two.nodes())) == (3, 1)
        with Stepping(one, tmp_path / "stopped") as sweep:
            trial = sweep.await_held()["pid"]
            pids = [pid for name in one.nodes() for pid in one.pids(name)]
            folders = [folder for record in one.home.records() for folder in record.folders]

            one.cli("stop")

            assert trial in pids
            assert not any(map(processes.is_running, pids))
            assert not any(map(os.path.exists, folders))
            assert is_noted_as_stopped(one)
        assert "No cluster is running" in one.cli("status", status=1)
        assert two.nodes()["head"]["state"] == "alive"

        pids = two.pids("head")
        os.kill(pids[0], signal.SIGTERM)
        await_gone(pids, [])
        two.cli("stop")
        assert is_noted_as_stopped(two)


@pytest.mark.parametrize("ending", ["returns", "is killed"])
def test_an_embedded_cluster_ends_with_its_driver(tmp_path, ending):
    host = Host(tmp_path)
    (temp := tmp_path / "temp").mkdir()
    host.env["TMPDIR"] = str(temp)
    with Stepping(host, tmp_path / "embedded") as sweep:
        sweep.await_held()
        pids = [each.pid for each in psutil.Process(sweep.driver.pid).children(recursive=True)]
        assert sweep.notes("held")[0]["pid"] in pids
        if ending == "returns":
            sweep.finish()
    await_gone(pids, [])
    assert not list(temp.glob("trialyard-*"))
