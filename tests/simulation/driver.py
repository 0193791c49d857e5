"""The drivers of the fault simulation: the real controller, shell and job protocol, and their users."""

import math
from collections import Counter
from dataclasses import replace

from simulation.invariants import check_controller, require
from simulation.nodes import OUT_OF_MEMORY
from simulation.workers import Slots
from trialyard.client.job_protocol import JobProtocol
from trialyard.executor import actions as act
from trialyard.executor import events
from trialyard.executor.controller import Controller, Sweep
from trialyard.executor.shell import Shell
from trialyard.executor.states import TrialState
from trialyard.model import job_updates as updates
from trialyard.model.errors import InfeasibleError, TrialyardError
from trialyard.model.job_updates import JobState, SlotView
from trialyard.model.messages import Instruction
from trialyard.model.slots import SlotActivity
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.records import summed
from trialyard.search.questions import AttemptEnded, AttemptReported, Judge, Learn, Suggest
from trialyard.storage.records import ConfigRow

_IDLE_TICK_SECONDS = 1
_RELEASE_SECONDS = 20


class User:
    """Starts a driver for a sweep, and another whenever that one ends with work left."""

    def __init__(self, world, manager, ray, sweep):
        self._world, self._manager, self._ray, self.sweep = world, manager, ray, sweep
        self.driver, self.done, self.cut_off_until, self.key = None, False, 0.0, ""
        world.at(sweep.submitted_at, self._start)

    def crash(self):
        if self.driver:
            self.driver.exit(is_done=False)

    def cut_off(self, seconds):
        self.cut_off_until = self._world.now + seconds
        if self.driver and self.driver.stream:
            self.driver.stream.cut(min(seconds, 3))

    def exited(self, is_done):
        self.driver, self.done = None, is_done
        if not is_done:
            self._world.within(0.5, 5, self._start)

    def _spec(self):
        stored = self.sweep.experiment.settings
        size = (
            {}
            if self.sweep.spec.pinned
            else {"num_samples": stored.num_samples, "grid_size": 1, "trials": stored.num_samples}
        )
        return replace(self.sweep.spec, key=self.key, options=stored.options, **size)

    def _start(self):
        """A resumed sweep is a new job."""
        if self._ray.head_id not in self._ray.nodes:
            return self._world.within(0.5, 1, self._start)
        self.key = f"{self.sweep.spec.name}.{next(self._world.numbers)}"
        spec = replace(self._spec(), driver_node=self._ray.head_id)
        self.driver = (Reservation if spec.pinned else Driver)(
            self._world, self._manager, self._ray, self, spec
        )


class _Process:
    """What `JobStream` is to a real driver. Subclasses get the manager's updates in `post`."""

    def __init__(self, world, manager, ray, user, spec):
        self._world, self._manager, self._ray, self._user, self.sweep = world, manager, ray, user, user.sweep
        self.key, self._protocol = spec.key, JobProtocol(spec)
        self.stream, self.awake_at = None, 0.0
        self._is_alive, self._is_done = True, None
        self._unread = []
        self._connect()

    def update(self, state):
        self._send(self._protocol.update(state))

    def release(self, lease):
        self._send(self._protocol.release(lease))

    def report_fault(self, ray_id, problem):
        self._send(self._protocol.report_fault(ray_id, problem))

    def suspend(self, seconds):
        """Ctrl-Z, and later `fg`."""
        if self._is_done is None and self.awake_at <= self._world.now:
            self.awake_at = self._world.now + seconds
            self._manager.silence(self.key, seconds)
            self._world.at(self.awake_at, self._wake)

    def exit(self, is_done):
        if self._is_alive:
            self._world.note("driver", self.key, "exits")
            self._is_alive = False
            if self.stream:
                self.stream.close()
            self._user.exited(is_done)

    def _finish(self, outcome, is_done):
        self._is_done = is_done
        self._send(self._protocol.finish(outcome))
        self._world.at(
            self._world.now + (0 if self._protocol.is_over else _RELEASE_SECONDS), self.exit, is_done
        )

    def _wake(self):
        self._send(pb.JobReport())
        unread, self._unread = self._unread, []
        for news in unread:
            self._receive(None, news)

    def _send(self, report):
        if report is not None and self.stream:
            self.stream.send(report)

    def _connect(self):
        if (possible_at := max(self._user.cut_off_until, self.awake_at)) > self._world.now:
            self._world.at(possible_at, self._connect)
        elif self._is_alive:
            self.stream = self._manager.dial(
                self._receive, lambda _: self._world.within(0.1, 1, self._connect)
            )
            self.stream.send(self._protocol.open())

    def _receive(self, _, news):
        if self.awake_at > self._world.now:
            return self._unread.append(news)
        if isinstance(news, TrialyardError):
            return self.exit(is_done=False)
        for update in self._protocol.receive(news):
            if isinstance(update, updates.LeaseGranted):
                self._check_grant(update)
            self.post(update)
        if self._protocol.is_over and self._is_done is not None:
            self.exit(self._is_done)


