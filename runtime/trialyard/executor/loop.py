"""The driver's main loop: it gathers events from the other threads, and runs a tick on each batch."""

import math
import queue
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain

from trialyard.client.connection import Connection
from trialyard.client.job_stream import JobStream
from trialyard.executor import events
from trialyard.executor.cluster_watch import ClusterWatch
from trialyard.executor.code import Code
from trialyard.executor.controller import Controller
from trialyard.executor.display import Display
from trialyard.executor.interrupts import catching_interrupts
from trialyard.executor.needs import advice
from trialyard.executor.policy_calls import PolicyCalls
from trialyard.executor.ray_slots import RaySlots
from trialyard.executor.shell import Shell
from trialyard.model.errors import TrialyardError, exit_status_of, outcome_of
from trialyard.model.job_updates import JobAccepted, JobUpdate, Steered
from trialyard.model.messages import Rules
from trialyard.model.request import Request
from trialyard.model.specs import JobSpec, uid_of
from trialyard.search.questions import Question
from trialyard.storage.folder import note_job
from trialyard.storage.store import Store

_TICK_SECONDS = 0.25
"""The longest pause between two ticks."""
_SLOT_MESSAGES_A_TICK = 100
"""No slot gets its next trial before the tick is over. So when hundreds of trials end at once, several short
ticks keep the slots busier than one long one, and leave their next trials ending at different times."""
_REQUESTS_ADVISED = 3


