"""The driver's core: events go in, and actions come out.

It has no I/O, thread or clock, and calls none of the user's code, so tests and the fault simulation run the
very controller that users do. `trials.py` and `slots.py` hold its two tables, on which `steering.py`,
`bounds.py` and `scheduler_orders.py` act too.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from trialyard.executor import actions as act
from trialyard.executor import demand, events
from trialyard.executor.bounds import Bounds
from trialyard.executor.scheduler_orders import SchedulerOrders
from trialyard.executor.slots import Slot, SlotTable
from trialyard.executor.states import SlotState
from trialyard.executor.steering import Steering
from trialyard.executor.trial_records import Shape
from trialyard.executor.trials import PolicyNeeds, Trials
from trialyard.model import job_updates as updates
from trialyard.model.errors import DismissedError, InfeasibleError, TrialyardError
from trialyard.model.job_updates import JobState
from trialyard.model.request import Request
from trialyard.model.resources import Layout
from trialyard.model.settings import Settings
from trialyard.model.slots import Order
from trialyard.search.questions import DiscardCheckpoints, Suggest
from trialyard.storage.records import AttemptOutcome, SweepRow, TrialRow
from trialyard.text import printable

LOOKAHEAD = 1000
"""The most trials that are drawn before a slot is free for them."""
_LONG_TRIAL_SECONDS = 0.25
"""Trials that were sent ahead are taken back from behind one that has run this long."""
_SCHEDULER_WAIT_SECONDS = 3
"""An idle slot is kept this long for a policy that schedules, which may be about to release a trial."""
_PROGRESS_SECONDS = 0.25
"""The shortest time between two updates to the manager that tell of nothing but progress."""


@dataclass(frozen=True)
class Sweep:
    """What the controller needs to know of its sweep at the start. Users may then change the first two."""

    settings: Settings
    total: int
    layout: Layout | None
    """None if each trial's resources depend on its configuration."""
    learns: bool = False
    prunes: bool = False
    """Both as in `TrialPolicy`."""
    may_fork: bool = True
    grid_size: int = 1
    """How many trials each further sample adds."""
    so_far: SweepRow = field(default_factory=SweepRow)
    schedules: bool = False
    """The policy says when each trial may run, and may pause and change it."""
    keeps_checkpoints: bool = False
    """As in `PolicyNeeds`."""
    is_open_ended: bool = False
    """`total` is an estimate, and the sweep lasts until the policy says that its search has ended."""


