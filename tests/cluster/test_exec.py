"""`trialyard exec` as a user runs it. A start takes seconds, so each test checks much with few commands."""

import os
import random
import re
import select
import signal
import subprocess
import sys
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import psutil
import pytest
from click.testing import CliRunner

from support.cluster import job, wait_until
from trialyard import processes
from trialyard.cli.main import main
from trialyard.descriptors import CHUNK_BYTES
from trialyard.node.local_nodes import LocalNodes
from trialyard.rpc.client import Client
from trialyard.rpc.exec_link import WINDOW_FRAMES

PIPE = subprocess.PIPE
WITHOUT_RAY = "import sys; sys.modules['ray'] = None; from trialyard.cli.main import main; main()"
LINGER = "setsid sleep 600 & echo $$ $!; exec sleep 600"
"""Prints its own pid and that of a daemon."""


@pytest.fixture
def start(tmp_path):
    """Starts a client that knows only the manager's address and token, and cannot import Ray."""
    started = []

    def start(cluster, *arguments, prefix=(), variables=None, **streams):
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= {name: cluster.env[name] for name in ("TRIALYARD_ADDRESS", "TRIALYARD_TOKEN")}
        command = [*prefix, sys.executable, "-c", WITHOUT_RAY, "exec", "--cpu", "0.25", *arguments]
        streams = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE} | streams
        started.append(subprocess.Popen(command, env=env | (variables or {}), cwd=tmp_path, **streams))
        return started[-1]

    yield start
    for client in started:
        client.kill()
        client.wait()


def ending(client):
    """Its status and standard error. Its input stays open, so the end is not caused by that."""
    errors = client.stderr.read().decode()
    return client.wait(), errors


def pids_from(client):
    pids = [int(each) for each in client.stdout.readline().split()]
    assert pids and all(map(processes.is_running, pids)), ending(client)
    return pids


def await_gone(pids):
    wait_until(lambda: not any(map(processes.is_running, pids)), "the command's processes to end")


def drivers_of(manager_pid):
    found = []
    for child in psutil.Process(manager_pid).children():
        with suppress(psutil.NoSuchProcess):
            found += [child.pid] * ("trialyard.node.exec_driver" in child.cmdline())
    return found


def manager_pid(cluster):
    with Client(cluster.address, cluster.env["TRIALYARD_TOKEN"], patient=True) as client:
        return client.status().manager_pid


def test_a_command_has_our_streams_its_gpus_and_its_turn(cluster, start, tmp_path):
    secret = f"secret-{random.getrandbits(64)}"
    script = """
        setsid sleep 600 & echo $!
        echo "$CUDA_VISIBLE_DEVICES|$PWD|$(command -v python)|$GIVEN|$PASSED|${KEPT_BACK-unset}|$1"
        cat; printf 'apart\\377' >&2; exit 7
    """
    flags = ["--gpu", "2", "-e", "GIVEN=a=b c", "-e", "PASSED"]
    variables = {"PASSED": secret, "KEPT_BACK": "1"}
    client = start(cluster, *flags, "--", "sh", "-c", script, "sh", b"\xff", variables=variables)
    daemon = pids_from(client)
    python = Path(sys.executable).with_name("python")
    assert client.stdout.readline() == f"0,1|{tmp_path}|{python}|a=b c|{secret}|unset|".encode() + b"\xff\n"
    record = job(cluster, "exec")
    assert (record["state"], record["running"]) == ("running", 1)
    command_lines = [each.info["cmdline"] for each in psutil.process_iter(["cmdline"])]
    assert secret not in f"{record} {command_lines}"
    driver = drivers_of(manager_pid(cluster))
    assert driver

    waiting = start(cluster, "--gpu", "1", "--name", "next", "-cfg", "priority=99", "touch", "ran")
    assert waiting.stderr.readline().startswith(b"next: 1 command waiting, 1st in line.")
    waiting.send_signal(signal.SIGINT)
    status, reason = ending(waiting)
    assert status == 130 and "GPUs held by exec (a command, held until it exits)" in reason
    assert job(cluster, "next")["state"] == "cancelled" and not waiting.stdout.read()

    data = random.randbytes(3 * WINDOW_FRAMES * CHUNK_BYTES)
    assert client.communicate(data) == (data, b"apart\xff")
    assert client.returncode == 7 and job(cluster, "exec")["state"] == "failed"
    assert not processes.is_running(*daemon) and not (tmp_path / "ran").exists()
    await_gone(driver)


class Terminal:
    def __init__(self):
        self.ours, self.its = os.openpty()
        self._unread = ""

    def type(self, keys):
        os.write(self.ours, keys.encode())

    def expect(self, pattern):
        def match():
            while select.select([self.ours], [], [], 0)[0]:
                self._unread += os.read(self.ours, 4096).decode()
            return re.search(pattern, self._unread)

        try:
            found = wait_until(match, repr(pattern))
        except AssertionError as error:
            raise AssertionError(f"{error} The terminal shows {self._unread!r}.") from None
        self._unread = self._unread[found.end() :]
        return found


@pytest.fixture
def terminal():
    made = Terminal()
    yield made
    os.close(made.ours)
    os.close(made.its)


