"""Warnings about what a script does on its way to `ty.run`, since that never runs in a trial."""

import ast
import re
from types import ModuleType

from trialyard.client.own_code import OwnCode, running_functions, top_level

_SETTER = re.compile(r"(?i).*seed.*|set_\w+|use|use_deterministic_algorithms|autolog")
_REACHES_TRIALS = re.compile(
    r"os\.environ|sys\.(path|argv)|logging\.|warnings\.|.*set_(start_method|verbosity)"
)
_SHOWN = 5


def lost_settings(own: OwnCode) -> list[str]:
    """One warning for the statements that seed a generator, or that change a setting of some module."""
    if not own.script:
        return []
    names, lost = vars(own.script), []
    for node in top_level(own.tree, running_functions(own.script)):
        changed: list[ast.expr] = []
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            if _SETTER.fullmatch(_dotted(node.value.func).rpartition(".")[2]):
                changed = [node.value.func]
        elif isinstance(node, ast.Assign):
            changed = [each for each in node.targets if isinstance(each, ast.Attribute)]
        for name in map(_dotted, changed):
            first, _, rest = name.partition(".")
            of_module = isinstance(names.get(first), ModuleType) if rest else "seed" in first.lower()
            if of_module and not _REACHES_TRIALS.match(name):
                lost.append(f"line {getattr(node, 'lineno', 0)}, {name}")
    if not lost:
        return []
    shown = "; ".join(lost[:_SHOWN]) + ("; ..." if len(lost) > _SHOWN else "")
    return [
        f"Trials run their function, and not the rest of {own.file or 'this cell'}, so they get none of "
        f"this: {shown}. If they need it, move it into the trainable, or into a module that the script "
        "imports."
    ]


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""
