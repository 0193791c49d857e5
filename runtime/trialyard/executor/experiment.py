"""One driver's turn at an experiment, be it the first or a resumed one."""

import uuid
from contextlib import suppress
from pathlib import Path

from trialyard.client import connection
from trialyard.executor.code import Code, Plan
from trialyard.executor.controller import Controller, Sweep
from trialyard.executor.display import Display
from trialyard.executor.loop import Executor
from trialyard.executor.policy_calls import PolicyCalls
from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError
from trialyard.model.messages import Rules
from trialyard.model.param_space import ParamSpace
from trialyard.model.resources import layout_of
from trialyard.model.settings import Settings
from trialyard.model.specs import JobSpec
from trialyard.search.policy import make_policy
from trialyard.storage.results import Results, read_results
from trialyard.storage.store import Store
from trialyard.text import printable

_MAY_FORK = True
"""Tests turn it off, to run the same sweep on actors."""


class Experiment:
    """Making one checks all that can be checked without a cluster."""

    def __init__(self, settings: Settings, code: Code, space: ParamSpace, plan: Plan) -> None:
        self.settings, self._code, self._space = settings, code, space
        self.total = space.trial_count(settings.num_samples)
        limits.check_count(self.total, limits.TRIALS, "trials")
        self._policy = make_policy(space, settings, plan.search, plan.early_stopping)
        self._resources = plan.resources
        self._layout = None if callable(plan.resources) else layout_of(plan.resources)

    def validate(self) -> None:
        """A request that depends on the configuration is validated with its trial, and fails that
        trial alone.
        """
        request = self._layout.request if self._layout else None
        self._cluster = connection.current()
        self._cluster.check_version()
        self._cluster.client.validate(request, self.settings.adaptive, self.settings.options)
        self._node = self._cluster.attach()

    def end_earlier_job(self, path: Path) -> None:
        """This driver holds the experiment's lock, so a job that still names it has lost its own driver."""
        client = self._cluster.client
        for job in client.status().jobs:
            ours = (job.spec.path, job.spec.driver_node) == (str(path), self._node)
            if ours and job.state in ("waiting", "running"):
                with suppress(InvalidRequestError):
                    client.cancel(job.id)

    def execute(self, store: Store) -> None:
        settings, cluster = self.settings, self._cluster
        spec = JobSpec(
            uuid.uuid4().hex,
            settings.name,
            settings.options,
            settings.adaptive,
            False,
            self._node,
            str(store.path),
        )
        policy = self._policy
        may_fork = _MAY_FORK and not self._code.holds_references
        controller = Controller(
            Sweep(
                settings,
                self.total,
                self._layout,
                policy.learns,
                policy.prunes,
                may_fork,
                self._space.grid_size,
                store.sweep,
            )
        )
        calls = PolicyCalls(policy, self._space, self._layout or self._resources, settings.adaptive)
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
        for text in (*self._space.warnings, *self._code.warnings):
            display.warn(printable(text))
        try:
            Executor(cluster, spec, controller, calls, store, display, self._code, rules).run()
        except BaseException:
            display.show_unfinished(trials)
            raise
        finally:
            display.close(trials)

    def results(self, path: Path) -> Results:
        return read_results(path, self._space)