class Driver(_Process):
    def __init__(self, world, manager, ray, user, spec, steered=None):
        super().__init__(world, manager, ray, user, spec)
        sweep, experiment, settings = self.sweep, self.sweep.experiment, self.sweep.experiment.settings
        layout = sweep.layouts[0] if len(sweep.layouts) == 1 else None
        self._schedules, self._releases = sweep.prunes and settings.num_samples % 3 > 0, Counter()
        plan = Sweep(settings, settings.num_samples, layout, sweep.learns, sweep.prunes)
        self.controller = Controller(replace(plan, so_far=experiment.sweep, schedules=self._schedules))
        self.slots = Slots(world, ray, self)
        self._shell = Shell(
            self.controller, experiment.open(), self.slots, self, self._ask_policy, self._show
        )
        self.arrived = experiment.files
        self._inbox, self._answer_at, self._learned, self._was_cancelled = [], 0.0, set(), False
        for number, row in experiment.trials.items():
            layout = None if row.is_finished else self._layout_of(number)
            self.post(events.TrialRecalled(row, experiment.configs[number], layout))
            self._release(number)
        self._beat()
        if steered:
            self.post(steered)

    def post(self, event):
        if not self._inbox:
            self._world.within(0, 0.03, self._tick)
        self._inbox.append(event)
        self._was_cancelled |= isinstance(event, updates.JobEnded) and event.outcome == "cancelled"

    def _beat(self):
        if self._is_alive and self._is_done is None:
            nodes = self._ray.nodes.values()
            self.post(events.ClusterChanged(summed(spec.total for spec in nodes), len(nodes)))
            self._world.at(self._world.now + _IDLE_TICK_SECONDS, self._beat)

    def _tick(self):
        world = self._world
        if not self._is_alive or self._is_done is not None:
            return
        if self.awake_at > world.now:
            return world.within(self.awake_at - world.now, self.awake_at - world.now + 0.1, self._tick)
        if world.mishap(0.001):
            return self.exit(is_done=False)
        batch, self._inbox = self._inbox, []
        end = self._shell.tick(batch, world.now)
        check_controller(self.controller, self.sweep.settings)
        if end:
            self._shell.tick([events.ShuttingDown()], world.now)
            if not end.error:
                self.sweep.experiment.check_finished(self.sweep)
            is_hopeless = isinstance(end.error, InfeasibleError) and not self.sweep.feasible[0]
            outcome = "cancelled" if isinstance(end.error, KeyboardInterrupt) else "failed"
            self._finish(
                outcome if end.error else "finished", not end.error or is_hopeless or self._was_cancelled
            )

    def _ask_policy(self, question):
        delay = self._world.random.uniform(0, 3 if self._world.mishap(0.05) else 0.02)
        self._answer_at = max(self._answer_at, self._world.now + delay)
        self._world.at(self._answer_at, self._answer, question)

    def _answer(self, question):
        match question:
            case Suggest(numbers):
                for number in numbers:
                    self.post(events.TrialSuggested(ConfigRow(number, "{}", "{}"), self._layout_of(number)))
                    self._release(number)
            case AttemptReported(trial, step, report) if report.awaits_decision:
                # Each driver pauses a trial at most twice: itself, or another that is in any state.
                paused = self._world.random.choice([trial, trial, max(0, trial - 1)])
                if self._releases[paused] < 3 and self._world.random.random() < 0.3:
                    self.post(events.TrialPaused(paused))
                    self._world.within(0, 4, self._release, paused)
                    if paused == trial:
                        return
                self._answer(Judge(trial, report.attempt, step, report.score))
            case AttemptEnded(trial, error=str()):
                self._release(trial)
            case Judge(trial, attempt, step):
                stops = step == self.sweep.scripts[trial].pruned_at
                self.post(events.Judged(trial, attempt, Instruction.STOP if stops else Instruction.GO_ON))
            case Learn(row):
                require(row.number not in self._learned, "a trial ends more than once", row.number)
                self._learned.add(row.number)

    def _release(self, number):
        if self._schedules:
            self._releases[number] += 1
            self.post(events.TrialReleased(number, self._releases[number]))

    def _layout_of(self, number):
        return self.sweep.layouts[self.sweep.scripts[number].shape]

    def _check_grant(self, granted):
        for shape in self.controller.trials.shapes.values():
            is_feasible = self.sweep.feasible[self.sweep.layouts.index(shape.layout)]
            require(
                shape.number != granted.shape or is_feasible, "an infeasible request is granted", self.key
            )

    def _show(self, notices):
        for notice in notices:
            self._world.note("driver", self.key, notice)
            if isinstance(notice, act.StateChanged):
                is_fed = notice.after == TrialState.ASSIGNED and self.controller.slots.is_paused
                require(not is_fed, "a paused sweep starts a trial", self.key)
                if isinstance(notice.after, TrialState) and "longer than the max_trial_time" in notice.reason:
                    self._check_timed_out(notice.number)
                if isinstance(notice.after, TrialState) and OUT_OF_MEMORY in notice.reason:
                    self.sweep.killed[notice.number] += 1
                self._manager.seen[f"{type(notice.after).__name__} {notice.after}"] += 1

    def _check_timed_out(self, trial):
        lease, began = self.sweep.began[trial]
        ended, limit = self._manager.timing.timed_out.get(lease, (0, math.inf))
        require(ended - began >= limit > 0, "a trial is blamed for time that it did not take", trial)
        self.sweep.killed[trial] += 1
        self._manager.seen["trials timed out"] += 1


