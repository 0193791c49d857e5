"""How much of their time 1,000 slots spend in one-second trials, when one driver feeds them all.

The driver, its store and the manager are real. One thread stands in for the slots' workers, so the cost of
Ray's calls to those is left out. Exits with status 1 if the share is under 95%.
"""

import argparse
import heapq
import itertools
import queue
import sys
import tempfile
import threading
import time
from collections import deque
from contextlib import suppress
from unittest import mock

from against_tune import empty
from gpu_trace import write_figures

import trialyard as ty
from trialyard.executor import events
from trialyard.model import messages as m

TRIAL_SECONDS, TARGET = 1.0, 0.95
CALL_SECONDS = 0.001
"""About what a call to a Ray actor takes. A task needs this long to get there, and its result to return."""


class StandIns:
    """In place of `RaySlots`. Its thread runs each slot's tasks in turn, by waiting out their time."""

    def __init__(self):
        self.slot_seconds, self.most_slots = 0.0, 0
        self._opened, self._tasks, self._calls = {}, {}, queue.SimpleQueue()

    def attach(self, code, rules, experiment, post, living):
        self._post = post
        threading.Thread(target=self._serve, daemon=True).start()
        return self

    def open(self, action):
        self._opened[action.slot], self._tasks[action.slot] = time.monotonic(), deque()
        self.most_slots = max(self.most_slots, len(self._opened))
        self._post(events.SlotReady(action.slot, 0, [m.Ready("127.0.0.1", 0)]))

    def assign(self, action):
        self._calls.put((time.monotonic() + CALL_SECONDS, self._take, action.slot, action.tasks))

    def send(self, action):
        raise AssertionError(f"Nothing in this sweep should need {action}")

    def close(self, slot):
        self.slot_seconds += time.monotonic() - self._opened.pop(slot)
        self._post(events.SlotRemoved(slot))

    def fetch_leftovers(self, attempts):
        """The sweep is new, so there are none."""

    def close_all(self, is_impatient):
        assert not self._opened

    def _serve(self):
        due, order = [], itertools.count()
        while True:
            with suppress(queue.Empty):
                at, *call = self._calls.get(timeout=max(0, due[0][0] - time.monotonic()) if due else None)
                heapq.heappush(due, (at, next(order), call))
            while due and due[0][0] <= time.monotonic():
                function, *arguments = heapq.heappop(due)[2]
                function(*arguments)

    def _take(self, slot, tasks):
        was_idle = not self._tasks[slot]
        self._tasks[slot] += tasks
        if was_idle:
            self._start(slot)

    def _start(self, slot):
        self._say(slot, m.Started(*self._tasks[slot][0][:2], time.time()))
        self._calls.put((time.monotonic() + TRIAL_SECONDS + CALL_SECONDS, self._end, slot))

    def _end(self, slot):
        about = *self._tasks[slot].popleft()[:2], time.time()
        ended = m.Ended(*about, m.Outcome.COMPLETED, "", TRIAL_SECONDS, usage=m.Usage(2**20, TRIAL_SECONDS))
        self._say(slot, m.Reported(*about, '{"score": 1, "training_iteration": 1}'), ended)
        if self._tasks[slot]:
            self._start(slot)

    def _say(self, slot, *messages):
        self._post(events.SlotMessages(slot, 0, 0, list(messages)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slots", type=int, default=1000)
    parser.add_argument("--smoke-test", dest="smoke", action="store_true")
    arguments, stand_ins = parser.parse_args(), StandIns()
    slots, rounds = (20, 2) if arguments.smoke else (arguments.slots, 30)
    with (
        ty.LocalCluster([{"num_cpus": slots}]),
        tempfile.TemporaryDirectory() as folder,
        mock.patch("trialyard.executor.loop.RaySlots", stand_ins.attach),
    ):
        began, cpu = time.monotonic(), time.process_time()
        results = ty.run(empty, num_samples=slots * rounds, storage_path=folder, verbose=0)
        seconds, cpu = time.monotonic() - began, time.process_time() - cpu
        assert [trial.status for trial in results.trials] == ["completed"] * slots * rounds
    assert stand_ins.most_slots == slots
    in_trials = slots * rounds * TRIAL_SECONDS
    figures = {
        "slots": slots,
        "share_of_slot_time": round(in_trials / stand_ins.slot_seconds, 3),
        "share_from_call_to_return": round(in_trials / (slots * seconds), 3),
        "driver_cores": round(cpu / seconds, 2),
    }
    print(figures)
    write_figures(figures)
    if not arguments.smoke and figures["share_of_slot_time"] < TARGET:
        sys.exit("The target is missed.")


if __name__ == "__main__":
    main()