def test_with_a_terminal_and_no_command_it_is_a_shell_with_job_control(cluster, start, terminal):
    termios.tcsetwinsize(terminal.ours, (31, 97))
    modes = termios.tcgetattr(terminal.its)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.its)
    options = {"prefix": ["setsid", "--ctty"], "variables": {"TERM": "vt220"}, **streams}
    client = start(cluster, "-e", "SHELL=/bin/bash", "-e", "HISTFILE=", **options)
    terminal.type("echo $TERM $(stty size) gpus=$CUDA_VISIBLE_DEVICES. shell=$$\n")
    shell = int(terminal.expect(r"vt220 31 97 gpus=\. shell=(\d+)\s")[1])

    termios.tcsetwinsize(terminal.ours, (40, 120))
    terminal.type("""until [ "$(stty size)" = "40 120" ]; do sleep 0.05; done; echo resized-$?\n""")
    terminal.expect("resized-0")

    terminal.type("sh -c 'echo pid=$$; exec sleep 600'\n")
    sleeper = psutil.Process(int(terminal.expect(r"pid=(\d+)\s")[1]))
    terminal.type("\x1a")
    terminal.expect("Stopped")
    terminal.type("fg\n")
    wait_until(lambda: sleeper.status() != psutil.STATUS_STOPPED, "fg")
    terminal.type("\x03")
    await_gone([sleeper.pid])
    terminal.type("echo status=$?\n")
    terminal.expect("status=130")

    assert termios.tcgetattr(terminal.its) != modes
    client.terminate()
    assert client.wait() == 143
    assert termios.tcgetattr(terminal.its) == modes and not processes.is_running(shell)


@pytest.mark.slow
def test_each_way_to_end_gives_its_status_and_leaves_no_process(cluster, start):
    killed = start(cluster, "--name", "killed", "sh", "-c", LINGER)
    # Its `yes` ends with the pipe that it writes to, and then it lingers.
    cancelled = start(cluster, "--name", "cancelled", "sh", "-c", f"yes; echo $? >&2; exec >&2; {LINGER}")
    missing = start(cluster, "no-such-program")
    # It reads none of an endless input, and nobody reads its output.
    with open("/dev/zero") as endless:
        stuck = start(cluster, "sh", "-c", "echo $$; exec yes", stdin=endless)
    cancelled.stdout.close()
    pids = pids_from(killed)
    killed.kill()

    (flood,) = pids_from(stuck)
    wait_until(lambda: psutil.Process(flood).io_counters().write_chars > CHUNK_BYTES, "output")
    assert int(cancelled.stderr.readline()) == 128 + signal.SIGPIPE
    pids += map(int, cancelled.stderr.readline().split())
    assert CliRunner().invoke(main, ["cancel", "cancelled"], env=cluster.env).exit_code == 0
    status, error = ending(cancelled)
    assert status == 1 and "was cancelled. Someone ran `trialyard cancel`." in error
    status, error = ending(missing)
    assert status == 127 and "'no-such-program' was not found on node" in error

    assert psutil.Process(flood).io_counters().write_chars < 2 * WINDOW_FRAMES * CHUNK_BYTES
    assert psutil.Process(stuck.pid).memory_info().rss < 150 * 2**20
    stuck.send_signal(signal.SIGINT)
    assert ending(stuck) == (130, "")
    assert len(pids) == 4
    await_gone([*pids, flood])
    assert job(cluster, "killed")["reason"] == "its client went away"


@pytest.mark.slow
def test_a_command_outlives_the_manager_and_is_not_run_again_when_its_node_is_lost(start, tmp_path):
    data = random.randbytes(6 * WINDOW_FRAMES * CHUNK_BYTES)
    with LocalNodes([{"num_cpus": 1}, {"name": "far", "num_cpus": 1}]) as nodes, ThreadPoolExecutor() as pool:
        with nodes.new_client() as manager:
            manager.drain("head")
            client = start(nodes, "sh", "-c", "echo >> runs; echo $$; exec cat")
            pids = pids_from(client)
            manager.drain("head", undo=True)
        before = manager_pid(nodes)
        driver = drivers_of(before)
        try:
            pool.submit(lambda: (client.stdin.write(data), client.stdin.flush()))
            first = client.stdout.read(len(data) // 3)
            os.kill(before, signal.SIGKILL)
            assert first + client.stdout.read(len(data) - len(first)) == data
            assert manager_pid(nodes) != before

            nodes.kill_node("far")
            status, error = ending(client)
        finally:
            client.kill()
        assert status == 1 and "node far was lost. The command is not run again." in error
        assert (tmp_path / "runs").read_text() == "\n" and job(nodes, "exec")["state"] == "failed"
        await_gone(pids + driver)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--gpu", "3"], "the largest node"),
        (["--memory", "lots"], "a size such as '4GiB'"),
        (["--resources", "seat"], "--resources takes"),
        (["-cfg", "queue=nowhere"], "nowhere"),
        (["--name", "a\nb"], "control character"),
        (["-e", "NOT_SET_ANYWHERE"], "is not set in this shell"),
        (["-e", "=hidden"], "has no name"),
        (["-e", "CUDA_VISIBLE_DEVICES=hidden"], "Use --gpu"),
        (["--", ""], "first word is empty"),
    ],
)
def test_bad_input_is_refused_before_it_is_a_job(cluster, arguments, cause):
    done = CliRunner().invoke(main, ["exec", "--name", "refused", *arguments, "true"], env=cluster.env)
    assert (done.exit_code, done.stdout) == (2, "")
    assert cause in done.stderr and "hidden" not in done.stderr and not job(cluster, "refused")


def test_a_head_that_lacks_exec_says_so_at_the_first_call():
    called = []

    class NoMethods(grpc.GenericRpcHandler):
        def service(self, details):
            called.append(details.method.rpartition("/")[2])

    server = grpc.server(ThreadPoolExecutor(1), [NoMethods()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        done = CliRunner().invoke(main, ["exec", "--address", f"127.0.0.1:{port}", "true"])
    finally:
        server.stop(None)
    assert done.exit_code == 1 and "runs an older trialyard" in done.stderr
    assert called == ["StartExec"]
