"""Reads the GPUs on a thread of its own, since NVML can block for minutes on a faulty device."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import pynvml

from trialyard.node.gpus import Detected, Gpu

_SAMPLE_SECONDS = 1
_STALE_SECONDS = 10
_LOST = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "is lost: it has fallen off the bus",
    pynvml.NVML_ERROR_GPU_NOT_FOUND: "is lost: the driver no longer has it",
    pynvml.NVML_ERROR_RESET_REQUIRED: "is lost until it is reset",
}
_UNMEASURED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION)


class Reading(NamedTuple):
    """None is what the device does not tell, such as the utilisation of a MIG slice."""

    memory_bytes: int | None = None
    percent: int | None = None
    by_process: Mapping[int, int] = {}
    """Memory by pid. In a container these are the host's pids."""
    problem: str = ""
    """It follows "The GPU"."""
    is_lost: bool = False
    """What runs on it cannot go on. After another error it may: in a container, NVML can fail by itself."""


def read(gpu: Gpu) -> Reading:
    reading = Reading()
    try:
        handle = gpu.handle or pynvml.nvmlDeviceGetHandleByIndex(gpu.card)
        reading = reading._replace(memory_bytes=pynvml.nvmlDeviceGetMemoryInfo(handle).used)
    except pynvml.NVMLError as error:
        if error.value not in _UNMEASURED:
            return Reading(
                problem=_LOST.get(error.value, f"cannot be read ({error})"), is_lost=error.value in _LOST
            )
        if not gpu.handle:
            return reading
    with suppress(pynvml.NVMLError):
        reading = reading._replace(percent=pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
    with suppress(pynvml.NVMLError):
        running = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        reading = reading._replace(by_process={each.pid: each.usedGpuMemory or 0 for each in running})
    return reading


class GpuSampler:
    def __init__(self, detected: Detected) -> None:
        self._gpus = [gpu for gpu in detected.gpus if gpu.card is not None]
        self._changed, self._is_wanted = threading.Condition(), threading.Event()
        self._began_at = self._read_at = 0.0
        self._readings: dict[str, Reading] = {}
        if problem := detected.driver_problem:
            self._readings = {gpu.id: Reading(problem=f"cannot be used: {problem}") for gpu in detected.gpus}
        if self._gpus:
            threading.Thread(target=self._run, name="gpu-sampler", daemon=True).start()

    def latest(self) -> dict[str, Reading]:
        """By id. While NVML hangs it has only the problems, so that old figures are not taken for current."""
        if time.monotonic() - self._read_at < _STALE_SECONDS:
            return self._readings
        return {gpu: each for gpu, each in self._readings.items() if each.problem}

    def refresh(self, timeout: float) -> None:
        """Waits for a reading that begins after this call."""
        asked_at = time.monotonic()
        self._is_wanted.set()
        with self._changed:
            self._changed.wait_for(lambda: self._began_at >= asked_at or not self._gpus, timeout)

    def _run(self) -> None:
        while True:
            self._is_wanted.clear()
            began_at, readings = time.monotonic(), {gpu.id: read(gpu) for gpu in self._gpus}
            with self._changed:
                self._began_at, self._read_at, self._readings = began_at, time.monotonic(), readings
                self._changed.notify_all()
            self._is_wanted.wait(_SAMPLE_SECONDS)
