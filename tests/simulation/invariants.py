"""What must hold of the scheduler and of a controller, whatever has happened to them."""

import math
from collections import Counter
from collections.abc import Iterable

from trialyard.executor.states import SlotState, TrialState
from trialyard.model.labels import mismatch
from trialyard.model.quantities import GPU, GPU_MEMORY, STEP, add_into
from trialyard.model.request import STRICT_PACK, STRICT_SPREAD, Request
from trialyard.model.slots import Ending, Order
from trialyard.scheduler.core import Core
from trialyard.scheduler.free_resources import Piece
from trialyard.scheduler.ledger import Decisions, Ledger
from trialyard.scheduler.state import Job, Lease, Node, NodeState, Queue

_Limited = tuple[str, str | None, str]
"""A queue, one of its users or None for all of them, and a resource."""


class BrokenInvariantError(AssertionError):
    """A bug in the scheduler or the controller."""


def require(holds: object, what: str, about: object = "") -> None:
    if not holds:
        raise BrokenInvariantError(f"{what}: {_name(about)}" if about else what)


def check_ledger(core: Core) -> None:
    """Holds after every event and every tick."""
    ledger = core.ledger
    on_node: dict[str, list[tuple[Lease, Piece]]] = {name: [] for name in ledger.nodes}
    for lease in ledger.leases.values():
        require(lease.job.leases.get(lease.id) is lease, "a job has lost track of its lease", lease)
        require(lease.ending or not lease.job.outcome, "an ended job holds a lease", lease)
        require(lease.job.spec.adaptive or _undisturbed(lease), "non-adaptive work is interrupted", lease)
        is_left_alone = lease.ending or lease.is_warned or not lease.order
        require(not lease.job.spec.pinned or is_left_alone, "a reservation is taken", lease)
        for piece in lease.pieces:
            if piece.node not in lease.lost:
                on_node[piece.node].append((lease, piece))
    for name, pieces in on_node.items():
        _check_node(ledger, ledger.nodes[name], pieces)
    _check_shares(ledger)


def check_controller(controller, settings) -> None:
    """Holds after every tick. It goes by the states of trials, and not by the controller's queues."""
    trials, slots = controller.trials.unfinished, controller.slots.open.values()
    in_slots = [task.trial for slot in slots for task in slot.tasks if task.trial in trials]
    placed = [n for n, trial in trials.items() if trial.state in (TrialState.ASSIGNED, TrialState.RUNNING)]
    require(sorted(in_slots) == sorted(placed), "a trial is in no slot, or in two")
    busy, cap = sum(bool(slot.tasks) for slot in slots), controller.trials.settings.max_concurrent_trials
    # After a user has lowered it, the slots above it finish their trials, and must get no more.
    is_draining = controller.steering.applied and all(
        slot.state != SlotState.BUSY or len(slot.tasks) == 1 < slot.world_size for slot in slots
    )
    require(not cap or busy <= cap or is_draining, "more trials run than max_concurrent_trials")
    may_start = not (controller.slots.is_paused or controller.trials.sweep.ended_by or (cap and busy >= cap))
    waiting = {
        each.shape for each in trials.values() if each.state in (TrialState.PENDING, TrialState.PAUSED)
    }
    for slot in slots:
        is_free = slot.state == SlotState.IDLE and slot.order == Order.KEEP and may_start
        require(not (is_free and slot.shape in waiting), "a slot idles while its trials wait", slot.lease)
        require(slot.tasks or slot.order < Order.RETURN, "a slot that is asked back is kept", slot.lease)


