"""A node's temporary folder, Ray's logs in it, and the lock files of its home."""

import fcntl
import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from trialyard.node import ray_logs
from trialyard.node.home import Home
from trialyard.node.temp_folder import TempFolder

NO_SUCH_PID = 2**22 + 1


@pytest.fixture
def temp():
    """As Ray leaves it once it has started. The path is short, for the socket."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as parent,
        closing(TempFolder([f"{parent}/node"])) as temp,
        socket.create_server(str(temp.sockets / "raylet"), family=socket.AF_UNIX),
    ):
        for name in ("logs/events", "runtime_resources/py_modules_files"):
            (temp.ray / "session_1" / name).mkdir(parents=True)
        temp.remember_layout(temp.ray / "session_1")
        yield temp


def is_locked(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


@pytest.mark.parametrize("part", [".", "scratch", "ray", "ray/session_1/logs/events", "sockets"])
def test_what_is_removed_is_restored_and_is_a_problem_once(temp, part):
    before = set(temp.path.rglob("*"))
    assert (temp.check(), is_locked(temp.path)) == ("", True)
    for _ in range(2):
        shutil.rmtree(temp.sockets if part == "sockets" else temp.path / part)

        assert "was removed" in temp.check()

        assert (temp.check(), set(temp.path.rglob("*")), is_locked(temp.path)) == ("", before, True)
        assert stat.S_IMODE(temp.path.stat().st_mode) == 0o700
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(temp.sockets / "raylet"))


def test_a_link_that_has_taken_the_folders_name_is_not_used(temp, tmp_path):
    shutil.rmtree(temp.path)
    temp.path.symlink_to(tmp_path)
    assert "has taken its name" in temp.check()
    assert not list(tmp_path.iterdir())
    temp.path.unlink()
    temp.check()
    assert temp.check() == ""


def test_earlier_starts_of_ray_leave_only_the_logs_of_the_last(tmp_path):
    for number in range(3):
        with closing(TempFolder([str(tmp_path)])) as temp:
            (temp.ray / f"session_{number}/logs").mkdir(parents=True)
            (temp.ray / f"session_{number}/logs/{number}.out").touch()
    TempFolder([str(tmp_path)]).close()
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["2.out", "previous-logs", "ray"]


def test_read_only_subfolders_are_removed_and_links_are_not_followed():
    source = """
import os, pathlib, tempfile
from trialyard.trial.scratch import remove_tree
if os.geteuid() == 0:
    os.setuid(12345)
with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    top, outside = pathlib.Path(folder, "top"), pathlib.Path(folder, "outside")
    (top / "a/b").mkdir(parents=True)
    (top / "a/b/file").touch()
    outside.mkdir(0o500)
    (top / "a/link").symlink_to(outside)
    for path, mode in ((top / "a/b", 0), (top / "a", 0o500), (top, 0o500)):
        path.chmod(mode)
    remove_tree(top)
    assert not top.exists() and outside.stat().st_mode & 0o777 == 0o500
"""
    subprocess.run([sys.executable, "-c", source], check=True)


def test_only_the_oldest_logs_of_dead_processes_are_pruned(tmp_path, monkeypatch):
    def write(name, age, size=0):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(bytes(size))
        os.utime(tmp_path / name, (time.time() - age,) * 2)
        return tmp_path / name

    def of(pid):
        worker = f"worker-ab12-02000000-{pid}"
        core = f"python-core-driver-ff_{pid}"
        return [
            f"{worker}.out.1",
            f"old/{worker}.err",
            f"{core}.1.log",
            f"events/event_CORE_WORKER_{pid}.log",
        ]

    monkeypatch.setattr(ray_logs, "KEPT_FILES", 2)
    monkeypatch.setattr(ray_logs, "KEPT_BYTES", 100)
    kept = {write(name, 9000, 500) for name in [*of(os.getpid()), "raylet.out", "raylet.1.out"]}
    kept |= {write(f"worker-a-1-{NO_SUCH_PID}.out", 0, 50), write(f"worker-b-1-{NO_SUCH_PID}.out", 200, 50)}
    write(f"worker-large-1-{NO_SUCH_PID}.out", 100, 51)
    for name in [*of(NO_SUCH_PID), "runtime_env_setup-02000000.log"]:
        write(name, 300)

    ray_logs.prune(tmp_path)

    assert set(filter(Path.is_file, tmp_path.rglob("*"))) == kept


def test_a_name_that_the_released_version_holds_is_seen_as_running(tmp_path):
    (home := Home(tmp_path)).create()
    with (tmp_path / "nodes/a.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert (home.is_running("a"), home.claim("a")) == (True, None)
    with ThreadPoolExecutor(1) as pool:
        claim = pool.submit(home.claim, "a").result()
    with claim:
        assert (home.is_running("a"), is_locked(tmp_path / "nodes/a.lock")) == (True, True)
    assert not home.is_running("a")


def test_asking_whether_a_node_runs_misleads_no_other_asker_and_fails_no_claim(tmp_path):
    (home := Home(tmp_path)).create()
    with (tmp_path / "nodes/a.lock").open("a") as asking, ThreadPoolExecutor(1) as pool:
        fcntl.flock(asking, fcntl.LOCK_SH)
        assert not home.is_running("a")
        claim = pool.submit(home.claim, "a")
        asking.close()
        with claim.result():
            assert home.is_running("a")
