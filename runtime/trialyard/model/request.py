"""The one form that every way of asking for resources is reduced to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError, did_you_mean
from trialyard.model.labels import Selector
from trialyard.model.quantities import GPU, GPU_MEMORY, STEP, Bundle, describe, make_bundle

PACK, SPREAD, STRICT_PACK, STRICT_SPREAD = STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")


@dataclass(frozen=True)
class Request:
    """The bundles of one trial, granted whole or not at all.

    The last `gang` bundles are alike and ranked: learners or replicas. They go on the fewest nodes, ranks
    contiguous per node. An elastic request may be granted with up to `spare` more of them.
    """

    bundles: tuple[Bundle, ...]
    strategy: str = PACK
    selector: Selector = ()
    gang: int = 0
    spare: int = 0
    colocate: bool = False

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise InvalidRequestError(
                f"strategy must be one of {', '.join(STRATEGIES)}, but is {self.strategy!r}."
                + did_you_mean(str(self.strategy), STRATEGIES)
            )
        if not self.bundles:
            raise InvalidRequestError("A request needs at least one bundle.")
        limits.check_count(self.largest, limits.BUNDLES_PER_REQUEST, "bundles in one request")
        for index, bundle in enumerate(self.bundles):
            _check_bundle(index, bundle)
        ranked = self.bundles[self.first_rank :]
        if not 0 <= self.gang <= len(self.bundles) or len(set(ranked)) > 1 or self.spare < 0:
            raise InvalidRequestError("A request's gang must be its last bundles, all alike.")
        if (self.spare and not self.gang) or (self.gang and self.strategy != PACK):
            raise InvalidRequestError("Only a gang can be elastic, and a gang is placed with PACK.")

    @property
    def first_rank(self) -> int:
        """The index of the gang's first bundle, and so the number of bundles that are no part of it."""
        return len(self.bundles) - self.gang

    @property
    def largest(self) -> int:
        """The number of bundles when fully grown."""
        return len(self.bundles) + self.spare

    def sized(self, size: int) -> "Request":
        """This request grown to `size` bundles."""
        more = size - len(self.bundles)
        if not more:
            return self
        bundles = self.bundles + self.bundles[-1:] * more
        return replace(self, bundles=bundles, gang=self.gang + more, spare=self.spare - more)

    def as_granted(self, gpu_amounts: Sequence[int]) -> "Request":
        """For a lease with these GPU units in each of its bundles. They take the place of GPU memory."""
        request = self.sized(len(gpu_amounts))
        if not any(GPU_MEMORY in dict(bundle) for bundle in self.bundles):
            return request
        # The members of a gang may be on devices of different sizes, and are then no longer alike.
        bundles = map(with_gpu, request.bundles, gpu_amounts)
        return replace(request, bundles=tuple(bundles), gang=0, spare=0)

    def __str__(self) -> str:
        if len(self.bundles) == 1:
            return describe(self.bundles[0])
        groups = Counter(self.bundles).items()
        return ", ".join(f"{count} x ({describe(bundle)})" for bundle, count in groups)


def with_gpu(bundle: Bundle, units: int) -> Bundle:
    return make_bundle(dict(bundle) | {GPU: units, GPU_MEMORY: 0})


def _check_bundle(index: int, bundle: Bundle) -> None:
    if not bundle:
        raise InvalidRequestError(
            f"Bundle {index} asks for nothing, and Ray cannot place an empty bundle. "
            "Ask for a little, such as 0.01 CPU."
        )
    gpus = dict(bundle).get(GPU, 0)
    if gpus and GPU_MEMORY in dict(bundle):
        raise InvalidRequestError(
            "gpu and gpu_memory cannot both be given, since each says how much of a device to book. For a "
            "whole GPU of some model, use label_selector={'ray.io/accelerator-type': 'A100'}."
        )
    if gpus > STEP and gpus % STEP:
        raise InvalidRequestError(
            f"{gpus / STEP:g} GPU cannot be booked, since a fraction never spans devices. "
            "Ask for a fraction below 1, or for a whole number."
        )
