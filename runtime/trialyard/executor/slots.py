"""The controller's table of slots: every change of a slot's state, and what that does to its trials."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from trialyard.executor import actions as act
from trialyard.executor.events import Breakage, SlotBroke
from trialyard.executor.replicas import gpu_warning, joint_end, rank_variables
from trialyard.executor.retries import Loss, Starts
from trialyard.executor.speed_meter import SpeedMeter
from trialyard.executor.states import SlotState, StateChanged, TrialState, record_change
from trialyard.executor.trial_records import Shape, Trial
from trialyard.executor.trial_warnings import TrialWarnings
from trialyard.executor.trials import Trials
from trialyard.model import messages as m
from trialyard.model.errors import TrialyardError
from trialyard.model.job_updates import LeaseEnded, LeaseGranted, Place, SlotView
from trialyard.model.messages import Outcome
from trialyard.model.quantities import format_bytes
from trialyard.model.resources import Layout
from trialyard.model.slots import Ending, Order, SlotActivity
from trialyard.search.questions import AttemptEnded
from trialyard.storage.records import AttemptOutcome, resources_text

NODE_LOSS_WAIT_SECONDS = 4
"""A crash costs the trial a retry, but a lost node does not. The manager may need this long to notice one."""
RECOVERY_SECONDS = 10
"""How long a slot whose lease has ended waits for the last messages of its workers."""
_SMOOTHING = 0.2
_PREEMPTIONS = (
    Ending.KILLED,
    Ending.TIMED_OUT,
    Ending.PREEMPTED,
    Ending.RESIZED,
    Ending.RECALLED,
    Ending.IDLE,
)
_RESTART = m.Warned(
    "A trial turned out to use Ray, which a forked process cannot, so it starts again in an actor, as will "
    "any other that is running now and calls Ray. The rest of this sweep uses actors. To repeat no work, "
    "call ray.get_runtime_context() on the function's first line.",
    key="restart",
)


@dataclass(eq=False, slots=True)
class Slot:
    lease: int
    shape: Shape
    layout: Layout
    """The shape's, with the bundles that the lease has."""
    places: Sequence[Place]
    resources: str
    """Its bundles as `AttemptRow.resources` stores them, encoded once for all its attempts."""
    state: SlotState = SlotState.STARTING
    history: list[StateChanged] = field(default_factory=list)
    order: Order = Order.KEEP
    generation: int = 0
    forked: bool = False
    opened_at: float = 0.0
    changed_at: float = 0.0
    """When it came into its state."""
    ranks: Sequence[m.Ready] = ()
    tasks: deque[m.Task] = field(default_factory=deque)
    """Those that were assigned and have not ended, in the order in which they run."""
    started_at: float | None = None
    """When the first of them started."""
    rank_ends: dict[int, m.Ended] = field(default_factory=dict)
    """For replicas, the ranks that have ended the first task."""
    runs: int = 0
    last_trial: int | None = None
    sized_for: int | None = None
    """The trial that was resized into this slot, and so is the one to start in it. Two that restart at once
    must not get each other's sizes.
    """
    meter: SpeedMeter | None = None
    """That of its last trial."""
    preempted_by: str = ""
    """Whom its present trials have been asked to give way to."""
    usage: dict[int, m.Usage] = field(default_factory=dict)
    """Of the running task, by rank."""
    is_at_last_task: bool = False
    """Its supervisor has said that the node's agent is having the lease ended during the first task."""
    crash: SlotBroke | m.Ended | None = None
    """While it is crashed: its worker's death, or the failure of a trial that spans nodes."""
    deadline: float = 0.0
    """When it stops being crashed or recovering."""
    is_paused: bool = False
    """If its trial gives way, that is for a pause of the job and no preemption. It may outlast the pause."""

    @property
    def world_size(self) -> int:
        return len(self.places) if self.layout.replicated else 1

    @property
    def activity(self) -> SlotActivity:
        if self.tasks:
            return SlotActivity.RUNNING
        return SlotActivity.IDLE if self.ranks else SlotActivity.STARTING

    def view(self) -> SlotView:
        return SlotView(self.activity, self.runs, self.last_trial, self.meter.speed if self.meter else None)

    @property
    def why_it_gave_way(self) -> str:
        return f"it gave way to {self.preempted_by}" if self.preempted_by else "it gave way"


