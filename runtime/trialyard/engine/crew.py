"""A slot's hosts, as the driver sees them. Every call to Ray is made on threads of the crew's own."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import ray

from trialyard.engine.driver import Package
from trialyard.engine.group import Group
from trialyard.engine.host import Host, Ready
from trialyard.trial.folders import next_chunk, pieces_of
from trialyard.trial.messages import Command, Event, Setup


class Restore(NamedTuple):
    """Sends a stored checkpoint ahead of its trial's task."""

    trial: int
    folder: Path


Dispatch = Restore | Callable[[int], list[Command]]
"""A function gives the commands of each rank."""


@dataclass(frozen=True)
class Cargo:
    """The code that every slot of a job runs."""

    package: Package
    trainable: Any
    space: Any


class Listener(Protocol):
    """Called on the crew's threads."""

    def ready(self, ranks: list[Ready] | None) -> None:
        """None if the trainable cannot be forked."""

    def heard(self, rank: int, events: list[Event]) -> None:
        """The rank is not asked for more until this returns."""

    def broke(self, error: Exception) -> None: ...


class Crew:
    def __init__(
        self,
        group: Group,
        prepare: Callable[[], None],
        setups: list[Setup],
        cargo: Cargo,
        forked: bool,
        listener: Listener,
    ) -> None:
        self._group, self._listener = group, listener
        self._outbox: queue.SimpleQueue[Dispatch | None] = queue.SimpleQueue()
        self._dismissed = False
        self._hosts: list[Any] = []
        self._spawn(self._lead, prepare, setups, cargo, forked)

    def send(self, dispatch: Dispatch) -> None:
        self._outbox.put(dispatch)

    def dismiss(self) -> None:
        """The threads end once the group's actors are killed."""
        self._dismissed = True
        self._outbox.put(None)

    def _spawn(self, work: Callable[..., None], *arguments: object) -> None:
        def guarded() -> None:
            try:
                work(*arguments)
            except Exception as error:
                if not self._dismissed:
                    self._listener.broke(error)

        threading.Thread(target=guarded, name="trialyard-slot", daemon=True).start()

    def _lead(self, prepare: Callable[[], None], setups: list[Setup], cargo: Cargo, forked: bool) -> None:
        prepare()
        environment = cargo.package.publish()
        self._hosts = [
            self._group.start(Host, (), {}, setup.rank, {}, 0, forked, runtime_env=environment)
            for setup in setups
        ]
        pairs = zip(self._hosts, setups, strict=True)
        ranks = self._get(
            [host.start.remote(setup, cargo.trainable, cargo.space, forked) for host, setup in pairs]
        )
        self._listener.ready(ranks if all(ranks) else None)
        if all(ranks):
            for rank in range(len(ranks)):
                self._spawn(self._listen, rank)
            self._relay()

    def _listen(self, rank: int) -> None:
        while not self._dismissed:
            if events := self._get([self._hosts[rank].poll.remote()])[0]:
                self._listener.heard(rank, events)

    def _relay(self) -> None:
        batches: list[list[Command]] = [[] for _ in self._hosts]
        while dispatch := self._outbox.get():
            if isinstance(dispatch, Restore):
                pieces = pieces_of(*dispatch)
                while chunk := next_chunk(pieces):
                    self._obey([[*batch, *chunk] for batch in batches])
                    batches = [[] for _ in self._hosts]
            else:
                batches = [batch + dispatch(rank) for rank, batch in enumerate(batches)]
            if self._outbox.empty():
                self._obey(batches)
                batches = [[] for _ in self._hosts]

    def _obey(self, batches: list[list[Command]]) -> None:
        self._get(
            [host.obey.remote(batch) for host, batch in zip(self._hosts, batches, strict=True) if batch]
        )

    def _get(self, references: list[Any]) -> list[Any]:
        # Ray's calls attach this process to a cluster if it has none, so none is made after the end.
        return [None] * len(references) if self._dismissed else list(ray.get(references))
