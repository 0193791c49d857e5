"""A head, a worker, and a laptop that reaches only the manager's port. No two of them share a folder."""

import json
from contextlib import ExitStack

import pytest

from support.cluster import wait_until
from support.hosts import Host, Namespace

pytestmark = pytest.mark.slow

HEAD, WORKER = "198.51.100.1", "198.51.100.2"
GATEWAY, LAPTOP = "203.0.113.1", "203.0.113.2"

# Nothing of the head's listens on the laptop's network, and the laptop has no route to the cluster's.
FORWARD_ONE_PORT = f"""
import socket, threading, contextlib

def copy(source, sink):
    with contextlib.suppress(OSError), source, sink:
        while data := source.recv(65536):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)

with socket.create_server(({GATEWAY!r}, 7400)) as server:
    while True:
        near, _ = server.accept()
        try:
            far = socket.create_connection(({HEAD!r}, 7400))
        except OSError:
            near.close()
            continue
        for ends in ((near.dup(), far.dup()), (far, near)):
            threading.Thread(target=copy, args=ends, daemon=True).start()
"""

SWEEP = """
import json, os, pathlib, sys, tempfile, time
import trialyard as ty
from recurrence import advance

def train(config):
    assert not {"OF_THE_HEAD", "OF_THE_LAPTOP"} & set(os.environ)
    saved = ty.get_checkpoint()
    done, value = json.loads((saved / "state").read_text()) if saved else (0, config["start"])
    for step in range(done + 1, 5):
        while step == 3 and os.path.exists(os.environ["HOLD"]) and not ty.should_checkpoint():
            time.sleep(0.05)
        value = advance(value)
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "state").write_text(json.dumps([step, value]))
            ty.report({"value": value}, checkpoint=folder)

os.environ["HOLD"] = sys.argv[2]
arguments = dict(param_space={"start": ty.uniform(0, 1)}, metric="value", mode="max", seed=3, adaptive=True)
if sys.argv[1] == "submit":
    ty.submit(train, num_samples=2, name="stormy", **arguments)
else:
    results = ty.run(train, num_samples=4, name="calm", verbose=0, **arguments) if sys.argv[1] == "run" else (
        ty.get_job("stormy").wait()
    )
    best = (results.best.checkpoint / "state").read_text()
    print(json.dumps([best, [(each.config, each.status, each.failures, each.history) for each in results]]))
assert "ray" not in sys.modules
"""


@pytest.fixture
def hosts(tmp_path):
    """Each has its home, its temporary folder and its working folder on a disk that only it sees."""
    disk = tmp_path / "disk"
    with ExitStack() as stack:
        made = [
            stack.enter_context(Namespace(tmp_path / name, disk)) for name in ("head", "worker", "laptop")
        ]
        head, worker, laptop = made
        head.wire(HEAD, worker, WORKER)
        head.wire(GATEWAY, laptop, LAPTOP, link="wan")
        for host in made:
            host.live_on(disk)
        forwarder = stack.enter_context(head.popen("-c", FORWARD_ONE_PORT))
        stack.callback(forwarder.kill)
        yield made


def test_a_laptop_submits_goes_away_steers_and_fetches_while_the_head_loses_power(hosts, tmp_path):
    head, worker, laptop = hosts
    (head.disk / "cluster.yaml").write_text("storage_path: experiments")
    flags = ("--node-ip-address", HEAD, "--num-cpus", 0, "--config", "cluster.yaml")
    head.env["OF_THE_HEAD"] = laptop.env["OF_THE_LAPTOP"] = "private"
    head.start_head(*flags)
    worker.address, worker.env["TRIALYARD_TOKEN"] = head.address, head.home.token()
    worker.join("worker", "--node-ip-address", WORKER, "--num-cpus", 2)
    laptop.env |= {"TRIALYARD_ADDRESS": f"{GATEWAY}:7400", "TRIALYARD_TOKEN": head.home.token()}
    (laptop.disk / "project").mkdir()
    (laptop.disk / "project/sweep.py").write_text(SWEEP)
    (laptop.disk / "project/recurrence.py").write_text("def advance(x): return 3.9 * x * (1 - x)")
    hold = str(tmp_path / "disk" / "hold")

    # As in a container that has the head's network, but not its files.
    has_node = ("-c", "from trialyard.client import connection; print(connection.current().has_node)")
    container = Host(tmp_path / "container")
    container.prefix = ["nsenter", f"--target={head.pid}", "--net"]
    container.env |= {"TRIALYARD_ADDRESS": head.address, "TRIALYARD_TOKEN": head.home.token()}
    assert [each.python(*has_node).strip() for each in (head, container)] == ["True", "False"]

    calm = laptop.python("project/sweep.py", "run", hold)
    assert (laptop.disk / "trialyard_results/calm/experiment.db").exists()

    (worker.disk / "hold").touch()
    laptop.python("project/sweep.py", "submit", hold)
    laptop.run("ip link set wan down")

    def reports():
        return [len(trial["history"]) for trial in json.loads(head.cli("results", "stormy", "--json"))]

    wait_until(lambda: reports() == [2, 2], "both trials to be half way")
    head.kill("head")
    head.start_head(*flags)

    laptop.run("ip link set wan up")
    laptop.cli("update", "stormy", "--add-samples", 2, "-cfg", "priority=3")
    assert [(each["state"] != "failed", each["priority"]) for each in laptop.status()["jobs"]][-1] == (
        True,
        3,
    )
    (worker.disk / "hold").unlink()
    assert json.loads(laptop.python("project/sweep.py", "wait", hold)) == json.loads(calm)
    assert len(list(head.disk.glob("experiments/*/experiment/experiment.db"))) == 2