class SlotTable:
    def __init__(self, trials: Trials, may_fork: bool, actions: list[act.Action]) -> None:
        self.open: dict[int, Slot] = {}
        self.may_fork = may_fork
        """False once one trial has needed an actor, since the others probably will too."""
        self.now = 0.0
        self.nodes_in_cluster = 0
        self.is_interrupted = self.is_paused = False
        self._trials, self._actions = trials, actions
        self._starts, self._warnings = Starts(), TrialWarnings()

    # What the controller decides

    def add(self, granted: LeaseGranted, shape: Shape) -> None:
        layout = replace(shape.layout, request=granted.of(shape.layout.request))
        slot = self.open[granted.lease] = Slot(
            granted.lease,
            shape,
            layout,
            granted.places,
            resources_text(layout.request),
            sized_for=granted.trial,
        )
        self._start_workers(slot, f"granted {layout.request} on {_nodes(slot)}")
        if warning := gpu_warning(shape.layout.request, granted.places):
            self._actions.extend(map(act.ShowWarning, self._warnings.due(warning)))

    def assign(self, slot: Slot, count: int) -> None:
        tasks = [self._trials.assign_next(slot.shape, slot.lease, slot.sized_for) for _ in range(count)]
        slot.tasks += tasks
        slot.is_paused = False
        variables = rank_variables(slot.ranks, slot.places) if slot.layout.replicated else [{}]
        self._actions.append(act.Assign(slot.lease, tasks, variables))
        if slot.state == SlotState.IDLE:
            self._change(slot, SlotState.BUSY, "trials were assigned")

    def withdraw(self, slot: Slot, reason: str) -> None:
        """Not from replicas: one rank might give the trial back while the others wait for it to join."""
        if slot.state == SlotState.BUSY and slot.world_size == 1:
            self._actions.append(act.Send(slot.lease, [m.Withdraw()]))
            self._change(slot, SlotState.WITHDRAWING, reason)

    def withdraw_all(self, reason: str) -> None:
        for slot in self.open.values():
            self.withdraw(slot, reason)

    def pause(self, is_paused: bool) -> None:
        self.is_paused = is_paused
        if is_paused:
            self.withdraw_all("the job is paused")
        for slot in self.open.values():
            # A trial that has been asked to give way does so for the cause that it was asked for.
            if slot.order != Order.EVICT:
                slot.is_paused = is_paused

    def stop(self, trial: Trial, reason: str, is_pruned: bool = False) -> None:
        """The trial ends at once. Its task keeps the slot busy until its code has unwound."""
        if trial.state in (TrialState.ASSIGNED, TrialState.RUNNING):
            task = next(each for each in self.open[trial.slot].tasks if each.trial == trial.number)
            self._actions.append(act.Send(trial.slot, [m.Stop(task.trial, task.attempt)]))
        self._trials.stop(trial, reason, self.now, is_pruned)

    def follow(self, slot: Slot, order: Order, reason: str) -> None:
        if order > Order.KEEP:
            self.withdraw(slot, reason)
        if order == Order.EVICT != slot.order and slot.tasks:
            self._actions.append(act.Send(slot.lease, [m.GiveWay(t.trial, t.attempt) for t in slot.tasks]))
        slot.order = order

    def use_actors(self, slot: Slot) -> None:
        self.may_fork, reason = False, "the trainable needs an actor"
        if slot.state in (SlotState.CRASHED, SlotState.RECOVERING):
            return self.close(slot, reason, AttemptOutcome.RESTARTED)
        self._take_back_all(slot, AttemptOutcome.RESTARTED, reason)
        slot.generation += 1
        self._start_workers(slot, reason)

    def close(self, slot: Slot, reason: str, outcome: AttemptOutcome = AttemptOutcome.LOST) -> None:
        """`outcome` is that of the attempt that is still running in it, if one is."""
        self._change(slot, SlotState.CLOSED, reason)
        self._take_back_all(slot, outcome, f"its slot closed: {reason}")
        del self.open[slot.lease]
        self._actions.append(act.CloseSlot(slot.lease))

    def expire(self, slot: Slot) -> None:
        """The slot's deadline has passed with no explanation from the manager."""
        crash, slot.crash = slot.crash, None
        if slot.state == SlotState.RECOVERING:
            self.close(slot, "its lease has ended", AttemptOutcome.INTERRUPTED)
        elif isinstance(crash, m.Ended):
            self._end_task(slot, crash)
        elif crash and not slot.ranks:
            self._fail_start(slot, crash)
        elif crash:
            peak = format_bytes(m.Usage.most(slot.usage.values()).peak_memory_bytes)
            self._lose(slot, _nodes(slot), f"its peak memory was {peak}, and Ray said: {crash.error}")

    # What the manager says

    def lease_ended(self, slot: Slot, ended: LeaseEnded) -> None:
        ending, overrun = ended.ending, ended.overrun
        reason = f"its lease ended: {ending or 'while the driver was out of touch'}"
        # If the trial that was timed has just ended, the one that follows it is not to blame.
        if overrun and overrun.run == slot.runs and slot.started_at is not None:
            return self._fail(slot, slot.tasks[0], f"The trial timed out: {overrun}.", reason)
        if ending == Ending.NODE_LOST:
            return self._lose(slot, _nodes(slot), f"it ran on {_nodes(slot)}.")
        # Unless the slot has said which task was its last, the ends of earlier ones may not have reached us.
        if ending == Ending.OUT_OF_MEMORY and slot.tasks and (len(slot.tasks) == 1 or slot.is_at_last_task):
            error = f"The trial was killed, since {ended.reason}. Ask for more, or have it use less."
            return self._fail(slot, slot.tasks[0], error, reason)
        if ending in (Ending.OUT_OF_MEMORY, Ending.GPU_LOST):
            if slot.tasks:
                warning = m.Warned(f"A trial has lost its slot, since {ended.reason}.", key=ended.reason)
                self._actions.extend(map(act.ShowWarning, self._warnings.due(warning)))
            return self._lose(slot, _nodes(slot), f"{ended.reason}.")
        if ending not in (Ending.UNATTENDED, None):
            gave_way = AttemptOutcome.INTERRUPTED if slot.is_paused else AttemptOutcome.PREEMPTED
            reason += f", for {slot.preempted_by}" * bool(slot.preempted_by)
            return self.close(slot, reason, gave_way if ending in _PREEMPTIONS else AttemptOutcome.LOST)
        if isinstance(slot.crash, m.Ended):
            self.expire(slot)
        # One worker's last messages come before the news of its death, but other ranks' may come after.
        if not slot.tasks or (slot.crash and slot.world_size == 1):
            return self.close(slot, reason, AttemptOutcome.INTERRUPTED)
        slot.deadline, slot.crash = self.now + RECOVERY_SECONDS, None
        self._change(slot, SlotState.RECOVERING, reason)

    # What workers say

    def ready(self, slot: Slot, ranks: Sequence[m.Ready] | None) -> None:
        if ranks is None:
            return self.use_actors(slot)
        slot.ranks = ranks
        self._starts.succeeded()
        self._change(slot, SlotState.IDLE, "its workers have started")

    def receive(self, slot: Slot | None, rank: int, message: m.Message) -> None:
        """`slot` is None if the message comes from workers that have been closed or replaced."""
        if isinstance(message, m.Output):
            return self._actions.append(message)
        if isinstance(message, m.Warned | m.Wrote):
            return self._actions.extend(map(act.ShowWarning, self._warnings.due(message)))
        assert not isinstance(message, m.Piece | m.Keeping | m.Kept), "The shell puts files together."
        if isinstance(message, m.Reported | m.Used | m.Ended) and message.usage and slot:
            self._note_usage(slot, rank, message, message.usage)
        if isinstance(message, m.Reported):
            self._reported(slot, message)
        elif not (slot and (task := _task_of(slot, message))):
            return
        elif isinstance(message, m.Ended):
            self._rank_ended(slot, task, rank, message)
        elif isinstance(message, m.Used) and message.is_last:
            slot.is_at_last_task = True
        elif rank == 0 and isinstance(message, m.Started):
            slot.started_at, slot.runs, slot.last_trial = self.now, slot.runs + 1, task.trial
            # It may have been stopped while the news of its start was on the way.
            if trial := self._trials.unfinished.get(task.trial):
                self._trials.start(trial, slot.places[0].node, slot.resources, message.time)
                if (metric := self._trials.settings.progress_metric) and slot.shape.layout.request.spare:
                    _start_meter(slot, trial, metric)

    def broke(self, slot: Slot, event: SlotBroke) -> None:
        breakage = event.breakage
        if slot.state == SlotState.RECOVERING:
            if slot.world_size == 1:
                self.expire(slot)
        elif breakage == Breakage.NOT_PLACED:
            self.close(slot, breakage)
        elif breakage == Breakage.SCRATCH:
            self._fail_start(slot, event)
        elif breakage == Breakage.UNREADABLE_CHECKPOINT:
            task = next((each for each in slot.tasks if each.trial == event.trial), None)
            self._fail(slot, task, f"The trial's checkpoint cannot be read: {event.error}.", breakage)
        else:
            self._crash(slot, event, breakage)

    def _note_usage(
        self, slot: Slot, rank: int, message: m.Reported | m.Used | m.Ended, usage: m.Usage
    ) -> None:
        if _task_of(slot, message) and (trial := self._trials.unfinished.get(message.trial)):
            slot.usage[rank] = usage
            trial.usage = usage if len(slot.usage) == 1 else m.Usage.most(slot.usage.values())

    def _reported(self, slot: Slot | None, report: m.Reported) -> None:
        trial = self._trials.unfinished.get(report.trial)
        if slot and trial and trial.attempt and (trial.slot, trial.attempts) == (slot.lease, report.attempt):
            if not trial.is_leaving:
                if trial.meter and (warning := trial.meter.read(report, trial.reports + 1, self.now)):
                    self._actions.extend(map(act.ShowWarning, self._warnings.due(warning)))
                return self._trials.report(trial, report)
            if report.awaits_decision:
                pause = m.Decision(report.trial, report.attempt, m.Instruction.PAUSE)
                self._actions.append(act.Send(slot.lease, [pause]))
        if report.checkpoint:
            self._trials.discard_checkpoint(report.checkpoint)

    def _rank_ended(self, slot: Slot, task: m.Task, rank: int, ended: m.Ended) -> None:
        if ended.outcome == Outcome.NODE_FAULT:
            self._report_fault(slot.places[rank], ended.error)
            return self._lose(
                slot, slot.places[rank].node, f"on {slot.places[rank].node}, {ended.error}.", True
            )
        if slot.world_size > 1:
            others_are_well = all(each.outcome == Outcome.COMPLETED for each in slot.rank_ends.values())
            if ended.outcome != Outcome.COMPLETED and others_are_well:
                self._actions.append(act.Send(slot.lease, [m.Abort(task.trial, task.attempt)]))
            slot.rank_ends[rank] = ended
            if len(slot.rank_ends) < slot.world_size:
                return
            ended, slot.rank_ends = joint_end(slot.rank_ends), {}
        spans_nodes = len(slot.places) > 1 and len({place.node for place in slot.places}) > 1
        if ended.outcome == Outcome.NEEDS_ACTOR:
            self._actions.extend(map(act.ShowWarning, self._warnings.due(_RESTART)))
            self.use_actors(slot)
        elif ended.outcome == Outcome.FAILED and spans_nodes and slot.state != SlotState.RECOVERING:
            self._crash(slot, ended, "its trial failed, perhaps because another of its nodes was lost")
        else:
            self._end_task(slot, ended)

    def _end_task(self, slot: Slot, ended: m.Ended) -> None:
        task, outcome, trials = _task_of(slot, ended), ended.outcome, self._trials
        assert task
        if outcome in (Outcome.WITHDRAWN, Outcome.ABORTED):
            if trial := self._remove_task(slot, task):
                trials.take_back(trial, AttemptOutcome.INTERRUPTED, f"it was {outcome}", ended.time)
        else:
            before = ended.seconds if slot.shape.seconds is None else slot.shape.seconds
            slot.shape.seconds = before + (ended.seconds - before) * _SMOOTHING
            if not (trial := self._remove_task(slot, task, has_run=True)):
                pass  # Its last report has ended it already, or it was stopped from outside.
            elif outcome == Outcome.FAILED:
                trials.fail(trial, ended.error, ended.time, self.now)
            elif trial.is_leaving:
                # Also if it has completed meanwhile: its last reports were dropped, so it must run again.
                trials.take_back(trial, AttemptOutcome.PAUSED, "the trial policy has paused it", ended.time)
            elif outcome == Outcome.PAUSED and self.is_interrupted:
                trials.take_back(trial, AttemptOutcome.INTERRUPTED, "the driver was interrupted", ended.time)
            elif outcome == Outcome.PAUSED and slot.is_paused:
                trials.take_back(trial, AttemptOutcome.INTERRUPTED, "the job was paused", ended.time)
            elif outcome == Outcome.PAUSED:
                trials.take_back(trial, AttemptOutcome.PREEMPTED, slot.why_it_gave_way, ended.time)
            else:
                trials.finish(trial, outcome, ended.time)
        if not slot.tasks and slot.state == SlotState.RECOVERING:
            self.close(slot, "its last messages have arrived")
        elif not slot.tasks and not slot.crash:
            slot.preempted_by = ""
            self._change(slot, SlotState.IDLE, "its trials have ended")

    def _crash(self, slot: Slot, crash: SlotBroke | m.Ended, reason: str) -> None:
        if slot.state != SlotState.CRASHED:
            slot.deadline = self.now + NODE_LOSS_WAIT_SECONDS
            self._change(slot, SlotState.CRASHED, reason)
        # A worker's death explains a trial's failure, and not the other way round.
        if not isinstance(slot.crash, SlotBroke):
            slot.crash = crash

    def _fail(self, slot: Slot, task: m.Task | None, error: str, reason: str) -> None:
        if task and (trial := self._remove_task(slot, task, has_run=True)):
            self._trials.fail(trial, error, self.now, self.now)
        self.close(slot, reason)

    def _lose(self, slot: Slot, node: str, cause: str, is_fault: bool = False) -> None:
        """The first task is the one that was running, even if the news of its start did not get through."""
        if slot.tasks and (trial := self._remove_task(slot, slot.tasks[0], has_run=True)):
            loss = Loss(node, is_fault)
            self._trials.lose(trial, loss, cause, self.nodes_in_cluster, self.now)
        self.close(slot, f"{node} could not go on")

    def _fail_start(self, slot: Slot, event: SlotBroke) -> None:
        """Closes a slot that could not start, and blames its node or the sweep, whichever is likelier."""
        place, error, starts = slot.places[event.rank], event.error.strip(), self._starts
        self.close(slot, event.breakage)
        starts.failed(place.node, slot.opened_at, self.now)
        if starts.is_hopeless(self.nodes_in_cluster) and not any(each.ranks for each in self.open.values()):
            failure = TrialyardError(f"Trials cannot be started on {place.node}: {error}")
            self._actions.append(act.Exit(failure))
        elif starts.blames_node(event.breakage, self.nodes_in_cluster):
            # Ray's errors begin with the names of its actors, and end with their cause.
            last_line = error.rpartition("\n")[2]
            self._report_fault(place, f"a slot could not start: {last_line[:300]}")

    def _report_fault(self, place: Place, problem: str) -> None:
        self._actions += [act.ReportFault(place, problem), act.ShowNodeFault(place.node, problem)]

    def _remove_task(self, slot: Slot, task: m.Task, has_run: bool = False) -> Trial | None:
        """Returns its trial, unless that has ended. With `has_run`, the trial then has a running attempt."""
        if task is slot.tasks[0]:
            slot.started_at, slot.usage = None, {}
        slot.tasks.remove(task)
        trial = self._trials.unfinished.get(task.trial)
        if trial and has_run and trial.state == TrialState.ASSIGNED:
            self._trials.open_attempt(trial, slot.places[0].node, slot.resources, self.now)
        if self._trials.policy.schedules:
            self._actions.append(AttemptEnded(task.trial, task.attempt))
        return trial

    def _take_back_all(self, slot: Slot, outcome: AttemptOutcome, reason: str) -> None:
        slot.rank_ends = {}
        while slot.tasks:
            if trial := self._remove_task(slot, slot.tasks[0]):
                self._trials.take_back(trial, outcome, reason, self.now)

    def _start_workers(self, slot: Slot, reason: str) -> None:
        # A trial with further bundles starts Ray actors in them, which a forked process cannot do.
        slot.forked = self.may_fork and len(slot.places) == slot.world_size
        slot.ranks, slot.opened_at = (), self.now
        self._change(slot, SlotState.STARTING, reason)
        self._actions.append(act.OpenSlot(slot.lease, slot.generation, slot.layout, slot.places, slot.forked))

    def _change(self, slot: Slot, state: SlotState, reason: str) -> None:
        """Every change of a slot's state goes through here."""
        change = StateChanged(slot.lease, slot.state, state, reason)
        record_change(change, slot.history)
        self._actions.append(change)
        slot.state, slot.changed_at = state, self.now


def _start_meter(slot: Slot, trial: Trial, metric: str) -> None:
    """Only a slot's first trial shows what a restart costs, so each later one takes that over."""
    restart_seconds = slot.meter.speed.restart_seconds if slot.meter else 0.0
    slot.meter = trial.meter = trial.meter or SpeedMeter(metric, restart_seconds)
    size = len(slot.places) - slot.shape.layout.request.first_rank
    trial.meter.begin(size, slot.opened_at if slot.runs == 1 else None)


def _task_of(slot: Slot, message: m.Started | m.Reported | m.Used | m.Ended) -> m.Task | None:
    for task in slot.tasks:
        if task.trial == message.trial and task.attempt == message.attempt:
            return task
    return None


def _nodes(slot: Slot) -> str:
    return ", ".join(sorted({place.node for place in slot.places}))
