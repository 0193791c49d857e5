"""The scheduling core with a fake clock, and stand-ins for its drivers that move only when told.

Every event and tick is followed by a check of the invariants.
"""

import json
from collections import Counter
from dataclasses import replace

from simulation.invariants import Auditor
from trialyard.executor.speed_meter import SpeedMeter
from trialyard.model.options import resolve_options
from trialyard.model.quantities import STEP, parse_amounts, plain, total_of
from trialyard.model.queues import parse_queues
from trialyard.model.request import Request
from trialyard.model.resources import layout_of
from trialyard.model.slots import Order, SlotActivity
from trialyard.model.specs import JobSpec, NodeSpec, Owner
from trialyard.rpc.waits import wait_text
from trialyard.scheduler import events
from trialyard.scheduler.core import Core
from trialyard.scheduler.ledger import DEFAULT_MAX_DRIVERS
from trialyard.scheduler.records import restore, rows_for
from trialyard.scheduler.validation import dry_run


def node(name, cpu=1, gpu=0, labels=None, **custom):
    total = {k: v for k, v in parse_amounts({"CPU": cpu, "GPU": gpu, **custom}, name).items() if v}
    return NodeSpec(name, f"ray-{name}", total, labels or {}, gpu_ids=tuple(f"GPU-{i}" for i in range(gpu)))


def gpu_node(name, *gibs, cpu=64):
    """With a GPU of each of these sizes."""
    return replace(node(name, cpu, len(gibs)), gpu_memory_bytes=tuple(int(each * 2**30) for each in gibs))


def request(resources):
    return resources if isinstance(resources, Request) else layout_of(resources).request


class FakeCluster:
    def __init__(self, *nodes, queues=None):
        self.queues = parse_queues(queues)
        self.core = Core(self.queues)
        self.now = 0.0
        self.sweeps = []
        self.store = {}
        self.freed = []
        self._auditor, self._configured = Auditor(), None
        for spec in nodes:
            self.send(events.NodeJoined(spec))

    @property
    def ledger(self):
        return self.core.ledger

    def join(self, *nodes):
        """Many at once, with one check at the end."""
        for spec in nodes:
            self.core.handle(events.NodeJoined(spec), self.now)
        self.tick()

    def handle(self, event):
        self.core.handle(event, self.now)
        self._auditor.check_event(self.core)

    def configure(self, queues=None, max_drivers=DEFAULT_MAX_DRIVERS, half_life=0, past_use=None):
        """A reload. `past_use` has the CPUs of users in the default queue."""
        past = {("default", user): {"CPU": cpus * STEP} for user, cpus in (past_use or {}).items()}
        self.handle(event := events.Configured(parse_queues(queues), max_drivers, half_life, past))
        self.queues, self._configured = event.queues, event
        self.tick()

    def send(self, event):
        self.handle(event)
        return self.tick()

    def tick(self):
        version, decisions = self.core.version, self.core.tick(self.now)
        if self.core.version == version:
            return decisions
        self._auditor.check(self.core, decisions)
        for kind, key, record in rows_for(self.core, decisions, self.now):
            if record is None:
                self.store.pop((kind, key), None)
            else:
                self.store[kind, key] = json.dumps(record)
        self.freed += decisions.freed
        return decisions

    def wait(self, seconds):
        """Time passes, and nobody reports."""
        self.now += seconds
        return self.tick()

    def restart(self, reconnect=True):
        stored = [(kind, json.loads(text)) for (kind, _), text in self.store.items()]
        core, self.now = restore(self.queues, stored)
        self.core, core.sampling_threshold = core, self.core.sampling_threshold
        self._auditor.check_restart(self.core)
        if self._configured:
            self.handle(self._configured)
        if reconnect:
            for each in list(self.ledger.nodes.values()):
                if each.state != "dead":
                    self.handle(events.NodeJoined(each.spec))
            for sweep in self.sweeps:
                sweep.reconnect()
            self.tick()

    def submit(
        self, name, resources=None, trials=1, adaptive=False, pinned=False, user="", rate=None, **options
    ):
        """With `rate`, a function of a trial's size, the job names a progress metric."""
        spec = JobSpec(f"key-{len(self.sweeps)}", name, resolve_options(options), adaptive, pinned)
        spec = replace(spec, progress_metric="samples" if rate else "")
        self.handle(events.JobConnected(spec, Owner(user)))
        sweep = Sweep(self, spec, request(resources), trials, rate)
        self.sweeps.append(sweep)
        sweep.update()
        return sweep

    def run(self, name, resources=None, trials=1, **settings):
        """Submits, and lets everyone react."""
        sweep = self.submit(name, resources, trials, **settings)
        self.settle()
        return sweep

    def clean(self):
        """The agents confirm every lease that has ended."""
        for each in list(self.ledger.nodes.values()):
            if ending := tuple(n for n, lease in each.leases.items() if each.spec.name in lease.uncleaned):
                self.send(events.Cleaned(each.spec.ray_id, ending))

    def settle(self):
        """Everyone obeys until nothing changes. No trial ends, and no time passes."""
        for _ in range(100):
            acted = [sweep.obey() for sweep in self.sweeps]
            if not any(acted) and not self.ledger.ending:
                return
            self.clean()
        raise AssertionError("The core keeps changing its mind.")

    def pass_time(self, seconds):
        for _ in range(int(seconds * 2)):
            self.wait(0.5)
            self.settle()

    def train(self, seconds, step=5):
        """Time passes, in which the trials of jobs with a progress metric report."""
        for _ in range(int(seconds / step)):
            self.wait(step)
            for sweep in self.sweeps:
                sweep.measure()
            self.settle()

    def held_by_user(self):
        """In CPUs."""
        held = Counter()
        for sweep in self.sweeps:
            held[sweep.job.user] += sweep.amounts.get("CPU", 0)
        return dict(held)

    def finish_trials(self, rounds=1, seconds=1):
        """In each round, every trial that is running ends."""
        for _ in range(rounds):
            self.wait(seconds)
            self.settle()
            for sweep, lease in [(each, x) for each in self.sweeps for x in each.running]:
                if lease in sweep.running:
                    sweep.finish(lease)

    def free(self, name):
        free = self.ledger.nodes[name].free
        return plain({key: free.amount(key) for key in self.ledger.nodes[name].spec.total})

    def all_free(self):
        nodes = self.ledger.nodes.items()
        return not self.ledger.leases and all(self.free(name) == plain(n.spec.total) for name, n in nodes)

    def validate(self, resources=None, adaptive=False, **options):
        return dry_run(self.ledger, request(resources), adaptive, resolve_options(options))


