"""One call of a trainer's `fit`: it gets room for the workers, and serves Train's controller."""

import math
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Protocol

from trialyard.client import connection
from trialyard.client.shipping import user_modules
from trialyard.client.snapshots import Snapshots
from trialyard.client.variables import drivers_variables, withheld
from trialyard.engine import driver, ray_data
from trialyard.engine.group import SETUP_HOOK
from trialyard.engine.variables import SharedVariables
from trialyard.executor import train_in_trial
from trialyard.executor.train_lease import OwnLease
from trialyard.interop import train_private, train_reports
from trialyard.interop.train_run import TrainRun
from trialyard.interop.train_scaling import request_of
from trialyard.model import limits, training
from trialyard.model.errors import outcome_of
from trialyard.model.options import Options
from trialyard.model.quantities import CPU, STEP
from trialyard.model.request import Request
from trialyard.model.specs import JobSpec
from trialyard.rpc.client import Client
from trialyard.rpc.convert import options_under_script
from trialyard.storage.job_folder import JOB_VARIABLE
from trialyard.trial.session import AttemptOver, Session

_STALL_LOOK_SECONDS = 2


class RoomSource(Protocol):
    def room(self) -> training.Room:
        """Waits until workers may start."""

    def standing(self) -> training.Standing:
        """Raises if the job has been ended from outside."""

    def explains_failure(self, raised: bool) -> bool:
        """Whether the workers failed because their room was lost."""

    def finish(self, outcome: str, reason: str = "") -> None:
        """Returns once the cluster has its resources back."""


def fit(trainer: Any, trains_fit: Callable[[Any], Any], adaptive: bool, options: Options) -> Any:
    """Inside a trial, `adaptive` and `options` are replaced with those of the trial's job."""
    name = limits.check_name(trainer.run_config.name[: limits.NAME_LENGTH], "RunConfig's name")
    if trainer.validation_config:
        print(f"The validation of {name} runs as plain Ray tasks, outside its lease.", file=sys.stderr)
    with ExitStack() as cleanup:
        source: RoomSource
        if session := Session.current:
            client = cleanup.enter_context(train_in_trial.client_of(session.setup))
            parent = train_in_trial.job_of(client, session.setup)
            request = _request(client, trainer, parent.spec.adaptive)
            source = train_in_trial.TrialRoom(client, session, parent, name, request, bool(trainer.datasets))
            environment = {}  # The controller inherits the trial's.
        else:
            cluster = connection.current()
            cluster.check_version()
            request = _request(cluster.client, trainer, adaptive)
            spec = _spec(cluster, name, adaptive, options)
            environment = _ship_code(trainer, cleanup)
            source = OwnLease(cluster.client, spec, request)
        try:
            result = train_private.fit_with(trainer, trains_fit, partial(_run, trainer, source, environment))
        except AttemptOver:
            source.finish("finished", "The attempt of its trial has ended.")
            raise
        except BaseException as error:
            source.finish(*outcome_of(error))
            raise
        source.finish("finished")
        return result


def _request(client: Client, trainer: Any, adaptive: bool) -> Request:
    with closing(Snapshots(client)) as snapshots:
        names = {name for node in snapshots.living() for name in node.spec.total}
    return request_of(trainer.scaling_config, adaptive, names)


def _spec(cluster: connection.Connection, name: str, adaptive: bool, options: Options) -> JobSpec:
    if script := os.environ.get(JOB_VARIABLE, ""):
        options = options_under_script(options, cluster.client.job(script).spec)
    return JobSpec(uuid.uuid4().hex, name, options, adaptive, driver_node=cluster.attach(), script=script)


def _ship_code(trainer: Any, cleanup: ExitStack) -> dict[str, Any]:
    """Returns a runtime environment with the user's modules and the script's variables, as for trials."""
    own = trainer.run_config.worker_runtime_env or {}
    for warning in withheld(own.get("env_vars", {}), for_trainer=True):
        print(warning, file=sys.stderr)
    environment = driver.Package(user_modules(trainer.train_loop_per_worker)).publish()
    variables = SharedVariables(drivers_variables({}))
    cleanup.callback(variables.withdraw)
    return environment | {"env_vars": environment.get("env_vars", {}) | variables.publish() | SETUP_HOOK}


def _run(trainer: Any, source: RoomSource, environment: dict[str, Any], /, **arguments: Any) -> Any:
    with closing(TrainRun(trainer, arguments, environment)) as run:
        answers: list[object] = []
        # In a trial, engine/ray_data.py places that work and warns.
        stall = _DataStall(trainer.run_config.name) if trainer.datasets and not Session.current else None
        while True:
            # Looked at before the exchange, so that the last exchange brings the controller's last notes.
            has_ended = run.has_ended
            answers = list(_answer(run.exchange(source.standing(), answers), source))
            if has_ended:
                return run.result()
            if stall:
                stall.warn_if_due()


class _DataStall:
    """Outside a trial, the tasks of a trainer's datasets can use only what no lease holds."""

    def __init__(self, name: str) -> None:
        self._name, self._look_at, self._was_full = name, 0.0, False

    def warn_if_due(self) -> None:
        """Once, and only when two looks agree, since a cluster is often full for a moment."""
        if time.monotonic() < self._look_at:
            return
        is_full = not ray_data.has_room_outside({CPU: STEP})
        self._look_at = time.monotonic() + _STALL_LOOK_SECONDS
        if is_full and self._was_full:
            self._look_at = math.inf
            print(
                f"The datasets of {self._name} need a CPU outside its lease, but leases leave one on no "
                "node. Whatever is still to be read waits until a lease ends. To give it room, ask for fewer "
                "workers, or call fit in a trial with spare CPUs, as in ty.Resources(cpu=1, extra_cpu=2).",
                file=sys.stderr,
                flush=True,
            )
        self._was_full = is_full


def _answer(notes: list[training.Note], source: RoomSource) -> Iterator[object]:
    for note in notes:
        match note:
            case training.NeedsRoom():
                yield source.room()
            case training.WorkersFailed(raised):
                yield source.explains_failure(raised)
            case training.ReportForTrial():
                train_reports.deliver(note)