class Auditor:
    """Judges the decisions of each tick that was stored. It outlives restarts of the core."""

    def __init__(self) -> None:
        self._granted: dict[int, tuple[object, ...]] = {}
        self._ended: set[int] = set()
        self._drivers: set[tuple[int, int]] = set()
        self._limited: Counter[_Limited] = Counter()
        self._fitted: set[tuple[str, str, Request]] = set()

    def check_restart(self, core: Core) -> None:
        """What the old core had freed but not stored is held again."""
        self._limited = _limited_use(_staying(core.ledger))
        self.check_event(core)

    def check_event(self, core: Core) -> None:
        """A reload may leave more held than a limit allows, but nothing may add to that."""
        check_ledger(core)
        before, self._limited = self._limited, _limited_use(_staying(core.ledger))
        for key in _beyond_limits(core.ledger, self._limited):
            require(self._limited[key] <= before[key], _over_limit(key), key)

    def check(self, core: Core, decisions: Decisions) -> None:
        self.check_event(core)
        newest = max(self._granted, default=0)
        for lease in (*decisions.leases, *decisions.freed):
            grant = (lease.job.spec.key, lease.ask.shape, lease.granted_at, [p.node for p in lease.pieces])
            if lease.id not in self._granted:
                require(lease.id > newest, "a lease number went back", lease)
                if not lease.ending:
                    _check_grant(core.ledger, lease)
                    require(not lease.job.controls.paused, "a paused job is granted a lease", lease)
            require(self._granted.setdefault(lease.id, grant) == grant, "a number was granted twice", lease)
            require(lease.ending or lease.id not in self._ended, "an ended lease came back", lease)
            if lease.ending:
                self._ended.add(lease.id)
        _check_drivers(core.ledger)
        self._check_new_drivers(core.ledger)
        for lease in core.ledger.leases.values():
            if lease.is_warned and not lease.ending:
                _check_warning(core.ledger, lease)
            elif lease.order == Order.EVICT and not lease.keep:
                require(_has_cause(core.ledger, lease), "a trial is evicted for nobody", lease)
        _check_lowered_limits(core.ledger)
        self._check_jobs(core.ledger)

    def _check_new_drivers(self, ledger: Ledger) -> None:
        """Above `max_drivers`, which a reload may have lowered, only a user's first driver is started."""
        driven = {(job, job.hosting.drivers) for job in ledger.with_driver if not job.has_known_request}
        users = Counter(job.user for job, _ in driven)
        new = Counter(job.user for job, number in driven if (job.number, number) not in self._drivers)
        if any(users[user] > 1 for user in new):
            # A user's only driver may have been started after the last one for which there was room.
            alone = sum(users[user] == 1 for user in new)
            require(len(driven) - alone <= ledger.max_drivers, "more drivers run than max_drivers")
        self._drivers = {(job.number, number) for job, number in driven}

    def _check_jobs(self, ledger: Ledger) -> None:
        for job in ledger.jobs.values():
            require(job.outcome or not job.queue.retired, "a job is active in a queue that was removed", job)
            for ask in job.asks.values():
                key = job.spec.key, job.queue.name, ask.request
                require(
                    not (ask.refusal and key in self._fitted), "a request that once fitted is refused", job
                )
                if ask.held:
                    self._fitted.add(key)
            if job.controls.revision:
                self._fitted -= {k for k in self._fitted if k[0] == job.spec.key and k[1] != job.queue.name}


def _staying(ledger: Ledger) -> list[Lease]:
    """Without those that have moved in with their job although the queue had no room."""
    return [lease for lease in ledger.leases.values() if not lease.over_quota]


def _limited_use(leases: Iterable[Lease]) -> Counter[_Limited]:
    use: Counter[_Limited] = Counter()
    for lease in leases:
        job = lease.job
        for piece in lease.pieces:
            for name, units in piece.bundle:
                use[job.queue.name, None, name] += units
                use[job.queue.name, job.user, name] += units
    return use


def _beyond_limits(ledger: Ledger, use: Counter[_Limited]) -> list[_Limited]:
    def limit(queue: str, user: str | None, name: str) -> float:
        config = ledger.queues[queue].config
        return (config.limit if user is None else config.user_limit).get(name, math.inf)

    return [key for key, units in use.items() if units > limit(*key)]


