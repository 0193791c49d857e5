"""The administrator of the fault simulation, who changes the cluster's file while jobs run."""

from dataclasses import replace

from simulation.invariants import require
from simulation.scenario import HALF_LIVES, MAX_DRIVERS, TIME_LIMITS
from trialyard.model.errors import InvalidRequestError
from trialyard.model.quantities import CPU, STEP
from trialyard.model.queues import QueueConfig

RELOADS = ("limit", "user_limit", "max_trial_time", "guarantee", "removal", "cluster settings")
_UNDONE_AT, _UNTIMED_AT = 25, 40


class Reloads:
    """No reload allows more than the first file, since the simulation must know which trials are feasible."""

    def __init__(self, world, manager):
        self._world, self._manager, self._first = world, manager, manager.configured

    def reload(self):
        manager = self._manager
        if not manager.up:
            return
        what, ledger = self._world.random.choice(RELOADS), manager.core.ledger
        changed, before = self._changed(what, manager.configured), _settings(ledger)
        is_harmful = any(
            not job.outcome and job.queue.name not in changed.queues for job in ledger.jobs.values()
        )
        try:
            manager.configure(changed)
        except InvalidRequestError:
            require(is_harmful and _settings(ledger) == before, "a reload is refused wrongly, or in part")
            manager.seen["reloads refused"] += 1
        else:
            manager.seen[f"reloaded {what}"] += 1

    def undo(self):
        """In the end the time limits go too, since a trial that is always retried might never fit in one."""
        now, wanted = self._world.now, self._first
        if now > _UNTIMED_AT:
            untimed = {name: replace(each, max_trial_time=0) for name, each in wanted.queues.items()}
            wanted = replace(wanted, queues=untimed)
        if now > _UNDONE_AT and self._manager.configured != wanted:
            self._manager.configure(wanted)

    def _changed(self, what, configured):
        random, queues = self._world.random, dict(configured.queues)
        name = random.choice([each for each in queues if each != "idle"])
        queue, first = queues[name], self._first.queues[name]
        match what:
            case "limit" | "user_limit":
                units = max(random.randint(1, 3) * STEP, first.guarantee.get(CPU, 0))
                lowered = getattr(first, what) | {CPU: min(units, getattr(first, what).get(CPU, units))}
                queues[name] = replace(queue, **{what: lowered})
            case "max_trial_time":
                queues[name] = replace(queue, max_trial_time=random.choice([0, *TIME_LIMITS]))
            case "guarantee":
                queues["idle"] = QueueConfig(guarantee={CPU: random.randint(1, 2) * STEP})
            case "removal":
                unguaranteed = [
                    key for key, each in queues.items() if key != "default" and not each.guarantee
                ]
                queues.pop(random.choice(unguaranteed or ["idle"]), None)
            case _:
                drivers, half_life = random.choice(MAX_DRIVERS), random.choice(HALF_LIVES)
                return replace(configured, max_drivers=drivers, half_life=half_life)
        return replace(configured, queues=queues)


def _settings(ledger):
    queues = {name: (queue.config, queue.retired) for name, queue in ledger.queues.items()}
    return queues, ledger.max_drivers, ledger.half_life
