"""A slot's workers, as the driver sees them. Every call to Ray is made on the group's own threads."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import ray

from trialyard.engine import undelivered
from trialyard.engine.driver import Package
from trialyard.engine.group import Group
from trialyard.engine.variables import SharedVariables
from trialyard.engine.worker import Worker
from trialyard.model.messages import Command, Message, Piece, Ready, Setup
from trialyard.worker.pieces import next_chunk, pieces_of

_START_SECONDS = 120
"""Ray tries for ever to start an actor on a node whose processes all crash as they start."""
_LAST_MESSAGES_SECONDS = 10
_INSTALL_SECONDS = 600
"""What Ray allows by default for installing a runtime environment, which comes before the start."""
_QUICK_INSTALL_SECONDS = 2
"""The user is told of an install of the job's own packages that takes longer. It has no time limit."""


class UnreadableCheckpointError(Exception):
    def __init__(self, trial: int, reason: str) -> None:
        super().__init__(trial, reason)
        self.trial, self.reason = trial, reason


class Restore(NamedTuple):
    """Sends a stored checkpoint to every rank, ahead of its trial's task."""

    trial: int
    folder: Path


Dispatch = Restore | Callable[[int], list[Command]]
"""A function gives the commands of each rank."""


@dataclass(frozen=True)
class Payload:
    """The code that every slot of a job runs."""

    package: Package
    trainable: Any
    space: Any
    variables: SharedVariables
    has_packages: bool


class Listener(Protocol):
    """Called on the group's threads."""

    def installing(self, bundle: int) -> None:
        """The job's packages are being installed on the bundle's node, and that takes a while."""

    def ready(self, ranks: list[Ready] | None) -> None:
        """None if the trainable cannot be forked."""

    def received(self, rank: int, messages: list[Message]) -> None:
        """The rank is not asked for more until this returns."""

    def broke(self, rank: int, error: Exception) -> None: ...

    def done(self, rank: int) -> None:
        """No more messages will come from the rank."""


