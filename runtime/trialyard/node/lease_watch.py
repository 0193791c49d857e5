"""Watches this node's leases and GPUs, kills a trial that must pay for memory, and tells the manager.

The agent never ends a lease by itself. It names the lease and the reason in its findings, and the manager
ends it. So a sweep, a trainer, a reservation and a shell all hear of that as they do of any other ending.
"""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain

from trialyard import processes
from trialyard.model.quantities import format_bytes
from trialyard.model.samples import Sample
from trialyard.model.slots import Ending
from trialyard.node.gpu_problems import GpuProblems
from trialyard.node.gpu_sampler import GpuSampler
from trialyard.node.gpu_table import GpuTable
from trialyard.node.gpus import Gpu
from trialyard.node.lease_cgroups import LeaseCgroups
from trialyard.node.memory_pressure import Candidate, MemoryPressure
from trialyard.node.plain_workers import workers_among
from trialyard.node.watched_lease import LIMIT_CLAUSE, WatchedLease
from trialyard.rpc import manager_pb2 as pb

_ROUND_SECONDS = 0.5
_SAMPLING_SHARE, _LONGEST_SAMPLE_SECONDS = 0.015, 2
"""Processes are read in each round, or less often if that would take more than this share of a core."""
_MEASURING_SHARE = 0.01
"""Of a core, for exact figures of memory that only go into samples."""
_LAST_MESSAGES_SECONDS = 0.3
"""From a trial's end until the manager hears of it and has the slot killed, so that its last reports get out.
"""
_NVML_SECONDS = 5

log = logging.getLogger(__name__)

Pids = dict[tuple[int, int], dict[int, list[int]]]
"""By the family and the lease of their mark, and then by its part."""