def _over_limit(key: _Limited) -> str:
    return "a queue is over its limit" if key[1] is None else "a user is over the user_limit"


def _check_lowered_limits(ledger: Ledger) -> None:
    live = [lease for lease in _staying(ledger) if not lease.ending]
    beyond = _beyond_limits(ledger, _limited_use(live))
    is_wanted = any(ledger.pending.classes)
    for lease in (each for each in live if not each.job.spec.pinned):
        job = lease.job
        if any(
            q == job.queue.name and u in (None, job.user) and n in lease.ask.amounts for q, u, n in beyond
        ):
            require(lease.order >= Order.RETURN, "a slot may start a trial above a lowered limit", lease)
        elif lease.order == Order.RETURN and not (is_wanted or job.controls.paused or ledger.elastic):
            is_cleared = not all(ledger.nodes[name].takes_work for name in lease.nodes)
            is_cleared |= any(index in ledger.nodes[name].gpu_problems for name, index in lease.gpus)
            require(is_cleared, "a slot is asked back for nobody", lease)


def _check_drivers(ledger: Ledger) -> None:
    driven = [job for job in ledger.jobs.values() if job.hosting and not job.needs_driver]
    require(set(driven) == set(ledger.with_driver), "the drivers are miscounted")
    for job in ledger.awaiting_driver:
        has_one = any(
            (each.user, each.has_known_request) == (job.user, job.has_known_request) for each in driven
        )
        require(has_one or job.leases or not ledger.head, "a user is left without any driver", job)
    for lease in ledger.leases.values():
        require(lease.ending or not lease.job.needs_driver, "a lease waits for no driver", lease)


def _undisturbed(lease: Lease) -> bool:
    return (
        lease.order != Order.EVICT
        and (lease.deadline is None or lease.is_warned)
        and lease.ending not in (Ending.PREEMPTED, Ending.RESIZED, Ending.KILLED)
    )