class Controller:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._actions = sweep, list[act.Action]()
        learns_of_ends = sweep.learns or sweep.prunes or sweep.schedules
        needs = PolicyNeeds(learns_of_ends, sweep.schedules, sweep.keeps_checkpoints)
        self.trials = Trials(sweep.settings, sweep.total, sweep.layout, needs, sweep.so_far, self._actions)
        self.slots = SlotTable(self.trials, sweep.may_fork, self._actions)
        self.steering = Steering(self.trials, self.slots, sweep.grid_size, self._actions)
        self._orders = SchedulerOrders(self.trials, self.slots, self._actions)
        is_bounded = sweep.settings.time_budget_s or sweep.settings.max_failed_trials
        self._bounds = Bounds(self.trials, self.slots, self._actions) if is_bounded else None
        self.cluster = events.ClusterChanged({}, 0)
        self.job_state, self._job_state_at = JobState(), -math.inf
        """As it was last sent to the manager."""
        self._awaited_suggestions, self._is_open_ended = 0, sweep.is_open_ended
        self._stop_at = math.inf
        """After an interrupt, when the trials' time to checkpoint is over."""
        self._is_shutting_down = False

    def handle(self, event: events.Event, now: float) -> list[act.Action]:
        """`now` is a Unix time that never goes back. What is to be stored comes with the next `Tick`."""
        slots = self.slots
        slots.now = now
        match event:
            case events.SlotMessages():
                for message in event.messages:
                    # Looked up for each, since one message can close the slot or replace its workers.
                    slots.receive(self._sender(event), event.rank, message)
            case events.TrialSuggested(config, layout):
                self._awaited_suggestions -= 1
                if not self.trials.sweep.ended_by:
                    self.trials.add(TrialRow(config.trial), config, layout, is_new=True)
                    self.trials.total = max(self.trials.total, self.trials.drawn)
            case events.Tick():
                self._tick(now)
            case events.Judged():
                self._orders.judged(event, now)
            case (
                events.TrialReleased() | events.TrialPaused() | events.TrialChanged() | events.TrialStopped()
            ):
                self._orders.apply(event, now)
            case events.SearchEnded():
                self._awaited_suggestions, self._is_open_ended = 0, False
                self.trials.total = self.trials.drawn
            case events.TrialRecalled(row, config, layout):
                self.trials.add(row, config, layout, is_new=False)
            case events.SlotReady() if slot := self._sender(event):
                slots.ready(slot, event.ranks)
            case events.SlotBroke() if slot := self._sender(event):
                slots.broke(slot, event)
            case events.SlotRemoved(lease):
                self._actions.append(act.ReleaseLease(lease))
            case events.ClusterChanged():
                self.cluster, slots.nodes_in_cluster = event, event.nodes
            case events.Interrupted(insists):
                self._interrupt(insists, now)
            case events.ShuttingDown():
                self._is_shutting_down = slots.is_interrupted = True
                for slot in list(slots.open.values()):
                    slots.close(slot, "the driver is exiting", AttemptOutcome.INTERRUPTED)
            case updates.JobAccepted(job_id):
                self._actions.append(act.ShowSubmitted(job_id))
            case updates.LeaseGranted():
                self._granted(event)
            # After an interrupt every slot has the harshest order, and no milder one may replace it.
            case updates.LeaseOrdered(lease, order) if lease in slots.open and not slots.is_interrupted:
                # A trial that has been asked to give way does so even if the order is then withdrawn.
                slots.open[lease].preempted_by = event.preempted_by or slots.open[lease].preempted_by
                slots.follow(slots.open[lease], order, f"the manager's order is {order.name}")
            case updates.LeaseWarned(_, text):
                self._actions.append(act.ShowWarning(printable(text)))
            case updates.LeaseEnded(lease) if lease in slots.open:
                slots.lease_ended(slots.open[lease], event)
            case updates.ShapeRefused(number, reason):
                self._refused(number, reason)
            case updates.Steered():
                self.steering.apply(event)
            case updates.JobEnded(outcome=updates.DISMISSED):
                self._actions.append(act.Exit(DismissedError()))
            case updates.JobEnded(job_id, outcome, reason):
                verb = "was cancelled" if outcome == "cancelled" else "was ended by the manager"
                self._actions.append(act.Exit(TrialyardError(f"Job {job_id} {verb}. {reason}".strip())))
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    @property
    def _is_ending(self) -> bool:
        return self.slots.is_interrupted or bool(self.trials.sweep.ended_by)

    def _sender(self, event: events.SlotEvent) -> Slot | None:
        slot = self.slots.open.get(event.slot)
        return slot if slot and slot.generation == event.generation else None

    def _shape_numbered(self, number: int) -> Shape | None:
        return next((shape for shape in self.trials.shapes.values() if shape.number == number), None)

    def _granted(self, granted: updates.LeaseGranted) -> None:
        if not self._is_ending and (shape := self._shape_numbered(granted.shape)):
            self.slots.add(granted, shape)
        else:
            self._actions.append(act.ReleaseLease(granted.lease))

    def _refused(self, number: int, reason: str) -> None:
        if self.trials.only_shape:
            self._actions.append(act.Exit(InfeasibleError(reason)))
        elif shape := self._shape_numbered(number):
            self.trials.refuse(shape, reason)

    def _interrupt(self, insists: bool, now: float) -> None:
        slots = self.slots
        if slots.is_interrupted:
            self._stop_at = -math.inf if insists else self._stop_at
            return
        grace = self.trials.settings.options.grace_period
        slots.is_interrupted, self._stop_at = True, now + grace
        for slot in slots.open.values():
            slots.follow(slot, Order.EVICT, "the driver was interrupted")
        if running := sum(bool(slot.tasks) for slot in slots.open.values()):
            self._actions.append(act.ShowStopping(running, grace))

    def _tick(self, now: float) -> None:
        trials, slots = self.trials, self.slots
        for slot in list(slots.open.values()):
            if slot.state in (SlotState.CRASHED, SlotState.RECOVERING) and now >= slot.deadline:
                slots.expire(slot)
        trials.retry_due(now)
        if self._bounds:
            self._bounds.enforce(now)
        if not (slots.is_paused or trials.sweep.ended_by):
            self._feed(now)
        undrawn = self._ask_for_suggestions()
        demands = demand.demands(trials, slots.open.values(), self.cluster.capacity, undrawn)
        self._close_spare_slots(Counter({shape: wanted for shape, (_, wanted) in demands.items()}))
        if self._bounds:
            self._bounds.note_slots(now)
        self._update_job({} if self._is_ending else demands, now)
        if batch := trials.take_batch():
            self._actions.append(act.Commit(batch))
            if self._sweep.schedules and batch.outdated_checkpoints:
                self._actions.append(DiscardCheckpoints(batch.outdated_checkpoints))
                batch.outdated_checkpoints = []
        if slots.is_interrupted and (not slots.open or now > self._stop_at):
            self._actions.append(act.Exit(KeyboardInterrupt()))
        # The slots count too, since a trial's last report may end it while its code still unwinds.
        elif trials.done == trials.total and not (slots.open or self._is_open_ended):
            self._actions.append(act.Exit())

    def _feed(self, now: float) -> None:
        sweep, settings, slots = self._sweep, self.trials.settings, self.slots.open.values()
        slots_of_shape = Counter(slot.shape for slot in slots)
        may_start = (settings.max_concurrent_trials or len(slots)) - sum(bool(s.tasks) for s in slots)
        # No trials are sent ahead if the policy should see results first, or if a failure may end the sweep.
        # Nor while a trial that was lost with its node is unfinished: if that happens again, it must be clear
        # which trial was running.
        one_at_a_time = sweep.learns or sweep.prunes or settings.max_failed_trials or self.trials.lost_before
        for slot in sorted(slots, key=lambda each: len(each.tasks)):
            is_idle = slot.state == SlotState.IDLE
            if slot.started_at is not None and now - slot.started_at > _LONG_TRIAL_SECONDS:
                if len(slot.tasks) > 1:
                    self.slots.withdraw(slot, "its trial is a long one, so other slots should run the rest")
            elif slot.order != Order.KEEP:
                continue
            elif slot.forked and not self.slots.may_fork:
                if is_idle:
                    self.slots.use_actors(slot)
            elif slot.state == SlotState.BUSY or (is_idle and may_start > 0):
                depth = 1 if one_at_a_time else demand.depth(slot, slots_of_shape[slot.shape])
                if (count := min(depth - len(slot.tasks), len(slot.shape.queue))) > 0:
                    may_start -= is_idle
                    self.slots.assign(slot, count)

    def _ask_for_suggestions(self) -> int:
        """Returns how many of the trials that are not drawn yet count towards the demand for slots."""
        trials, awaited = self.trials, self._awaited_suggestions
        if trials.sweep.ended_by:
            return 0
        if self._sweep.schedules:
            self._request_suggestions(trials.total)
            return 0
        # A sweep of which every trial fails for ever must not go on drawing until memory is full.
        if self.slots.is_interrupted or len(trials.backing_off) >= LOOKAHEAD:
            return awaited
        waiting = awaited + sum(len(shape.queue) + shape.retrying_soon for shape in trials.shapes.values())
        if self._sweep.learns:
            free_slots = sum(not slot.tasks for slot in self.slots.open.values())
            # If shapes depend on the draw, one trial must wait, or no slot would ever be asked for.
            count = free_slots + (not trials.only_shape) - waiting
        else:
            count = LOOKAHEAD - waiting if waiting <= LOOKAHEAD * 3 // 4 else 0
        self._request_suggestions(count)
        return trials.total - trials.drawn

    def _request_suggestions(self, count: int) -> None:
        first = self.trials.drawn + self._awaited_suggestions
        if numbers := range(first, min(first + count, self.trials.total)):
            self._awaited_suggestions += len(numbers)
            self._actions.append(Suggest(numbers))

    def _close_spare_slots(self, wanted: Counter[int]) -> None:
        slots = self.slots.open
        spare = Counter(slot.shape.number for slot in slots.values())
        spare.subtract(wanted)
        # The next suggestion may well be for the shape of a slot that has just run out of trials.
        keeps_idle = self._awaited_suggestions and not (self.trials.only_shape or self._is_ending)
        idle = [slot for slot in slots.values() if not slot.tasks]
        if self._sweep.schedules:
            keeps_idle, idle = False, [slot for slot in idle if not self._waits_for_scheduler(slot)]
        for slot in sorted(idle, key=lambda each: (-each.order, bool(each.ranks), -each.lease)):
            if slot.order >= Order.RETURN or (spare[slot.shape.number] > 0 and not keeps_idle):
                spare[slot.shape.number] -= 1
                self.slots.close(
                    slot, "it is asked back" if slot.order >= Order.RETURN else "it is not needed"
                )
        self.trials.forget_shapes({slot.shape for slot in slots.values()})

    def _waits_for_scheduler(self, slot: Slot) -> bool:
        """A new slot would take seconds to load its libraries, and the policy mostly answers at once."""
        trials, is_recent = self.trials, self.slots.now < slot.changed_at + _SCHEDULER_WAIT_SECONDS
        if not is_recent or slot.order >= Order.RETURN or self._is_ending:
            return False
        # It does not stand in the way of the sweep's trials of other shapes.
        if any(shape.queue for shape in trials.shapes.values()):
            return False
        return trials.drawn < trials.total or any(each.is_held for each in trials.unfinished.values())

    def _update_job(self, demands: dict[int, tuple[Request, int]], now: float) -> None:
        trials, slots, sent = self.trials, self.slots.open, self.job_state
        is_urgent = (
            demands != sent.demands
            or self._is_shutting_down
            or slots.keys() != sent.slots.keys()
            or any(slots[lease].activity != view.activity for lease, view in sent.slots.items())
        )
        applied, unstopped = self.steering.applied, self.steering.ended_unstopped
        if is_urgent or applied != sent.applied or now >= self._job_state_at + _PROGRESS_SECONDS:
            # A trial that has been stopped counts as done, though its code may still unwind in its slot.
            running = sum(any(t.trial in trials.unfinished for t in slot.tasks) for slot in slots.values())
            pending = max(0, trials.total - trials.done - running)
            views = {lease: slot.view() for lease, slot in slots.items()}
            self.job_state = JobState(demands, views, running, pending, trials.progress(), applied, unstopped)
            self._job_state_at = now
            if self.job_state != sent:
                self._actions.append(act.UpdateJob(self.job_state))
