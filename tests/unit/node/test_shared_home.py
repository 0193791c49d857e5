"""A TRIALYARD_HOME that several hosts share, as on NFS, where each sees the others' records and locks."""

import subprocess
import sys
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace

import pytest
from click.testing import CliRunner

from trialyard.cli.main import main
from trialyard.manager.store import STOPPED, Store
from trialyard.node.home import Home, NodeRecord, this_host
from trialyard.processes import new_family


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIALYARD_HOME", str(tmp_path / "home"))
    (made := Home()).create()
    Store(made.manager_store).close()
    return made


@contextmanager
def process(source="pass"):
    command = [sys.executable, "-Sc", f"{source}\nprint(flush=True)\ninput()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as started:
        try:
            started.stdout.readline()
            yield started
        finally:
            started.kill()


def record_of(pid, folder, **fields):
    folder.mkdir()
    return replace(NodeRecord("n", pid, new_family(), True, [str(folder)], "", *this_host()), **fields)


@pytest.mark.parametrize(
    ("fields", "sees_lock"),
    [
        ({"host": "gpu-2", "host_id": "other"}, True),
        ({"host": "gpu-2", "host_id": "other"}, False),
        ({"host_id": "of a container with our name"}, True),
        ({"host": "", "host_id": ""}, True),
    ],
)
def test_stop_leaves_another_hosts_node_alone_though_a_process_here_has_its_pid(
    home, tmp_path, fields, sees_lock
):
    with process() as bystander, home.claim("n") if sees_lock else nullcontext():
        home.write(record := record_of(bystander.pid, tmp_path / "temp", **fields))
        assert "is left alone" in CliRunner().invoke(main, ["stop"]).output
        by_name = CliRunner().invoke(main, ["stop", "--node-name", "n"])
        assert by_name.exit_code == 2 and "Stop it there" in by_name.output
        assert bystander.poll() is None
    assert home.records() == [record] and (tmp_path / "temp").exists()
    with closing(Store(home.manager_store)) as store:
        assert store.record(STOPPED) is None


@pytest.mark.parametrize("fields", [{}, {"host": "its name before DHCP"}, {"host": "", "host_id": ""}])
def test_stop_ends_a_node_of_this_host_also_if_an_older_version_started_it(home, tmp_path, fields):
    holds_lock = (
        f"import fcntl; fcntl.flock(file := open({str(home.path / 'nodes/n.lock')!r}, 'w'), fcntl.LOCK_EX)"
    )
    with process(holds_lock) as daemon:
        home.write(record_of(daemon.pid, tmp_path / "temp", **fields))
        assert CliRunner().invoke(main, ["stop"]).output == "Stopped n.\n"
        assert daemon.wait(60) < 0
    assert not home.records() and not (tmp_path / "temp").exists()


def test_what_a_node_left_before_a_reboot_is_cleared_away_and_its_pid_is_not_signalled(home, tmp_path):
    with process() as bystander:
        home.write(record_of(bystander.pid, tmp_path / "temp", host_id="before the reboot"))
        assert "No node is running" in CliRunner().invoke(main, ["stop"]).output
        assert bystander.poll() is None
    assert not home.records() and not (tmp_path / "temp").exists()
