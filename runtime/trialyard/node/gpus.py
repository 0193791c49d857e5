"""NVIDIA devices, through NVML. No driver means no GPUs."""

import os
import threading
import time
from contextlib import suppress
from itertools import takewhile
from typing import Any

import pynvml

from trialyard.model.errors import InvalidRequestError
from trialyard.rpc import manager_pb2 as pb

_SAMPLE_SECONDS = 2
_STALE_SECONDS = 10


def gpu_ids(declared: int | None) -> tuple[str, ...]:
    """What CUDA calls each device. Ids from CUDA_VISIBLE_DEVICES, UUIDs included, are kept as they are."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return tuple(map(str, range(_device_count() if declared is None else declared)))
    # CUDA stops reading at the first entry that names no device.
    visible = tuple(takewhile(lambda each: each not in ("", "-1", "NoDevFiles"), setting.split(",")))
    if declared is None:
        return tuple(takewhile(_handle, visible))
    if declared > len(visible):
        raise InvalidRequestError(
            f"The node is to have {declared} GPUs, but CUDA_VISIBLE_DEVICES={setting!r} shows "
            f"{len(visible)}. Declare fewer, or change the variable."
        )
    return visible[:declared]


class GpuMeter:
    def __init__(self, ids: tuple[str, ...]) -> None:
        self._handles = {each: handle for each in ids if (handle := _handle(each))}

    def read(self) -> list[pb.GpuUsage]:
        readings = []
        for gpu, handle in self._handles.items():
            # A MIG slice has memory figures but no utilisation, and a device that fell off the bus has
            # neither.
            with suppress(pynvml.NVMLError):
                readings.append(pb.GpuUsage(id=gpu, memory_bytes=pynvml.nvmlDeviceGetMemoryInfo(handle).used))
                readings[-1].percent = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
        return readings


class GpuSampler:
    """Reads the GPUs on a thread of its own, since NVML can block for minutes on a faulty device."""

    def __init__(self, ids: tuple[str, ...]) -> None:
        self._sample: tuple[float, list[pb.GpuUsage]] = time.monotonic(), []
        if ids:
            threading.Thread(target=self._run, args=[ids], name="gpu-sampler", daemon=True).start()

    def latest(self) -> list[pb.GpuUsage]:
        """Empty while NVML hangs, so that old figures are not shown as current."""
        read_at, readings = self._sample
        return readings if time.monotonic() - read_at < _STALE_SECONDS else []

    def _run(self, ids: tuple[str, ...]) -> None:
        meter = GpuMeter(ids)
        while True:
            readings = meter.read()
            self._sample = time.monotonic(), readings
            time.sleep(_SAMPLE_SECONDS)


def _device_count() -> int:
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return 0


def _handle(gpu: str) -> Any:
    try:
        pynvml.nvmlInit()
        if gpu.strip().isdigit():
            return pynvml.nvmlDeviceGetHandleByIndex(int(gpu))
        if gpu.startswith("MIG-"):
            return pynvml.nvmlDeviceGetHandleByUUID(gpu)
        # CUDA takes any unique start of a UUID, and NVML does not.
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return next((each for each in handles if pynvml.nvmlDeviceGetUUID(each).startswith(gpu)), None)
    except pynvml.NVMLError:
        return None
