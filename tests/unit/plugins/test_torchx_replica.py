"""The program that runs a role's command on a node. It needs no TorchX."""

import json
import os
import signal
import subprocess
import sys
import tomllib
from contextlib import contextmanager, suppress

import pytest

from support.torchx_versions import PLUGIN, ROOT

GIVEN = {
    "RANK": "3",
    "LOCAL_RANK": "1",
    "WORLD_SIZE": "4",
    "MASTER_ADDR": "10.0.0.5",
    "MASTER_PORT": "4321",
    "TRIALYARD_CHECKPOINT_DIR": "/scratch/checkpoint",
    "TRIALYARD_REPORT_FILE": "/scratch/reports.jsonl",
}


@contextmanager
def replica(*command, env=None, gpu=0, is_torchrun=False):
    app = {"id": "app-1", "command": command, "is_torchrun": is_torchrun, "role": {"resource": {"gpu": gpu}}}
    arguments = [
        sys.executable,
        "-P",
        PLUGIN / "src/trialyard_torchx/replica.py",
        json.dumps(json.dumps(app)),
    ]
    env = os.environ | GIVEN | (env or {})
    with subprocess.Popen(arguments, env=env, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def ran(*command, **options):
    with replica(*command, **options) as process:
        return process.stdout.read().decode().splitlines(), process.wait()


def test_macros_are_filled_in_once_and_other_text_stays():
    arguments = ("${app_id}/${replica_id}", "$${replica_id}", "$HOME", "{x}", "$TRIALYARD_CHECKPOINT_DIR/a")
    assert ran("echo", *arguments) == (
        ["[replica 3] app-1/3 ${replica_id} $HOME {x} /scratch/checkpoint/a"],
        0,
    )


def test_the_roles_variables_beat_ours_and_its_path_comes_first():
    env = {"TORCHX_ROLE_ENV_MASTER_PORT": "8${replica_id}", "TORCHX_ROLE_ENV_PATH": "/own", "PATH": "/bin"}
    script = "echo $MASTER_PORT $TORCHX_RANK0_PORT $PATH $TORCHX_ROLE_ENV_PATH."
    assert ran("sh", "-c", script, env=env)[0] == [f"[replica 3] 83 4321 /own:/bin:{os.getcwd()} ."]


@pytest.mark.parametrize(("gpu", "visible", "own"), [(1, "5,7", "7"), (1, "5", "5"), (2, "5,7", "5,7")])
def test_a_replica_sees_only_its_own_gpus(gpu, visible, own):
    script, env = "echo $CUDA_VISIBLE_DEVICES $LOCAL_RANK", {"CUDA_VISIBLE_DEVICES": visible}
    assert ran("sh", "-c", script, env=env, gpu=gpu)[0] == [f"[replica 3] {own} 0"]


def test_every_line_has_a_label_be_it_redrawn_long_or_unfinished():
    script = r"printf '1%%\r100%%\n\na\fb\n%020000d\n' 0; printf '\377end' >&2"
    lines, _ = ran("sh", "-c", script)
    lines.remove("[replica 3 stderr] \ufffdend")
    assert lines == [f"[replica 3] {each}" for each in ("100%", "", "a", "b", "0" * 16_000, "0" * 4000)]


@pytest.mark.parametrize(("script", "status"), [("exit 3", 3), ("kill -9 $$$$", -9), ("kill $$$$", -15)])
def test_it_ends_as_its_command_did_whatever_that_leaves_running(script, status):
    assert ran("sh", "-c", f"sleep 600 & {script}", is_torchrun=True) == ([], status)


def test_a_missing_entrypoint_is_named():
    (line,), status = ran("no-such-program")
    assert "'no-such-program' could not start" in line and status == 127


@pytest.mark.parametrize(("is_torchrun", "status"), [(True, 143), (False, 1)])
def test_only_torchruns_failure_after_sigterm_counts_as_giving_way(is_torchrun, status):
    script = "trap 'exit 1' TERM; echo ready; while :; do sleep 0.05; done"
    with replica("sh", "-c", script, is_torchrun=is_torchrun) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(60) == status


def test_a_program_that_outlives_its_shell_to_save_is_still_heard():
    saver = "trap 'sleep 1.5; echo saved; exit' TERM; echo ready; while :; do sleep 0.05; done"
    with replica("sh", "-c", 'sh -c "$0"; :', saver) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGTERM)
        assert process.stdout.read().endswith(b"[replica 3] saved\n")
        assert process.wait(60) == -signal.SIGTERM


def test_the_plugin_has_trialyards_version_everywhere():
    ours, its = (tomllib.loads((each / "pyproject.toml").read_text()) for each in (ROOT, PLUGIN))
    version = ours["project"]["version"]
    assert (its["project"]["version"], its["project"]["dependencies"]) == (version, [f"trialyard=={version}"])
    (target,) = its["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"].values()
    assert target.startswith(f"trialyard_torchx-{version}.dist-info/")
