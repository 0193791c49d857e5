"""The parts of a sweep that are code: pickled for the nodes, and stored so that `resume` needs no script."""

import json
import os
import shutil
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from trialyard import pickles
from trialyard.client.shipping import user_modules
from trialyard.engine import driver
from trialyard.model.errors import InvalidRequestError
from trialyard.model.param_space import ParamSpace
from trialyard.storage import folder

_PARTS = {
    "trainable": "trainable.pickle",
    "space": "space.pickle",
    "plan": "plan.pickle",
    "modules": "modules.zip",
}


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

    @classmethod
    def pack(
        cls, trainable: object, origin: object, space: ParamSpace, plan: Plan, modules: bytes | None = None
    ) -> "Code":
        """`origin` is what the user passed, of which `trainable` may be an adapter."""
        found, by_value = user_modules(origin) if modules is None else (modules, None)
        pickled_trainable, in_trainable = driver.pickled(trainable, "The trainable", by_value)
        pickled_space, in_space = driver.pickled(space, "param_space", by_value)
        pickled_plan, _ = driver.pickled(plan, "resources, search or early_stopping", by_value)
        return cls(pickled_trainable, pickled_space, pickled_plan, found, in_trainable or in_space)

    def with_trainable(self, trainable: object, origin: object) -> "Code":
        modules, by_value = user_modules(origin)
        pickled, references = driver.pickled(trainable, "The trainable", by_value)
        return replace(self, trainable=pickled, modules=modules, holds_references=references, cwd=os.getcwd())

    def write(self, experiment: Path, generation: int) -> None:
        target = _folder(experiment, generation)
        with folder.writing(experiment):
            shutil.rmtree(target, ignore_errors=True)
            target.mkdir(parents=True)
            for part, name in _PARTS.items():
                (target / name).write_bytes(getattr(self, part))
            (target / "code.json").write_text(
                json.dumps({"holds_references": self.holds_references, "cwd": self.cwd})
            )
            folder.sync_tree(target.parent)
            folder.sync(experiment)

    @classmethod
    def read(cls, experiment: Path, generation: int) -> "Code":
        source = _folder(experiment, generation)
        try:
            parts: dict[str, Any] = {part: (source / name).read_bytes() for part, name in _PARTS.items()}
            facts = json.loads((source / "code.json").read_bytes())
        except (OSError, ValueError) as error:
            raise InvalidRequestError(f"The code that {experiment} stored cannot be read: {error}.") from None
        return cls(**parts, **facts)

    def unpack(self, experiment: Path) -> tuple[ParamSpace, Plan]:
        """Both are from the first generation, so its modules are put within reach of `import`."""
        if (modules := str(_folder(experiment, 1) / _PARTS["modules"])) not in sys.path:
            sys.path.append(modules)
        try:
            return pickles.loads(self.space), pickles.loads(self.plan)
        except Exception as error:
            raise InvalidRequestError(
                f"The param_space and settings of {experiment} cannot be loaded: {error!r}. Resume it with "
                "the Python version and the libraries that started it."
            ) from error


def _folder(experiment: Path, generation: int) -> Path:
    return experiment / "code" / str(generation)
