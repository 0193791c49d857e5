"""The machines of the fault simulation: what really runs on them, and their agents."""

from collections.abc import Callable
from dataclasses import replace

from simulation.invariants import require
from simulation.manager import Manager
from simulation.network import End, World
from trialyard.model.job_updates import Place
from trialyard.model.quantities import Bundle, total_of
from trialyard.model.slots import Ending
from trialyard.model.specs import NodeSpec
from trialyard.scheduler import events
from trialyard.scheduler.free_resources import Devices, FreeResources
from trialyard.scheduler.node_table import StaleNodeError

OUT_OF_MEMORY = "its node ran out of memory"


class Ray:
    """The truth that the ledger must match. A lease's processes stay until an agent or a crash ends them."""

    def __init__(self) -> None:
        self.head_id = ""
        self.nodes: dict[str, NodeSpec] = {}
        self.processes: dict[str, dict[int, list[tuple[Bundle, Devices]]]] = {}
        self._on_death: dict[int, Callable[[], None]] = {}
        self._removed: set[int] = set()
        self.full_disks: set[str] = set()

    def add(self, spec: NodeSpec) -> None:
        self.nodes[spec.ray_id], self.processes[spec.ray_id] = spec, {}

    def remove(self, ray_id: str) -> None:
        for each in list(self.nodes) if ray_id == self.head_id else {ray_id} & self.nodes.keys():
            for lease in list(self.processes[each]):
                self.kill(each, lease)
            del self.nodes[each], self.processes[each]

    def kill(self, ray_id: str, lease: int) -> None:
        self._removed.add(lease)
        self.processes.get(ray_id, {}).pop(lease, None)
        if on_death := self._on_death.pop(lease, None):
            on_death()

    def start(self, lease: int, pieces: list[tuple[Place, Bundle]], on_death: Callable[[], None]) -> bool:
        """Whether Ray can honour the lease."""
        if lease in self._removed or any(place.ray_id not in self.nodes for place, _ in pieces):
            return False
        placed: dict[str, list[tuple[Bundle, Devices]]] = {}
        for (_, ray_id, gpu_ids, _), bundle in pieces:
            spec, own = self.nodes[ray_id], placed.setdefault(ray_id, [])
            there = [piece for held in (*self.processes[ray_id].values(), own) for piece in held]
            used = total_of([bundle, *(other for other, _ in there)])
            fits = all(units <= spec.total.get(name, 0) for name, units in used.items())
            require(fits, f"lease {lease} has room that other processes still use", spec.name)
            own.append((bundle, tuple(map(spec.gpu_ids.index, gpu_ids))))
            free = FreeResources.of(spec)
            for piece in (*there, own[-1]):
                free = free.take(*piece)
            require(min(free.devices, default=0) >= 0, f"lease {lease} has a GPU that others use", spec.name)
        for ray_id, own in placed.items():
            self.processes[ray_id][lease] = own
        self._on_death[lease] = on_death
        return True


