"""Seeded Tune scripts under Tune's own controller and under ours."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SCRIPT = Path(__file__).with_name("seeded_tune.py")
UNDER_TUNE = (
    "import runpy, sys, trialyard; trialyard.init(); runpy.run_path(sys.argv.pop(1), run_name='__main__')"
)


@pytest.fixture(scope="module")
def folders(_shared_cluster, tmp_path_factory):
    """Each side takes the whole of one resource for a trial, so the two run at once, one trial at a time."""
    sides = {
        "tune": (["-c", UNDER_TUNE], {"seat": 4}),
        "ours": (["-m", "trialyard", "tune"], {"a100": 2}),
    }
    # Between its syncs, Tune loses the results of a trial that starts again.
    env = os.environ | _shared_cluster.env | {"TUNE_GLOBAL_CHECKPOINT_S": "3600"}
    made, started = {side: tmp_path_factory.mktemp(side) for side in sides}, {}
    try:
        for side, (arguments, resources) in sides.items():
            command = [sys.executable, *arguments, SCRIPT, made[side], json.dumps(resources)]
            with (made[side] / "log").open("w") as log:
                started[side] = subprocess.Popen(command, cwd=made[side], env=env, stdout=log, stderr=log)
        for side, process in started.items():
            assert process.wait() == 0, (made[side] / "log").read_text()
    finally:
        for process in started.values():
            process.kill()
    return made


@pytest.mark.parametrize("name", ["asha", "hyperband", "median", "pbt", "optuna", "failures"])
def test_configs_stops_histories_checkpoints_and_callbacks_agree(folders, name):
    tunes, ours = (json.loads((folder / f"{name}.json").read_text()) for folder in folders.values())
    assert ours["calls"] == tunes["calls"] and len(ours["calls"]) > 10
    assert ours["trials"] == tunes["trials"]
