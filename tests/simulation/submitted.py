"""Submitted sweeps in the fault simulation: their users, and the head's processes that drive them."""

from dataclasses import replace

from simulation.driver import Driver, User
from simulation.invariants import require
from trialyard.model.errors import TrialyardError
from trialyard.model.job_updates import Steered
from trialyard.model.specs import Submission
from trialyard.scheduler import events
from trialyard.scheduler.state import DriverState

_NOTICE_SECONDS = 30


class Submitter(User):
    """It only submits, and resumes a job that was cancelled or given up. The rest is the head's doing."""

    def __init__(self, world, manager, ray, sweep):
        super().__init__(world, manager, ray, sweep)
        self.key, self._number, self._is_running = sweep.spec.name, 0, False
        self._exited_at = 0.0
        manager.after_commit.append(self._match_processes)

    def crash(self):
        if self.driver:
            self.driver.exit(is_done=False)
        elif self._is_running:
            self.exited(is_done=False)

    def exited(self, is_done):
        self.driver, self._is_running, self._exited_at = None, False, self._world.now
        self._world.within(0.02, 0.3, self._match_processes)

    def _start(self):
        """It goes on looking, as a user who waits for the job does."""
        manager, sweep = self._manager, self.sweep
        if job := manager.stored(self.key):
            self._look_at(job)
        elif manager.up and not manager.has_archived(self.key) and self._has_queue(self._spec()):
            request = sweep.layouts[0].request if len(sweep.layouts) == 1 else None
            manager.apply(events.JobSubmitted(self._spec(), Submission("", request=request), sweep.owner))
        self._match_processes()
        if not self.done:
            self._world.within(0.5, 1, self._start)

    def _has_queue(self, spec):
        return spec.options.queue in self._manager.configured.queues

    def _look_at(self, job):
        is_forgotten = not (self._is_running or job.needs_driver)
        require(
            not (
                is_forgotten
                and self._world.now > self._exited_at + _NOTICE_SECONDS
                and not self._world.stormy
            ),
            "a driver that has ended is never started again",
            job,
        )
        if not job.is_over:
            return
        if job.outcome == "finished":
            self.sweep.experiment.check_finished(self.sweep)
            require(
                self.sweep.experiment.settings.num_samples == job.num_samples, "added samples are lost", job
            )
        is_hopeless = job.outcome == "failed" and job.exit_status == 2 and not self.sweep.feasible[0]
        self.done = job.outcome == "finished" or is_hopeless
        if not self.done and self._has_queue(job.spec):
            self._manager.seen["submitted resumes"] += 1
            try:
                self._manager.apply(events.JobReopened(job.number, ""))
            except TrialyardError as error:
                require(False, "a job that has ended cannot be resumed", str(error))

    def _match_processes(self):
        """As `manager/drivers.py`."""
        if not (job := self._manager.stored(self.key)) or job.needs_driver:
            return
        hosting = job.hosting
        if hosting.drivers > self._number:
            require(not self._is_running, "a job has two drivers", job)
            self._number, self._is_running = hosting.drivers, True
            self._manager.seen["submitted restarts" if self._number > 1 else "submitted drivers"] += 1
            spec, steered = replace(job.spec, driver=self._number), Steered(job.controls, job.spec.options)
            self._world.within(0.3, 2, self._become_driver, spec, steered)
        elif not self._is_running:
            self._manager.apply(events.DriverExited(job.number, self._number, "was killed."))
        elif hosting.driver == DriverState.KILLED:
            self.crash()
        elif hosting.driver == DriverState.LEAVING and not job.outcome:
            self._manager.seen["submitted dismissals"] += 1

    def _become_driver(self, spec, steered):
        if not (self._is_running and spec.driver == self._number):
            return
        if self._ray.head_id not in self._ray.nodes:
            return self.exited(is_done=False)
        self.driver = Driver(self._world, self._manager, self._ray, self, spec, steered)
