"""What is free on one node, with GPUs by device."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from trialyard.model.quantities import GPU, GPU_MEMORY, STEP, Amounts, Bundle, gpu_share, make_bundle
from trialyard.model.specs import NodeSpec

Devices = tuple[int, ...]

# Conditions on a bundle's device, which `variants.py` adds to it. No resource's name starts with `node:`.
SMALLEST_GPU = "node:smallest GPU"
"""The device must have at least this much memory in all."""
SEPARATE_GPU = "node:separate GPU"
"""No later bundle of the same request may go on its device."""
BY_DEVICE = frozenset([GPU_MEMORY, SMALLEST_GPU, SEPARATE_GPU])
"""A bundle with any of these has to be tried on each device. A `Piece` has none of them."""


class Piece(NamedTuple):
    """One bundle of a lease, with the node and the GPUs that it is placed on."""

    node: str
    bundle: Bundle
    devices: Devices


class FreeResources:
    """Immutable. Two nodes whose free resources have the same `key` are interchangeable for placement."""

    __slots__ = ("devices", "gpu", "key", "labels", "largest_gpu", "non_gpu", "sizes", "unusable")

    def __init__(
        self,
        non_gpu: dict[str, int],
        devices: tuple[int, ...],
        labels: Mapping[str, str],
        sizes: tuple[int, ...] = (),
        unusable: Collection[int] = (),
    ) -> None:
        self.non_gpu = non_gpu
        """Negative where plain Ray jobs took something that we had granted."""
        self.devices = devices
        """The free units of each GPU."""
        self.labels = labels
        self.sizes = sizes
        """The memory of each GPU in units, or 0. Empty if it is known of none."""
        self.unusable = unusable
        """The GPUs that have nothing free, whatever is given back."""
        by_size: Iterable[Any] = zip(sizes, devices, strict=True) if sizes else devices
        self.key: Hashable = (tuple(non_gpu.items()), tuple(sorted(by_size)), tuple(labels.items()))
        self.gpu = sum(devices)
        self.largest_gpu = devices.count(STEP) * STEP or max(devices, default=0)
        """The most GPU units that one bundle could get."""

    @classmethod
    def of(cls, node: NodeSpec) -> "FreeResources":
        non_gpu = {name: units for name, units in sorted(node.total.items()) if name != GPU}
        sizes = tuple(size * STEP for size in node.gpu_memory_bytes) if any(node.gpu_memory_bytes) else ()
        devices = (STEP,) * (node.total.get(GPU, 0) // STEP)
        return cls(non_gpu, devices, dict(sorted(node.labels.items())), sizes)

    def amount(self, name: str) -> int:
        """Of GPU memory, the most that one device has free."""
        if name == GPU_MEMORY:
            return max(
                (size * free // STEP for size, free in zip(self.sizes, self.devices, strict=False)), default=0
            )
        return self.gpu if name == GPU else self.non_gpu.get(name, 0)

    def short(self, bundle: Bundle) -> str | None:
        """A resource of the bundle that does not fit, or None if all do."""
        for name, units in bundle:
            if (self.largest_gpu if name == GPU else self.non_gpu.get(name, 0)) < units and not (
                name in BY_DEVICE and self._shares(dict(bundle))
            ):
                return name
        return None

    def copies(self, bundle: Bundle) -> int:
        """How many of the bundle fit."""
        return max(0, min(self._copies(bundle, name, units) for name, units in bundle))

    def _copies(self, bundle: Bundle, name: str, units: int) -> int:
        if name in BY_DEVICE:
            shares = self._shares(dict(bundle))
            return len(shares) if name == SEPARATE_GPU else sum(self.devices[n] // shares[n] for n in shares)
        if name != GPU:
            return self.non_gpu.get(name, 0) // units
        if units >= STEP:
            return self.devices.count(STEP) * STEP // units
        return sum(max(0, free) // units for free in self.devices)

    def _shares(self, asked: Amounts) -> dict[int, int]:
        """For a part of one GPU: the devices that have room for it, and the units that it takes of each."""
        if memory := asked.get(GPU_MEMORY):
            least = max(memory, asked.get(SMALLEST_GPU, 0))
            shares = {
                index: gpu_share(memory, size) for index, size in enumerate(self.sizes) if size >= least
            }
        else:
            shares = dict.fromkeys(range(len(self.devices)), asked[GPU])
        return {index: units for index, units in shares.items() if units <= self.devices[index]}

    def piece(self, node: str, bundle: Bundle) -> Piece:
        """The bundle, which fits, as it would be booked here."""
        devices, asked = self.pick_devices(bundle), dict(bundle)
        if not BY_DEVICE.isdisjoint(asked):
            units = max(asked.get(GPU, 0), self._shares(asked)[devices[0]])
            bundle = make_bundle(asked | dict.fromkeys(BY_DEVICE, 0) | {GPU: units})
        return Piece(node, bundle, devices)

    def pick_devices(self, bundle: Bundle) -> Devices:
        """Whole GPUs come from the lowest free devices, and a part of one from the tightest that fits."""
        asked = dict(bundle)
        if GPU_MEMORY in asked:
            shares = self._shares(asked)
            return tuple(sorted(shares, key=lambda index: self.devices[index] - shares[index])[:1])
        units = asked.get(GPU, 0)
        if units >= STEP:
            return tuple([index for index, free in enumerate(self.devices) if free == STEP][: units // STEP])
        if not 0 < units <= self.largest_gpu:
            return ()
        return (self.devices.index(min([free for free in self.devices if free >= units])),)

    def take(self, bundle: Bundle, devices: Devices | None = None) -> "FreeResources":
        return self.moved(bundle, self.pick_devices(bundle) if devices is None else devices, -1)

    def give(self, bundle: Bundle, devices: Devices) -> "FreeResources":
        return self.moved(bundle, devices, 1)

    def take_all(self, bundles: Iterable[Bundle]) -> "FreeResources | None":
        """What is left after the bundles are taken in turn, or None if one does not fit."""
        free = self
        for bundle in bundles:
            if free.short(bundle):
                return None
            free = free.take(bundle)
        return free

    def without(self, outside: Amounts, outside_gpus: Mapping[int, int]) -> "FreeResources":
        """What plain Ray jobs leave. `outside_gpus` has the devices that their workers use. For GPUs that
        they hold beyond those, as in a placement group with no task yet, the emptiest devices are kept.
        """
        devices = [max(0, free - outside_gpus.get(index, 0)) for index, free in enumerate(self.devices)]
        left = max(0, outside.get(GPU, 0) - sum(outside_gpus.values()))
        for index in sorted(range(len(devices)), key=lambda index: -devices[index]):
            taken = min(left, devices[index])
            devices[index] -= taken
            left -= taken
        non_gpu = {name: units - outside.get(name, 0) for name, units in self.non_gpu.items()}
        return self._with(non_gpu, devices)

    def without_devices(self, indexes: Collection[int]) -> "FreeResources":
        devices = tuple(0 if index in indexes else free for index, free in enumerate(self.devices))
        return FreeResources(self.non_gpu, devices, self.labels, self.sizes, {*self.unusable, *indexes})

    def meet(self, other: "FreeResources") -> "FreeResources":
        """What is free in both."""
        non_gpu = {name: min(units, other.non_gpu[name]) for name, units in self.non_gpu.items()}
        return self._with(non_gpu, map(min, self.devices, other.devices))

    def moved(self, bundle: Bundle, chosen: Devices, sign: int) -> "FreeResources":
        """With the bundle given back (1) or taken (-1), on the chosen devices."""
        non_gpu, devices = dict(self.non_gpu), list(self.devices)
        for name, units in bundle:
            if name == GPU:
                for index in chosen:
                    most = 0 if index in self.unusable else STEP
                    devices[index] = min(most, devices[index] + sign * min(units, STEP))
            elif name not in BY_DEVICE:
                non_gpu[name] += sign * units
            elif name == GPU_MEMORY:
                devices[chosen[0]] -= gpu_share(units, self.sizes[chosen[0]])
            elif name == SEPARATE_GPU:
                devices[chosen[0]] = 0
        return self._with(non_gpu, devices)

    def _with(self, non_gpu: dict[str, int], devices: Iterable[int]) -> "FreeResources":
        return FreeResources(non_gpu, tuple(devices), self.labels, self.sizes, self.unusable)
