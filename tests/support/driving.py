"""A sweep's real controller, shell, trial policy and store, with the test as its cluster and its clock."""

import json
import queue
import tempfile
from dataclasses import replace
from pathlib import Path

import trialyard as ty
from simulation.invariants import check_controller
from trialyard.executor import actions as act
from trialyard.executor import events
from trialyard.executor.controller import Controller, Sweep
from trialyard.executor.policy_calls import PolicyCalls
from trialyard.executor.shell import Shell
from trialyard.model import messages as m
from trialyard.model.job_updates import Controls, LeaseGranted, Place, Steered
from trialyard.model.param_space import ParamSpace
from trialyard.model.points import with_points
from trialyard.model.quantities import STEP
from trialyard.model.resources import layout_of
from trialyard.model.settings import checked_settings
from trialyard.search.policy import make_policy
from trialyard.storage.store import Store


def settings_of(**given):
    return checked_settings(
        ty.run.__kwdefaults__ | {"name": "s", "metric": "m", "mode": "min", "seed": 1} | given
    )


class Driven:
    """It takes `ty.run`'s arguments, and resumes what `path` holds. Each tick checks the invariants."""

    def __init__(self, path, param_space=None, resources=None, search=None, early_stopping=None, **given):
        self.path, self.settings, space = path, settings_of(**given), ParamSpace(param_space)
        space = with_points(space, given.get("points_to_evaluate"))
        policy = make_policy(space, self.settings, search, early_stopping, given.get("scheduler"))
        self.policy, self.space = policy, space
        layout = None if callable(resources) else layout_of(resources)
        total = space.trial_count(self.settings.num_samples)
        self.store = Store(path)
        sweep = Sweep(self.settings, total, layout, policy.learns, policy.prunes, schedules=policy.schedules)
        self.controller = Controller(replace(sweep, grid_size=space.grid_size, so_far=self.store.sweep))
        self.controls = Controls()
        self.store.set_meta(settings=self.settings.as_dict())
        self.now, self.exit, self.job, self.actions, self.faults, self.released = (
            1000.0,
            None,
            None,
            [],
            [],
            [],
        )
        self.slots, self._leases, self._questions = {}, 0, []
        self._calls = PolicyCalls(policy, space, layout or resources, self.settings.adaptive)
        self._orders = []
        self._calls.attach(self.store, self, self._orders.append)
        self._shell = Shell(
            self.controller, self.store, self, self, self._questions.append, self.actions.extend
        )
        stored = [
            self._calls.recall(each, self.store.configs.unpack(each.patch)) for each in self.store.trials()
        ]
        self.handle(*stored, events.ClusterChanged({"CPU": 8 * STEP}, 3))

    def handle(self, *batch, after=0.0):
        """One tick, and then more until the trial policy has answered everything."""
        self.now += after
        while True:
            self.exit = self._shell.tick(batch, self.now) or self.exit
            check_controller(self.controller, self.settings)
            if not self._questions or self.policy.schedules:
                return
            batch = [event for question in self._questions for event in self._calls.answer(question)]
            self._questions.clear()

    def get(self, timeout):
        """The next question, for a policy that schedules. The test takes that policy's steps itself."""
        while True:
            orders, self._orders[:] = self._orders.copy(), []
            self.handle(*orders)
            if self._questions:
                return self._questions.pop(0)
            if not self.advance():
                raise queue.Empty

    def advance(self):
        """A subclass makes something happen in the cluster. False if nothing can."""
        return False

    def grant(self, *nodes, shape=0, ready=True, trial=None):
        self._leases += 1
        places = tuple(Place(node, f"ray-{node}") for node in nodes or "a")
        self.handle(LeaseGranted(self._leases, shape, places, trial))
        slot = self.slots[self._leases]
        if ready:
            slot.ready()
        return slot

    def steer(self, options=None, **changed):
        """The next revision of the job's controls."""
        self.controls = replace(self.controls, revision=self.controls.revision + 1, **changed)
        self.handle(Steered(self.controls, replace(self.settings.options, **options or {})))

    def shown(self, kind):
        return [each for each in self.actions if isinstance(each, kind)]

    @property
    def wanted(self):
        return {shape: wanted for shape, (_, wanted) in self.job.demands.items()}

    @property
    def trials(self):
        return ty.load(self.path).trials

    # As `Slots` and as `Job`

    def open(self, action):
        self.slots.setdefault(action.slot, DrivenSlot(self, action.slot)).opened = action

    def assign(self, action):
        self.slots[action.slot].tasks += action.tasks

    def send(self, action):
        self.slots[action.slot].commands += action.commands

    def close(self, slot):
        self.slots[slot].is_closed = True

    def update(self, state):
        self.job = state

    def release(self, lease):
        self.released.append(lease)

    def report_fault(self, ray_id, problem):
        self.faults.append((ray_id, problem))


class DrivenSlot:
    """Its methods say what the slot's worker would, about the first of its tasks."""

    def __init__(self, sweep, lease):
        self._sweep, self.lease = sweep, lease
        self.opened: act.OpenSlot
        self.tasks, self.commands, self.is_closed = [], [], False

    def ready(self):
        ranks = [m.Ready("ip", 1)] * (len(self.opened.places) if self.opened.layout.replicated else 1)
        self._sweep.handle(events.SlotReady(self.lease, self.opened.generation, ranks))

    def say(self, *messages, rank=0):
        self._sweep.handle(events.SlotMessages(self.lease, self.opened.generation, rank, messages))

    def start(self):
        self.say(m.Started(*self.tasks[0][:2], self._sweep.now))
        return self

    def reported(self, score, saves=False, **fields):
        """With a score of None, the report lacks the sweep's metric."""
        checkpoint = None
        if saves:
            (incoming := self._sweep.path / "incoming").mkdir(exist_ok=True)
            checkpoint = f"incoming/{Path(tempfile.mkdtemp(dir=incoming)).name}"
            (self._sweep.path / checkpoint / "m").write_text(str(score))
        metrics = json.dumps({"test": 0} if score is None else {"m": score})
        return m.Reported(*self.tasks[0][:2], self._sweep.now, metrics, score, checkpoint, **fields)

    def report(self, score, saves=False, **fields):
        self.say(self.reported(score, saves, **fields))
        return self

    def end(self, outcome=m.Outcome.COMPLETED, error="", seconds=1.0):
        ended = m.Ended(*self.tasks.pop(0)[:2], self._sweep.now, outcome, error, seconds)
        for rank in range(len(self.opened.places) if self.opened.layout.replicated else 1):
            self.say(ended, rank=rank)

    def broke(self, breakage, error="", rank=0, trial=None):
        self._sweep.handle(events.SlotBroke(self.lease, self.opened.generation, rank, breakage, error, trial))
