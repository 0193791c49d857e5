"""What tests on real clusters share."""

import json
import os
import subprocess
import sys
import textwrap
import time

SHARED_NODES = [
    {"name": "head", "num_cpus": 2, "resources": {"seat": 4}, "labels": {"zone": "east"}},
    {"name": "worker", "num_cpus": 2, "num_gpus": 2, "resources": {"a100": 2}, "labels": {"zone": "west"}},
]
SHARED_QUEUES = {
    "heavy": {"weight": 2},
    "light": {"weight": 1},
    "capped": {"limit": {"CPU": 3}, "max_priority": 5},
    "owner": {"guarantee": {"seat": 2}},
}


def wait_until(condition, what, seconds=90):
    """Returns the condition's first true value. The bound only ends a hang; it measures nothing."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.1)
    return value


def cli(env, *arguments, cwd=None, check=True):
    """Runs the `trialyard` command with these variables added."""
    command = [sys.executable, "-m", "trialyard", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | env, cwd=cwd, capture_output=True, text=True, timeout=240)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def status(env):
    return json.loads(cli(env, "status", "--json").stdout)


def job(cluster, name):
    """The newest job with this name, as `status --json` gives it, or None."""
    from trialyard.rpc.client import Client
    from trialyard.rpc.records import job_record

    with Client(cluster.address, cluster.env["TRIALYARD_TOKEN"], patient=True) as client:
        named = [job_record(each) for each in client.status().jobs if each.spec.name == name]
    return max(named, key=lambda each: (len(each["id"]), each["id"]), default=None)


class Driver(subprocess.Popen):
    def __init__(self, script, env):
        self.log = script.with_suffix(".log")
        with self.log.open("w") as log:
            command = [sys.executable, str(script)]
            super().__init__(command, env=os.environ | env, cwd=script.parent, stdout=log, stderr=log)

    @property
    def output(self):
        return self.log.read_text()

    def finish(self, status=0):
        assert self.wait(240) == status, self.output
        return self.output


class Drivers:
    def __init__(self, folder):
        self._folder, self._started = folder, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for driver in self._started:
            driver.kill()
            driver.wait()

    def start(self, env, source):
        script = self._folder / f"driver_{len(self._started)}.py"
        script.write_text(textwrap.dedent(source))
        self._started.append(Driver(script, env))
        return self._started[-1]
