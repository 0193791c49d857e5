"""The executor: one thread that, tick by tick, turns leases into slots and feeds them trials."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from trialyard.cluster.snapshots import Snapshots
from trialyard.engine import driver
from trialyard.engine.crew import Cargo
from trialyard.executor import demand
from trialyard.executor.code import Code
from trialyard.executor.display import Display
from trialyard.executor.interrupts import catching_interrupts
from trialyard.executor.link import Link, Standing
from trialyard.executor.slot import Slot, Yard
from trialyard.executor.store import FAILED
from trialyard.executor.sweep import Shape, Sweep
from trialyard.model.errors import InfeasibleError, TrialyardError
from trialyard.model.slots import Order
from trialyard.model.specs import JobSpec
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.client import Client
from trialyard.trial.messages import Rules

_TICK_SECONDS = 0.25
"""The longest pause between ticks, and the shortest between two reports of mere progress."""
_MAY_FORK = True
"""Tests turn it off, to run the same sweep on actors."""
_REMOVE_SECONDS = 5
_QUESTION_SECONDS = 1


class Executor:
    def __init__(
        self, client: Client, snapshots: Snapshots, spec: JobSpec, sweep: Sweep, code: Code, display: Display
    ) -> None:
        self.ticks = 0
        self._client, self._snapshots, self._spec = client, snapshots, spec
        self._sweep, self._display = sweep, display
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        settings = sweep.settings
        rules = Rules(
            settings.metric,
            settings.stop,
            settings.trial_timeout,
            settings.reuse_actors,
            sweep.search.prunes,
            settings.name,
        )
        cargo = Cargo(driver.Package(code.modules), driver.share(code.trainable), driver.share(code.space))
        self._yard = Yard(
            sweep,
            cargo,
            rules,
            self._inbox.put,
            display.output,
            _MAY_FORK and not code.holds_references,
            code.cwd,
        )
        self._slots: dict[int, Slot] = {}
        self._removals: list[threading.Thread] = []
        self._newest_lease = 0
        self._job_id = ""
        self._version = -1
        self._told = Standing()
        self._told_at = self._asked_at = 0.0
        self._stop_at = float("inf")

    def run(self) -> None:
        """Returns once every trial has ended and the cluster has its resources back."""
        with catching_interrupts(lambda: self._inbox.put(self._interrupt)):
            self._link = Link(self._client, self._spec, self._told, self._post_news)
            outcome, reason = "finished", ""
            try:
                events: list[Callable[[], None]] = []
                while self._tick(events):
                    events = self._await_events()
            except BaseException as error:
                interrupted = isinstance(error, KeyboardInterrupt)
                outcome, reason = (
                    ("cancelled", "Its driver was interrupted.") if interrupted else ("failed", str(error))
                )
                raise
            finally:
                self._close(outcome, reason)

    def _await_events(self) -> list[Callable[[], None]]:
        try:
            first = self._inbox.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            return []
        return [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]

    def _tick(self, events: list[Callable[[], None]]) -> bool:
        self.ticks += 1
        sweep = self._sweep
        with self._snapshots.tick(self._version):
            for handle in events:
                handle()
            for slot in self._slots.values():
                slot.settle()
            self._drop_closed()
            sweep.draw(sum(not slot.trials for slot in self._slots.values()))
            sweep.store.commit()
            self._feed()
            self._close_idle()
            self._tell()
            self._show()
        if self._yard.interrupted and (not self._slots or time.monotonic() > self._stop_at):
            raise KeyboardInterrupt
        # A trial's last report may end it while its code still unwinds.
        return sweep.done < sweep.total or bool(self._slots)

    def _post_news(self, news: pb.JobNews | TrialyardError) -> None:
        self._inbox.put(partial(self._hear, news))

    def _hear(self, news: pb.JobNews | TrialyardError) -> None:
        if isinstance(news, TrialyardError):
            raise news
        if news.job_id and not self._job_id:
            self._job_id = news.job_id
            self._display.submitted(news.job_id)
        if news.outcome:
            verb = "was cancelled" if news.outcome == "cancelled" else "was ended by the manager"
            raise TrialyardError(f"Job {self._job_id} {verb}. {news.reason}".strip())
        self._version = news.version
        shapes = {shape.number: shape for shape in self._sweep.shapes.values()}
        for lease in sorted(news.leases, key=lambda each: each.id):
            if lease.id > self._newest_lease and lease.order != Order.ENDED.value:
                if lease.order == Order.KEEP.value or lease.order == Order.PAUSE.value:
                    self._open(lease, shapes)
                else:
                    self._link.give_back(lease.id)
            self._newest_lease = max(self._newest_lease, lease.id)
            if (slot := self._slots.get(lease.id)) and not slot.closed:
                if lease.order == Order.ENDED.value:
                    slot.lose(lease.ending)
                elif not self._yard.interrupted:
                    slot.follow(Order(lease.order))
        for missing in self._slots.keys() - {lease.id for lease in news.leases} if news.complete else ():
            self._slots[missing].lose("")
        for number, why in news.refusals.items():
            if self._sweep.only_shape:
                raise InfeasibleError(why)
            if number in shapes:
                self._sweep.refuse(shapes[number], why)

    def _open(self, lease: pb.Lease, shapes: dict[int, Shape]) -> None:
        if lease.shape in shapes and not self._yard.interrupted:
            self._slots[lease.id] = Slot(lease, shapes[lease.shape], self._yard)
        else:
            self._link.give_back(lease.id)

    def _interrupt(self) -> None:
        if self._yard.interrupted:
            raise KeyboardInterrupt
        grace = self._spec.options.grace_period
        self._yard.interrupted, self._stop_at = True, time.monotonic() + grace
        for slot in self._slots.values():
            slot.follow(Order.EVICT)
        if any(slot.trials for slot in self._slots.values()):
            self._display.warn(
                f"Stopping: trials have {grace:g} s to checkpoint. Press Ctrl-C again to stop now."
            )

    def _feed(self) -> None:
        sweep, slots, now = self._sweep, self._slots.values(), time.monotonic()
        peers = Counter(slot.shape for slot in slots)
        room = (sweep.settings.max_concurrent_trials or len(slots)) - sum(bool(slot.trials) for slot in slots)
        for slot in sorted(slots, key=lambda each: len(each.trials)):
            if slot.is_outdated and slot.ranks and not slot.trials:
                slot.restart()
            if slot.started_at is not None and now - slot.started_at > _TICK_SECONDS:
                if len(slot.trials) > 1:
                    slot.withdraw()
            elif slot.is_usable and (slot.trials or room > 0):
                count = min(
                    demand.depth(sweep, slot, peers[slot.shape]) - len(slot.trials), len(slot.shape.waiting)
                )
                if count > 0 and not (slot.trials and slot.withdrawn):
                    room -= not slot.trials
                    slot.send([sweep.take(slot.shape) for _ in range(count)])

    def _close_idle(self) -> None:
        self._demands = demand.demands(self._sweep, self._slots.values(), self._snapshots.capacity())
        spare = Counter(slot.shape.number for slot in self._slots.values())
        spare.subtract({shape: wanted for shape, (_, wanted) in self._demands.items()})
        for slot in sorted(self._slots.values(), key=lambda each: (-each.order, bool(each.ranks), -each.id)):
            if not slot.trials and (slot.order >= Order.RETURN or spare[slot.shape.number] > 0):
                spare[slot.shape.number] -= 1
                slot.close()
        self._sweep.forget_shapes({slot.shape for slot in self._slots.values()})

    def _drop_closed(self) -> None:
        def remove(slot: Slot) -> None:
            slot.remove()
            self._link.give_back(slot.id)

        for slot in [each for each in self._slots.values() if each.closed]:
            del self._slots[slot.id]
            self._removals = [each for each in self._removals if each.is_alive()]
            self._removals.append(
                threading.Thread(target=remove, args=[slot], name="trialyard-slot", daemon=True)
            )
            self._removals[-1].start()

    def _tell(self) -> None:
        sweep, now = self._sweep, time.monotonic()
        views = {slot.id: slot.view() for slot in self._slots.values() if not slot.closed}
        demands = {} if self._yard.interrupted else self._demands
        states = [{lease: view.state for lease, view in each.items()} for each in (views, self._told.slots)]
        if demands != self._told.demands or states[0] != states[1] or now > self._told_at + _TICK_SECONDS:
            running = sum(bool(slot.trials) for slot in self._slots.values())
            pending = max(0, sweep.total - sweep.done - running)
            self._told, self._told_at = Standing(demands, views, running, pending, self._progress()), now
            self._link.tell(self._told)
        # Only now, or the manager would grant the same lease again for the demand that it last heard.
        self._drop_closed()

    def _progress(self) -> pb.Progress:
        sweep = self._sweep
        best = sweep.best.score if sweep.best else None
        metric = sweep.settings.metric or ""
        return pb.Progress(
            total=sweep.total, done=sweep.done, failed=sweep.ended[FAILED], metric=metric, best=best
        )

    def _show(self) -> None:
        if self._job_id and time.monotonic() > self._asked_at + _QUESTION_SECONDS:
            self._asked_at = time.monotonic()
            waits = sum(wanted for _, wanted in self._demands.values()) > len(self._slots)
            self._display.waiting(self._snapshots.waiting_reason(self._job_id) if waits else "")
        self._display.update(
            self._sweep, [slot.request for slot in self._slots.values()], self._snapshots.capacity()
        )

    def _close(self, outcome: str, reason: str) -> None:
        try:
            for slot in self._slots.values():
                slot.close()
            self._link.tell(Standing(progress=self._progress()))
            self._drop_closed()
            # If this is what failed, the first error is the one to show.
            with suppress(TrialyardError):
                self._sweep.store.commit()
            deadline = time.monotonic() + _REMOVE_SECONDS
            for removal in self._removals:
                removal.join(max(0, deadline - time.monotonic()))
        finally:
            self._link.finish(outcome, reason)
