"""Packing policies: which of the nodes that fit a bundle should get it."""

from collections.abc import Callable, Sequence
from typing import Protocol

from trialyard.model.labels import Selector
from trialyard.model.quantities import CPU, GPU, MEMORY, Bundle
from trialyard.scheduler.fragmentation import FragmentationModel
from trialyard.scheduler.free_resources import FreeResources
from trialyard.scheduler.mix import Mix

_CPUS_PER_GPU = 16
_BYTES_PER_CPU = 8 * 2**30
_LOSS_BITS, _IDLE_BITS = 80, 72
"""Where each part of a score starts, clear of the largest value of the part below it."""


class Policy(Protocol):
    epoch: int
    """Scores stay valid until this changes."""

    def observe(self, bundle: Bundle, selector: Selector) -> None:
        """Learns of a bundle that was asked for."""

    def scores(self, candidates: Sequence[FreeResources], bundle: Bundle) -> Sequence[int]:
        """A score for each candidate node, all of which fit the bundle. The lowest wins."""


class BestFit:
    """The node with the least left over, counting 8 GPUs as 128 CPUs."""

    epoch = 0

    def observe(self, bundle: Bundle, selector: Selector) -> None:
        pass

    def scores(self, candidates: Sequence[FreeResources], bundle: Bundle) -> Sequence[int]:
        return [free.non_gpu.get(CPU, 0) + _CPUS_PER_GPU * free.gpu for free in candidates]


class LeastWaste:
    """The node where the bundle spoils the least GPU for the requests to come, judging by those so far.

    Among equals, it spares nodes with idle GPUs or custom resources that the bundle has no use for. Then
    best fit decides, with memory counted.
    """

    def __init__(self) -> None:
        self.epoch = 0
        self._mix = Mix()
        self._fragmentation: FragmentationModel | None = None

    def observe(self, bundle: Bundle, selector: Selector) -> None:
        if forecast := self._mix.add(bundle, selector):
            self._fragmentation = FragmentationModel(forecast)
            self.epoch += 1

    def scores(self, candidates: Sequence[FreeResources], bundle: Bundle) -> Sequence[int]:
        losses = (
            self._fragmentation.losses(candidates, bundle) if self._fragmentation else [0] * len(candidates)
        )
        asked = dict(bundle)
        scores = []
        for loss, free in zip(losses, candidates, strict=True):
            idle = int(free.gpu > 0 and GPU not in asked)
            left = _CPUS_PER_GPU * free.gpu
            for name, units in free.non_gpu.items():
                if name == CPU:
                    left += units
                elif name == MEMORY:
                    left += units // _BYTES_PER_CPU
                elif units > 0 and name not in asked:
                    idle += 1
            scores.append((loss << _LOSS_BITS) + (idle << _IDLE_BITS) + left)
        return scores


def default_policy() -> Policy:
    return LeastWaste()


POLICIES: dict[str, Callable[[], Policy]] = {"default": default_policy, "best-fit": BestFit}
