"""The `Slots` of the fault simulation: workers that run scripted trials, and answer late or never."""

import json
from collections import deque

from simulation.invariants import require
from trialyard.executor import events
from trialyard.executor.events import Breakage
from trialyard.model import messages as m
from trialyard.model.messages import Outcome


class Slots:
    """One driver's. `driver` gives `post`, `awake_at` and the `sweep`."""

    def __init__(self, world, ray, driver):
        self._world, self._ray, self._driver = world, ray, driver
        self.workers = {}

    def open(self, action):
        earlier = self.workers.get(action.slot)
        if earlier and earlier.action.generation >= action.generation:
            return
        if earlier:
            earlier.is_alive = False
        worker = self.workers[action.slot] = Worker(self._world, self._ray, self._driver, action)
        worker.is_placed = bool(earlier and earlier.is_placed)
        self._world.within(0.05, 0.6, self._start, worker)

    def assign(self, action):
        files = self._driver.sweep.experiment.files
        for task in action.tasks:
            require(
                not task.checkpoint or task.checkpoint in files, "a checkpoint is sent before it is stored"
            )
        if worker := self.workers.get(action.slot):
            worker.deliver([(task, files.get(task.checkpoint, 0)) for task in action.tasks])

    def send(self, action):
        if worker := self.workers.get(action.slot):
            worker.deliver([(command, None) for command in action.commands])

    def close(self, slot):
        if worker := self.workers.pop(slot, None):
            worker.is_alive = False
            self._world.within(0.01, 0.1, self._driver.post, events.SlotRemoved(slot))

    def _start(self, worker):
        action, ray = worker.action, self._ray
        if not worker.is_alive:
            return
        if not worker.is_placed:
            pieces = list(zip(action.places, worker.bundles, strict=True))
            worker.is_placed = ray.start(action.slot, pieces, lambda: self._killed(action.slot))
        if not worker.is_placed:
            worker.is_alive = False
            self._world.within(2, 4, worker.broke, Breakage.NOT_PLACED)
        elif worker.has_full_disk():
            worker.broke(Breakage.SCRATCH)
        elif self._world.mishap(0.02):
            worker.broke(Breakage.DIED)
        else:
            ranks = [m.Ready("", 0)] * worker.world_size
            worker.post(events.SlotReady(action.slot, action.generation, ranks))

    def _killed(self, slot):
        if (worker := self.workers.get(slot)) and worker.is_alive:
            worker.die()


