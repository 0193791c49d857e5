"""A seeded clock, and streams that delay, repeat and lose what is sent on them."""

import heapq
from collections.abc import Callable
from functools import partial
from itertools import count
from random import Random
from typing import Any


class World:
    """Everything that happens is a call scheduled here, so a seed replays exactly."""

    def __init__(self, seed: int, log: Callable[[str], None] | None = None) -> None:
        self.random = Random(seed)
        self.now = 0.0
        self.stormy = True
        self.log = log
        self.numbers = count(1)
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []

    def at(self, time: float, action: Callable[..., None], *arguments: Any) -> None:
        call: Callable[[], None] = partial(action, *arguments)
        heapq.heappush(self._agenda, (time, next(self.numbers), call))

    def within(self, least: float, most: float, action: Callable[..., None], *arguments: Any) -> None:
        self.at(self.now + self.random.uniform(least, most), action, *arguments)

    def step(self) -> None:
        self.now, _, action = heapq.heappop(self._agenda)
        action()

    def mishap(self, chance: float) -> bool:
        return self.stormy and self.random.random() < chance

    def note(self, *parts: object) -> None:
        if self.log:
            self.log(f"{self.now:8.3f} {' '.join(map(str, parts))}")


class End:
    """One end of a stream. As with gRPC, order is kept, and a message is lost only with its stream."""

    peer: "End"

    def __init__(
        self, world: World, on_message: Callable[["End", Any], None], on_close: Callable[["End"], None]
    ) -> None:
        self._world, self._on_message, self._on_close = world, on_message, on_close
        self.open = True
        self._cut = False
        self._last_arrival = 0.0

    def send(self, message: object) -> None:
        world = self._world
        if self.open and not self._cut and world.mishap(0.02):
            self.cut()
        if self.open and not self._cut:
            for _ in range(1 + world.mishap(0.05)):
                world.at(self._next_arrival(), self.peer._receive, message)

    def close(self) -> None:
        """The peer first gets what was already sent, which may be after a newer stream has opened."""
        if self.open and not self._cut:
            self._world.at(self._next_arrival(), self.peer._notice_close)
        self.open = False

    def cut(self, seconds: float = 1.0) -> None:
        """Nothing more passes either way. Each end finds out by itself, within `seconds`."""
        for end in (self, self.peer):
            end._cut = True
            self._world.within(0, seconds, end._notice_close)

    def _next_arrival(self) -> float:
        world = self._world
        delay = world.random.uniform(0.5, 4) if world.mishap(0.04) else world.random.uniform(0.001, 0.02)
        self._last_arrival = max(self._last_arrival, world.now + delay)
        return self._last_arrival

    def _receive(self, message: object) -> None:
        if self.open:
            self._on_message(self, message)

    def _notice_close(self) -> None:
        if self.open:
            self.open = False
            self._on_close(self)
