"""The order in which one pass serves the pending queue, while its grants keep changing that order."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from itertools import count

from trialyard.scheduler.pending import PendingQueue, SchedulingClass
from trialyard.scheduler.state import Ask, Queue

Source = SchedulingClass | tuple[Ask, bool]
"""A scheduling class, which stands for its first ask, or a key of `Carryover.nominations`."""
Turn = tuple[tuple[int, ...], tuple[float, ...]]
"""The sort keys that count before the queue's and the user's share, and those that count after.
The lowest goes first."""

_User = tuple[Queue, str]
_Entry = tuple[Turn, int, Source, Ask]


class Line:
    """Each user has a heap of their own in each queue. In a single heap, every grant would move the share of
    its queue and its user, and so put all their entries out of date.
    """

    def __init__(
        self,
        pending: PendingQueue,
        sources: Iterable[Source],
        turn_of: Callable[[Source], tuple[Turn, Ask] | None],
    ) -> None:
        self._pending, self._turn_of, self._ties = pending, turn_of, count()
        self._heaps: dict[_User, list[_Entry]] = {}
        for source in sources:
            self._enter(source)
        self._sort_users()

    def pop(self, skips: Callable[[Source, Ask], bool]) -> tuple[Source, Ask] | None:
        """The first source and its ask. Those that `skips` is true of leave the line for this pass."""
        while self._users:
            heap = self._heaps[user := heapq.heappop(self._users)[1]]
            drawn, _, source, _ = heapq.heappop(heap)
            found = self._turn_of(source)
            # A grant may have moved the job's share since, so that the source has fallen behind.
            if found and found[0] > drawn:
                self._push(found[0], source, found[1])
                found = None
            while heap and skips(*heap[0][2:]):
                heapq.heappop(heap)
            if heap:
                heapq.heappush(self._users, self._place_of(user))
            if found and not skips(source, found[1]):
                return source, found[1]
        return None

    def put_back(self, source: Source) -> None:
        """The source has been served, which has moved shares, and may want more."""
        self._enter(source)
        self._sort_users()

    def asks(self) -> Iterator[Ask]:
        return (entry[-1] for heap in self._heaps.values() for entry in heap)

    def keep_only(self, is_kept: Callable[[Ask], bool]) -> None:
        """The other sources leave the line for this pass."""
        for heap in self._heaps.values():
            heap[:] = sorted([entry for entry in heap if is_kept(entry[-1])])
        self._sort_users()

    def _enter(self, source: Source) -> None:
        if found := self._turn_of(source):
            self._push(found[0], source, found[1])

    def _push(self, turn: Turn, source: Source, ask: Ask) -> None:
        heap = self._heaps.setdefault((ask.job.queue, ask.job.user), [])
        heapq.heappush(heap, (turn, next(self._ties), source, ask))

    def _sort_users(self) -> None:
        if len(self._heaps) > 1:
            queues = {queue for queue, _ in self._heaps}
            self._queue_shares = {queue: self._pending.queue_share(queue) for queue in queues}
        self._users = sorted([self._place_of(user) for user, heap in self._heaps.items() if heap])

    def _place_of(self, user: _User) -> tuple[tuple[object, ...], _User]:
        if len(self._heaps) == 1:  # With nobody to compare with, no share need be worked out.
            return (), user
        (precedence, seniority), tie, _, _ = self._heaps[user][0]
        return (
            precedence,
            self._queue_shares[user[0]],
            self._pending.user_share(*user),
            seniority,
            tie,
        ), user