def _check_node(ledger: Ledger, node: Node, pieces: list[tuple[Lease, Piece]]) -> None:
    free = dict(node.spec.total)
    devices = [STEP] * (free.pop(GPU, 0) // STEP)
    for lease, piece in pieces:
        for name, units in piece.bundle:
            if name != GPU:
                free[name] = free.get(name, 0) - units
                continue
            require(len(set(piece.devices)) == -(-units // STEP), "GPUs do not match their devices", lease)
            for index in piece.devices:
                devices[index] -= min(units, STEP)
    require(min(free.values(), default=0) >= 0, "a node is overbooked", node)
    require(min(devices, default=0) >= 0, "a device is overbooked", node)
    require(
        free == node.free.non_gpu and tuple(devices) == node.free.devices, "free is not total less use", node
    )
    require({lease.id for lease, _ in pieces} == node.leases.keys(), "a node lists the wrong leases", node)
    require(node.state != NodeState.DEAD or not pieces, "a dead node holds a lease", node)
    offered, due = ledger.pool.free_by_node.get(node.spec.name), node.offered()
    if node.state == NodeState.ALIVE and not node.problem:
        agrees = offered and (offered.non_gpu, offered.devices) == (due.non_gpu, due.devices)
        require(agrees, "the pool offers other than what is free", node)
    else:
        require(offered is None, "the pool offers a node that takes no work", node)


def _check_shares(ledger: Ledger) -> None:
    allocated: dict[Queue, dict[str, int]] = {queue: {} for queue in ledger.queues.values()}
    charged: dict[Queue, dict[str, int]] = {queue: {} for queue in ledger.queues.values()}
    by_user: dict[Queue, dict[str, dict[str, int]]] = {queue: {} for queue in ledger.queues.values()}
    unmet = set()
    for job in ledger.jobs.values():
        if not (job.leases or job.asks or job.charged):
            continue
        own: dict[str, int] = {}
        for lease in job.leases.values():
            require(job.asks.get(lease.ask.shape) is lease.ask, "a lease has lost its ask", lease)
            _add(lease.pieces, allocated[job.queue])
            _add(lease.counted(), own, charged[job.queue])
        if own:
            add_into(by_user[job.queue].setdefault(job.user, {}), own)
        require(own == job.charged, "a job's share is not what it holds", job)
        for ask in job.asks.values():
            held = sum(lease.ask is ask and bool(lease.counted()) for lease in job.leases.values())
            require(ask.held == held and not ask.nominated, "an ask miscounts its leases", job)
            if ask.unmet:
                unmet.add(ask)
    waiting = list(ledger.pending.waiting())
    require(len(waiting) == len(unmet) and set(waiting) == unmet, "the queue is not the unmet demand")
    for queue, use in allocated.items():
        agrees = use == queue.allocated.total and charged[queue] == queue.charged.total
        require(agrees, "a queue's use is not what its jobs hold", queue.name)
        agrees = by_user[queue] == queue.charged.by_user
        require(agrees, "a user's share is not what their jobs hold", queue.name)


def _add(pieces: tuple[Piece, ...], *totals: dict[str, int]) -> None:
    for piece in pieces:
        for name, units in piece.bundle:
            for total in totals:
                total[name] = total.get(name, 0) + units


def _check_grant(ledger: Ledger, lease: Lease) -> None:
    request, nodes = lease.ask.request, [piece.node for piece in lease.pieces]
    require(len(request.bundles) <= len(nodes) <= request.largest, "a request is half granted", lease)
    request = request.sized(len(nodes))
    for (name, booked, devices), asked in zip(lease.pieces, map(dict, request.bundles), strict=True):
        node = ledger.nodes[name]
        if memory := asked.pop(GPU_MEMORY, 0):
            asked[GPU] = memory // node.spec.gpu_memory_bytes[devices[0]]
        require(dict(booked) == asked, "the bundles differ", lease)
        require(node.gpu_problems.keys().isdisjoint(devices), "a GPU that has a problem is granted", lease)
    for name in nodes:
        require(not mismatch(request.selector, ledger.nodes[name].spec.labels), "labels do not match", lease)
    spread, ranks = len(set(nodes)), nodes[len(nodes) - request.gang :]
    require(request.strategy != STRICT_PACK or spread == 1, "STRICT_PACK spans nodes", lease)
    require(request.strategy != STRICT_SPREAD or spread == len(nodes), "STRICT_SPREAD shares a node", lease)
    require(not request.colocate or len(set(ranks)) <= 1, "a colocated gang spans nodes", lease)
    require(ranks == list(Counter(ranks).elements()), "ranks are not contiguous per node", lease)


def _check_warning(ledger: Ledger, lease: Lease) -> None:
    is_quiet = all(index in ledger.nodes[name].quiet_since for name, index in lease.gpus)
    require(
        lease.gpus and is_quiet and lease.job.queue.config.idle_gpu_timeout, "a busy lease is warned", lease
    )
    waits = any(ask.job is not lease.job and GPU in ask.amounts for ask in ledger.pending.waiting())
    require(waits, "a lease is warned although nobody waits", lease)


def _has_cause(ledger: Ledger, victim: Lease) -> bool:
    """Only a drain, its own user, its time limit, a higher priority or another queue's guarantee may
    interrupt a trial.
    """
    if victim.job.controls.paused or victim.over_quota or victim in ledger.overdue:
        return True
    if any(ledger.nodes[name].state == NodeState.DRAINING for name in victim.nodes):
        return True
    holder = victim.job
    return any(
        ask.job.priority > holder.priority
        or (ask.job.queue is not holder.queue and ask.amounts.keys() & ask.job.queue.config.guarantee.keys())
        for ask in ledger.pending.waiting()
    )


def _name(about: object) -> str:
    if isinstance(about, Lease):
        return f"lease {about.id} of {about.job.spec.name}, on {about.pieces}"
    return about.spec.name if isinstance(about, Node | Job) else str(about)
