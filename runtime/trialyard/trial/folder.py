"""An attempt's own folder on its node.

It lies beside the lease's scratch folder, and not in it, so that it outlives a lease that is killed:

    SCRATCH/12-trials/SWEEP-3-1-0/trial-00003     lease 12; trial 3, attempt 1, rank 0
"""

import os
from pathlib import Path

from trialyard.model.messages import Setup, trial_id

TRIAL_DIR_VARIABLE = "TRIALYARD_TRIAL_DIR"


def trials_folder(scratch: str | Path, lease: int | str) -> str:
    return f"{scratch}/{lease}-trials"


def trial_dir_of(setup: Setup, trial: int, attempt: int) -> str:
    """It is made only when it is used: for a trial that takes a millisecond, that is a cost."""
    folder = trials_folder(os.environ["TRIALYARD_SCRATCH"], setup.lease)
    return f"{folder}/{setup.sweep}-{trial}-{attempt}-{setup.rank}/{trial_id(trial)}"


def lease_of(trial_dir: Path) -> int:
    return int(trial_dir.parents[1].name.partition("-")[0])


def left_behind(sweep: str, trial: int, attempt: int) -> dict[Path, int]:
    """The attempt's folders that this node still has, each with its rank."""
    pattern = trials_folder(".", "*") + f"/{sweep}-{trial}-{attempt}-*/{trial_id(trial)}"
    found = sorted(Path(os.environ["TRIALYARD_SCRATCH"]).glob(pattern))
    return {path: int(path.parent.name.rpartition("-")[2]) for path in found}
