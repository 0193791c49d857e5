"""The parts of a sweep that are code: pickled for the nodes, and stored so that `resume` needs no script."""

import json
import os
import shutil
import sys
import uuid
import zipfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trialyard import pickles
from trialyard.model.errors import InvalidRequestError
from trialyard.model.param_space import ParamSpace
from trialyard.model.runtime_env import RuntimeEnv
from trialyard.model.script import MANIFEST, OWN_FILES, WORKING_DIR, Folders, Manifest, Script
from trialyard.storage import folder

_PARTS = {
    "trainable": "trainable.pickle",
    "space": "space.pickle",
    "plan": "plan.pickle",
    "modules": "modules.zip",
}
_RECORDS = {"script": Script, "folders": Folders, "env": RuntimeEnv}
_PLAIN_FACTS = ("holds_references", "cwd", "sweep", "set_by_script")


class Plan(NamedTuple):
    """What the driver needs beside the space."""

    resources: Any
    search: object
    early_stopping: object


@dataclass(frozen=True)
class Code:
    trainable: bytes
    space: bytes
    plan: bytes
    modules: bytes
    holds_references: bool
    """To Ray's objects or actors, which only an actor can use, and which end with the driver that
    made them.
    """

    cwd: str = field(default_factory=os.getcwd)
    """Where trials start, so that their relative paths mean the same wherever `resume` is called."""
    sweep: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    """As in `Setup`."""
    script: Script = field(default_factory=Script)
    folders: Folders = field(default_factory=Folders)
    env: RuntimeEnv = field(default_factory=RuntimeEnv)
    set_by_script: list[str] = field(default_factory=list)
    """The names of the variables that it set. Their values may be secrets, and are not stored."""
    warnings: list[str] = field(default_factory=list)
    provenance: dict[str, Any] = field(default_factory=dict)
    """These two are not read back."""

    def write(self, experiment: Path, generation: int) -> None:
        target = _folder(experiment, generation)
        facts = {name: getattr(self, name) for name in _PLAIN_FACTS}
        facts |= {name: asdict(getattr(self, name)) for name in _RECORDS}
        with folder.writing(experiment):
            shutil.rmtree(target, ignore_errors=True)
            target.mkdir(parents=True)
            for part, name in _PARTS.items():
                (target / name).write_bytes(getattr(self, part))
            (target / "code.json").write_text(json.dumps(facts))
            (target / "provenance.json").write_text(json.dumps(self.provenance, indent=2))
            folder.sync_tree(target.parent)
            folder.sync(experiment)

    @classmethod
    def read(cls, experiment: Path, generation: int) -> "Code":
        source = _folder(experiment, generation)
        try:
            parts: dict[str, Any] = {part: (source / name).read_bytes() for part, name in _PARTS.items()}
            facts = json.loads((source / "code.json").read_bytes())
            if "folders" not in facts:
                # Of format 1, in which only a command had a folder shipped for it.
                names = _names_in(source / _PARTS["modules"])
                facts["folders"] = {"start_in_trial_dir": any(n.startswith(WORKING_DIR) for n in names)}
            records = {name: kind(**facts.get(name, {})) for name, kind in _RECORDS.items()}
            return cls(**parts, **facts | records)
        except (OSError, ValueError, TypeError) as error:
            raise InvalidRequestError(f"The code that {experiment} stored cannot be read: {error}.") from None

    def unpack(self, experiment: Path) -> tuple[ParamSpace, Plan]:
        """Both are from the first generation, so its modules are put within reach of `import`."""
        archive = _folder(experiment, 1) / _PARTS["modules"]
        roots = [str(archive)]
        with suppress(OSError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(archive) as reader:
            manifest = Manifest(**json.loads(reader.read(MANIFEST)))
            roots += [f"{archive}/{OWN_FILES}{root}" for root in manifest.roots]
        sys.path += [each for each in roots if each not in sys.path]
        try:
            return pickles.loads(self.space), pickles.loads(self.plan)
        except Exception as error:
            raise InvalidRequestError(
                f"The param_space and settings of {experiment} cannot be loaded: {error!r}. Resume it with "
                "the Python version and the libraries that started it."
            ) from error


def _names_in(archive: Path) -> list[str]:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(archive) as reader:
        return reader.namelist()
    return []


def _folder(experiment: Path, generation: int) -> Path:
    return experiment / "code" / str(generation)