class Reservation(_Process):
    """As `ty.reserve`: it holds one lease for a while."""

    def __init__(self, world, manager, ray, user, spec):
        super().__init__(world, manager, ray, user, spec)
        self._request = self.sweep.layouts[0].request
        self.update(JobState({0: (self._request, 1)}, pending=1))

    def post(self, update):
        if self._is_done is not None:
            return
        if isinstance(update, updates.LeaseGranted):
            self._world.within(0.05, 0.6, self._take, update)
        elif isinstance(update, updates.ShapeRefused):
            self._finish("failed", not self.sweep.feasible[0])
        elif isinstance(update, updates.JobEnded):
            is_killed = OUT_OF_MEMORY in update.reason or "idle_gpu_timeout" in update.reason
            self._finish("failed", update.outcome == "cancelled" or is_killed)

    def _take(self, granted):
        pieces = list(zip(granted.places, granted.of(self._request).bundles, strict=True))
        if not self._is_alive or self._is_done is not None:
            return
        if not self._ray.start(granted.lease, pieces, lambda: None):
            return self._world.within(2, 4, self.release, granted.lease)
        slots = {granted.lease: SlotView(SlotActivity.RUNNING, 1)}
        self.update(JobState({0: (self._request, 1)}, slots, running=1))
        self._world.within(1, 10, self._finish, "finished", True)

    def _check_grant(self, granted):
        require(self.sweep.feasible[0], "an infeasible request is granted", self.key)
