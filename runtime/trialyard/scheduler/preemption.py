"""Making room: victims are removed until the request fits, then put back wherever they were not needed."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from trialyard.model.quantities import add_into
from trialyard.model.slots import Order
from trialyard.scheduler.claims import Claim, Ground, Harm, Victim
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.outlook import Hold, Mark, Outlook
from trialyard.scheduler.placement import Placement
from trialyard.scheduler.quota import add_use, excess
from trialyard.scheduler.room import Piece
from trialyard.scheduler.state import Ask, Job, Queue, Use, amounts_of

_OTHER_ORDERS = 8


class Way(NamedTuple):
    """A placement, proven to exist once the victims are gone."""

    placement: Placement
    victims: list[Victim]
    later: bool = False
    """It counts on what the slots that were recalled for others will leave."""

    @property
    def slow(self) -> bool:
        return self.later or self.harm >= Harm.RECALL

    @property
    def harm(self) -> Harm:
        return max((victim.harm for victim in self.victims), default=Harm.LEAVING)


class RoomMaker:
    """Searches the outlook's future on behalf of one claim. `locate` places its request in the pool."""

    def __init__(
        self, ledger: Ledger, outlook: Outlook, claim: Claim, locate: Callable[[], Placement | None]
    ) -> None:
        self._ledger, self._outlook, self._claim, self._locate = ledger, outlook, claim, locate
        self._uses: dict[Queue, Use] = {}
        self._job_uses: dict[Job, dict[str, int]] = {}
        self._queue_uses: dict[Queue, dict[str, int]] = {}
        self._altered: set[str] = set()
        self._passed_over = False

    def find(self, candidates: list[Victim]) -> Way | None:
        if not self._outlook.forks:
            return self._search(candidates, later=False)
        if way := self._search([victim for victim in candidates if victim.harm < Harm.RECALL], later=False):
            return way
        way = self._search(candidates, later=True)
        return way._replace(later=True) if way else None

    def _search(self, candidates: list[Victim], later: bool) -> Way | None:
        with self._showing(later):
            way = self._try(candidates)
            if way is None and self._passed_over:
                # Victims on the wrong nodes may have used up all that a giver can be asked for.
                way = next(filter(None, map(self._try, _node_by_node(candidates))), None)
            return way

    def stand_ins(self, candidates: list[Victim]) -> list[Victim]:
        """The running slots of which any one would do."""
        enough = []
        with self._showing(later=True):
            for victim in candidates:
                if victim.harm == Harm.RECALL and self._allowed(victim):
                    self._move(victim, 1)
                    enough += [victim] if self._fit() else []
                    self._move(victim, -1)
        return enough

    @contextmanager
    def _showing(self, later: bool) -> Iterator[None]:
        self._uses = self._outlook.uses(later)
        with self._outlook.showing(self._outlook.rooms(later)) as self._altered:
            yield

    def _try(self, candidates: list[Victim]) -> Way | None:
        removed: list[Victim] = []
        placement = self._fit()
        for victim in candidates:
            if placement:
                break
            if self._allowed(victim):
                self._move(victim, 1)
                removed.append(victim)
                placement = self._fit()
            else:
                self._passed_over = True
        if placement:
            placement, removed = self._put_back(placement, removed)
        for victim in removed:
            self._move(victim, -1)
        return Way(placement, removed) if placement else None

    def _put_back(self, placement: Placement, removed: list[Victim]) -> tuple[Placement, list[Victim]]:
        needed: list[Victim] = []
        for victim in reversed(removed):
            if not any(other.lease is victim.lease and other.whole for other in needed):
                self._move(victim, -1)
                if still := self._fit():
                    placement = still
                    continue
                self._move(victim, 1)
            needed.append(victim)
        return placement, needed

    def _allowed(self, victim: Victim) -> bool:
        """Whether its ground still holds, now that its job and queue have given what they have."""
        giver, amounts = victim.lease.job, amounts_of(victim.pieces)
        queue_use = self._queue_uses.get(giver.queue, giver.queue.claimed.total)
        if victim.ground == Ground.STARVING:
            return not self._claim.shielded(giver.queue, amounts, queue_use)
        job_use = self._job_uses.get(giver, giver.claimed)
        return self._claim.ground(giver, amounts, job_use, queue_use) >= victim.ground

    def _fit(self) -> Placement | None:
        job, capacity = self._claim.job, self._ledger.line.capacity
        if excess(job.queue, job.spec.adaptive, self._claim.amounts, self._uses, capacity):
            return None
        return self._locate()

    def _move(self, victim: Victim, sign: int) -> None:
        pool, giver, amounts = self._ledger.pool, victim.lease.job, amounts_of(victim.pieces)
        for name, bundle, devices in victim.pieces:
            if room := pool.rooms.get(name):
                pool.set(name, (room.give if sign > 0 else room.take)(bundle, devices))
                self._altered.add(name)
        add_into(self._job_uses.setdefault(giver, dict(giver.claimed)), amounts, -sign)
        add_into(self._queue_uses.setdefault(giver.queue, dict(giver.queue.claimed.total)), amounts, -sign)
        add_use(self._uses[giver.queue], giver, amounts, -sign)


