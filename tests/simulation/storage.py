"""The `Storage` of the fault simulation: an experiment in memory, which checks each batch."""

import json
from dataclasses import replace

from simulation.invariants import require
from trialyard.storage.records import COMPLETED, FAILED, STOPPED, AttemptOutcome, SweepRow


class Experiment:
    """It outlives its drivers."""

    def __init__(self):
        self.configs, self.trials, self.attempts, self.reports = {}, {}, {}, {}
        self.files = {}
        """Each checkpoint's name, and the step at which it was saved."""
        self.epoch, self.settings, self.sweep = 0, None, SweepRow()

    def open(self):
        self.epoch += 1
        named = {name for row in self.trials.values() for name in (row.checkpoint, row.best_checkpoint)}
        self.files = {name: step for name, step in self.files.items() if name in named}
        for attempts in self.attempts.values():
            if attempts and attempts[-1].outcome == AttemptOutcome.RUNNING:
                attempts[-1] = attempts[-1]._replace(outcome=AttemptOutcome.INTERRUPTED)
        return Storage(self)

    def check_finished(self, sweep):
        """A trial's own faults are that its code raised, and that it passed its time limit."""
        scripts, own_faults, stopped = sweep.scripts, sweep.raised + sweep.killed, sweep.stopped
        require(sorted(self.trials) == list(range(self.settings.num_samples)), "a trial was never drawn")
        for number, row in self.trials.items():
            script, outcomes = scripts[number], [each.outcome for each in self.attempts[number]]
            require(row.is_finished, "a sweep returned with a trial that has not ended", number)
            require(row.status != COMPLETED or row.reports == script.steps, "a trial ended too soon", number)
            may_stop = row.reports == script.pruned_at or number in stopped
            require(row.status != STOPPED or may_stop, "a trial was stopped", number)
            require(outcomes.count("failed") <= own_faults[number], "a retry was spent on a fault", number)
            given_up = row.status == FAILED and "given up" in row.error
            require(row.failures == outcomes.count("failed") + given_up, "failures are miscounted", number)
            require(not given_up or outcomes.count("lost") >= 3, "a trial was given up too soon", number)


class Storage:
    def __init__(self, experiment):
        self._experiment, self._epoch = experiment, experiment.epoch

    def commit(self, batch):
        stored = self._experiment
        require(self._epoch == stored.epoch, "a driver that was replaced still writes")
        for arrived, name in batch.kept_checkpoints:
            require(name not in stored.files, "a checkpoint is overwritten", name)
            stored.files[name] = stored.files.pop(arrived)
        for config in batch.configs:
            require(config.trial == len(stored.configs), "trials are not drawn once each, in order")
            stored.configs[config.trial], stored.attempts[config.trial] = config, []
            stored.reports[config.trial] = []
        for row in batch.trials:
            before = stored.trials.get(row.number)
            require(not (before and before.is_finished), "a trial ends more than once", row.number)
            stored.trials[row.number] = row
        for attempt in batch.attempts:
            self._put_attempt(attempt)
        for trial, step in batch.rewinds:
            del stored.reports[trial][step:]
        for report in batch.reports:
            stored.reports[report.trial].append(report)
        options = replace(stored.settings.options, **batch.options)
        stored.settings = replace(stored.settings, **batch.settings, options=options)
        stored.sweep = batch.sweep or stored.sweep
        for name in batch.outdated_checkpoints:
            stored.files.pop(name, None)
        for row in batch.trials:
            self._check(row)

    def _put_attempt(self, attempt):
        attempts = self._experiment.attempts[attempt.trial]
        if attempts and attempts[-1].outcome == AttemptOutcome.RUNNING:
            require(attempts.pop().number == attempt.number, "two attempts run at once", attempt.trial)
        attempts.append(attempt)
        require(attempt.number == len(attempts), "attempts are not numbered in order", attempt.trial)
        require(attempt.ended is None or attempt.ended >= attempt.started, "an attempt ends before it starts")

    def _check(self, row):
        stored, number = self._experiment, row.number
        steps = [(each.step, json.loads(each.metrics)["step"]) for each in stored.reports[number]]
        whole = [(step, step) for step in range(1, row.reports + 1)]
        require(steps == whole, "a history has a gap or a repeat", f"trial {number} has {steps}")
        require(len(stored.attempts[number]) == row.attempts, "attempts are miscounted", number)
        is_running = any(each.outcome == AttemptOutcome.RUNNING for each in stored.attempts[number])
        require(is_running == (row.status == "running"), "a status does not fit the attempts", number)
        if row.checkpoint:
            require(stored.files.get(row.checkpoint) == row.covered, "a checkpoint is wrong or gone", number)
        require(not row.best_checkpoint or row.best_checkpoint in stored.files, "the best is gone", number)
