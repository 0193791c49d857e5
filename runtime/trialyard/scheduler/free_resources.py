"""What is free on one node, with GPUs by device."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from trialyard.model.quantities import GPU, STEP, Amounts, Bundle

Devices = tuple[int, ...]


class Piece(NamedTuple):
    """One bundle of a lease, with the node and the GPUs that it is placed on."""

    node: str
    bundle: Bundle
    devices: Devices


class FreeResources:
    """Immutable. Two nodes whose free resources have the same `key` are interchangeable for placement."""

    __slots__ = ("devices", "gpu", "key", "labels", "largest_gpu", "non_gpu")

    def __init__(self, non_gpu: dict[str, int], devices: tuple[int, ...], labels: Mapping[str, str]) -> None:
        self.non_gpu = non_gpu
        """Negative where plain Ray jobs took something that we had granted."""
        self.devices = devices
        """The free units of each GPU."""
        self.labels = labels
        self.key = (tuple(non_gpu.items()), tuple(sorted(devices)), tuple(labels.items()))
        self.gpu = sum(devices)
        self.largest_gpu = devices.count(STEP) * STEP or max(devices, default=0)
        """The most GPU units that one bundle could get."""

    @classmethod
    def of(cls, total: Amounts, labels: Mapping[str, str]) -> "FreeResources":
        non_gpu = {name: units for name, units in sorted(total.items()) if name != GPU}
        return cls(non_gpu, (STEP,) * (total.get(GPU, 0) // STEP), dict(sorted(labels.items())))

    def amount(self, name: str) -> int:
        return self.gpu if name == GPU else self.non_gpu.get(name, 0)

    def short(self, bundle: Bundle) -> str | None:
        """A resource of the bundle that does not fit, or None if all do."""
        for name, units in bundle:
            if (self.largest_gpu if name == GPU else self.non_gpu.get(name, 0)) < units:
                return name
        return None

    def copies(self, bundle: Bundle) -> int:
        """How many of the bundle fit."""
        return max(0, min(self._copies(name, units) for name, units in bundle))

    def _copies(self, name: str, units: int) -> int:
        if name != GPU:
            return self.non_gpu.get(name, 0) // units
        if units >= STEP:
            return self.devices.count(STEP) * STEP // units
        return sum(max(0, free) // units for free in self.devices)

    def pick_devices(self, bundle: Bundle) -> Devices:
        """Ray's rule: whole GPUs from the lowest free devices, a fraction from the tightest that fits."""
        units = dict(bundle).get(GPU, 0)
        if units >= STEP:
            return tuple([index for index, free in enumerate(self.devices) if free == STEP][: units // STEP])
        if not 0 < units <= self.largest_gpu:
            return ()
        return (self.devices.index(min([free for free in self.devices if free >= units])),)

    def take(self, bundle: Bundle, devices: Devices | None = None) -> "FreeResources":
        return self._moved(bundle, self.pick_devices(bundle) if devices is None else devices, -1)

    def give(self, bundle: Bundle, devices: Devices) -> "FreeResources":
        return self._moved(bundle, devices, 1)

    def take_all(self, bundles: Iterable[Bundle]) -> "FreeResources | None":
        """What is left after the bundles are taken in turn, or None if one does not fit."""
        free = self
        for bundle in bundles:
            if free.short(bundle):
                return None
            free = free.take(bundle)
        return free

    def without(self, outside: Amounts) -> "FreeResources":
        """What plain Ray jobs leave. Ray gives their GPUs only as a sum, so the devices are a guess."""
        if not outside:
            return self
        devices, left = list(self.devices), outside.get(GPU, 0)
        for index in sorted(range(len(devices)), key=lambda index: -devices[index]):
            taken = min(left, devices[index])
            devices[index] -= taken
            left -= taken
        non_gpu = {name: units - outside.get(name, 0) for name, units in self.non_gpu.items()}
        return FreeResources(non_gpu, tuple(devices), self.labels)

    def meet(self, other: "FreeResources") -> "FreeResources":
        """What is free in both."""
        non_gpu = {name: min(units, other.non_gpu[name]) for name, units in self.non_gpu.items()}
        return FreeResources(non_gpu, tuple(map(min, self.devices, other.devices)), self.labels)

    def _moved(self, bundle: Bundle, chosen: Devices, sign: int) -> "FreeResources":
        non_gpu, devices = dict(self.non_gpu), list(self.devices)
        for name, units in bundle:
            if name != GPU:
                non_gpu[name] += sign * units
            else:
                for index in chosen:
                    devices[index] = min(STEP, devices[index] + sign * min(units, STEP))
        return FreeResources(non_gpu, tuple(devices), self.labels)
