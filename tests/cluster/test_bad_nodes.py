"""Nodes whose disk fills, whose temporary folder is removed, or whose raylet hangs."""

import os
import shutil
import signal
import time
from contextlib import suppress

import pytest

from support.cluster import wait_until
from support.hosts import Host, Namespace

pytestmark = pytest.mark.slow

DRIVER = """
import io, sys, zipfile
import ray, trialyard as ty
from trialyard.engine.driver import Package

ty.init()
holders = []

@ray.remote(num_cpus=0)
class User:
    def use(self):
        import shipped
        return len(shipped.TEXT)

for number, line in enumerate(sys.stdin):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as modules:
        modules.writestr("shipped.py", f"TEXT = {'x' * int(line)!r}")
    # As for a lease, the environment is new and the package is not. Earlier users of it stay alive.
    env = Package(archive.getvalue()).publish() | {"env_vars": {"NUMBER": str(number)}}
    holders.append(User.options(runtime_env=env).remote())
    try:
        print("answer", ray.get(holders[-1].use.remote(), timeout=30), flush=True)
    except ray.exceptions.RayError as error:
        print("answer", type(error).__name__, flush=True)
"""
AWAIT_DEAD_NODE = """
import time, ray, trialyard as ty
ty.init()
while all(node["Alive"] for node in ray.nodes()):
    time.sleep(0.1)
"""
SWEEP = "import trialyard as ty; print(ty.run(lambda c: {'x': 7}, storage_path='.').trials[0].status)"


def problem(host, name):
    return host.nodes()[name]["problem"]


def ray_id(host, name):
    with host.client() as client:
        return next(node.spec.ray_id for node in client.snapshot().nodes if node.spec.name == name)


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """A head on a small disk of its own, and a driver that stays attached through all the tests."""
    folder = tmp_path_factory.mktemp("bad")
    with Namespace(folder / "head", folder / "disk", "32m") as head:
        head.start_head("--num-cpus", 1, "--temp-dir", folder / "disk")
        with head.popen("-c", DRIVER, stdin=-1, stderr=None) as driver:

            def use_package(size):
                print(size, file=driver.stdin, flush=True)
                return next(line.split()[1] for line in driver.stdout if line.startswith("answer"))

            head.use_package, raylet = use_package, head.program("head", "raylet")
            try:
                yield head
                assert head.program("head", "raylet") == raylet, "Ray was restarted."
            finally:
                driver.kill()


def log_count(host, text):
    return (host.home.logs / "agent-head.log").read_text().count(text)


def test_a_head_with_a_full_disk_says_so_and_works_again_when_there_is_room(head):
    assert head.use_package(1) == "1"
    with suppress(OSError), (head.disk / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(2**16))
    assert "No space left" in wait_until(lambda: problem(head, "head"), "the problem")
    assert head.use_package(2**20) == "RuntimeEnvSetupError"
    # There is room for the archive, but not for all of what it holds.
    os.truncate(head.disk / "filler", (head.disk / "filler").stat().st_size - 3 * 2**19)
    assert head.use_package(2**20) == "RuntimeEnvSetupError"

    (head.disk / "filler").unlink()

    wait_until(lambda: not problem(head, "head"), "the problem to clear")
    assert head.use_package(2**20) == str(2**20)


def test_a_head_whose_folder_is_removed_mends_itself_and_keeps_its_drivers(head):
    assert head.use_package(5) == "5"
    recoveries = log_count(head, "well again")
    for folder in head.home.record("head").folders:
        head.run(f"rm -rf {folder}")
    wait_until(lambda: log_count(head, "well again") > recoveries, "the node to mend")
    assert log_count(head, "was removed")
    assert head.use_package(5) == "5"
    assert "completed" in head.python("-c", SWEEP)


def test_a_package_that_has_lost_a_file_is_unpacked_again(head):
    assert head.use_package(6) == "6"
    files = list(head.disk.glob("*/ray/session_2*/runtime_resources/py_modules_files/*/shipped.py"))
    assert files
    for file in files:
        file.unlink()
        shutil.rmtree(file.parent / "__pycache__", ignore_errors=True)
    assert head.use_package(6) == "6"


def test_a_node_whose_raylet_is_stopped_shows_a_problem_until_it_runs_again(tmp_path):
    with Host(tmp_path) as host:
        host.start_head("--port", 0, "--num-cpus", 0)
        host.join("a", "--num-cpus", 1)
        raylet, first_id = host.program("a", "raylet"), ray_id(host, "a")

        os.kill(raylet, signal.SIGSTOP)
        stopped_at = time.monotonic()
        assert "raylet" in wait_until(lambda: problem(host, "a"), "the problem", seconds=10)
        print(f"The problem showed after {time.monotonic() - stopped_at:.1f} s.")
        os.kill(raylet, signal.SIGCONT)
        wait_until(lambda: not problem(host, "a"), "the problem to clear")
        assert ray_id(host, "a") == first_id

        os.kill(raylet, signal.SIGSTOP)
        wait_until(lambda: problem(host, "a"), "the problem")
        host.python("-c", AWAIT_DEAD_NODE)
        assert problem(host, "a")
        os.kill(raylet, signal.SIGCONT)
        wait_until(lambda: ray_id(host, "a") != first_id and not problem(host, "a"), "a new Ray node")
        assert "completed" in host.python("-c", SWEEP)
