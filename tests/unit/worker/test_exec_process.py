import os

import pytest

from trialyard.descriptors import read_chunks
from trialyard.worker.exec_process import ExecProcess, NotStartedError


@pytest.fixture(autouse=True)
def _on_a_node(tmp_path, monkeypatch):
    """Also puts back the folder and the PATH, which an `ExecProcess` changes."""
    monkeypatch.chdir("/")
    for name, value in {"PATH": os.environ["PATH"], "HOME": tmp_path, "TRIALYARD_NODE_NAME": "n"}.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize(
    ("content", "mode", "status", "cause"),
    [
        ("#!/bin/sh\n", 0o644, 126, "Permission denied"),
        ("true\n", 0o755, 126, "needs a first line"),
        ("#!/no/such/python\n", 0o755, 127, "the interpreter that it names is not"),
    ],
)
def test_a_file_that_cannot_be_run_gets_a_shells_status_and_the_cause(tmp_path, content, mode, status, cause):
    (tmp_path / "tool").write_text(content)
    (tmp_path / "tool").chmod(mode)
    with pytest.raises(NotStartedError, match=cause) as raised:
        ExecProcess(["./tool"], {}, str(tmp_path), None, True)
    assert raised.value.status == status


def test_without_the_clients_folder_a_shell_starts_at_home_and_merged_streams_keep_their_order(tmp_path):
    process = ExecProcess([], {"SHELL": "/bin/sh"}, "/no/such/folder", None, True)
    os.write(process.stdin, b"echo 1; echo 2 >&2; pwd -P; kill -KILL $$")
    os.close(process.stdin)
    assert b"".join(read_chunks(process.stdout)).decode() == f"1\n2\n{tmp_path}\n"
    assert process.wait() == 137
    os.close(process.stdout)
