"""Drives the real scheduler and controller through a seeded storm of faults, then calm until work ends."""

import argparse
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable

from simulation.driver import Driver, User
from simulation.invariants import require
from simulation.manager import Manager
from simulation.network import World
from simulation.nodes import Agent, Ray
from simulation.reloads import Reloads
from simulation.scenario import draw_configuration, draw_machines, draw_sweeps, whole_cluster
from simulation.steering import Steering
from simulation.submitted import Submitter
from trialyard.executor.events import Interrupted
from trialyard.model.quantities import CPU, STEP
from trialyard.rpc.waits import wait_text
from trialyard.scheduler import events
from trialyard.scheduler.state import NodeState

_STORM = 20.0
_CALM = 1000.0
"""Twice what the longest sweeps need, one trial at a time."""


class Simulation:
    def __init__(self, seed: int, log: Callable[[str], None] | None = None) -> None:
        self._world = world = World(seed, log)
        machines, configured = draw_machines(world.random), draw_configuration(world.random)
        queues = dict(configured.queues)
        self._manager, self._ray = manager, ray = Manager(world, configured), Ray()
        self._agents = [Agent(world, manager, ray, each, each is machines[0]) for each in machines]
        sweeps = draw_sweeps(world.random, machines, queues, until=_STORM / 2)
        self._users = [
            (Submitter if each.is_submitted else User)(world, manager, ray, each) for each in sweeps
        ]
        self._steering = Steering(world, manager, whole_cluster(machines, queues))
        self._reloads, self._over = Reloads(world, manager), False
        manager.owners = {each.spec.name: each.owner for each in sweeps}
        for _ in range(world.random.randint(0, 4)):
            world.within(1, _STORM, self._reloads.reload)
        for _ in range(world.random.randint(1, 6)):
            world.within(1, _STORM, self._strike)
        for _ in range(world.random.randint(0, 6)):
            world.within(1, _STORM, self._steering.steer, world.random.choice(self._users))
        for agent in (each for each in self._agents if world.random.random() < 0.5):
            world.within(0, _STORM / 2, agent.report_quiet_gpus, _STORM / 2)
        world.at(_STORM, self._calm)

    def run(self) -> Counter[str]:
        """Returns counts of what happened. Raises if an invariant broke, or if work is left."""
        while not self._over:
            self._world.step()
        require(not any(self._ray.processes.values()), "processes outlive their leases")
        return self._manager.seen

    def _strike(self) -> None:
        random, manager = self._world.random, self._manager
        agent, user = random.choice(self._agents), random.choice(self._users)
        node = manager.core.ledger.nodes.get(agent.spec.name)
        match random.randrange(28):
            case 0 | 1 | 2:
                manager.crash()
            case 3:
                manager.crash()
                self._agents[0].crash()
                for each in self._users:
                    each.crash()
            case 4 | 5:
                agent.crash()
            case 6 | 7:
                user.crash()
            case 8:
                agent.cut_off(random.uniform(1, 15))
            case 9 | 10:
                user.cut_off(random.uniform(1, 15))
            case 11 if manager.up and node and node.state == NodeState.ALIVE:
                manager.apply(events.NodeDrained(agent.spec.name))
            case 12 if manager.up:
                manager.apply(events.OutsideUse({agent.spec.ray_id: {CPU: STEP}}))
            case 13 if manager.up and (job := manager.core.by_key.get(user.key)):
                manager.apply(events.JobEnded(job.number, "cancelled"))
            case 14 | 15 if isinstance(user.driver, Driver):
                user.driver.post(Interrupted())
            case 16 | 17 if isinstance(user.driver, Driver):
                user.driver.suspend(seconds := random.uniform(1, 25))
                for delay in range(3, int(seconds) + 4, 3):
                    self._world.at(self._world.now + delay, self._report_unattended)
            case 18 | 19:
                agent.fill_disk(random.uniform(1, 20), is_noticed=random.random() < 0.7)
            case 20 if isinstance(user.driver, Driver):
                for worker in [each for each in user.driver.slots.workers.values() if each.is_alive][:1]:
                    worker.die()
            case 21 | 22:
                agent.leave()
            case 23 if manager.up:
                manager.stop()
                for each in (*self._agents, *self._users):
                    each.crash()
            case 24 | 25:
                agent.lose_gpu(random.uniform(1, 10))
            case 26 | 27:
                agent.kill_for_memory()

    def _report_unattended(self) -> None:
        drivers = [user.driver for user in self._users if isinstance(user.driver, Driver)]
        leases = [n for each in drivers for n, worker in each.slots.workers.items() if worker.is_unattended]
        if self._manager.up:
            self._manager.apply(events.SlotsUnattended(tuple(leases)))

    def _calm(self) -> None:
        world, manager = self._world, self._manager
        ledger = manager.core.ledger
        world.stormy = False
        if manager.up:
            for node in list(ledger.draining):
                manager.apply(events.NodeDrained(node.spec.name, draining=False))
            if any(node.outside for node in ledger.nodes.values()):
                manager.apply(events.OutsideUse({}))
            self._steering.undo_pauses()
            self._reloads.undo()
            self._over = (
                all(user.done for user in self._users)
                and all(job.outcome for job in ledger.jobs.values())
                and not ledger.leases
                and self._ray.nodes.keys()
                == {ledger.nodes[name].spec.ray_id for name in ledger.pool.free_by_node}
            )
        # Each trial that no nodes can hold fails only when it has waited for more of them to join.
        jobs = ledger.jobs.values()
        waits_for_nodes = max((job.spec.options.node_wait_timeout * job.trials for job in jobs), default=0)
        if world.now > _STORM + _CALM + waits_for_nodes:
            explain = manager.core.explainer().explain
            waits = filter(None, (wait_text(job.spec, explain(job)) for job in ledger.jobs.values()))
            require(False, "work is left long after the last fault", "\n".join(waits))
        world.at(world.now + 1, self._calm)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="simulate-faults", description=__doc__)
    parser.add_argument("count", nargs="?", type=int, help="seeds to run (10,000, or 1 with --seed)")
    parser.add_argument("--seed", type=int, help="the first seed (0)")
    parser.add_argument("--trace", action="store_true", help="print every event and stored lease")
    given = parser.parse_args(arguments)
    count = given.count if given.count is not None else 10_000 if given.seed is None else 1
    if count < 1:
        parser.error("count must be at least 1")
    first, started = given.seed or 0, time.monotonic()
    seen: Counter[str] = Counter()
    for seed in range(first, first + count):
        try:
            seen += Simulation(seed, print if given.trace else None).run()
        except Exception:
            traceback.print_exc()
            print(
                f"Seed {seed} failed. Replay: scripts/simulate-faults --seed {seed} --trace", file=sys.stderr
            )
            return 1
    print(f"{count:,} seeds passed in {time.monotonic() - started:.0f} s.")
    for what, times in sorted(seen.items()):
        print(f"{times:>10,} {what}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
