"""Which NVIDIA devices a node has, by NVML. Only a missing driver means no GPUs in silence."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

import pynvml

from trialyard.model.errors import InvalidRequestError

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


class Gpu(NamedTuple):
    """A card, or a MIG slice of one. What NVML could not tell is empty, or 0."""

    id: str
    """What CUDA calls it."""
    card: int | None = None
    """NVML's index of its card. None for one that is only declared."""
    uuid: str = ""
    model: str = ""
    memory_bytes: int = 0
    handle: Any = None


class Detected(NamedTuple):
    gpus: list[Gpu]
    driver_problem: str = ""


def detect_gpus(declared: int | None) -> Detected:
    """With `declared`, that many: the first that there are, and then as many as need not exist."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    # CUDA stops reading at the first entry that names no device.
    entries = (each.strip() for each in (setting or "").split(","))
    visible = list(takewhile(lambda each: each not in ("", "-1", "NoDevFiles"), entries))
    if setting is not None and (declared or 0) > len(visible):
        raise InvalidRequestError(
            f"The node is to have {declared} GPUs, but CUDA_VISIBLE_DEVICES={setting!r} shows "
            f"{len(visible)}. Declare fewer, or change the variable."
        )
    if declared == 0 or (setting is not None and not visible):
        return Detected([])
    found, problem = _found()
    if setting is None:
        gpus = found + [Gpu(str(n)) for n in range(len(found), declared or 0)]
    else:
        named = [_named(each, found) or ([Gpu(each)] if declared else []) for each in visible]
        gpus = list({gpu.id: gpu for each in takewhile(bool, named) for gpu in each}.values())
    return Detected(gpus[:declared], problem)


def _found() -> Detected:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
        gpus = [gpu for index in range(count) for gpu in _of_card(index)]
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER:
            return Detected([])
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            fix = "reboot, or load the driver's kernel module again, and then start the node again"
            return Detected([], f"NVIDIA's driver and library versions mismatch, as after an upgrade; {fix}")
        return Detected([], f"NVIDIA's driver does not work ({error}); see what nvidia-smi says")
    # CUDA puts the fastest model first, and counts neither slices nor cards that it cannot open. Its numbers
    # are those of NVML only where all cards are alike. Many programs expect numbers, so they get them there.
    if len(gpus) == count and len({gpu.model for gpu in gpus} - {""}) <= 1 and not any(map(_is_slice, gpus)):
        return Detected(gpus)
    return Detected([gpu._replace(id=gpu.uuid or gpu.id) for gpu in gpus])


def _of_card(index: int) -> Iterator[Gpu]:
    """A card that is lost is still there, to be shown and to get work once it is well."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
            yield Gpu(str(index), index)
        return
    if not _is_in_mig_mode(handle):
        yield _described(index, handle)
        return
    for position in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(pynvml.NVMLError_NotFound):
            yield _described(index, pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, position))


def _is_in_mig_mode(handle: Any) -> bool:
    with suppress(pynvml.NVMLError):
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    return False


def _described(index: int, handle: Any) -> Gpu:
    gpu = Gpu(str(index), index, handle=handle)
    # A device that shares the host's memory tells its name, but no size.
    with suppress(pynvml.NVMLError):
        gpu = gpu._replace(uuid=pynvml.nvmlDeviceGetUUID(handle), model=pynvml.nvmlDeviceGetName(handle))
        gpu = gpu._replace(memory_bytes=pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    return gpu


def _is_slice(gpu: Gpu) -> bool:
    return gpu.uuid.startswith("MIG-")


def _named(entry: str, found: list[Gpu]) -> list[Gpu]:
    """By an entry of CUDA_VISIBLE_DEVICES: a card's number as nvidia-smi has it, or the start of a UUID."""
    if entry.isdigit():
        return [gpu for gpu in found if gpu.card == int(entry)]
    return [gpu._replace(id=entry) for gpu in found if gpu.uuid.startswith(entry)][:1]
