"""The calls that a trial's code makes."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trialyard.model.errors import TrialyardError
from trialyard.trial.command_side import CHECKPOINT_VARIABLE, REPORT_VARIABLE, CommandSide, Exchange
from trialyard.trial.folder import TRIAL_DIR_VARIABLE
from trialyard.trial.session import Session

CONTEXT_VARIABLE = "TRIALYARD_CONTEXT"


@dataclass(frozen=True)
class Context:
    """Where this code runs. `trial_id` is None in an actor of `ty.reserve`."""

    trial_id: str | None
    node_name: str
    rank: int
    world_size: int

    @property
    def trial_dir(self) -> Path:
        """This attempt's own folder. What is in it when the attempt ends is kept, in `Trial.path`."""
        folder = Path(os.environ.get(TRIAL_DIR_VARIABLE, ""))
        if not (self.trial_id and folder.is_relative_to(os.environ["TRIALYARD_SCRATCH"])):
            raise TrialyardError(
                "trial_dir exists only on the node of a trial's function. Return this actor's files to it."
            )
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def report(metrics: Mapping[str, Any], checkpoint: str | os.PathLike[str] | None = None) -> None:
    """Records metrics and, if given, a copy of the folder `checkpoint`, which is taken before this returns.

    It does not return if the report ends the attempt: a `stop` condition is met, the trial is stopped early,
    or it was asked to give way and this report has a checkpoint.
    """
    _attempt("report").report(metrics, checkpoint)


def get_checkpoint() -> Path | None:
    """The folder that this attempt starts from, or None on a first start."""
    return _attempt("get_checkpoint").checkpoint


def should_checkpoint() -> bool:
    """True once the trial has been asked to give way. Its next report with a checkpoint ends the attempt."""
    return _attempt("should_checkpoint").should_checkpoint()


def get_context() -> Context:
    """The trial, node and rank of this trial or actor."""
    if CONTEXT_VARIABLE not in os.environ:
        raise TrialyardError("ty.get_context works only inside a trial, or an actor that trialyard started.")
    trial_id, rank, world_size = json.loads(os.environ[CONTEXT_VARIABLE])
    return Context(trial_id, os.environ["TRIALYARD_NODE_NAME"], rank, world_size)


def context_env(trial_id: str | None, rank: int, world_size: int) -> dict[str, str]:
    return {CONTEXT_VARIABLE: json.dumps([trial_id, rank, world_size])}


def _attempt(call: str) -> Session | CommandSide:
    return Session.current or _command_side() or current_session(call)


def _command_side() -> CommandSide | None:
    if not all(name in os.environ for name in (REPORT_VARIABLE, CHECKPOINT_VARIABLE, CONTEXT_VARIABLE)):
        return None
    return CommandSide(Exchange(Path(os.environ[REPORT_VARIABLE]).parent), get_context().rank)


def current_session(call: str) -> Session:
    if Session.current is None:
        raise TrialyardError(
            f"ty.{call} works only inside a trial. Pass the function that calls it to ty.run."
        )
    return Session.current
