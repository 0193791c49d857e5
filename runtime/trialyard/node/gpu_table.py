"""Which GPUs of this node each lease holds, and which each Ray worker uses.

The manager chooses a lease's devices, and a worker in one of its bundles gets those, or a part of them. Any
other worker, such as a plain Ray job's, gets what no lease holds, and the manager is told.
"""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from trialyard.model.quantities import STEP
from trialyard.rpc import manager_pb2 as pb

Holder = tuple[int, int] | None
"""A lease and the index of one of its bundles, or None for what is outside all leases."""
_LOOK_SECONDS = 0.5


class GpuTable:
    def __init__(self, ids: Sequence[str], on_outside_change: Callable[[], None]) -> None:
        self._ids, self._on_outside_change = ids, on_outside_change
        self._changed = threading.Condition()
        self._held: dict[tuple[int, int], dict[str, int]] = {}
        self._used: dict[Holder, Counter[str]] = {}
        self._unusable: Collection[str] = ()

    def add(self, lease: pb.NodeLease) -> bool:
        """False if a worker outside took one of its devices before the manager had heard of that. The lease's
        own workers then get none.
        """
        held = {(lease.id, n): dict.fromkeys(gpus.ids, gpus.amount) for n, gpus in lease.gpus.items()}
        with self._changed:
            free, outside = self._free(None), self._used.get(None, Counter())
            wanted = sum(map(Counter, held.values()), Counter[str]())
            if any(outside[gpu] and units > free[gpu] for gpu, units in wanted.items()):
                return False
            self._held |= held
            self._changed.notify_all()
        return True

    def remove(self, lease: int) -> None:
        with self._changed:
            self._held = {holder: gpus for holder, gpus in self._held.items() if holder[0] != lease}
            self._changed.notify_all()

    def set_unusable(self, ids: Collection[str]) -> None:
        with self._changed:
            self._unusable = ids
            self._changed.notify_all()

    def outside(self) -> dict[str, int]:
        with self._changed:
            return dict(self._used.get(None, {}))

    def holders(self) -> Counter[str]:
        """By device, how many leases hold a part of it, with all workers outside counting as one more."""
        with self._changed:
            leases = {(holder[0], gpu) for holder, gpus in self._held.items() for gpu in gpus}
            return Counter([*(gpu for _, gpu in leases), *self._used.get(None, ())])

    @contextmanager
    def claim(self, holder: Holder, units: int, is_wanted: Callable[[], bool]) -> Iterator[list[str]]:
        """Waits for room, and gives the devices. They are none if `is_wanted` turns false first."""
        with self._changed:
            while not (ids := _pick(self._free(holder, self._unusable), units)) and is_wanted():
                self._changed.wait(_LOOK_SECONDS)
            taken = Counter(dict.fromkeys(ids, min(units, STEP)))
            self._used[holder] = self._used.get(holder, Counter()) + taken
        try:
            if holder is None:
                self._on_outside_change()
            yield ids
        finally:
            with self._changed:
                if left := self._used.pop(holder, Counter()) - taken:
                    self._used[holder] = left
                self._changed.notify_all()
            if holder is None:
                self._on_outside_change()

    def _free(self, holder: Holder, unusable: Collection[str] = ()) -> Counter[str]:
        if holder:
            free = Counter(self._held.get(holder, {}))
        else:
            free = Counter({gpu: STEP for gpu in self._ids if gpu not in unusable})
            for gpus in self._held.values():
                free.subtract(gpus)
        free.subtract(self._used.get(holder, {}))
        return free


def _pick(free: Mapping[str, int], units: int) -> list[str]:
    """Ray's rule: whole GPUs from the first free devices, and a fraction from the tightest that fits."""
    fitting = [gpu for gpu, left in free.items() if left >= min(units, STEP)]
    count = max(1, units // STEP)
    return sorted(fitting, key=free.__getitem__)[:count] if len(fitting) >= count else []
