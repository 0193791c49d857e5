"""How a request is placed and charged where that depends on the cluster's GPUs.

A request by GPU memory takes a larger share of a smaller device. Quotas and rights are judged before a device
is chosen, so they go by the largest share that it could take. Where a quota has no room for that, a further
variant, which is confined to larger devices, may still fit.

NCCL refuses two ranks on one device. So a gang with a part of a GPU for each member gets a separate device
for each, and waits for that, unless even the empty cluster has too few.
"""

from dataclasses import replace
from typing import NamedTuple

from trialyard.model.quantities import GPU, GPU_MEMORY, STEP, Bundle, gpu_share, make_bundle, total_of
from trialyard.model.request import Request, with_gpu
from trialyard.scheduler.free_resources import SEPARATE_GPU, SMALLEST_GPU
from trialyard.scheduler.placement import can_place
from trialyard.scheduler.pool import Pool


class Variant(NamedTuple):
    request: Request
    """For `place`, with the conditions on its devices."""
    amounts: dict[str, int]
    """The most that it can be charged."""


def depends_on_gpus(request: Request) -> bool:
    return _has_partial_gang(request) or GPU_MEMORY in total_of(request.bundles)


def variants_of(empty: Pool, request: Request) -> list[Variant]:
    """The first may go on any device. Each later one fits the empty cluster, and is charged less."""
    if not depends_on_gpus(request):
        return [Variant(request, total_of(request.bundles))]
    placed, first_rank = request, request.first_rank
    if _has_partial_gang(request):
        gang = (_with(request.bundles[-1], SEPARATE_GPU, 1),) * request.gang
        separate = replace(request, bundles=request.bundles[:first_rank] + gang)
        placed = separate if can_place(empty, separate) else request
    least = min(
        (units for bundle in request.bundles for name, units in bundle if name == GPU_MEMORY), default=0
    )
    known = {size for group in empty.groups(request.selector) for size in group.free.sizes}
    sizes = sorted(size for size in known if size >= least > 0)
    variants = [Variant(placed, _most_charged(request, sizes))]
    for index, size in enumerate(sizes[1:], 1):
        bundles = (_with(each, SMALLEST_GPU, size * (GPU_MEMORY in dict(each))) for each in placed.bundles)
        if can_place(empty, confined := replace(placed, bundles=tuple(bundles))):
            variants.append(Variant(confined, _most_charged(request, sizes[index:])))
    return variants


def _has_partial_gang(request: Request) -> bool:
    if request.gang + request.spare <= 1:
        return False
    member = dict(request.bundles[-1])
    return GPU_MEMORY in member or 0 < member.get(GPU, 0) < STEP


def _with(bundle: Bundle, name: str, units: int) -> Bundle:
    return make_bundle(dict(bundle) | {name: units})


def _most_charged(request: Request, sizes: list[int]) -> dict[str, int]:
    """`sizes` ascend. A bundle that none of them can hold counts as a whole GPU."""

    def charged(bundle: Bundle) -> Bundle:
        if not (memory := dict(bundle).get(GPU_MEMORY)):
            return bundle
        return with_gpu(bundle, gpu_share(memory, next((size for size in sizes if size >= memory), memory)))

    return total_of(map(charged, request.bundles))