def _node_by_node(candidates: list[Victim]) -> Iterator[list[Victim]]:
    by_node = defaultdict(list)
    for victim in candidates:
        by_node[victim.pieces[0].node].append(victim)
    groups = sorted(by_node.values(), key=len, reverse=True)
    for start in range(min(len(groups), _OTHER_ORDERS)):
        yield [victim for group in groups[start:] + groups[:start] for victim in group]


def commit(outlook: Outlook, ask: Ask, claim: Claim, way: Way) -> None:
    """Keeps the way's room for the ask, and marks its victims."""
    for name in dict.fromkeys(piece.node for piece in way.placement):
        outlook.holds.setdefault(name, []).append(Hold(ask, claim.guaranteed, way.slow))
    leaving = [(victim.lease.job, _take(outlook, victim)) for victim in way.victims]
    pieces = [piece for _, each in leaving for piece in each]
    if way.harm == Harm.WAIT:
        # Nobody is disturbed for room that may be days away.
        outlook.exchange_later(pieces, way.placement, sure=False)
        return
    for giver, given in leaving:
        outlook.charge(giver, amounts_of(given), -1)
    if way.slow:
        outlook.exchange_later(pieces, way.placement, sure=True)
        for giver, given in leaving:
            outlook.linger(giver, amounts_of(given), 1)
        outlook.linger(claim.job, claim.amounts, -1)
    else:
        outlook.move(pieces, 1)
        outlook.move(way.placement, -1)
    whole = {victim.lease for victim in way.victims if victim.whole}
    for victim in way.victims:
        mark = _mark(victim, outlook.taken[victim.lease])
        # A trial is interrupted only once the room depends on nothing slower.
        premature = way.slow and mark.order == Order.EVICT and victim.harm != Harm.LEAVING
        if not premature and (victim.whole or victim.lease not in whole):
            outlook.mark(victim.lease, mark)


def _take(outlook: Outlook, victim: Victim) -> tuple[Piece, ...]:
    """The victim's pieces that nobody had been promised yet."""
    lease = victim.lease
    taken = outlook.taken.setdefault(lease, set())
    indexes = [i for i in (range(len(lease.pieces)) if victim.whole else victim.indexes) if i not in taken]
    taken.update(indexes)
    return tuple(lease.pieces[index] for index in indexes)


def _mark(victim: Victim, taken: set[int]) -> Mark:
    lease = victim.lease
    if not victim.whole:
        return Mark(
            Order.EVICT, True, tuple(index for index in range(len(lease.pieces)) if index not in taken)
        )
    if victim.ground == Ground.PRECEDENCE and lease.job.spec.adaptive:
        return Mark(Order.EVICT, True)
    return Mark(Order.PAUSE if victim.harm == Harm.RECALL else Order.RETURN)