class LeaseWatch:
    """Safe to use from any thread. `on_change` gets the findings whenever they change, and must not block."""

    def __init__(
        self,
        node_name: str,
        family: int,
        gpus: Sequence[Gpu],
        sampler: GpuSampler,
        pressure: MemoryPressure,
        cgroups: LeaseCgroups,
        on_change: Callable[[pb.Findings], None],
    ) -> None:
        self.gpus = GpuTable([gpu.id for gpu in gpus], self._publish)
        self._name, self._family, self._sampler = node_name, family, sampler
        self._pressure, self._cgroups, self._on_change = pressure, cgroups, on_change
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._leases: dict[int, WatchedLease] = {}
        self._endings: dict[int, tuple[pb.LeaseToEnd, float]] = {}
        """By lease, each with the time from which the manager is told."""
        self._problems, self._enforcement = GpuProblems(gpus, family), ""
        self.findings = pb.Findings()
        self._sampled_at = self._sample_at = self._may_measure_at = time.monotonic()
        sampler.refresh(_NVML_SECONDS)
        self._check_gpus()
        self._publish()
        threading.Thread(target=self._run, name="lease-watch", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def follow(self, orders: pb.AgentOrders) -> None:
        """A lease that is running keeps going without a limit if `enforce_memory` is turned on."""
        with self._lock:
            if orders.enforce_memory != bool(self._enforcement):
                self._set_enforcement(orders.enforce_memory)
            for lease in (each for each in orders.leases if each.id not in self._leases):
                wants_cgroup = self._enforcement == "cgroup" and lease.memory_bytes > 0
                has_cgroup = wants_cgroup and self._cgroups.make(lease.id, lease.memory_bytes)
                self._leases[lease.id] = WatchedLease(lease, orders.enforce_memory, has_cgroup)
                if lease.gpus and not self.gpus.add(lease):
                    self._ask_manager_to_end(
                        lease.id, Ending.REBOOKED, "a Ray worker outside all leases took its GPU first", 0
                    )
            self._publish()

    def forget(self, leases: Iterable[int]) -> None:
        """Once their processes are gone."""
        with self._lock:
            for number in leases:
                self._endings.pop(number, None)
                if lease := self._leases.pop(number, None):
                    if lease.gpu_memory:
                        self.gpus.remove(number)
                    if lease.has_cgroup:
                        self._cgroups.remove(number)

    def samples(self, lease: int, part: int, since: float) -> list[Sample]:
        watched = self._leases.get(lease)
        return [each for each in list(watched.samples.get(part, ())) if each.time > since] if watched else []

    def ending_of(self, lease: int, has_failed: bool) -> str:
        """For an attempt that has just ended, so it does not wait for the next round to find the cause."""
        if watched := self._leases.get(lease):
            self._check_cgroup(watched)
            if has_failed and watched.gpu_memory:
                self._sampler.refresh(_NVML_SECONDS)
                self._check_gpus()
        return ending[0].ending if (ending := self._endings.get(lease)) else ""

    def _set_enforcement(self, enforces: bool) -> None:
        self._enforcement = ("cgroup" if self._cgroups.prepare() else "watch") if enforces else ""
        for lease in () if enforces else self._leases.values():
            lease.is_limited = False
            if lease.has_cgroup:
                self._cgroups.lift(lease.id)

    def _run(self) -> None:
        pause = round_at = 0.0
        while not self._closed.wait(pause):
            began = time.monotonic()
            try:
                if not (room := self._pressure.seconds_of_room()):
                    self._relieve_pressure()
                if began >= round_at:
                    round_at = began + _ROUND_SECONDS
                    self._check_all(began)
            except Exception:
                # A node whose watch had ended would go on with nothing to protect its memory.
                log.exception("The leases could not be watched")
                room = math.inf
            now = time.monotonic()
            # A shortage that no trial is to blame for may last, and must not take a whole core.
            pause = max(0.02, min(room or 3 * (now - began), round_at - now))

    def _check_all(self, now: float) -> None:
        if now >= self._sample_at:
            self._sample(now)
        self._check_gpus()
        self._publish()

    def _sample(self, now: float) -> None:
        seconds, self._sampled_at, began = now - self._sampled_at, now, time.thread_time()
        leases = self._update_processes(_marked_pids()) if self._leases else []
        for lease in leases:
            self._check_cgroup(lease)
        self._sample_at = now + min((time.thread_time() - began) / _SAMPLING_SHARE, _LONGEST_SAMPLE_SECONDS)
        self._measure_memory_exactly(leases)
        readings, holders = self._sampler.latest(), self.gpus.holders()
        for lease in leases:
            reason = lease.passed_limit(now, readings) if lease.is_limited else ""
            lease.take_samples(now, seconds, readings, holders)
            if reason:
                self._kill(lease, reason)

    def _update_processes(self, pids: Pids) -> list[WatchedLease]:
        leases = list(self._leases.values())
        for lease in leases:
            lease.update(pids.get((self._family, processes.lease_tag(lease.id)), {}))
        return leases

    def _measure_memory_exactly(self, leases: list[WatchedLease]) -> None:
        """While there is time: those with new processes first, and then those whose figure is oldest."""

        def urgency(lease: WatchedLease) -> tuple[bool, float]:
            return min((not tree.has_unmeasured, tree.measured_at) for tree in lease.trees.values())

        now = time.monotonic()
        # Up to ten seconds' worth is saved up, so that trials which start together are measured soon.
        self._may_measure_at = max(self._may_measure_at, now - 10)
        for lease in sorted(
            (x for x in leases if any(tree.is_lasting for tree in x.trees.values())), key=urgency
        ):
            if self._may_measure_at > now:
                return
            began = time.thread_time()
            lease.measure(now)
            self._may_measure_at += (time.thread_time() - began) / _MEASURING_SHARE

    def _relieve_pressure(self) -> None:
        pids, now = _marked_pids(), time.monotonic()
        leases = self._update_processes(pids)
        candidates = [
            Candidate(x.memory, x.upper_bound(), partial(x.measure, now), partial(self._kill_for_node, x))
            for x in leases
        ]
        # Tasks that have left a lease's placement group carry its mark, even where it has no bundle.
        watched = {processes.lease_tag(lease.id) for lease in leases}
        for (family, tag), parts in pids.items():
            if family == self._family and tag not in watched:
                candidates += workers_among(chain(*parts.values()))
        foreign = (parts for (family, lease), parts in pids.items() if family != self._family and lease)
        sizes = (
            sum(processes.anonymous_bytes(pid) for part in parts if part for pid in parts[part])
            for parts in foreign
        )
        self._pressure.relieve(candidates, max(sizes, default=0))

    def _kill_for_node(self, lease: WatchedLease, used: int) -> None:
        asked = (
            f"had asked for {format_bytes(lease.memory)}" if lease.memory else "had made no memory request"
        )
        self._kill(
            lease,
            f"node {self._name} ran out of memory, and it was the most over its request: it used "
            f"{format_bytes(used)} and {asked}",
        )

    def _check_cgroup(self, lease: WatchedLease) -> None:
        if lease.has_cgroup and lease.id not in self._endings and self._cgroups.has_killed(lease.id):
            asked = format_bytes(lease.memory)
            self._kill(lease, f"it ran out of memory, having asked for {asked}, {LIMIT_CLAUSE}")

    def _kill(self, lease: WatchedLease, reason: str) -> None:
        """The slot's supervisor is spared, and must find the ending as soon as the trial dies."""
        self._ask_manager_to_end(lease.id, Ending.OUT_OF_MEMORY, reason, _LAST_MESSAGES_SECONDS)
        ours = self._family, processes.lease_tag(lease.id)
        processes.kill_until_gone(lambda mark: mark[:2] == ours and mark.part > 0)

    def _check_gpus(self) -> None:
        readings = self._sampler.latest()
        with self._lock:
            self._problems.update(readings, self.gpus.holders())
            self.gpus.set_unusable(self._problems.by_id)
            lost = {gpu for gpu, reading in readings.items() if reading.is_lost}
            for lease in self._leases.values() if lost else ():
                for gpu in lost & lease.gpu_memory.keys():
                    reason = f"GPU {gpu} of node {self._name} {readings[gpu].problem}"
                    self._ask_manager_to_end(lease.id, Ending.GPU_LOST, reason, _LAST_MESSAGES_SECONDS)

    def _ask_manager_to_end(self, lease: int, ending: Ending, reason: str, delay: float) -> None:
        """A lost GPU does not end a shell or a reservation, which may thus be killed for memory later."""
        with self._lock:
            known = self._endings.get(lease)
            is_new = not known or (known[0].ending == Ending.GPU_LOST and ending == Ending.OUT_OF_MEMORY)
            if not is_new or lease not in self._leases:
                return
            self._endings[lease] = (
                pb.LeaseToEnd(lease=lease, ending=ending, reason=reason),
                time.monotonic() + delay,
            )
        # The log may be on a disk that hangs.
        threading.Thread(
            target=log.warning, args=("Lease %d is to end: %s", lease, reason), daemon=True
        ).start()

    def _publish(self) -> None:
        with self._lock:
            now = time.monotonic()
            findings = pb.Findings(
                gpu_problems=self._problems.by_id,
                outside_gpus=self.gpus.outside(),
                leases_to_end=[ending for ending, due in self._endings.values() if due <= now],
                memory_enforcement=self._enforcement,
            )
            if findings != self.findings:
                self.findings = findings
                self._on_change(findings)


def _marked_pids() -> Pids:
    pids: Pids = defaultdict(lambda: defaultdict(list))
    for pid, (family, lease, part) in processes.marked_processes():
        pids[family, lease][part].append(pid)
    return pids
