"""Random histories. `Yard` checks the books after each of their events."""

from dataclasses import replace
from random import Random

import pytest
from support.core import Yard

from trialyard.model.slots import Order
from trialyard.scheduler.events import NodeAbsent, NodeDrained, NodeJoined, OutsideUse
from trialyard.simulator.fault_scenario import draw_machines, draw_queues, draw_request

SEEDS = [*range(60), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(60, 600))]


class History:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.machines = draw_machines(random)
        self.yard = Yard(*self.machines, queues=draw_queues(random))
        for _ in range(random.randint(5, 40)):
            random.choice([self.submit, self.submit, self.react, self.react, self.finish, self.disturb])()

    def active(self):
        return [sweep for sweep in self.yard.sweeps if not sweep.job.outcome and not sweep.refusal]

    def submit(self):
        random = self.random
        if len(self.active()) < 6:
            adaptive = random.random() < 0.6
            self.yard.submit(
                f"sweep-{len(self.yard.sweeps)}",
                draw_request(random, adaptive),
                random.randint(1, 5),
                adaptive,
                queue=random.choice(list(self.yard.queues)),
                priority=random.choice([0, 0, 0, 5, 9]),
                grace_period=4,
            )

    def react(self):
        for sweep in self.active():
            if self.random.random() < 0.7:
                sweep.obey()
        if self.random.random() < 0.7:
            self.yard.clean()
        self.yard.wait(self.random.choice([0, 0.5, 3]))

    def finish(self):
        if running := [(sweep, lease) for sweep in self.active() for lease in sweep.running]:
            sweep, lease = self.random.choice(running)
            sweep.finish(lease)

    def disturb(self):
        yard, random = self.yard, self.random
        spec = random.choice(list(yard.ledger.nodes.values())).spec
        match random.randrange(5):
            case 0:
                yard.send(NodeDrained(spec.name, random.random() < 0.7))
            case 1:
                yard.send(OutsideUse({spec.ray_id: {"CPU": 10_000}}))
            case 2:
                yard.send(NodeAbsent(spec.ray_id))
                yard.send(NodeJoined(replace(spec, ray_id=spec.ray_id + "+")))
            case 3:
                yard.restart()
            case 4 if self.active():
                random.choice(self.active()).cancel()


@pytest.mark.parametrize("seed", SEEDS)
def test_left_alone_the_cluster_comes_to_rest(seed):
    yard = History(seed).yard
    yard.pass_time(40)
    granted = yard.ledger.next_lease
    yard.pass_time(20)
    assert yard.ledger.next_lease == granted
    assert all(lease.order <= Order.RETURN for lease in yard.ledger.leases.values())


@pytest.mark.parametrize("seed", SEEDS)
def test_once_load_stops_every_feasible_job_runs_and_all_is_free_again(seed):
    history = History(seed)
    yard = history.yard
    yard.send(OutsideUse({}))
    for name in yard.ledger.nodes:
        yard.send(NodeDrained(name, draining=False))
    yard.settle()
    while active := history.active():
        assert any(sweep.running for sweep in active), [sweep.why() for sweep in active]
        assert all(sweep.why() for sweep in active if sweep.held < sweep.trials)
        history.finish()
        yard.pass_time(1)
    assert yard.all_free()
