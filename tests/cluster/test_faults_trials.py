"""Trials that crash, hang, run out of memory or leave daemons behind."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import trialyard as ty
from trialyard import processes

DAEMON = """
import os, sys, time
if os.fork():
    sys.exit()
os.setsid()
if os.fork():
    sys.exit()
print(os.getpid(), flush=True)
os.close(1)
time.sleep(600)
"""


@pytest.mark.slow
def test_each_way_to_die_is_a_failure_with_its_own_label(cluster, either_path):
    def train(config):
        if config["fate"] == "memory":
            ballast = b"x" * (600 * 2**20)
            ty.report({"held": len(ballast)})
            # Long enough to be weighed, and then what the kernel does.
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        elif config["fate"] == "exit":
            os._exit(3)

    fates = {"fate": ty.grid_search(["memory", "exit", "fine"])}
    memory, exited, fine = ty.run(train, param_space=fates, resources={"cpu": 1, "memory": "100MiB"})

    assert [trial.status for trial in (memory, exited, fine)] == ["failed", "failed", "completed"]
    assert "memory" in memory.error
    assert "asked for 100 MiB" in memory.error
    assert float(memory.error.partition("peak was ")[2].split()[0]) >= 600
    assert memory.metrics["held"] == 600 * 2**20
    assert ("status 3" if either_path == "forked" else "exited") in exited.error


@pytest.mark.slow
def test_a_killed_trial_is_retried_from_its_checkpoint(cluster, tmp_path):
    def train(config):
        if not ty.get_checkpoint():
            (tmp_path / "state").mkdir()
            ty.report({"step": 1}, checkpoint=tmp_path / "state")
            ty.report({"step": "lost"})
            os.kill(os.getpid(), signal.SIGKILL)
        return {"step": 2}

    (trial,) = ty.run(train, max_failures=1)

    assert (trial.status, trial.failures) == ("completed", 1)
    assert [each["step"] for each in trial.history] == [1, 2]


def test_a_daemon_is_gone_before_its_gpus_go_to_the_next_trial_however_the_trial_ends(
    cluster, either_path, tmp_path
):
    script = DAEMON

    def train(config):
        left = [pid for pid in map(int, os.listdir(tmp_path / "pids")) if processes.is_running(pid)]
        ty.report({"left": left})
        pid = subprocess.run([sys.executable, "-S", "-c", script], stdout=subprocess.PIPE, env={}).stdout
        Path(tmp_path, "pids", pid.decode().strip()).touch()
        if config["fate"] == "killed":
            os.kill(os.getpid(), signal.SIGKILL)

    (tmp_path / "pids").mkdir()
    fates = {"fate": ty.grid_search(["returns", "killed", "returns"])}
    results = ty.run(train, param_space=fates, resources={"gpu": 2})

    assert [trial.status for trial in results] == ["completed", "failed", "completed"]
    assert [trial.metrics["left"] for trial in results] == [[], [], []]
    assert [processes.is_running(int(pid)) for pid in os.listdir(tmp_path / "pids")] == [False] * 3


@pytest.mark.slow
def test_a_trial_that_hangs_is_ended_at_its_timeout(cluster, either_path):
    def train(config):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)

    (trial,) = ty.run(train, trial_timeout=0.5)

    assert trial.status == "failed"
    assert "trial_timeout is 0.5 s" in trial.error
