"""One driver's turn at an experiment, be it the first or a resumed one."""

import shlex
import traceback
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from trialyard.cluster import connection
from trialyard.executor.code import Code, Plan
from trialyard.executor.display import Display
from trialyard.executor.loop import Executor
from trialyard.executor.results import Results, read_results
from trialyard.executor.search import make_search
from trialyard.executor.settings import Settings
from trialyard.executor.store import Store
from trialyard.executor.sweep import Sweep
from trialyard.interop.adapt import plain_resources
from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.model.param_space import ParamSpace
from trialyard.model.resources import Layout, layout_of
from trialyard.model.specs import JobSpec


class Experiment:
    """Making one checks all that can be checked without a cluster."""

    def __init__(self, settings: Settings, code: Code, space: ParamSpace, plan: Plan) -> None:
        self.settings, self._code, self._space = settings, code, space
        self.total = settings.num_samples * space.grid_size
        limits.check_count(self.total, limits.TRIALS, "trials")
        self._search = make_search(space, settings, plan.search, plan.early_stopping)
        self._resources = plan.resources
        self._layout = None if callable(plan.resources) else layout_of(plan.resources)

    def validate(self) -> None:
        """A request that depends on the configuration is validated with its trial, and fails that
        trial alone.
        """
        request = self._layout.request if self._layout else None
        self._cluster = connection.current()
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
        display = Display(settings, store.path)
        sweep = Sweep(store, settings, self._search, self._layout or self._layout_of, display.ended)
        try:
            sweep.recall()
            Executor(cluster.client, cluster.snapshots, spec, sweep, self._code, display).run()
        except BaseException:
            advice = f"To carry on: trialyard resume {shlex.quote(str(store.path))}"
            display.warn(f"{sweep.done:,} of {sweep.total:,} trials have ended and are stored. {advice}")
            raise
        finally:
            display.close(sweep)

    def results(self, path: Path) -> Results:
        return read_results(path, self._space)

    def _layout_of(self, config: dict[str, Any]) -> Layout:
        try:
            layout = layout_of(plain_resources(self._resources(config)))
        except TrialyardError:
            raise
        except Exception as error:
            frames = error.__traceback__ and error.__traceback__.tb_next
            text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
            raise InvalidRequestError(f"The resources function failed:\n{text}") from None
        if layout.request.spare and not self.settings.adaptive:
            raise InvalidRequestError("A range of learners or replicas needs adaptive=True.")
        return layout