class Worker:
    """All the ranks of one generation of a slot. Rank 0 runs the script, and the others wait for it."""

    def __init__(self, world, ray, driver, action):
        self._world, self._ray, self._driver, self.action = world, ray, driver, action
        self.bundles, self.is_placed, self.is_alive = action.layout.request.bundles, False, True
        self.world_size = len(self.bundles) if action.layout.replicated else 1
        self._queue, self._task, self._step = deque(), None, 0
        self._give_way, self._waiting_ranks = set(), None
        self._outbox, self._command_at, self._is_stopped = deque(), 0.0, False

    @property
    def is_unattended(self):
        return self.is_alive and not (self._task or self._queue) and self._driver.awake_at > self._world.now

    def has_full_disk(self):
        return self.action.places[0].ray_id in self._ray.full_disks

    def post(self, event):
        self._outbox.append(event)
        self._world.within(0.001, 2 if self._world.mishap(0.03) else 0.02, self._hand_over)

    def broke(self, breakage):
        self.is_alive = False
        self.post(events.SlotBroke(self.action.slot, self.action.generation, 0, breakage, "simulated"))

    def die(self):
        """Its last messages die with it, unless it has left them behind for a suspended driver."""
        if not self.is_unattended:
            for _ in range(self._world.random.randint(0, len(self._outbox))):
                self._outbox.pop()
        self.broke(Breakage.DIED)

    def deliver(self, commands):
        self._command_at = max(self._command_at, self._world.now + self._world.random.uniform(0.001, 0.05))
        self._world.at(self._command_at, self._obey, commands)

    def _hand_over(self):
        if (asleep := self._driver.awake_at - self._world.now) > 0:
            self._world.within(asleep, asleep + 0.1, self._hand_over)
        elif self._outbox:
            self._driver.post(self._outbox.popleft())

    def _say(self, message, rank=0):
        self.post(events.SlotMessages(self.action.slot, self.action.generation, rank, [message]))

    def _obey(self, commands):
        for command, step in commands if self.is_alive else ():
            key = tuple(command[:2])
            if isinstance(command, m.Task):
                self._queue.append((command, step))
            elif isinstance(command, m.Withdraw):
                while self._queue:
                    self._say(m.Ended(*self._queue.popleft()[0][:2], self._world.now, Outcome.WITHDRAWN))
            elif isinstance(command, m.GiveWay):
                self._give_way.add(key)
            elif isinstance(command, m.Stop):
                self._stop(key)
            elif isinstance(command, m.Abort) and self._waiting_ranks == key:
                self._end_other_ranks(Outcome.ABORTED)
            elif isinstance(command, m.Decision) and self._task and self._task[:2] == key:
                ends = {m.Instruction.STOP: Outcome.STOPPED, m.Instruction.PAUSE: Outcome.PAUSED}
                self._end(ends[command.instruction]) if command.instruction in ends else self._go_on()
        self._start_next()

    def _stop(self, key):
        if self._task and self._task[:2] == key:
            self._end(Outcome.STOPPED)
        for queued in [each for each in self._queue if each[0][:2] == key]:
            self._queue.remove(queued)
            for rank in range(self.world_size):
                self._say(m.Ended(*key, self._world.now, Outcome.WITHDRAWN), rank)

    def _start_next(self):
        if self.is_alive and self._queue and not (self._task or self._waiting_ranks or self._is_stopped):
            self._task, self._step = self._queue.popleft()
            require(self._task.reports == self._step, "a task's count of reports is not its checkpoint's")
            self._script, self._has_saved = self._driver.sweep.scripts[self._task.trial], False
            self._began = self._world.now
            self._driver.sweep.began[self._task.trial] = self.action.slot, self._began
            self._say(m.Started(*self._task[:2], self._world.now))
            self._go_on()

    def _go_on(self):
        task, script = self._task, self._script
        if script.uses_ray and self.action.forked:
            self._is_stopped = True
            self._end(Outcome.NEEDS_ACTOR)
        elif self._has_saved and task[:2] in self._give_way and not script.deaf:
            self._end(Outcome.PAUSED)
        elif self._step == script.steps:
            self._end(Outcome.COMPLETED)
        else:
            self._world.at(self._world.now + script.step_seconds, self._take_step, task)

    def _take_step(self, task):
        if not self.is_alive or task is not self._task:
            return
        script, sweep, step = self._script, self._driver.sweep, self._step + 1
        if step == script.raises_at and sweep.raised[task.trial] < script.raises:
            sweep.raised[task.trial] += 1
            return self._end(Outcome.FAILED)
        self._step, checkpoint = step, None
        self._has_saved = not script.deaf and (step % script.saves_every == 0 or task[:2] in self._give_way)
        if self._has_saved and self.has_full_disk():
            self._is_stopped = True
            return self._end(Outcome.NODE_FAULT)
        if self._has_saved:
            checkpoint = f"incoming/{next(self._world.numbers)}"
            self._driver.arrived[checkpoint] = step
        is_final = step == script.steps and script.returns_report and self.world_size == 1
        awaits, final = sweep.prunes and not is_final, Outcome.COMPLETED if is_final else None
        metrics, score = json.dumps({"step": step}), float(step % 3)
        self._say(m.Reported(*task[:2], self._world.now, metrics, score, checkpoint, awaits, final))
        if is_final:
            self._end(Outcome.COMPLETED)
        elif not awaits:
            self._go_on()

    def _end(self, outcome):
        task, self._task, now = self._task, None, self._world.now
        self._say(m.Ended(*task[:2], now, outcome, "simulated", now - self._began))
        self._waiting_ranks = task[:2] if self.world_size > 1 else None
        if self._waiting_ranks and outcome == Outcome.COMPLETED:
            self._end_other_ranks(outcome)
        self._start_next()

    def _end_other_ranks(self, outcome):
        key, self._waiting_ranks = self._waiting_ranks, None
        for rank in range(1, self.world_size):
            self._say(m.Ended(*key, self._world.now, outcome), rank)
