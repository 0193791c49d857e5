"""One tick's view of the near future: rooms and shares once its promises are kept."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from trialyard.model.quantities import Amounts
from trialyard.model.request import Request
from trialyard.model.slots import Order
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.quota import add_use, excess, plus
from trialyard.scheduler.room import Piece, Room
from trialyard.scheduler.state import Ask, Job, Lease, NodeState, Queue, Use


class Mark(NamedTuple):
    order: Order
    timed: bool = False
    """The grace period runs."""
    keep: tuple[int, ...] = ()


class Hold(NamedTuple):
    """Room on a node that is kept for an ask."""

    ask: Ask
    guaranteed: bool
    slow: bool
    """It waits for trials to end by themselves."""


class Outlook:
    """Two futures: soon, once leases that are ending or being interrupted are gone, and later, once the
    recalled ones are too. That may be days, so what they will leave is never counted on for soon.

    While it is open, the pool offers only what is free both now and soon, so no grant delays a promise.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._soon: dict[str, Room] = {}
        self._later: dict[str, Room] = {}
        self._lingering: dict[Queue, Use] = {}
        """What each queue will still use soon, beyond what it is charged for later."""
        self._charges: list[tuple[Job, Amounts, int]] = []
        self._promised: list[Ask] = []
        self.forks = False
        """Whether soon and later may differ."""
        self.holds: dict[str, list[Hold]] = {}
        self.taken: dict[Lease, set[int]] = {}
        """The pieces that have been promised to someone."""
        self.marks: dict[Lease, Mark] = {}
        self._looked = False

    @property
    def differs(self) -> bool:
        return bool(self._later or self._ledger.ending)

    def frees_room_for(self, request: Request, later: bool) -> bool:
        """Whether a bundle of it would fit on one of the nodes where the future differs."""
        self._look()
        rooms = (*self._soon.values(), *self._later.values()) if later else self._soon.values()
        return any(not room.short(bundle) for bundle in set(request.bundles) for room in rooms)

    def uses(self, later: bool) -> dict[Queue, Use]:
        """A copy of what every queue will use."""
        uses = {}
        for queue in self._ledger.queues.values():
            more = Use() if later else self._lingering.get(queue, Use())
            uses[queue] = Use(plus(queue.claimed.total, more.total), plus(queue.claimed.firm, more.firm))
        return uses

    def allows(self, job: Job, amounts: Amounts) -> bool:
        """Whether the quotas would hold now, soon and later, if the job were granted these amounts."""
        ledger, queue, adaptive = self._ledger, job.queue, job.spec.adaptive
        if ledger.excess(queue, adaptive, amounts):
            return False
        return not (self.forks and excess(queue, adaptive, amounts, self.uses(False), ledger.line.capacity))

    def move(self, pieces: Iterable[Piece], sign: int) -> None:
        """Frees (1) or fills (-1) room in both futures."""
        self._look()
        for name, bundle, devices in pieces:
            if self._track(name):
                for rooms in (self._soon, self._later):
                    rooms[name] = (rooms[name].give if sign > 0 else rooms[name].take)(bundle, devices)
                self._offer(name)

    def booked(self, pieces: Iterable[Piece], sign: int) -> None:
        """Follows a change that the ledger has made in the present."""
        if self._looked:
            self.move([piece for piece in pieces if piece.node in self._later], sign)

    def exchange_later(self, leaving: Sequence[Piece], placement: Sequence[Piece], sure: bool) -> None:
        """Keeps what the placement needs beyond `leaving`. Only if `sure` may others have what is left."""
        self._look()
        names = [name for name in dict.fromkeys(p.node for p in (*leaving, *placement)) if self._track(name)]
        before = {name: (self._soon[name], self._later[name]) for name in names}
        self.move(leaving, 1)
        self.move(placement, -1)
        for name, (soon, later) in before.items():
            if not sure:
                self._later[name] = later.meet(self._later[name])
            self._soon[name] = soon.meet(self._later[name])
            self._offer(name)
        self.forks |= sure

    def lingering(self, queue: Queue) -> Amounts | None:
        return use.total if (use := self._lingering.get(queue)) else None

    def linger(self, job: Job, amounts: Amounts, sign: int) -> None:
        """Notes that the job's queue gives up (1) or gains (-1) these amounts only later."""
        use = self._lingering.setdefault(job.queue, Use())
        add_use(use, job, amounts, sign)
        use.total, use.firm = ({k: v for k, v in each.items() if v > 0} for each in (use.total, use.firm))

    def charge(self, job: Job, amounts: Amounts, sign: int) -> None:
        self._charges.append((job, amounts, sign))
        self._ledger.line.charge(job, amounts, sign)

    def promise(self, ask: Ask) -> None:
        ask.promised += 1
        self._promised.append(ask)
        self.charge(ask.job, ask.amounts, 1)

    def mark(self, lease: Lease, mark: Mark) -> None:
        if lease not in self.marks or mark.order >= self.marks[lease].order:
            self.marks[lease] = mark

    def rooms(self, later: bool) -> dict[str, Room]:
        """Of the nodes where the future differs from the present."""
        self._look()
        return self._later if later else self._soon

    @contextmanager
    def showing(self, rooms: dict[str, Room]) -> Iterator[set[str]]:
        """Puts other rooms in the pool for a moment. Yields the nodes to reset."""
        altered = set(rooms)
        for name, room in rooms.items():
            self._ledger.pool.set(name, room)
        yield altered
        for name in sorted(altered):
            self._offer(name)

    def close(self) -> None:
        for ask in self._promised:
            ask.promised = 0
        for job, amounts, sign in reversed(self._charges):
            self._ledger.line.charge(job, amounts, -sign)
        for name in self._later:
            self._ledger.offer(self._ledger.nodes[name])

    def _look(self) -> None:
        """Frees the room of ending leases in both futures. A pass in which all fits never needs to."""
        if self._looked:
            return
        self._looked = True
        for lease in self._ledger.ending:
            for index, (name, bundle, devices) in enumerate(lease.pieces):
                if index not in lease.keep and name not in lease.lost and self._track(name):
                    self._soon[name] = self._later[name] = self._soon[name].give(bundle, devices)

    def _track(self, name: str) -> bool:
        """False for a node that takes no work."""
        node = self._ledger.nodes[name]
        if name not in self._later and node.state == NodeState.ALIVE:
            self._soon[name] = self._later[name] = node.offered()
        return name in self._later

    def _offer(self, name: str) -> None:
        now = self._ledger.nodes[name].offered()
        self._ledger.pool.set(name, now.meet(self._soon[name]) if name in self._soon else now)