class WorkerGroup:
    def __init__(
        self,
        group: Group,
        prepare: Callable[[], None],
        setups: list[Setup],
        nodes: list[str],
        payload: Payload,
        forked: bool,
        listener: Listener,
    ) -> None:
        """`nodes` has the node of each bundle."""
        self._group, self._setups, self._nodes, self._listener = group, setups, nodes, listener
        self._outbox: queue.SimpleQueue[Dispatch | None] = queue.SimpleQueue()
        self._dismissed = False
        self._workers: list[Any] = []
        self._awaited_rank = 0
        """Whose call the sending thread waits for, and so whose node to name if that fails."""
        _spawn(self._start_and_send, prepare, payload, forked)

    def send(self, dispatch: Dispatch) -> None:
        self._outbox.put(dispatch)

    def dismiss(self) -> None:
        """The threads end once the group's actors are killed."""
        self._dismissed = True
        self._outbox.put(None)

    def close_runners(self, seconds: float) -> list[Message]:
        """Has the reused processes of an idle group exit as Python does, and returns what they said."""
        with suppress(ray.exceptions.RayError):
            said = ray.get([worker.close.remote() for worker in self._workers], timeout=seconds)
            return [message for messages in said for message in messages]
        return []

    def _start_and_send(self, prepare: Callable[[], None], payload: Payload, forked: bool) -> None:
        receivers = []
        try:
            prepare()
            ranks = self._start(payload, forked)
            self._listener.ready(ranks if all(ranks) else None)
            if all(ranks):
                receivers = [_spawn(self._receive, rank) for rank in range(len(ranks))]
                self._send_for_ever()
        except Exception as error:
            # A dead worker may have left messages behind, which must come before the news of its death.
            if receivers and isinstance(error, ray.exceptions.RayActorError):
                receivers[self._awaited_rank].join(_LAST_MESSAGES_SECONDS)
            if not self._dismissed:
                self._listener.broke(self._awaited_rank, error)

    def _start(self, payload: Payload, forked: bool) -> list[Any]:
        environment, env = payload.package.publish(), payload.variables.publish()
        self._workers = [
            self._group.start(Worker, (), {}, setup.rank, env, 0, forked, runtime_env=environment)
            for setup in self._setups
        ]
        seconds = _START_SECONDS + _INSTALL_SECONDS * bool(ray.get_runtime_context().runtime_env)
        if payload.has_packages:
            self._install_packages(env, environment, seconds)
        # Asked apart from `start`, which loads the user's code, and may rightly take any time.
        alive = [worker.__ray_ready__.remote() for worker in self._workers]
        started = [
            worker.start.remote(setup, payload.trainable, payload.space, forked)
            for worker, setup in zip(self._workers, self._setups, strict=True)
        ]
        self._await(dict(enumerate(alive)), seconds)
        return self._await(dict(enumerate(started)))

    def _install_packages(self, env: dict[str, str], environment: dict[str, Any], seconds: float) -> None:
        """On every node of the lease. One that has only further bundles, such as a learner's, gets a worker
        that does nothing else.
        """
        workers, setup = dict(enumerate(self._workers)), self._setups[0]
        for bundle in set(map(self._nodes.index, self._nodes)) - workers.keys():
            workers[bundle] = self._group.start(
                Worker, (), {}, bundle, env, 0, False, runtime_env=environment
            )
        self._await({bundle: worker.__ray_ready__.remote() for bundle, worker in workers.items()}, seconds)
        calls = {each.install.remote(setup.lease, setup.package): bundle for bundle, each in workers.items()}
        # In the order in which they end, so that a failure on one node does not wait for another's download.
        while calls and not self._dismissed:
            if done := ray.wait(list(calls), timeout=_QUICK_INSTALL_SECONDS)[0]:
                self._await({calls.pop(done[0]): done[0]})
            else:
                for bundle in calls.values():
                    self._listener.installing(bundle)

    def _receive(self, rank: int) -> None:
        try:
            self._poll_for_ever(rank)
        except Exception as error:
            if not self._dismissed:
                self._listener.broke(rank, error)
        finally:
            self._listener.done(rank)

    def _poll_for_ever(self, rank: int) -> None:
        answers = 0
        while not self._dismissed:
            try:
                messages = ray.get(self._workers[rank].poll.remote())
            except ray.exceptions.RayError:
                if not self._dismissed and (left := undelivered.collect(self._setups[rank])):
                    self._listener.received(rank, left.after(answers))
                raise
            answers += 1
            if messages:
                self._listener.received(rank, messages)

    def _send_for_ever(self) -> None:
        """Commands that wait together travel in one call, since a call costs far more than a command."""
        batches: list[list[Command]] = [[] for _ in self._workers]
        while dispatch := self._outbox.get():
            if isinstance(dispatch, Restore):
                pieces = _read(dispatch)
                while not self._dismissed and (chunk := next_chunk(pieces)):
                    self._deliver([[*batch, *chunk] for batch in batches])
                    batches = [[] for _ in self._workers]
            else:
                batches = [batch + dispatch(rank) for rank, batch in enumerate(batches)]
            if self._outbox.empty():
                self._deliver(batches)
                batches = [[] for _ in self._workers]

    def _deliver(self, batches: list[list[Command]]) -> None:
        if not self._dismissed:
            self._await({n: self._workers[n].obey.remote(batch) for n, batch in enumerate(batches) if batch})

    def _await(self, calls: dict[int, Any], timeout: float | None = None) -> list[Any]:
        results = []
        for self._awaited_rank, call in calls.items():
            # Ray's calls attach this process to a cluster if it has none, so none is made after the end.
            results.append(None if self._dismissed else ray.get(call, timeout=timeout))
        return results


def _read(restore: Restore) -> Iterator[Piece]:
    try:
        yield from pieces_of(*restore)
    except OSError as error:
        raise UnreadableCheckpointError(restore.trial, str(error)) from None


def _spawn(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="trialyard-slot", daemon=True)
    thread.start()
    return thread
