"""What a trial needs to know of the program that started its sweep. It is stored with the code, as JSON.

The defaults describe an experiment of format 1, which stored none of this.
"""

from dataclasses import dataclass, field
from typing import Any

from trialyard.model import limits

# The parts of the archive that is shipped. No import can name them, so they hide no module.
MANIFEST = "trialyard-manifest.json"
OWN_FILES = "own-files"
"""The user's modules and the files beside them, each under its absolute path on the driver."""
WORKING_DIR = "job-folder"
JOB_PACKAGES = "job-packages"
"""As model/requirements.py describes it."""
DEFINITIONS = "script-definitions"
"""A pickle for each class of the script, so that a trial can unpickle objects of classes it never names."""

SCRIPT_NAMES = ("__main__", "__mp_main__")
"""Of the script's module. It has the second in a child process that multiprocessing has spawned."""


@dataclass(frozen=True)
class Manifest:
    """How to import from `OWN_FILES`. Paths are the driver's."""

    first: list[str]
    """The folders that come before the libraries in `sys.path`."""
    last: list[str]
    located: dict[str, str]
    """The file of each module that no folder of `sys.path` leads to, as after some editable installs."""
    excluded: list[str]
    too_large: list[str]

    @property
    def roots(self) -> list[str]:
        """Every folder that holds a top-level module or package."""
        files = (file.removesuffix("/__init__.py") for file in self.located.values())
        return [*self.first, *self.last, *(file.rpartition("/")[0] for file in files)]


@dataclass(frozen=True)
class Script:
    argv: list[str] = field(default_factory=list)
    file: str = ""
    by_value: list[str] = field(default_factory=list)
    """The modules beside `__main__` that a trial must not import. What it needs of them is in its pickle."""
    imports: list[str] = field(default_factory=list)
    """The user's own modules that the script imported, in its order."""
    libraries: list[str] = field(default_factory=list)
    """The installed modules that loading the trainable would import, and so a fork server imports ahead."""
    uses_globals: bool = False
    """The trainable looks names up as it runs, as with `globals()[name]`, so it may need any definition."""
    interpreter: dict[str, Any] = field(default_factory=dict)
    """Logging and the like, as `interpreter_settings.read` gives them."""
    versions: dict[str, str] = field(default_factory=dict)
    mentioned: list[str] = field(default_factory=list)
    """The top-level modules that the trials may use, and so whose versions matter."""


@dataclass(frozen=True)
class Folders:
    """Where an attempt starts, and what is kept of its `trial_dir`."""

    start_in_trial_dir: bool = False
    links: dict[str, str] = field(default_factory=dict)
    """The target of each link that a `trial_dir` starts with."""
    excludes: list[str] = field(default_factory=list)
    keep_bytes: int = limits.KEPT_BYTES
    empty: list[str] = field(default_factory=list)
    """The folders of `working_dir` that hold no shipped file, and so are not in the archive."""
    falls_back_to_trial_dir: bool = False
    """On a node that lacks the driver's current folder, attempts start in their own."""
