"""What Tune's calls inside a trial reach in place of Tune's own session."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ray.tune import Checkpoint, PlacementGroupFactory

from trialyard.interop import train_reports, tune_private
from trialyard.model.errors import InvalidRequestError
from trialyard.model.messages import Outcome, trial_id
from trialyard.trial.api import current_session, get_context
from trialyard.trial.session import Session


class TrialInfo(NamedTuple):
    """Under the names that Tune reads. It is plain, since a `Trainable` may pickle itself."""

    trial_id: str
    trial_name: str
    experiment_name: str
    trial_resources: Any


class TuneSession:
    """Serves whichever attempt runs in this process. Its attributes are those that Tune reads."""

    # A rank would tell Tune that this is a worker of Ray Train.
    world_rank = world_size = local_rank = local_world_size = node_rank = None

    def __init__(self) -> None:
        self._timed: Session | None = None
        self._began = self._reported = 0.0
        self.info: TrialInfo | None = None
        self.reporter: Callable[[Mapping[str, Any], Any], None] | None = None
        """Each attempt of a Tune script sets both. Its trials have Tune's names, and report as Tune's do."""

    def start_clock(self) -> None:
        """Only the first call of an attempt counts."""
        if Session.current is not self._timed:
            self._timed = Session.current
            self._began = self._reported = time.monotonic()

    def report(self, metrics: Any, checkpoint: Any = None) -> None:
        self.start_clock()
        session, now = current_session("report"), time.monotonic()
        if checkpoint is not None and not hasattr(checkpoint, "as_directory"):
            raise InvalidRequestError(
                f"tune.report takes a tune.Checkpoint, but got {checkpoint!r:.200}. Make one with "
                "tune.Checkpoint.from_directory."
            )
        if self.reporter:
            return self.reporter(metrics, checkpoint)
        done = False
        if isinstance(metrics, Mapping):
            metrics = {"time_this_iter_s": now - self._reported, "time_total_s": now - self._began, **metrics}
            done = bool(metrics.get("done"))
        self._reported = now
        with nullcontext() if checkpoint is None else checkpoint.as_directory() as folder:
            session.report(metrics, folder, returned=done)
        if done:
            session.leave(Outcome.COMPLETED)

    def _get_or_create_inter_actor_queue(self) -> train_reports.ReportQueue:
        """Ray's `TuneReportCallback` asks for it."""
        return train_reports.queue_to(self.report)

    @property
    def loaded_checkpoint(self) -> Any:
        folder = current_session("get_checkpoint").checkpoint
        return folder and Checkpoint.from_directory(folder)

    def current_info(self) -> TrialInfo:
        if self.info:
            return self.info
        session = current_session("get_context")
        name, setup = trial_id(session.trial), session.setup
        return TrialInfo(name, name, setup.rules.experiment, PlacementGroupFactory(setup.bundles))

    def __getattr__(self, name: str) -> Any:
        if name not in TrialInfo._fields:
            raise AttributeError(f"Ray uses {name} of Tune's session, which trialyard's lacks.")
        return getattr(self.current_info(), name)

    @property
    def trial_dir(self) -> str:
        return str(get_context().trial_dir)

    @property
    def storage(self) -> NoReturn:
        raise InvalidRequestError(
            "Tune's get_storage is not supported, since nodes need not see storage_path. Put the files in a "
            "checkpoint."
        )


SESSION = TuneSession()


def install() -> None:
    tune_private.set_session(SESSION)


@contextmanager
def in_trial_dir(enter: bool) -> Iterator[Path]:
    """Code written for Tune takes its working folder to be its own, and writes fixed names there."""
    SESSION.start_clock()
    folder = Path(SESSION.trial_dir)
    os.environ["TUNE_ORIG_WORKING_DIR"] = os.getcwd()
    with chdir(folder) if enter else nullcontext():
        yield folder


def wants_trial_dir() -> bool:
    """Tune's own switch, read in the driver."""
    return os.environ.get("RAY_CHDIR_TO_TRIAL_DIR") != "0"
