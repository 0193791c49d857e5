"""Making room: victims are removed until the request fits, then put back wherever they were not needed."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from trialyard.model.quantities import add_into
from trialyard.model.slots import Order
from trialyard.scheduler.claims import Claim, Ground, Harm, Victim
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.outlook import Hold, Mark, Outlook
from trialyard.scheduler.placement import Placement
from trialyard.scheduler.quota import add_use, excess
from trialyard.scheduler.state import Ask, Job, Use, amounts_of

_OTHER_ORDERS = 8


class Way(NamedTuple):
    """A placement, proven to exist once the victims are gone."""

    placement: Placement
    victims: list[Victim]

    @property
    def harm(self) -> Harm:
        return max((victim.harm for victim in self.victims), default=Harm.LEAVING)


class RoomMaker:
    """Searches the outlook's future on behalf of one claim. `locate` places its request in the pool."""

    def __init__(
        self, ledger: Ledger, outlook: Outlook, claim: Claim, locate: Callable[[], Placement | None]
    ) -> None:
        self._ledger, self._outlook, self._claim, self._locate = ledger, outlook, claim, locate
        self._uses = {q: Use(dict(q.claimed.total), dict(q.claimed.firm)) for q in ledger.queues.values()}
        self._job_uses: dict[Job, dict[str, int]] = {}
        self._altered: set[str] = set()
        self._passed_over = False

    def find(self, candidates: list[Victim]) -> Way | None:
        with self._outlook.showing() as self._altered:
            way = self._try(candidates)
            if way is None and self._passed_over:
                # Victims on the wrong nodes may have used up all that a giver can be asked for.
                way = next(filter(None, map(self._try, _node_by_node(candidates))), None)
            return way

    def stand_ins(self, candidates: list[Victim]) -> list[Victim]:
        """The running slots of which any one would do."""
        enough = []
        with self._outlook.showing() as self._altered:
            for victim in candidates:
                if victim.harm == Harm.RECALL and self._allowed(victim):
                    self._move(victim, 1)
                    enough += [victim] if self._fit() else []
                    self._move(victim, -1)
        return enough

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
        queue_use = self._uses[giver.queue].total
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
        add_use(self._uses[giver.queue], giver, amounts, -sign)


def _node_by_node(candidates: list[Victim]) -> Iterator[list[Victim]]:
    by_node = defaultdict(list)
    for victim in candidates:
        by_node[victim.pieces[0].node].append(victim)
    groups = sorted(by_node.values(), key=len, reverse=True)
    for start in range(min(len(groups), _OTHER_ORDERS)):
        yield [victim for group in groups[start:] + groups[:start] for victim in group]


def commit(outlook: Outlook, ask: Ask, claim: Claim, way: Way) -> bool:
    """Keeps the way's room for the ask and marks its victims. Returns whether it will be slow to come."""
    nodes = dict.fromkeys(piece.node for piece in way.placement)
    slow = way.harm >= Harm.RECALL or any(hold.slow for name in nodes for hold in outlook.holds.get(name, ()))
    for name in nodes:
        outlook.holds.setdefault(name, []).append(Hold(ask, claim.guaranteed, slow))
    if way.harm == Harm.WAIT:
        # Nobody is disturbed for room that may be days away.
        outlook.keep_free_part([piece for victim in way.victims for piece in victim.pieces], way.placement)
        return True
    for victim in way.victims:
        lease = victim.lease
        taken = outlook.taken.setdefault(lease, set())
        indexes = [
            i for i in (range(len(lease.pieces)) if victim.whole else victim.indexes) if i not in taken
        ]
        taken.update(indexes)
        pieces = tuple(lease.pieces[index] for index in indexes)
        outlook.move(pieces, 1)
        outlook.charge(lease.job, amounts_of(pieces), -1)
    outlook.move(way.placement, -1)
    recalled = {victim.lease for victim in way.victims if victim.harm == Harm.RECALL}
    for victim in way.victims:
        # A trial is interrupted only once the room depends on nothing slower.
        if way.harm < Harm.RECALL or victim.harm not in (Harm.SHRINK, Harm.EVICT):
            kept = outlook.taken[victim.lease]
            if victim.whole or (0 not in kept and victim.lease not in recalled):
                outlook.mark(victim.lease, _mark(victim, kept))
    return slow


def _mark(victim: Victim, taken: set[int]) -> Mark:
    lease = victim.lease
    if not victim.whole:
        return Mark(
            Order.EVICT, True, tuple(index for index in range(len(lease.pieces)) if index not in taken)
        )
    if victim.ground == Ground.PRECEDENCE and lease.job.spec.adaptive:
        return Mark(Order.EVICT, True)
    return Mark(Order.PAUSE if victim.harm == Harm.RECALL else Order.RETURN)
