"""What a name that the script has from `from helper import NAME` means in a trial.

The trainable's pickle holds the driver's value of it, and the trial's own import of `helper` makes a second
one. A plain run has only one, so one of the two must give way.
"""

import ast
import functools
import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from types import ModuleType

from trialyard import pickles
from trialyard.client.own_code import (
    PICKLED_BY_NAME,
    OwnCode,
    is_mutable,
    source_of_import,
    top_level,
    tree_of,
)
from trialyard.client.steps import Step
from trialyard.engine.pickling import Call, is_generator

_PER_TRIAL = re.compile(r"RANK|WORLD_SIZE|MASTER_ADDR|VISIBLE_DEVICES|TRIALYARD_|get_context")
"""A module that mentions one of these may make other objects in each trial."""


class _Source:
    """What a module's source says about its globals."""

    def __init__(self, module: ModuleType) -> None:
        tree = tree_of(module)
        self._reassigned = {
            name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names
        }
        self._is_per_trial = any(map(_PER_TRIAL.search, linecache.getlines(str(module.__file__))))

    def is_for_each_trial(self, name: str, value: object) -> bool:
        """Whether the value that the trial's own import makes is the one that is meant."""
        if name in self._reassigned:
            return False
        if is_mutable(value):
            return self._is_per_trial or is_generator(value)
        # A path would lead into the node's copy of the code, where what a trial writes is not kept.
        return not (isinstance(value, PurePath) or (isinstance(value, str) and value.startswith("/")))


def stand_ins(own: OwnCode, steps: list[Step]) -> dict[str, Call]:
    """For such globals of the script, what to pickle in their place. `steps` are the script's."""
    if not own.script:
        return {}
    found, imported = {}, dict(_imported_names(own.tree, own.script))
    (used_names, used_objects), source_of = _used(steps), functools.cache(_Source)
    for alias, value in list(vars(own.script).items()):
        module, name = imported.get(alias, ("", ""))
        if (module and module not in own.modules) or issubclass(type(value), PICKLED_BY_NAME):
            continue
        # The driver may have changed a value that it uses, or may count on its trials having the same.
        is_used = {(own.script.__name__, alias), (module, name)} & used_names or id(value) in used_objects
        if module and not is_used and source_of(own.modules[module]).is_for_each_trial(name, value):
            found[alias] = Call(pickles.modules_value, (module, name, value))
        elif places := own.mutable_globals.get(id(value)):
            found[alias] = Call(pickles.drivers_value, (places, value))
    return found


def _imported_names(tree: ast.AST, script: ModuleType) -> Iterator[tuple[str, tuple[str, str]]]:
    """Each with its module and its name there, if the two still mean the same object."""
    for node in top_level(tree):
        if not isinstance(node, ast.ImportFrom):
            continue
        with suppress(ImportError, KeyError, TypeError):
            module = source_of_import(node, script)
            ours, theirs = vars(script), vars(sys.modules[module])
            for each in node.names:
                for name in list(theirs) if each.name == "*" else [each.name]:
                    if (alias := each.asname or name) in ours and ours[alias] is theirs.get(name):
                        yield alias, (module, name)


def _used(steps: list[Step]) -> tuple[set[tuple[str, str]], set[int]]:
    """The globals that the steps name, each with its module, and the ids of the mutable ones."""
    names, objects = set[tuple[str, str]](), set[int]()
    for step in steps:
        if isinstance(node := step.node, ast.Name):
            names.add((step.module, node.id))
        elif isinstance(node, ast.Attribute) and type(module := step.value_of(node.value)) is ModuleType:
            names.add((module.__name__, node.attr))
        if is_mutable(value := step.value_of(node)):
            objects.add(id(value))
    return names, objects
