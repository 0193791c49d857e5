"""One driver's turn at an experiment, be it the first or a resumed one."""

import os
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trialyard.client import connection, variables
from trialyard.executor.code import Code, Plan
from trialyard.executor.controller import Controller, Sweep
from trialyard.executor.display import Display
from trialyard.executor.policy_calls import PolicyCalls
from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError
from trialyard.model.job_updates import Steered
from trialyard.model.messages import Rules
from trialyard.model.param_space import ParamSpace
from trialyard.model.resources import layout_of
from trialyard.model.settings import Settings
from trialyard.model.specs import JobSpec
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.convert import options_under_script
from trialyard.rpc.records import ACTIVE
from trialyard.search.policy import make_policy
from trialyard.storage.job_folder import JOB_VARIABLE
from trialyard.storage.results import Results, read_results
from trialyard.storage.store import Store
from trialyard.text import printable

if TYPE_CHECKING:
    from trialyard.executor.loop import Executor
    from trialyard.search.scheduling import SchedulingPolicy

_MAY_FORK = True
"""Tests turn it off, to run the same sweep on actors."""
_NOT_ELASTIC = (
    "progress_metric has no effect, since it sizes elastic trials and these have a fixed size. Give a range "
    "of replicas or learners, such as ty.Replicas((1, 8), gpu=1), with adaptive=True."
)


def store_new(store: Store, settings: Settings, code: Code) -> None:
    code.write(store, 1, settings=settings.as_dict())


class Experiment:
    """Making one checks all that can be checked without a cluster."""

    def __init__(
        self,
        settings: Settings,
        code: Code,
        space: ParamSpace,
        plan: Plan,
        scripts_policy: "SchedulingPolicy | None" = None,
        may_fork: bool = True,
    ) -> None:
        """A Tune script brings its own policy, which gives each trial's resources, and which it serves."""
        self._is_tunes, self._may_fork = scripts_policy is not None, may_fork
        self.settings, self.code, self.space = settings, code, space
        self.total = space.trial_count(settings.num_samples)
        limits.check_count(self.total, limits.TRIALS, "trials")
        self._policy = scripts_policy or make_policy(
            space, settings, plan.search, plan.early_stopping, plan.scheduler
        )
        self._resources = plan.resources
        self._layout = None if callable(plan.resources) or self._is_tunes else layout_of(plan.resources)
        self.request = self._layout.request if self._layout else None
        if settings.progress_metric and not (self.request.spare if self.request else settings.adaptive):
            space.warnings += (_NOT_ELASTIC,)
        self._script = os.environ.get(JOB_VARIABLE, "")

    def validate(self) -> None:
        """A request that depends on the configuration is validated with its trial, and fails that
        trial alone.
        """
        self._cluster = connection.current()
        self._cluster.check_version()
        if self._script:
            self._join_script(self._cluster.client.job(self._script).spec)
        self._cluster.client.validate(self.request, self.settings.adaptive, self.settings.options)
        self._node = self._cluster.attach()

    def _join_script(self, script: pb.JobSpec) -> None:
        """Takes the options of the submitted script that this process runs. The script's variables are stored
        too, since the head may have to resume the sweep without it.
        """
        self.settings = replace(self.settings, options=options_under_script(self.settings.options, script))
        self.code = self.code.with_variables(variables.set_by_script())

    def job_spec(self, key: str) -> JobSpec:
        settings = self.settings
        return JobSpec(
            key,
            settings.name,
            settings.options,
            settings.adaptive,
            num_samples=settings.num_samples,
            grid_size=0 if self._is_tunes else self.space.grid_size,
            trials=self.total,
            max_concurrent_trials=min(settings.max_concurrent_trials or 0, limits.TRIALS),
            progress_metric=settings.progress_metric or "",
        )

    def end_earlier_job(self, path: Path) -> None:
        """This driver holds the experiment's lock, so a job that still names it has lost its own driver."""
        client = self._cluster.client
        for job in client.status().jobs:
            ours = (job.spec.path, job.spec.driver_node) == (str(path), self._node)
            if ours and job.state in ACTIVE:
                with suppress(InvalidRequestError):
                    client.cancel(job.id)

    def execute(self, store: Store) -> None:
        self.drive(self.executor(store))

    def execute_for_head(self, store: Store, spec: JobSpec, steered: Steered) -> None:
        """As the driver of a submitted job, which the manager has validated already."""
        self._cluster = connection.current()
        self._cluster.attach()
        self.drive(self.executor(store, spec), steered)

    def executor(self, store: Store, spec: JobSpec | None = None) -> "Executor":
        """Without `spec` it is a new job, whose driver is this process."""
        from trialyard.executor.loop import Executor  # It loads Ray, which a client that submits must not.

        settings, policy, key = self.settings, self._policy, uuid.uuid4().hex
        spec = spec or replace(
            self.job_spec(key), driver_node=self._node, path=str(store.path), script=self._script
        )
        sweep = Sweep(
            settings,
            self.total,
            self._layout,
            policy.learns,
            policy.prunes,
            _MAY_FORK and self._may_fork and not self.code.holds_references,
            spec.grid_size,
            store.sweep,
            policy.schedules,
            # Tune's folder is out of reach for whoever has submitted the script, and ours is not.
            keeps_checkpoints=self._is_tunes and not self._script,
            is_open_ended=self._is_tunes,
        )
        calls = PolicyCalls(policy, self.space, self._layout or self._resources, settings.adaptive)
        rules = Rules(
            settings.metric,
            settings.stop,
            settings.trial_timeout,
            settings.reuse_actors,
            policy.prunes,
            settings.name,
            settings.options.grace_period,
            policy.schedules,
        )
        display = Display(settings, store.path)
        for text in (*self.space.warnings, *self.code.warnings):
            display.warn(printable(text))
        return Executor(self._cluster, spec, Controller(sweep), calls, store, display, self.code, rules)

    def drive(self, executor: "Executor", steered: Steered | None = None) -> None:
        display, trials, spec = executor.display, executor.controller.trials, executor.spec
        try:
            executor.run(steered, serves_policy=not self._is_tunes)
            executor.advise()
        except BaseException:
            if not (spec.driver or self._is_tunes):
                display.show_unfinished(trials, is_kept_on_head=bool(spec.script))
            raise
        finally:
            display.close(trials)

    def results(self, path: Path) -> Results:
        return read_results(path, self.space)
