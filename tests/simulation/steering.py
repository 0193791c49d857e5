"""The users of the fault simulation as they steer their jobs, attached or submitted."""

from dataclasses import replace

from simulation.scenario import MOST_ADDED, is_feasible
from trialyard.model.errors import TrialyardError
from trialyard.model.job_updates import Change
from trialyard.scheduler import events

CHANGES = ("pause", "priority", "queue", "concurrency", "samples", "trial")


class Steering:
    def __init__(self, world, manager, whole):
        self._world, self._manager, self._whole = world, manager, whole

    def steer(self, user):
        manager = self._manager
        if not (manager.up and (job := manager.core.by_key.get(user.key))):
            return
        what = self._world.random.choice(CHANGES)
        try:
            manager.apply(events.JobSteered(job.number, self._change(what, job, user.sweep)))
        except TrialyardError as error:
            return self._world.note("refused:", error)
        manager.seen[f"steered {what}"] += 1
        if what == "pause":
            self._world.within(0.1, 30, self._carry_on, user.key)

    def undo_pauses(self):
        """Those that outlasted their user's patience, as when the manager was down."""
        if self._world.now > 60:
            for job in list(self._manager.core.ledger.jobs.values()):
                self._carry_on(job.spec.key)

    def _carry_on(self, key):
        job = self._manager.up and self._manager.core.by_key.get(key)
        if job and job.controls.paused and not job.outcome:
            self._manager.apply(events.JobSteered(job.number, Change(paused=False)))

    def _change(self, what, job, sweep):
        random = self._world.random
        match what:
            case "pause":
                return Change(paused=True)
            case "priority":
                return Change(options={"priority": random.choice([0, 5, 9])})
            case "queue":
                return Change(options={"queue": random.choice(self._queues_for(job, sweep))})
            case "concurrency":
                return Change(max_concurrent_trials=random.randint(0, 2))
            case "samples":
                return Change(add_samples=int(job.num_samples < sweep.settings.num_samples + MOST_ADDED))
        sweep.stopped.add(trial := random.randrange(sweep.settings.num_samples))
        return Change(stop_trial=trial)

    def _queues_for(self, job, sweep):
        """Those in which the same requests are feasible, since the simulation must know which trials are."""

        def feasible_in(queue):
            spec = replace(job.spec, options=replace(job.spec.options, queue=queue))
            return [is_feasible(self._whole, spec, layout.request) for layout in sweep.layouts]

        return [name for name in self._whole.ledger.queues if feasible_in(name) == sweep.feasible]