class Sweep:
    """A driver with one request shape."""

    def __init__(self, cluster, spec, shape, trials, rate=None):
        self.cluster, self.spec, self.request, self.trials = cluster, spec, shape, trials
        self.number = cluster.core.by_key[spec.key].number
        self.frozen = False
        self.finished = 0
        self._revision = 0
        self._slots = {}
        self.rate, self.restart_seconds = rate, 2
        self._meters, self._attempts = {}, {}
        """By trial, and by lease its `runs` and when that attempt began to make progress."""

    @property
    def job(self):
        return self.cluster.ledger.jobs[self.number]

    @property
    def leases(self):
        return [lease for lease in self.job.leases.values() if not lease.ending]

    @property
    def held(self):
        return len(self.leases)

    @property
    def orders(self):
        return [lease.order for lease in self.leases]

    @property
    def nodes(self):
        """Where each bundle of each lease sits."""
        return [[piece.node for piece in lease.pieces] for lease in self.leases]

    @property
    def sizes(self):
        return [lease.size for lease in self.leases]

    @property
    def amounts(self):
        return plain(total_of(piece.bundle for lease in self.leases for piece in lease.pieces))

    @property
    def refusal(self):
        return "".join(ask.refusal for ask in self.job.asks.values())

    @property
    def endings(self):
        return [lease.ending for lease in self.cluster.freed if lease.job.number == self.number]

    @property
    def running(self):
        return [lease for lease in self.leases if self._slot(lease).state == SlotActivity.RUNNING]

    def wait_reason(self):
        return self.cluster.core.explainer().explain(self.job)

    def why(self):
        return wait_text(self.spec, self.wait_reason()) or None

    def update(self, slots=(), returned=()):
        self.cluster.send(self._updated(slots, returned))

    def reconnect(self):
        self.cluster.handle(events.JobConnected(self.spec))
        self.cluster.handle(self._updated([self._slot(lease) for lease in self.leases], ()))

    def obey(self):
        """Starts trials in the slots that it may, and gives up the rest. Returns whether it did anything."""
        if self.frozen:
            return False
        slots, returned = [], []
        pending = self.trials - len(self.running)
        for lease in self.leases:
            slot = self._slot(lease)
            if slot.state == SlotActivity.RUNNING:
                returned += [lease.id] * (lease.order == Order.EVICT)
            elif lease.order >= Order.RETURN or pending <= 0:
                returned.append(lease.id)
            elif lease.order == Order.KEEP:
                pending -= 1
                slots.append(replace(slot, state=SlotActivity.RUNNING, runs=slot.runs + 1))
            elif slot.state == SlotActivity.STARTING:
                slots.append(replace(slot, state=SlotActivity.IDLE))
        if slots or returned:
            self.update(slots, returned)
        return bool(slots or returned)

    def finish(self, lease=None):
        """A trial ends, by default in the oldest slot. Unless told otherwise, the slot takes the next."""
        lease = lease or self.running[0]
        self.trials -= 1
        self.finished += 1
        slot = self._slot(lease)
        if not self.trials:
            self.cluster.send(events.JobEnded(self.number, "finished"))
        elif lease.order == Order.KEEP and self.trials >= len(self.running):
            self.update([replace(slot, runs=slot.runs + 1)])
        else:
            self.update([replace(slot, state=SlotActivity.IDLE)])
        self.cluster.settle()

    def measure(self):
        """Feeds the driver's own meter. A lease that follows a resize goes on with the same trial."""
        now, slots = self.cluster.now, []
        for lease in self.running if self.rate and self.request.spare and not self.frozen else ():
            slot = self._slot(lease)
            runs, began = self._attempts.get(lease.id, (0, now))
            trial = (
                lease.trial
                if lease.trial is not None and (not runs or runs == slot.runs)
                else len(self._meters)
            )
            meter = self._meters.setdefault(trial, SpeedMeter("samples"))
            if runs != slot.runs:
                self._attempts[lease.id], began = (slot.runs, now), now
                meter.begin(lease.size, now - self.restart_seconds - 5)
            meter.note(self.rate(lease.size) * (now - began), now, now)
            slots.append(replace(slot, trial=trial, speed=meter.speed))
        if any(slot != self._slots[slot.lease] for slot in slots):
            self.update(slots)

    def cancel(self):
        self.cluster.send(events.JobEnded(self.number, "cancelled"))

    def _slot(self, lease):
        return self._slots.get(lease.id) or events.SlotReport(lease.id, SlotActivity.STARTING)

    def _updated(self, slots, returned):
        self._revision += 1
        self._slots |= {slot.lease: slot for slot in slots}
        running = sum(lease.id not in returned for lease in self.running)
        demands = (events.Demand(0, self.request, self.trials),)
        return events.JobUpdated(
            self.number,
            self._revision,
            demands,
            tuple(slots),
            tuple(returned),
            running,
            self.trials - running,
        )
