"""Machines on which `trialyard start` runs: a home on this one, or namespaces with their own network
and disk.
"""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from support.cluster import wait_until
from trialyard import processes
from trialyard.node.home import Home
from trialyard.rpc.client import Client
from trialyard.rpc.records import status_record

SMALL = ("--num-gpus", 0, "--object-store-memory", "200MiB")


class Host:
    """A TRIALYARD_HOME. Leaving the `with` block stops whatever was started under it."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.folder, self.home = folder, Home(folder / "home")
        self.env = {"TRIALYARD_HOME": str(self.home.path)}
        self.prefix, self.address, self.last_stderr = [], None, ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cli("stop")

    def popen(self, *arguments, **options):
        """Runs Python, without what the test's own attachment to a cluster has put in the environment."""
        env = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_AUTH", "RAY_ENABLE_WINDOWS"))}
        command = [*self.prefix, sys.executable, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.Popen(command, env=env | self.env, cwd=self.folder, text=True, **pipes)

    def python(self, *arguments, status=0):
        """Returns its standard output, or its standard error if it was to fail."""
        with self.popen(*arguments) as process:
            try:
                out, err = process.communicate(timeout=240)
            finally:
                process.kill()
        assert process.returncode == status, out + err
        self.last_stderr = err
        return err if status else out

    def cli(self, *arguments, status=0):
        return self.python("-m", "trialyard", *arguments, status=status)

    def start_head(self, *flags):
        printed = self.cli("start", "--head", *SMALL, *flags)
        self.address = re.search(r"is up at (\S+)\.", printed)[1]
        return printed

    def join(self, name, *flags):
        self.cli("start", "--address", self.address, "--node-name", name, *SMALL, *flags)

    def client(self):
        return Client(self.address, self.home.token(), patient=True)

    def status(self):
        if self.prefix:
            return json.loads(self.cli("status", "--json"))
        with self.client() as client:
            return status_record(self.address, client.status())

    def nodes(self):
        return {node["name"]: node for node in self.status()["nodes"]}

    def job(self, name):
        return next((each for each in self.status()["jobs"] if each["name"] == name), None)

    def await_free(self):
        def is_free():
            living = [node for node in self.nodes().values() if node["state"] != "dead"]
            return living and all(node["available"] == node["total"] for node in living)

        wait_until(is_free, "everything to be free again")

    def pids(self, name):
        """The node's daemon first, and then all else that it has started."""
        record = self.home.record(name)
        families = (record.family, record.family + 1)
        marked = [pid for pid in psutil.pids() if (m := processes.mark_of(pid)) and m.family in families]
        return [record.pid, *filter(processes.is_running, marked)]

    def program(self, name, program):
        """The pid of one of Ray's programs on the node, or None."""
        for pid in self.pids(name):
            with suppress(psutil.NoSuchProcess):
                if psutil.Process(pid).name() == program:
                    return pid
        return None

    def kill(self, name):
        """Kills all of a node at one moment, as a power cut does."""
        pids = self.pids(name)
        for each in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, each)
        wait_until(lambda: not any(map(processes.is_running, pids)), "its processes to end")


class Namespace(Host):
    """A host whose network has only loopback until it is wired, and whose `disk` nobody else sees."""

    def __init__(self, folder, disk, size="1g"):
        super().__init__(folder)
        if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
            pytest.skip("Namespaces need root.")
        disk.mkdir(exist_ok=True)
        setup = 'ip link set lo up && mount -t tmpfs -o size="$1" disk "$0" && echo ready && exec cat'
        command = ["unshare", "--net", "--mount", "sh", "-c", setup, disk, size]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"ready\n"
        self.pid = self._holder.pid
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--mount", f"--wd={folder}"]
        self.disk = type(disk)(f"/proc/{self.pid}/root{disk}")
        """Its disk, as seen from outside."""

    def __exit__(self, *_):
        try:
            super().__exit__()
        finally:
            self._holder.communicate()

    def run(self, command):
        done = subprocess.run([*self.prefix, *command.split()], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def wire(self, ip, other, other_ip, link="lan"):
        self.run(f"ip link add name {link} type veth peer name {link} netns {other.pid}")
        for host, address in ((self, ip), (other, other_ip)):
            host.run(f"ip address add {address}/24 dev {link}")
            host.run(f"ip link set {link} up")

    def live_on(self, disk):
        """Moves its home, its temporary files and the folder that its commands start in to its own disk."""
        self.home = Home(self.disk / "home")
        self.env |= {"TRIALYARD_HOME": str(disk / "home"), "TMPDIR": str(disk)}
        self.prefix = [*self.prefix, "env", f"--chdir={disk}"]
