"""The parts of a sweep that are code: pickled for the nodes, and stored so that `resume` needs no script."""

import json
import os
import shutil
import sys
import uuid
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from trialyard import pickles
from trialyard.model.errors import InvalidRequestError
from trialyard.model.param_space import ParamSpace
from trialyard.model.runtime_env import RuntimeEnv
from trialyard.model.script import MANIFEST, OWN_FILES, WORKING_DIR, Folders, Manifest, Script
from trialyard.storage import folder
from trialyard.storage.store import Store

_PARTS = {
    "trainable": "trainable.pickle",
    "space": "space.pickle",
    "plan": "plan.pickle",
    "modules": "modules.zip",
}
_PROVENANCE = "provenance.json"
_RECORDS = {"script": Script, "folders": Folders, "env": RuntimeEnv}
_PLAIN_FACTS = ("holds_references", "cwd", "sweep", "set_by_script", "arguments")


class Plan(NamedTuple):
    """What the driver needs beside the space."""

    resources: Any
    search: object
    early_stopping: object
    scheduler: object = None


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
    arguments: dict[str, str] = field(default_factory=dict)
    """For the sweep's page, as `arguments.py` describes them."""
    warnings: list[str] = field(default_factory=list)
    """Neither these nor the next field are stored."""
    passes_variables: bool = True
    """Trials also get their driver's variables. Not on the head, where those are the administrator's."""
    provenance: dict[str, Any] = field(default_factory=dict)

    @property
    def holds_bytecode(self) -> bool:
        """Of functions that were pickled by value, which only the same version of Python can load."""
        return any(b"_make_function" in each for each in (self.trainable, self.space, self.plan))

    def with_variables(self, variables: Mapping[str, str]) -> "Code":
        """They are stored as `env_vars` are, which beat them, so that a driver on the head has them too."""
        return replace(
            self,
            env=replace(self.env, env_vars={**variables, **self.env.env_vars}),
            set_by_script=[],
            passes_variables=False,
        )

    def write(self, store: Store, generation: int, **meta: object) -> None:
        """Makes it the experiment's present code, in one transaction with `meta`."""
        with folder.writing(store.path):
            self.write_to(target := _folder(store.path, generation))
            folder.sync_tree(target.parent)
            folder.sync(store.path)
        store.set_meta(generation=generation, arguments=self.arguments, **meta)

    def write_to(self, target: Path) -> None:
        facts = {name: getattr(self, name) for name in _PLAIN_FACTS}
        facts |= {name: asdict(getattr(self, name)) for name in _RECORDS}
        variables, facts["env"]["env_vars"] = self.env.env_vars, dict.fromkeys(self.env.env_vars)
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir(parents=True)
        for part, name in _PARTS.items():
            (target / name).write_bytes(getattr(self, part))
        (target / "code.json").write_text(json.dumps(facts))
        (target / _PROVENANCE).write_text(json.dumps(self.provenance, indent=2))
        if variables:
            (target / folder.VARIABLES).touch(0o600)
            (target / folder.VARIABLES).write_text(json.dumps(variables))

    @classmethod
    def read(cls, experiment: Path, generation: int) -> "Code":
        return cls.read_from(_folder(experiment, generation))

    @classmethod
    def read_from(cls, source: Path) -> "Code":
        try:
            parts: dict[str, Any] = {part: (source / name).read_bytes() for part, name in _PARTS.items()}
            facts = json.loads((source / "code.json").read_bytes())
            if "folders" not in facts:
                # Of format 1, in which only a command had a folder shipped for it.
                names = _names_in(source / _PARTS["modules"])
                facts["folders"] = {"start_in_trial_dir": any(n.startswith(WORKING_DIR) for n in names)}
            _add_variables(facts, source)
            with suppress(OSError, ValueError):
                facts["provenance"] = json.loads((source / _PROVENANCE).read_bytes())
            records = {name: kind(**facts.get(name, {})) for name, kind in _RECORDS.items()}
            return cls(**parts, **facts | records)
        except (OSError, ValueError, TypeError) as error:
            raise InvalidRequestError(
                f"The code that is stored in {source} cannot be read: {error}."
            ) from None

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


def _add_variables(facts: dict[str, Any], source: Path) -> None:
    """A pulled copy, or another user, has only their names, as for the variables that the script set."""
    variables = facts.setdefault("env", {}).get("env_vars", {})
    with suppress(FileNotFoundError, PermissionError):
        variables |= json.loads((source / folder.VARIABLES).read_bytes())
    facts["env"]["env_vars"] = {name: value for name, value in variables.items() if value is not None}
    facts["set_by_script"] = [
        *facts.get("set_by_script", ()),
        *(k for k, v in variables.items() if v is None),
    ]


def _names_in(archive: Path) -> list[str]:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(archive) as reader:
        return reader.namelist()
    return []


def _folder(experiment: Path, generation: int) -> Path:
    return experiment / folder.CODE / str(generation)
