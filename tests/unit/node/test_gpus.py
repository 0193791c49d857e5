"""Finding and reading NVIDIA's devices, through the real binding and a stand-in for the library below it."""

import os
import subprocess
import threading

import pynvml
import pytest

from support.cluster import wait_until
from support.nvml import A100_40, A100_80, GIB, T4, Card, Nvml, uuid_of
from trialyard import processes
from trialyard.model.errors import InvalidRequestError
from trialyard.node import gpu_problems, gpu_sampler
from trialyard.node.gpu_problems import GpuProblems
from trialyard.node.gpu_sampler import GpuSampler, Reading, read
from trialyard.node.gpus import detect_gpus

SLICE = Card(f"{A100_40} MIG 1g.5gb", 5)


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    def load(*cards):
        (made := Nvml(tmp_path, *cards)).load_here(monkeypatch)
        return made

    return load


def ids(declared=None):
    return [gpu.id for gpu in detect_gpus(declared).gpus]


@pytest.mark.parametrize(
    ("visible", "declared", "expected"),
    [
        (None, None, ["0", "1"]),
        (None, 4, ["0", "1", "2", "3"]),
        (None, 0, []),
        ("", None, []),
        ("-1", None, []),
        ("1", None, ["1"]),
        ("1, 0", None, ["1", "0"]),
        ("1,0", 1, ["1"]),
        ("0,7,1", None, ["0"]),
        (f"{uuid_of(1)},GPU-0000", None, [uuid_of(1), "GPU-0000"]),
        ("GPU-x,GPU-y", 2, ["GPU-x", "GPU-y"]),
    ],
)
def test_gpus_are_those_that_cuda_would_see_under_its_names(nvml, monkeypatch, visible, declared, expected):
    nvml(Card(), Card())
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert ids(declared) == expected


def test_more_gpus_than_are_visible_cannot_be_declared(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(InvalidRequestError, match="CUDA_VISIBLE_DEVICES='3' shows 1"):
        detect_gpus(2)


def test_mixed_models_go_by_uuid_so_that_the_measured_device_is_the_one_in_use(nvml, monkeypatch):
    nvml(Card(T4, 15, percent=10), Card(A100_80, 80, percent=70))
    found = [(gpu.id, gpu.model, gpu.memory_bytes, read(gpu).percent) for gpu in detect_gpus(None).gpus]
    assert found == [(uuid_of(0), T4, 15 * GIB, 10), (uuid_of(1), A100_80, 80 * GIB, 70)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert ids() == [uuid_of(1)]


def test_each_mig_slice_is_a_device_with_memory_but_no_utilisation(nvml, monkeypatch):
    nvml(Card(slices={0: SLICE, 4: SLICE}), Card(), Card(slices={}))
    first, second, card = detect_gpus(None).gpus
    assert (first.id, second.id, card.id) == (uuid_of(0, 0), uuid_of(0, 4), uuid_of(1))
    assert (second.memory_bytes, read(second)) == (5 * GIB, Reading(GIB // 2))
    for visible, expected in ("0", [first.id, second.id]), (second.id, [second.id]):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert ids() == expected


def test_a_card_that_may_not_be_opened_is_left_out_and_shifts_no_other(nvml):
    nvml(Card(error=pynvml.NVML_ERROR_NO_PERMISSION), Card())
    assert ids() == [uuid_of(1)]


def test_a_device_that_shares_the_hosts_memory_has_a_model_and_a_utilisation(nvml):
    nvml(Card("NVIDIA GB10", 0, percent=30))
    (gpu,) = detect_gpus(None).gpus
    assert (gpu.model, gpu.memory_bytes, read(gpu)) == ("NVIDIA GB10", 0, Reading(percent=30))


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, ""),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, ""),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "driver and library versions mismatch"),
        (pynvml.NVML_ERROR_NO_PERMISSION, "Insufficient Permissions"),
        (pynvml.NVML_ERROR_UNKNOWN, "Unknown Error"),
    ],
)
def test_only_a_missing_driver_means_no_gpus_in_silence(nvml, error, said):
    driver = nvml(Card())
    driver.init_error = error
    driver.save()
    gpus, problem = detect_gpus(None)
    assert gpus == [] and said in problem and bool(said) == bool(problem)
    declared = GpuSampler(detect_gpus(1)).latest()
    assert said in declared["0"].problem if said else declared == {}


@pytest.mark.parametrize("from_the_start", [False, True])
@pytest.mark.parametrize(
    ("error", "said", "is_lost"),
    [
        (pynvml.NVML_ERROR_GPU_IS_LOST, "fallen off the bus", True),
        (pynvml.NVML_ERROR_RESET_REQUIRED, "reset", True),
        (pynvml.NVML_ERROR_UNKNOWN, "Unknown Error", False),
    ],
)
def test_a_device_has_a_problem_for_as_long_as_nvml_fails_for_it(nvml, from_the_start, error, said, is_lost):
    driver = nvml(Card(error=error * from_the_start), Card())
    bad, good = detect_gpus(None).gpus
    driver.change(0, error=error)
    assert said in read(bad).problem and read(bad).is_lost == is_lost
    assert (good.id, read(good).problem) == ("1", "")
    driver.change(0, error=0)
    assert read(bad) == Reading(GIB // 2, 0)


def test_figures_are_dropped_while_nvml_hangs(nvml, monkeypatch):
    nvml(Card())
    readings = [Reading(1, 0)]
    monkeypatch.setattr(
        gpu_sampler, "read", lambda _: readings.pop() if readings else threading.Event().wait()
    )
    sampler = GpuSampler(detect_gpus(None))
    wait_until(sampler.latest, "a reading")
    sampler.refresh(timeout=0.1)
    monkeypatch.setattr(gpu_sampler, "_STALE_SECONDS", 0)
    assert sampler.latest() == {}


@pytest.mark.parametrize(
    ("whose", "gib", "is_held", "is_filled"),
    [
        ("stranger", 30, False, True),
        ("stranger", 30, True, True),
        ("stranger", 2, False, False),
        ("ours", 30, True, False),
        ("hidden", 30, False, True),
        ("hidden", 30, True, False),
    ],
)
def test_only_what_is_surely_a_strangers_counts_as_filling_a_device(
    nvml, monkeypatch, whose, gib, is_held, is_filled
):
    monkeypatch.setattr(gpu_problems, "_SETTLING_SECONDS", 1000)
    family = processes.new_family()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as ours:
        processes.set_mark(processes.Mark(family, 1, 1), ours.pid)
        # No pid is as high as this one.
        nvml(Card(processes={{"stranger": os.getpid(), "ours": ours.pid, "hidden": 2**23}[whose]: gib * GIB}))
        (gpu,) = detect_gpus(None).gpus
        problems = GpuProblems([gpu], family)
        problems.update({"0": read(gpu)}, held=["0"] * is_held)
    assert ("outside trialyard" in problems.by_id.get("0", "")) == is_filled
