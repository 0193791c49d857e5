"""The drivers of the fault simulation: an executor's side of the protocol, and a user who resumes."""

from dataclasses import dataclass, field, replace

from trialyard.model.request import Request
from trialyard.model.slots import Order, SlotState
from trialyard.model.specs import JobSpec
from trialyard.scheduler import events
from trialyard.simulator.fault_manager import Grant, JobNews, Manager
from trialyard.simulator.fault_network import End, World
from trialyard.simulator.fault_nodes import Ray
from trialyard.simulator.invariants import require


@dataclass(eq=False)
class Trial:
    shape: int
    seconds_left: float
    """As of its last checkpoint."""
    deaf: bool
    """It never checkpoints, so only the end of its grace period stops it."""


@dataclass
class Sweep:
    spec: JobSpec
    requests: list[Request]
    feasible: list[bool]
    """By shape, on the whole cluster."""
    unfinished: list[Trial]
    submitted_at: float


@dataclass(eq=False)
class _Slot:
    grant: Grant
    state: SlotState = SlotState.STARTING
    runs: int = 0
    devices: dict[int, tuple[str, ...]] = field(default_factory=dict)
    trial: Trial | None = None
    since: float = 0.0


class Driver:
    def __init__(self, world: World, manager: Manager, ray: Ray, sweep: Sweep) -> None:
        self._world, self._manager, self._ray, self.sweep = world, manager, ray, sweep
        self.done = False
        self.job: int | None = None
        self._spec: JobSpec | None = None
        self._stream: End | None = None
        self._cut_off_until = 0.0
        self._revision = 0
        self._slots: dict[int, _Slot] = {}
        self._gone: set[int] = set()
        self._returning: dict[int, bool] = {}
        """Whether each has been sent on this stream."""
        self._reported: dict[int, events.SlotReport] = {}
        self._demands: tuple[events.Demand, ...] | None = None
        world.at(sweep.submitted_at, self._start)

    def crash(self) -> None:
        if self._spec:
            self._world.note("driver", self._spec.key, "exits")
            self._exit()
            self._world.within(0.5, 5, self._start)

    def cut_off(self, seconds: float) -> None:
        self._cut_off_until = self._world.now + seconds
        if self._stream:
            self._stream.cut(min(seconds, 3))

    def _start(self) -> None:
        """A resumed sweep is a new job."""
        if self._ray.head_id not in self._ray.nodes:
            return self._world.within(0.5, 1, self._start)
        key = f"{self.sweep.spec.name}.{next(self._world.numbers)}"
        self._spec = replace(self.sweep.spec, key=key, driver_node=self._ray.head_id)
        self._connect(self._spec)

    def _exit(self) -> None:
        self._spec, self.job, self._revision = None, None, 0
        self._slots, self._returning, self._gone = {}, {}, set()
        if self._stream:
            self._stream.close()

    def _connect(self, spec: JobSpec) -> None:
        if spec is not self._spec:
            return
        if self._world.now < self._cut_off_until:
            return self._world.at(self._cut_off_until, self._connect, spec)
        self._stream = self._manager.dial(self._receive, self._closed)
        self._stream.send(events.JobConnected(spec))

    def _closed(self, _: End) -> None:
        self.job = None
        self._world.within(0.1, 1, self._connect, self._spec)

    def _receive(self, _: End, news: JobNews) -> None:
        sweep = self.sweep
        if news.outcome in ("finished", "cancelled"):
            self.done = True
            return self._exit()
        if news.outcome or any(sweep.feasible[shape] for shape in news.refused):
            return self.crash()
        sweep.unfinished = [trial for trial in sweep.unfinished if trial.shape not in news.refused]
        if news.complete:
            self.job, self._reported, self._demands = news.job, {}, None
            self._returning = dict.fromkeys(self._returning, False)
            for lease in {*self._slots, *self._returning} - {grant.lease for grant in news.grants}:
                self._forget(lease)
        for grant in news.grants:
            self._obey(grant)
        self._advance()

    def _obey(self, grant: Grant) -> None:
        slot = self._slots.get(grant.lease)
        if grant.order == Order.ENDED:
            self._forget(grant.lease)
        elif slot:
            if grant.order == Order.EVICT != slot.grant.order and slot.trial and not slot.trial.deaf:
                self._world.within(0.05, 1, self._checkpoint, slot, slot.runs)
            slot.grant = grant
        elif grant.lease not in self._gone:
            require(
                self.sweep.feasible[grant.shape], "an infeasible request is granted", self.sweep.spec.name
            )
            slot = self._slots[grant.lease] = _Slot(grant)
            self._world.within(0.05, 0.6, self._launch, slot)

    def _forget(self, lease: int) -> None:
        self._gone.add(lease)
        self._slots.pop(lease, None)
        self._returning.pop(lease, None)

    def _holds(self, slot: _Slot) -> bool:
        return self._slots.get(slot.grant.lease) is slot

    def _launch(self, slot: _Slot) -> None:
        if self._holds(slot):
            devices = self._ray.start(slot.grant, lambda: self._world.within(0, 0.05, self._give_up, slot))
            if devices is None:
                return self._world.within(2, 4, self._give_up, slot)
            slot.state, slot.devices = SlotState.IDLE, devices
            self._advance()

    def _give_up(self, slot: _Slot) -> None:
        if self._holds(slot):
            self._hand_back(slot)
            self._advance()

    def _hand_back(self, slot: _Slot) -> None:
        self._forget(slot.grant.lease)
        self._returning[slot.grant.lease] = False

    def _checkpoint(self, slot: _Slot, runs: int) -> None:
        if slot.trial and slot.runs == runs and slot.grant.order == Order.EVICT and self._holds(slot):
            slot.trial.seconds_left -= self._world.now - slot.since
            self._give_up(slot)

    def _finish(self, slot: _Slot) -> None:
        if slot.trial and self._holds(slot):
            self.sweep.unfinished.remove(slot.trial)
            slot.trial, slot.state = None, SlotState.IDLE
            self._advance()

    def _advance(self) -> None:
        running = {slot.trial for slot in self._slots.values()}
        pending = [trial for trial in self.sweep.unfinished if trial not in running]
        for slot in list(self._slots.values()):
            trial = next((each for each in pending if each.shape == slot.grant.shape), None)
            if slot.trial:
                continue
            if slot.grant.order >= Order.RETURN or not trial:
                self._hand_back(slot)
            elif slot.state == SlotState.IDLE and slot.grant.order == Order.KEEP:
                pending.remove(trial)
                slot.trial, slot.state, slot.since = trial, SlotState.RUNNING, self._world.now
                slot.runs += 1
                self._world.at(self._world.now + trial.seconds_left, self._finish, slot)
        if self._stream and self.job is not None:
            self._report(self._stream, self.job, len(pending))

    def _report(self, stream: End, job: int, pending: int) -> None:
        shapes = [trial.shape for trial in self.sweep.unfinished]
        if not shapes:
            return stream.send(events.JobEnded(job, "finished"))
        demands = tuple(events.Demand(i, each, shapes.count(i)) for i, each in enumerate(self.sweep.requests))
        reports = {n: events.SlotReport(n, s.state, s.runs, s.devices) for n, s in self._slots.items()}
        slots = tuple(report for lease, report in reports.items() if report != self._reported.get(lease))
        returned = tuple(lease for lease, sent in self._returning.items() if not sent)
        if slots or returned or demands != self._demands:
            self._revision += 1
            running = len(shapes) - pending
            stream.send(events.JobUpdated(job, self._revision, demands, slots, returned, running, pending))
            self._demands, self._reported = demands, reports
            self._returning = dict.fromkeys(self._returning, True)
