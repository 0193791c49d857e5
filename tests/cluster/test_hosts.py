"""Hosts with networks and disks of their own, made from namespaces that lead nowhere else."""

import json
import re
import shutil
from contextlib import ExitStack, contextmanager

import pytest

from support.cluster import wait_until
from support.hosts import SMALL, Namespace
from support.stepping import Stepping, assert_whole
from trialyard import processes

pytestmark = pytest.mark.slow

NEAR, FAR = "198.51.100.1", "198.51.100.2"


@pytest.fixture
def hosts(tmp_path):
    disk = tmp_path / "disk"
    with Namespace(tmp_path / "near", disk) as near, Namespace(tmp_path / "far", disk) as far:
        near.wire(NEAR, far, FAR)
        for host in (near, far):
            host.env["TMPDIR"] = str(disk)
        yield near, far


def trials(host, path):
    return json.loads(host.cli("results", path, "--json"))


def test_a_trial_crosses_between_hosts_that_share_no_disk_as_their_link_is_cut_and_healed(hosts, tmp_path):
    near, far = hosts
    near.start_head("--node-ip-address", NEAR, "--num-cpus", 0)
    far.address, far.env["TRIALYARD_TOKEN"] = near.address, near.home.token()
    far.env["TRIALYARD_ADDRESS"] = near.address
    reserves = "import trialyard as ty\nwith ty.reserve(options={'node_wait_timeout': 9}): pass"
    assert "--num-cpus 0" in far.python("-c", reserves, status=1)
    far.join("far", "--node-ip-address", FAR, "--num-cpus", 1)

    with Stepping(near, tmp_path / "crossing", storage_path=str(tmp_path / "disk")) as sweep:
        cut_off = sweep.await_held()["pid"]
        wait_until(lambda: len(trials(near, sweep.path)[0]["history"]) == 2, "the checkpoint")
        assert [path.read_text() for path in near.disk.glob("crossing/trial-*/*/step")] == ["2"]
        assert not (far.disk / "crossing").exists()
        near.join("near", "--node-ip-address", NEAR, "--num-cpus", 1)

        far.run("ip link set lan down")
        sweep.await_held(2)
        assert near.nodes()["far"]["state"] == "dead"
        far.run("ip link set lan up")
        wait_until(lambda: near.nodes()["far"]["state"] == "alive", "the far node to come back")
        assert not processes.is_running(cut_off)

        near.cli("stop", "--node-name", "near")
        sweep.await_held(3)
        sweep.finish()

    assert [(note["node"], note["step"]) for note in sweep.notes("start")] == [
        ("far", 0),
        ("near", 2),
        ("far", 2),
    ]
    assert_whole(trials(near, sweep.path))
    near.await_free()


def test_the_dashboard_shows_the_sweep_of_a_driver_on_another_host_until_that_has_gone(hosts, tmp_path):
    near, far = hosts
    near.start_head("--node-ip-address", NEAR, "--num-cpus", 0)
    far.address, far.env["TRIALYARD_TOKEN"] = near.address, near.home.token()
    far.join("far", "--node-ip-address", FAR, "--num-cpus", 1)
    url = near.status()["dashboard_url"].replace("/?", "/api/jobs/afar/sweep?")

    def answer():
        source = "import http.client as h; (c := h.HTTPConnection({!r})).request('GET', {!r}); "
        source += "print(c.getresponse().read().decode())"
        return near.python("-c", source.format(url.split("/")[2], url))

    with Stepping(far, tmp_path / "afar", storage_path=str(tmp_path / "disk")) as sweep:
        sweep.await_held()
        wait_until(lambda: '"counts":{"running":1}' in answer(), "its trial to be shown")
        sweep.finish()
    wait_until(lambda: f"{sweep.path} on node far" in answer(), "word of where the experiment is")


