"""CPUs and GPUs of cloud instance types, worked out from their names."""

import re
from typing import NamedTuple


class Size(NamedTuple):
    cpus: int
    gpus: int


_AWS = re.compile(r"(?P<family>[a-z]+\d[a-z0-9-]*|u-\d+tb\d)\.(?P<size>[a-z0-9-]+)")
_AWS_MULTIPLE = re.compile(r"(?:metal-)?(\d{1,3})xl(?:arge)?")
_AWS_NAMED_SIZES = {"nano": 1, "micro": 1, "small": 1, "medium": 1, "large": 2, "xlarge": 4}
_AWS_BURSTABLE_WITH_TWO_CPUS = {"t3", "t3a", "t4g"}
_AWS_IRREGULAR_CPUS = {
    "c1.medium": 2,
    "c1.xlarge": 8,
    "c4.8xlarge": 36,
    "d2.8xlarge": 36,
    "m2.xlarge": 2,
    "m2.2xlarge": 4,
    "m2.4xlarge": 8,
    "t2.medium": 2,
}
_AWS_METAL_CPUS = {
    family: cpus
    for cpus, families in {
        12: "mac1",
        16: "a1",
        48: "m5zn x2iezn z1d",
        64: "c6g c6gd g5g m6g m6gd r6g r6gd x2gd",
        72: "c5n i3",
        96: "c5 c5d g4dn i3en m5 m5d m5dn m5n r5 r5b r5d r5dn r5n",
        128: "c6i m6i r6i",
    }.items()
    for family in families.split()
}
_AWS_GPU_FAMILY = re.compile(r"(g|gr|p|dl)\d.*")
_G5_AND_LATER = {4: 1, 8: 1, 16: 1, 32: 1, 48: 4, 64: 1, 96: 4, 192: 8}
_AWS_GPUS_BY_CPUS = {
    "dl1": {96: 8},
    "g2": {8: 1, 32: 4},
    "g3": {16: 1, 32: 2, 64: 4},
    "g3s": {4: 1},
    "g4ad": {4: 1, 8: 1, 16: 1, 32: 2, 64: 4},
    "g4dn": {4: 1, 8: 1, 16: 1, 32: 1, 48: 4, 64: 1, 96: 8},
    "g5": _G5_AND_LATER,
    "g5g": {4: 1, 8: 1, 16: 1, 32: 1, 64: 2},
    "g6": _G5_AND_LATER,
    "g6e": _G5_AND_LATER,
    "p2": {4: 1, 32: 8, 64: 16},
    "p3": {8: 1, 32: 4, 64: 8},
    "p3dn": {96: 8},
    "p4d": {96: 8},
    "p4de": {96: 8},
    "p5": {16: 1, 192: 8},
}

_GCE = re.compile(
    r"(?P<family>[a-z]\d[a-z]?)-(?:standard|highmem|highcpu|megamem|ultramem)-(?P<cpus>\d{1,4})"
    r"(?:-nvidia-[a-z0-9-]+-(?P<gpus>\d{1,2}))?"
)


def size_of(instance_type: str) -> Size | None:
    """None where the name does not tell."""
    name = instance_type.strip().lower()
    if aws := _AWS.fullmatch(name):
        return _aws_size(aws["family"], aws["size"])
    gce = _GCE.fullmatch(name)
    # GCE's g families come with GPUs that the bare name does not count.
    if gce and (gce["gpus"] or not gce["family"].startswith("g")):
        return Size(int(gce["cpus"]), int(gce["gpus"] or 0))
    return None


def _aws_size(family: str, size: str) -> Size | None:
    cpus = _aws_cpus(family, size)
    if cpus is None:
        return None
    gpus = _AWS_GPUS_BY_CPUS.get(family, {}).get(cpus) if _AWS_GPU_FAMILY.fullmatch(family) else 0
    return None if gpus is None else Size(cpus, gpus)


def _aws_cpus(family: str, size: str) -> int | None:
    if irregular := _AWS_IRREGULAR_CPUS.get(f"{family}.{size}"):
        return irregular
    if size == "metal":
        return _AWS_METAL_CPUS.get(family)
    if multiple := _AWS_MULTIPLE.fullmatch(size):
        return 4 * int(multiple[1])
    cpus = _AWS_NAMED_SIZES.get(size)
    return max(cpus, 2) if cpus and family in _AWS_BURSTABLE_WITH_TWO_CPUS else cpus
