"""The script that checks real hardware, run against stand-ins so that it works when someone has some."""

import time
from pathlib import Path

import pytest

from support.hosts import Host
from support.nvml import Card, Nvml, build_library
from trialyard import processes

SCRIPT = Path(__file__).parents[2] / "release_tests" / "gpu_check.py"

pytestmark = pytest.mark.slow


def test_every_check_passes_on_devices_that_behave(tmp_path):
    nvml, host = Nvml(tmp_path / "driver", Card(), Card()), Host(tmp_path / "host")
    build_library("cuda.c", tmp_path / "driver" / "libcuda.so.1")
    host.env |= nvml.env
    with host.popen(SCRIPT) as script:
        while script.poll() is None:
            notes = [list(map(int, each.name.split("-")[1:])) for each in tmp_path.glob("driver/devices-*")]
            for index in (0, 1):
                running = {
                    pid: size for pid, card, size in notes if card == index and processes.is_running(pid)
                }
                nvml.change(index, processes=running, percent=100 * bool(running))
            time.sleep(0.1)
        printed, errors = script.communicate()
    assert "5 passed, 0 skipped, 0 failed" in printed and script.returncode == 0, printed + errors


def test_without_a_gpu_it_says_that_it_skipped_everything(tmp_path):
    (host := Host(tmp_path)).env["CUDA_VISIBLE_DEVICES"] = ""
    printed = host.python(SCRIPT)
    assert (
        "skipped: an idle lease: this machine has no NVIDIA GPU" in printed
        and "0 passed, 5 skipped" in printed
    )