@contextmanager
def traced(host, trace):
    """What the host starts meanwhile has every address that it aims at written to `trace`."""
    if not shutil.which("strace"):
        pytest.skip("strace is not installed.")
    plain = host.prefix
    host.prefix = [*plain, "strace", "-DfqA", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", trace]
    try:
        yield
    finally:
        host.prefix = plain


def contacted(trace):
    found = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text())
    return {each.removeprefix("::ffff:") for each in found} - {"127.0.0.1", "::1"}


SWEEP = """
import ray
import trialyard as ty

(trial,) = ty.run(lambda config: {"ip": ray.util.get_node_ip_address()}, verbose=0)
print(trial.metrics["ip"], ray.get_runtime_context().gcs_address.partition(":")[0])
"""


INTERFACES = """
import os, trialyard as ty
def show(config):
    print(os.environ["NCCL_SOCKET_IFNAME"], os.environ["GLOO_SOCKET_IFNAME"])
for env_vars in ({}, {"NCCL_SOCKET_IFNAME": "ib", "GLOO_SOCKET_IFNAME": "ib0"}):
    ty.run(show, resources=ty.Replicas(2), runtime_env={"env_vars": env_vars}, verbose=0)
with open(file := os.path.abspath("nccl.conf"), "w") as text:
    text.write("NCCL_SOCKET_IFNAME=ib")
see = lambda config: print("from its file:", "NCCL_SOCKET_IFNAME" not in os.environ)
ty.run(see, runtime_env={"env_vars": {"NCCL_CONF_FILE": file}}, verbose=0)
"""


def test_nccl_and_gloo_use_the_nodes_own_interface_unless_the_user_chose_one(hosts):
    near, far = hosts
    near.wire("203.0.113.1", far, "203.0.113.2", link="lan2")
    near.start_head("--node-ip-address", "203.0.113.1", "--num-cpus", 1)
    far.address, far.env["TRIALYARD_TOKEN"] = near.address, near.home.token()
    far.env["GLOO_SOCKET_IFNAME"] = "lan"
    far.join("far", "--node-ip-address", "203.0.113.2", "--num-cpus", 1)
    lines = [line.partition(") ")[2] for line in near.python("-c", INTERFACES).splitlines()]
    assert sorted(lines[:2]) == ["=lan2 lan", "=lan2 lan2"]
    assert lines[2:] == ["ib ib0", "ib ib0", "from its file: True"]


def test_a_script_that_imports_ray_first_stays_on_loopback_on_a_host_with_a_lan_address(hosts, tmp_path):
    near, _ = hosts
    near.run(f"ip route add default via {FAR}")
    with traced(near, tmp_path / "trace"):
        printed = near.python("-c", SWEEP)
    assert printed.split()[-2:] == ["127.0.0.1", "127.0.0.1"]
    assert "127.0.0.1" in (tmp_path / "trace").read_text()
    assert contacted(tmp_path / "trace") == set()


def test_a_cluster_on_two_hosts_contacts_no_third(hosts, tmp_path):
    near, far = hosts
    trace = tmp_path / "trace"
    with ExitStack() as stack:

        def start(host, *flags):
            with traced(host, trace):
                node = stack.enter_context(host.popen("-m", "trialyard", "start", "--block", *SMALL, *flags))
            stack.callback(node.terminate)
            assert NEAR in node.stdout.readline()

        start(near, "--head", "--node-ip-address", NEAR, "--num-cpus", 0)
        far.env["TRIALYARD_TOKEN"] = near.home.token()
        start(far, "--address", NEAR, "--node-ip-address", FAR, "--num-cpus", 1)
        with traced(far, trace):
            assert far.python("-c", SWEEP).split()[-2:] == [FAR, NEAR]
    assert contacted(trace) == {NEAR, FAR}