class Agent:
    def __init__(self, world: World, manager: Manager, ray: Ray, machine: NodeSpec, is_head: bool) -> None:
        self._world, self._manager, self._ray, self._is_head = world, manager, ray, is_head
        self.spec = machine
        self._stream: End | None = None
        self._running = False
        self._cut_off_until = self._lost_until = self._quiet_until = 0.0
        self._killed: set[int] = set()
        world.within(0, 0 if is_head else 1, self._start)

    def crash(self) -> None:
        if self._running:
            self._world.note("node", self.spec.name, "crashes")
            self._stop()
            self._world.within(0.5, 12, self._start)

    def leave(self) -> None:
        """As `trialyard stop` on a node. The news of it may come after the node has started again."""
        if self._running and not self._is_head:
            self._world.note("node", self.spec.name, "leaves")
            self._stop()
            self._world.within(0, 1, self._manager.note_left, self.spec)
            self._world.within(0.5, 12, self._start)

    def cut_off(self, seconds: float) -> None:
        self._cut_off_until = self._world.now + seconds
        if self._stream:
            self._stream.cut(min(seconds, 10))

    def fill_disk(self, seconds: float, is_noticed: bool) -> None:
        """The agent's own check may pass on a disk that is too full for a checkpoint."""
        self._ray.full_disks.add(self.spec.ray_id)
        self._world.at(self._world.now + seconds, self._ray.full_disks.discard, self.spec.ray_id)
        for delay in (1, seconds + 1) if is_noticed else (seconds + 1,):
            self._world.at(self._world.now + delay, self._report_problem)

    def lose_gpu(self, seconds: float) -> None:
        self._lost_until = self._world.now + seconds
        for delay in (*range(int(seconds)), seconds + 0.1):
            self._world.at(self._world.now + delay, self._report_problem)

    def report_quiet_gpus(self, seconds: float) -> None:
        self._quiet_until = self._world.now + seconds
        for delay in (0, seconds + 0.1):
            self._world.at(self._world.now + delay, self._report_problem)

    def kill_for_memory(self) -> None:
        self._killed.update(list(self._ray.processes.get(self.spec.ray_id, ()))[:1])
        self._report_problem()

    def _findings(self) -> events.NodeFindings:
        lost = self.spec.gpu_ids[:1] if self._world.now < self._lost_until else ()
        to_end = [(lease, Ending.OUT_OF_MEMORY, OUT_OF_MEMORY) for lease in sorted(self._killed)]
        for lease, pieces in self._ray.processes.get(self.spec.ray_id, {}).items():
            if lost and any(0 in devices for _, devices in pieces):
                to_end.append((lease, Ending.GPU_LOST, "its GPU is lost"))
        return events.NodeFindings(self.spec.ray_id, dict.fromkeys(lost, "is lost"), {}, to_end)

    def _report_problem(self) -> None:
        if self._stream:
            quiet = self.spec.gpu_ids if self._world.now < self._quiet_until else ()
            self._stream.send(events.GpusQuiet(self.spec.ray_id, tuple(quiet)))
            self._stream.send(self._findings())
            is_full = self.spec.ray_id in self._ray.full_disks and self._world.stormy
            self._stream.send(events.NodeProblem(self.spec.ray_id, "its disk is full" * is_full))

    def _stop(self) -> None:
        self._running = False
        self._ray.remove(self.spec.ray_id)
        if self._stream:
            self._stream.close()

    def _start(self) -> None:
        ray, pid = self._ray, next(self._world.numbers)
        ray_id = f"{self.spec.name}.{pid}"
        if self._is_head:
            ray.head_id = ray_id
        elif ray.head_id not in ray.nodes:
            return self._world.within(0.5, 1, self._start)
        self.spec, self._running = replace(self.spec, ray_id=ray_id, head_id=ray.head_id, agent_pid=pid), True
        ray.add(self.spec)
        self._connect(self.spec)

    def _connect(self, spec: NodeSpec) -> None:
        if not self._running or spec is not self.spec:
            return
        if self._world.now < self._cut_off_until:
            return self._world.at(self._cut_off_until, self._connect, spec)
        self._stream = self._manager.dial(self._receive, self._closed)
        self._stream.send(events.NodeJoined(spec))
        self._report_problem()

    def _closed(self, _: End) -> None:
        self._world.within(0.1, 1, self._connect, self.spec)

    def _receive(self, stream: End, message: object) -> None:
        if isinstance(message, StaleNodeError):
            self._stop()
            self._world.within(0.5, 2, self._start)
        elif isinstance(message, tuple):
            self._world.within(0.01, 0.4, self._clean, stream, self.spec.ray_id, message)

    def _clean(self, stream: End, ray_id: str, leases: tuple[int, ...]) -> None:
        for lease in leases:
            self._ray.kill(ray_id, lease)
        stream.send(events.Cleaned(ray_id, leases))
