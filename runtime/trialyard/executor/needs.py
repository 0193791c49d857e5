"""What a sweep's trials have really used, and whether a smaller request would have run more at once."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from trialyard.model.messages import Usage
from trialyard.model.quantities import CPU, GPU, GPU_MEMORY, MEMORY, STEP, format_bytes, make_bundle
from trialyard.model.request import Request
from trialyard.model.resources import Layout
from trialyard.storage.records import AttemptOutcome

_MARGIN = 1.2
_MIB, _GIB = 2**20, 2**30
_SLOT_BYTES = 256 * _MIB
"""For the slot's own processes and the libraries that they hold, which are no part of a trial's peak."""
_ARGUMENTS = {CPU: "cpu", MEMORY: "memory", GPU_MEMORY: "gpu_memory"}


@dataclass(slots=True)
class Needs:
    """The most that any attempt with one request has used."""

    finished: int = 0
    """The attempts that ran to their end. Without one, the figures may be those of a mere start."""
    memory: int = 0
    cpus: float = 0.0
    gpu_percent: float | None = None
    gpu_memory: int | None = None

    def add(self, usage: Usage, seconds: float, outcome: AttemptOutcome) -> None:
        self.finished += outcome in (AttemptOutcome.COMPLETED, AttemptOutcome.STOPPED)
        self.memory = max(self.memory, usage.peak_memory_bytes)
        self.cpus = max(self.cpus, usage.cpu_seconds / max(seconds, 0.01))
        if usage.gpu_percent is not None and usage.peak_gpu_memory_bytes is not None:
            self.gpu_percent = max(self.gpu_percent or 0, usage.gpu_percent)
            self.gpu_memory = max(self.gpu_memory or 0, usage.peak_gpu_memory_bytes)


def advice(
    layout: Layout, needs: Needs, largest_gpu: int, at_once: Callable[[Request], int], most: int
) -> str:
    """Empty if there is none. `at_once` counts for the empty cluster, and more than `most` are of no use."""
    request = layout.request
    # What runs in further bundles may be on other nodes, where nothing records it.
    if min(most, needs.finished) < 2 or not (len(request.bundles) == 1 or layout.replicated):
        return ""
    asked = dict(request.bundles[0])
    if not (smaller := _smaller_amounts(asked, needs, largest_gpu, is_gang=request.largest > 1)):
        return ""

    def count(changes: Mapping[str, int]) -> int:
        bundle = make_bundle(asked | dict(changes) | ({GPU: 0} if GPU_MEMORY in changes else {}))
        return min(most, needs.finished, at_once(replace(request, bundles=(bundle,) * len(request.bundles))))

    before, after = count({}), count(smaller)
    if not 0 < before < after:
        return ""
    for name in list(smaller):  # Only what makes a difference is named.
        if count(without := {key: units for key, units in smaller.items() if key != name}) == after:
            smaller = without
    used = {
        CPU: f"{needs.cpus:.1f} CPU on average",
        MEMORY: f"{format_bytes(needs.memory)} of memory",
        GPU_MEMORY: f"{format_bytes(needs.gpu_memory or 0)} of GPU memory "
        f"and {needs.gpu_percent or 0:.0f}% of a GPU's time",
    }
    arguments = (
        _argument(name, units) + " in place of gpu" * (name == GPU_MEMORY and GPU in asked)
        for name, units in smaller.items()
    )
    return (
        f"Trials asked for {request}, and no {'replica' if layout.replicated else 'attempt'} used more than "
        f"{' or '.join(used[name] for name in smaller)}. With {' and '.join(arguments)}, {after:,} could "
        f"have run at once instead of {before:,}."
    )


def _smaller_amounts(
    asked: Mapping[str, int], needs: Needs, largest_gpu: int, is_gang: bool
) -> dict[str, int]:
    # A trial that keeps one core busy measures a little above 1.
    enough = {
        CPU: max(1, math.ceil(needs.cpus - 0.1)),
        MEMORY: _round_up(needs.memory * _MARGIN + _SLOT_BYTES),
    }
    smaller = {name: amount * STEP for name, amount in enough.items() if amount * STEP < asked.get(name, 0)}
    if (
        needs.gpu_memory is not None
        and needs.gpu_percent is not None
        and asked.get(GPU, 0) <= STEP
        and not is_gang
    ):
        # Trials that share a device share its time too, so one that keeps it half busy needs half of it.
        size = _round_up(max(needs.gpu_memory * _MARGIN, largest_gpu * needs.gpu_percent / 100)) * STEP
        if size < asked.get(GPU_MEMORY, asked.get(GPU, 0) * largest_gpu):
            smaller[GPU_MEMORY] = size
    return smaller


def _round_up(size: float) -> int:
    step = _GIB if size > 2 * _GIB else 256 * _MIB
    return max(1, math.ceil(size / step)) * step


def _argument(name: str, units: int) -> str:
    amount = units // STEP
    size = f"{amount // _MIB}MiB" if amount % _GIB else f"{amount // _GIB}GiB"
    return f"{_ARGUMENTS[name]}={amount}" if name == CPU else f'{_ARGUMENTS[name]}="{size}"'