CAPTURE = """
import socket, sys

link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))  # Every protocol.
link.setsockopt(socket.SOL_SOCKET, 33, 2**27)  # SO_RCVBUFFORCE, so that no packet is dropped.
link.bind(("lan", 0))
print(flush=True)
with open(sys.argv[1], "wb") as file:
    while b"the end of the capture" not in (packet := link.recv(2**17)):
        file.write(packet)
"""
TELLING = """
import ray
import trialyard as ty

def train(config):
    print("printed-" + config["word"])
    (ty.get_context().trial_dir / "file").write_text("written-" + config["word"])
    return {"said": "reported-" + config["word"] + "-in-the-code", "node": ty.get_context().node_name}

(trial,) = ty.run(train, param_space={"word": "confidential"}, name=NAME)
print(trial.metrics["said"], trial.metrics["node"], (trial.path / "file").read_text())
"""


def test_with_tls_the_link_carries_no_token_and_none_of_a_jobs_text(hosts, tmp_path):
    near, far = hosts
    with near.popen("-c", CAPTURE, tmp_path / "capture") as capture:
        try:
            capture.stdout.readline()
            flags = ("--node-ip-address", NEAR, "--dashboard-host", NEAR, "--num-cpus", 0)
            assert f"https://{NEAR}" in near.start_head("--tls", *flags)
            tokens = [near.home.token(), near.cli("user", "add", "ada").strip()]
            far.address, far.env["TRIALYARD_TOKEN"] = near.address, tokens[0]
            far.join("far", "--node-ip-address", FAR, "--num-cpus", 1)
            # Attached to Ray on the head, and then submitted by a user. Either way the trial is on `far`.
            far.env["TRIALYARD_TOKEN"] = tokens[1]
            for host, name in ((near, "confidential-attached"), (far, "confidential-submitted")):
                printed = host.python("-c", TELLING.replace("NAME", repr(name)))
                assert "reported-confidential-in-the-code far written-confidential" in printed
            assert far.cli("exec", "echo", "confidential") == "confidential\n"
            sends = "import socket\nfor text in b'in the clear', b'the end of the capture':\n    "
            far.python("-c", f"{sends}socket.socket(type=socket.SOCK_DGRAM).sendto(text, ({NEAR!r}, 9))")
            assert capture.wait(60) == 0
        finally:
            capture.kill()

    captured = (tmp_path / "capture").read_bytes()
    assert len(captured) > 100_000 and b"in the clear" in captured
    texts = ["confidential", "in-the-code", "Bearer", *(each.rpartition("~")[2] for each in tokens)]
    assert [text for text in texts if text.encode() in captured] == []

    far.env["TRIALYARD_TOKEN"] = tokens[0]
    far.cli("stop")
    assert list(near.nodes()) == ["head"]


FILLING = """
import os, pathlib, sys, tempfile
import trialyard as ty

def train(config):
    saved = ty.get_checkpoint()
    for step in range(int((saved / "step").read_text()) + 1 if saved else 1, 5):
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "step").write_text(str(step))
            pathlib.Path(folder, "weights").write_bytes(bytes(8 * 2**20 if step == 3 else 1))
            ty.report({"step": step}, checkpoint=folder)

ty.run(train, name="full", storage_path=sys.argv[1])
"""


def test_a_full_disk_ends_the_run_with_a_clear_error_and_resume_carries_on_once_there_is_room(tmp_path):
    disk = tmp_path / "disk"
    with Namespace(tmp_path / "host", disk, size="4m") as host:
        host.start_head("--num-cpus", 1)

        error = host.python("-c", FILLING, disk, status=1).splitlines()[-1]

        assert re.search(r"TrialyardError: .* No space left on device.* make room and resume", error)
        (trial,) = trials(host, disk / "full")
        stored = [path.read_text() for path in host.disk.glob("full/*/*/step")]
        assert stored == [str(trial["metrics"]["step"])] if trial["history"] else not stored
        host.await_free()
        host.run(f"mount -o remount,size=64m {disk}")
        host.cli("resume", disk / "full")
        (trial,) = trials(host, disk / "full")
        assert ([each["step"] for each in trial["history"]], trial["failures"]) == ([1, 2, 3, 4], 0)