class Executor:
    """Only the commit waits in a tick. Ray, the manager, the user's code and the terminal have threads."""

    def __init__(
        self,
        cluster: Connection,
        spec: JobSpec,
        controller: Controller,
        calls: PolicyCalls,
        store: Store,
        display: Display,
        code: Code,
        rules: Rules,
    ) -> None:
        self.ticks = 0
        """Only for tests, which check that the cluster is read at most once a tick."""
        self._cluster, self.spec, self.controller, self._calls = cluster, spec, controller, calls
        self._store, self.display = store, display
        self._inbox: queue.SimpleQueue[tuple[events.Event | BaseException, threading.Semaphore | None]]
        self._inbox = queue.SimpleQueue()
        self.questions: queue.SimpleQueue[Question | None] = queue.SimpleQueue()
        self._watch = ClusterWatch(cluster.snapshots, controller, self.post)
        self._slots = RaySlots(code, rules, store.path, self.post, lambda: self._watch.living)
        self._is_over = False
        self._policy_error: BaseException | None = None
        # Unix time that never goes back, and that counts the time for which a laptop sleeps.
        self._boot_time = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        calls.attach(store, self.questions, self.post)

    def run(self, steered: Steered | None = None, serves_policy: bool = True) -> None:
        """Returns once every trial has ended and the cluster has its resources back.

        `steered` is what users had changed of the job before this driver started. Without `serves_policy`,
        the caller has a thread of its own take the `questions`.
        """
        first = [*self._recall_unfinished(), self._watch.look(), *filter(None, [steered])]
        note_job(self._store.path, uid_of(self.spec.key))
        with catching_interrupts(lambda insists: self.post(events.Interrupted(insists))):
            job = JobStream(self._cluster.client, self.spec, self._post_updates, self._store.path)
            shell = Shell(
                self.controller, self._store, self._slots, job, self.questions.put, self.display.show
            )
            serve = self._answer_questions if serves_policy else None
            answering = threading.Thread(target=serve, name="trialyard-policy", daemon=True)
            outcome, reason, status = "finished", "", None
            try:
                answering.start()
                self._watch.start(job)
                self._slots.fetch_leftovers(self._store.cut_short)
                self._tick_until_exit(shell, first)
                reason = self.controller.trials.sweep.ended_by
            except BaseException as error:
                outcome, reason = outcome_of(error)
                status, self._is_over = exit_status_of(error), True
                raise
            finally:
                self.questions.put(None)
                try:
                    self._shut_down(shell)
                finally:
                    self._watch.stop()
                    job.finish(outcome, reason, status)
        # The policy learns of the last trials too, as a sampler with hooks of its own expects.
        answering.join()
        if self._policy_error:
            raise self._policy_error

    def advise(self) -> None:
        """After `run`: shows and stores what a smaller request would have gained, if anything."""
        trials, client = self.controller.trials, self._cluster.client
        settings = trials.settings

        def at_once(request: Request) -> int:
            return client.validate(request, settings.adaptive, settings.options).max_concurrent

        commonest = sorted(trials.needs.items(), key=lambda pair: -pair[1].finished)[:_REQUESTS_ADVISED]
        most, largest = settings.max_concurrent_trials or trials.total, self._watch.largest_gpu
        # The sweep has ended well, and must not fail now because the manager is away or its nodes have left.
        with suppress(TrialyardError):
            lines = [
                line for layout, needs in commonest if (line := advice(layout, needs, largest, at_once, most))
            ]
            self.display.advice = lines
            if lines or self._store.advice:
                self._store.set_meta(advice=lines)

    def _recall_unfinished(self) -> Iterable[events.Event]:
        """Finished trials lead to no action, so they go straight to the controller and are not held."""
        for stored in self._store.trials():
            recalled = self._calls.recall(stored, self._store.configs.unpack(stored.patch))
            if stored.row.is_finished:
                self.controller.handle(recalled, self._now())
            else:
                yield recalled

    def _tick_until_exit(self, shell: Shell, batch: list[events.Event]) -> None:
        errors: list[BaseException] = []
        while True:
            self.ticks += 1
            end = shell.tick(batch, self._now())
            if error := next(iter(errors), end and end.error):
                raise error
            if end:
                return
            self.display.update(self.controller, self._watch.wait)
            batch, errors = self._gather(_TICK_SECONDS, _SLOT_MESSAGES_A_TICK)

    def _shut_down(self, shell: Shell) -> None:
        # If storing is what failed, it fails again here, and the first error is the one to show.
        with suppress(TrialyardError):
            shell.tick([events.ShuttingDown()], self._now())
        late: list[events.Event] = []

        def is_impatient() -> bool:
            late.extend(self._gather(0)[0])
            return any(isinstance(each, events.Interrupted) and each.insists for each in late)

        self._slots.close_all(is_impatient)
        late += self._gather(0)[0]
        with suppress(TrialyardError):
            wanted = (events.SlotRemoved, events.SlotMessages)
            shell.tick([each for each in late if isinstance(each, wanted)], self._now())

    def _gather(
        self, timeout: float, most_from_slots: float = math.inf
    ) -> tuple[list[events.Event], list[BaseException]]:
        batch, errors = list[events.Event](), list[BaseException]()
        try:
            first = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return batch, errors
        for item, taken in chain([first], (self._inbox.get() for _ in range(self._inbox.qsize()))):
            if isinstance(item, BaseException):
                errors.append(item)
            else:
                batch.append(item)
            if taken:
                taken.release()
            most_from_slots -= isinstance(item, events.SlotMessages)
            if not most_from_slots:
                break
        return batch, errors

    def post(self, item: events.Event | BaseException, taken: threading.Semaphore | None = None) -> None:
        """Safe to call from any thread, and from a signal handler."""
        self._inbox.put((item, taken))

    def _post_updates(self, received: list[JobUpdate] | TrialyardError) -> None:
        if isinstance(received, TrialyardError):
            return self.post(received)
        for update in received:
            if isinstance(update, JobAccepted):
                self._watch.job_id = update.job_id
            self.post(update)

    def _answer_questions(self) -> None:
        try:
            # A `resources` function may look at the cluster for each of a thousand trials.
            with self._cluster.snapshots.cached():
                self._calls.serve(lambda: self._is_over)
        except BaseException as error:
            self._policy_error = error
            self.post(error)

    def _now(self) -> float:
        return self._boot_time + time.clock_gettime(time.CLOCK_BOOTTIME)
