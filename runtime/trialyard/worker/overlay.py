"""A job's own packages on one node: a virtual environment that lies over the node's, and hides its versions.

A slot's worker finds or builds the overlay, and notes it in the lease's scratch folder. Every process of the
lease that runs the user's code is then started with the overlay's Python: the fork server by the worker, and
Ray's workers by engine/worker_launch.py. So no library can have been imported from the node's copy before.
"""

import hashlib
import json
import os
import site
import sys
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from trialyard.model.errors import TrialyardError
from trialyard.model.requirements import SUMMARY, Summary
from trialyard.trial.scratch import lease_folder
from trialyard.worker.overlay_cache import OverlayCache

CACHE_VARIABLE = "TRIALYARD_OVERLAYS"
LEASE_NOTE = "overlay.json"


class InstallError(TrialyardError):
    """A job's packages cannot be installed. It says nothing against the node."""


@dataclass(frozen=True)
class Overlay:
    python: str
    base_python: str
    """Of the environment beneath it."""
    site_packages: str
    chosen: list[str]
    """The distributions that it holds, or whose versions the job has pinned."""
    replaced: list[str]
    """Those of which the node has another copy."""
    conflicts: list[str]
    """The requirements of the node's libraries that its versions break."""

    @classmethod
    def of_lease(cls, lease: int) -> "Overlay | None":
        try:
            return cls(**json.loads((lease_folder(lease) / LEASE_NOTE).read_bytes()))
        except FileNotFoundError:
            return None

    def note_for_lease(self, lease: int) -> None:
        lease_folder(lease).mkdir(exist_ok=True)
        draft = lease_folder(lease) / f"{LEASE_NOTE}.{os.getpid()}"
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(draft.with_name(LEASE_NOTE))

    def put_programs_on_path(self) -> None:
        folders = [os.path.dirname(self.python), os.path.dirname(self.base_python), *os.get_exec_path()]
        os.environ["PATH"] = os.pathsep.join(dict.fromkeys(folders))

    def put_libraries_on_path(self) -> None:
        """For a process that another Python has started. What it has imported already stays."""
        before = [each for each in sys.path if each != self.site_packages]
        site.addsitedir(self.site_packages)
        sys.path[:] = dict.fromkeys([self.site_packages, *before, *sys.path])


def hold_overlay(
    source: Path, cache: Path, node: str, variables: Mapping[str, str], private: Collection[str]
) -> Overlay:
    """Finds or builds the overlay for `source`, a `JOB_PACKAGES` folder. It stays until this process ends.

    The installer gets `variables`, and its message never shows the values of those named in `private`.
    """
    # Imported here, since every Ray worker imports this module, and few jobs have packages.
    from trialyard.worker.overlay_build import Build, BuildError

    try:
        summary = Summary(**json.loads((source / SUMMARY).read_bytes()))
        build = Build(source, summary, variables, private)
        key = hashlib.sha256(json.dumps([summary.digest, build.inputs()]).encode()).hexdigest()[:20]
        return Overlay(**OverlayCache(cache).hold(key, build.run))
    except (BuildError, OSError) as error:
        raise InstallError(f"The job's packages cannot be installed on {node}: {error}") from None
