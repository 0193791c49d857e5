"""A warning about what a script sets up on its way to `ty.run`, since none of that runs in a trial."""

import ast
import re
from collections.abc import Container, Iterator
from types import FunctionType, ModuleType

from trialyard.client.own_code import OwnCode, running_frames
from trialyard.client.steps import Step, steps_of_function
from trialyard.model.script import SCRIPT_NAMES

_SETTER = re.compile(
    r"(?i).*seed.*|set_\w+|seterr|use|use_deterministic_algorithms|autolog|configure|register(_\w+)?"
    r"|simplefilter|filterwarnings"
)
_REACHES_TRIALS = re.compile(
    r"os\.environ|sys\.(path|argv)|logging\.|atexit\.|warnings\.\w+\((action=)?'ignore'"
    r"|.*\.set_(start_method|verbosity|tracking_uri|experiment)"
)
"""These are carried over, through the environment in MLflow's case, or are meant for the driver."""
_CHANGING_METHOD = re.compile(
    r"update|append|add|extend|insert|pop|clear|remove|(set|load|merge|register)\w*"
)
_SHOWN = 5


def lost_settings(own: OwnCode, steps: list[Step], trainable: object, carried: Container[int]) -> list[str]:
    """`steps` are the script's, and `carried` the ids of the objects that trials get a copy of."""
    if not own.script:
        return []
    shared = {key for key in own.mutable_globals if key not in carried}
    # What the trainable does too is not lost.
    named = {name for step in steps_of_function(own, trainable) for name in _settings(step, own, shared)}
    ahead, lost = _lines_ahead(own.script) if own.file else [], []
    for step in steps:
        for name in _settings(step, own, shared):
            if name not in named and not any(step.line in lines for lines in ahead):
                named.add(name)
                what = name if step.module in SCRIPT_NAMES else f"{name} in {step.module}"
                lost.append(f"line {step.line}, {what}" if own.file else what)
    if not lost:
        return []
    shown = "; ".join(lost[:_SHOWN]) + ("; ..." if len(lost) > _SHOWN else "")
    return [
        f"Trials run their function, and not the rest of {own.file or 'the notebook'}, so they get none of "
        f"this: {shown}. If they need it, move it into the trainable, or to the top of a module that the "
        "script imports."
    ]


def _settings(step: Step, own: OwnCode, shared: Container[int]) -> Iterator[str]:
    """The seeds, settings and variables of other modules that the step changes, as the source names them."""
    node = step.node
    if isinstance(node, ast.Global) and step.module not in SCRIPT_NAMES:
        yield from node.names
    elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        is_setting = isinstance(node, ast.Attribute) and _is_of_module(step, node)
        if (is_setting or _is_inside(step, node, shared)) and not _REACHES_TRIALS.match(ast.unparse(node)):
            yield ast.unparse(node)
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        called = node.value.func
        is_change = isinstance(called, ast.Attribute) and _CHANGING_METHOD.fullmatch(called.attr)
        if (is_change and _is_inside(step, called, shared)) or _is_setter(step, node.value, own):
            yield ast.unparse(called)


def _is_setter(step: Step, call: ast.Call, own: OwnCode) -> bool:
    function = step.value_of(call.func)
    if type(function) is FunctionType and own.holds(function.__module__):
        return False  # Its own steps tell.
    if isinstance(call.func, ast.Attribute) and _SETTER.fullmatch(call.func.attr):
        return _is_of_module(step, call.func) and not _REACHES_TRIALS.match(ast.unparse(call))
    return isinstance(call.func, ast.Name) and "seed" in call.func.id.lower()


def _is_of_module(step: Step, node: ast.expr) -> bool:
    """Whether the dotted name starts at a module, or at a class of one."""
    while isinstance(node, ast.Attribute):
        node = node.value
    value = step.value_of(node)
    # The script's own classes travel with their attributes.
    return issubclass(type(value), ModuleType | type) and vars(value).get("__module__") not in SCRIPT_NAMES


def _is_inside(step: Step, node: ast.expr, objects: Container[int]) -> bool:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
        if id(step.value_of(node)) in objects:
            return True
    return False


def _lines_ahead(script: ModuleType) -> list[range]:
    """Those that run only once this sweep has ended."""
    return [
        range(frame.f_lineno + 1, max(line or 0 for *_, line in frame.f_code.co_lines()) + 1)
        for frame in running_frames(script)
    ]
