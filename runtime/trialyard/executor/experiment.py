"""One driver's turn at an experiment, be it the first or a resumed one."""

import os
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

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
from trialyard.rpc.convert import given_options
from trialyard.rpc.records import ACTIVE
from trialyard.search.policy import make_policy
from trialyard.storage.job_folder import JOB_VARIABLE
from trialyard.storage.results import Results, read_results
from trialyard.storage.store import Store
from trialyard.text import printable

_MAY_FORK = True
"""Tests turn it off, to run the same sweep on actors."""


def store_new(store: Store, settings: Settings, code: Code) -> None:
    code.write(store.path, 1)
    store.set_meta(settings=settings.as_dict(), generation=1)


class Experiment:
    """Making one checks all that can be checked without a cluster."""

    def __init__(self, settings: Settings, code: Code, space: ParamSpace, plan: Plan) -> None:
        self.settings, self.code, self.space = settings, code, space
        self.total = space.trial_count(settings.num_samples)
        limits.check_count(self.total, limits.TRIALS, "trials")
        self._policy = make_policy(space, settings, plan.search, plan.early_stopping)
        self._resources = plan.resources
        self._layout = None if callable(plan.resources) else layout_of(plan.resources)
        self.request = self._layout.request if self._layout else None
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
        wait = max(self.settings.options.node_wait_timeout, script.options.node_wait_timeout)
        given = given_options(script.options, script.given_options)
        options = replace(replace(self.settings.options, **given), node_wait_timeout=wait)
        self.settings = replace(self.settings, options=options)
        self.code = self.code.with_variables(variables.set_by_script())

    def job_spec(self, key: str) -> JobSpec:
        settings = self.settings
        return JobSpec(
            key,
            settings.name,
            settings.options,
            settings.adaptive,
            num_samples=settings.num_samples,
            grid_size=self.space.grid_size,
            trials=self.total,
            max_concurrent_trials=min(settings.max_concurrent_trials or 0, limits.TRIALS),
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
        spec = self.job_spec(uuid.uuid4().hex)
        self._execute(store, replace(spec, driver_node=self._node, path=str(store.path), script=self._script))

    def execute_for_head(self, store: Store, spec: JobSpec, steered: Steered) -> None:
        """As the driver of a submitted job, which the manager has validated already."""
        self._cluster = connection.current()
        self._cluster.attach()
        self._execute(store, spec, steered)

    def _execute(self, store: Store, spec: JobSpec, steered: Steered | None = None) -> None:
        from trialyard.executor.loop import Executor  # It loads Ray, which a client that submits must not.

        settings, cluster, policy = self.settings, self._cluster, self._policy
        may_fork = _MAY_FORK and not self.code.holds_references
        controller = Controller(
            Sweep(
                settings,
                self.total,
                self._layout,
                policy.learns,
                policy.prunes,
                may_fork,
                self.space.grid_size,
                store.sweep,
            )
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
        )
        display, trials = Display(settings, store.path), controller.trials
        for text in (*self.space.warnings, *self.code.warnings):
            display.warn(printable(text))
        try:
            Executor(cluster, spec, controller, calls, store, display, self.code, rules).run(steered)
        except BaseException:
            if not spec.driver:
                display.show_unfinished(trials, is_kept_on_head=bool(spec.script))
            raise
        finally:
            display.close(trials)

    def results(self, path: Path) -> Results:
        return read_results(path, self.space)
