"""A real zygote, whose children write down what they are."""

import json
import os
import resource
import signal
import subprocess
import sys

import pytest

from support.cluster import wait_until
from trialyard.worker import zygote_client
from trialyard.worker.zygote_client import fork_from_zygote

ZYGOTE = """
import json, os, resource, sys
from trialyard.worker.zygote import Zygote

Zygote("test").serve(lambda name: name != "READ_EARLY")
seen = {"pid": os.getpid(), "argv": sys.argv, "env": dict(os.environ), "path": sys.path, "cwd": os.getcwd()}
seen |= {"group": os.getpgid(0), "files": resource.getrlimit(resource.RLIMIT_NOFILE)}
os.write(0, json.dumps(seen | {"descriptors": len(os.listdir("/proc/self/fd"))}).encode())
"""


@pytest.fixture
def zygote(tmp_path_factory, monkeypatch):
    sockets, libraries = tmp_path_factory.mktemp("s"), tmp_path_factory.mktemp("libraries")
    monkeypatch.setenv(zygote_client.FOLDER_VARIABLE, str(sockets))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(libraries)])))
    monkeypatch.setenv("OF_THE_NODE", "1")
    command = [sys.executable, "-P", "-c", ZYGOTE]
    with subprocess.Popen(command, stderr=subprocess.PIPE, process_group=0) as process:
        process.libraries = libraries
        try:
            wait_until(child, "the zygote")
            yield process
        finally:
            process.kill()


def child(**changed):
    """None if the zygote declines. A variable that is given as None is left out."""
    env = {name: value for name, value in (os.environ | changed).items() if value is not None}
    ours, theirs = os.pipe()
    pid = fork_from_zygote("test", ["program", "argument"], env, stdin=theirs)
    os.close(theirs)
    with open(ours) as pipe:
        seen = json.loads(pipe.read() or "null")
    assert (seen and seen["pid"]) == pid
    return seen


def test_a_child_has_what_was_asked_for_and_nothing_of_the_one_before(zygote, tmp_path):
    first = child(SECRET="1", OF_THE_NODE=None, PYTHONPATH=f"{tmp_path}:{os.environ['PYTHONPATH']}")
    assert (first["argv"], first["path"][0]) == (["program", "argument"], str(tmp_path))
    assert first["env"]["SECRET"] == "1" and "OF_THE_NODE" not in first["env"]
    second = child()
    assert "SECRET" not in second["env"] and second["env"]["OF_THE_NODE"] == "1"
    assert second["path"] == first["path"][1:]
    assert second["descriptors"] == 4  # The three streams, and the one that lists them.


def test_a_child_inherits_from_the_one_who_asked(zygote, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before[0] - 1, before[1]))
    try:
        seen = child()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert (seen["cwd"], seen["group"], seen["files"][0]) == (str(tmp_path), os.getpgid(0), before[0] - 1)


def test_it_declines_a_variable_that_would_come_too_late_and_names_it(zygote):
    assert child(READ_EARLY="secret") is None
    assert zygote.stderr.readline().endswith(b"since it changes READ_EARLY\n")
    assert child(PYTHONPATH=None) is None
    assert child()


@pytest.mark.parametrize("file", ["json.py", "socket/__init__.py", "sitecustomize.py"])
def test_it_declines_a_folder_that_python_would_have_imported_from(zygote, tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    assert child(PYTHONPATH=f"{tmp_path}:{os.environ['PYTHONPATH']}") is None


def test_it_ends_once_a_package_has_been_installed(zygote):
    (zygote.libraries / "new.pth").touch()
    assert child() is None
    assert zygote.wait(30) == 0
    assert child() is None


def test_a_request_that_was_given_up_starts_nothing_later(zygote, monkeypatch):
    zygote.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(zygote_client, "_PATIENCE_SECONDS", 0.05)
        assert child() is None
    zygote.send_signal(signal.SIGCONT)
    assert child()
