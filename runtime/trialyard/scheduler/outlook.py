"""One tick's view of the near future: rooms and shares once its promises are kept."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from trialyard.model.quantities import Amounts
from trialyard.model.slots import Order
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.room import Piece, Room
from trialyard.scheduler.state import Ask, Job, Lease, NodeState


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
    """While it is open, the pool offers only what is free both now and then, so no grant breaks a promise."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._future: dict[str, Room] = {}
        self._charges: list[tuple[Job, Amounts, int]] = []
        self._promised: list[Ask] = []
        self.holds: dict[str, list[Hold]] = {}
        self.taken: dict[Lease, set[int]] = {}
        """The pieces that have been promised to someone."""
        self.marks: dict[Lease, Mark] = {}
        for lease in ledger.ending:
            leaving = (piece for index, piece in enumerate(lease.pieces) if index not in lease.keep)
            self.move([piece for piece in leaving if piece.node not in lease.lost], 1)

    @property
    def differs(self) -> bool:
        return bool(self._future)

    def room(self, name: str) -> Room | None:
        node = self._ledger.nodes[name]
        return (self._future.get(name) or node.offered()) if node.state == NodeState.ALIVE else None

    def move(self, pieces: Iterable[Piece], sign: int) -> None:
        """Frees (1) or fills (-1) room in the future."""
        for name, bundle, devices in pieces:
            if room := self.room(name):
                self._future[name] = (room.give if sign > 0 else room.take)(bundle, devices)
                self._offer(name)

    def booked(self, pieces: Iterable[Piece], sign: int) -> None:
        """Follows a change that the ledger has made in the present."""
        self.move([piece for piece in pieces if piece.node in self._future], sign)

    def keep_free_part(self, leaving: list[Piece], placement: Iterable[Piece]) -> None:
        """Holds what the placement needs beyond `leaving`, without counting on the rest of `leaving`."""
        before = {piece.node: self.room(piece.node) for piece in (*leaving, *placement)}
        self.move(leaving, 1)
        self.move(placement, -1)
        for name, room in before.items():
            if room:
                self._future[name] = room.meet(self._future[name])
                self._offer(name)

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

    @contextmanager
    def showing(self, rooms: dict[str, Room] | None = None) -> Iterator[set[str]]:
        """Puts other rooms in the pool for a moment, by default the future's. Yields the nodes to reset."""
        rooms = self._future if rooms is None else rooms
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
        for name in self._future:
            self._ledger.offer(self._ledger.nodes[name])

    def _offer(self, name: str) -> None:
        now = self._ledger.nodes[name].offered()
        self._ledger.pool.set(name, now.meet(self._future[name]) if name in self._future else now)
