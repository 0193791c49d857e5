"""Follows the user's source from a script or a function into the user's own functions that it calls.

It runs nothing, so it takes every branch, and misses calls through local variables.
"""

import ast
import inspect
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from tokenize import TokenError
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from trialyard.client.own_code import OwnCode, running_code, running_frames


class Step(NamedTuple):
    node: ast.AST
    module: str
    names: dict[str, Any]
    """The globals of its module, but for those that its function's variables hide."""
    line: int
    """In the script or the first function: where it stands, or the call that leads to it."""

    def value_of(self, node: ast.AST) -> object:
        """What a name such as `helper.CONFIG` stands for. None for any other expression."""
        if isinstance(node, ast.Attribute):
            with suppress(AttributeError):
                return inspect.getattr_static(self.value_of(node.value), node.attr)
        elif isinstance(node, ast.Name):
            return self.names.get(node.id)
        return None


def steps_of_script(own: OwnCode) -> list[Step]:
    """All that the driver runs of it, before this call and after."""
    if not own.script:
        return []
    frames = running_frames(own.script)
    nodes = list(running_code(own.tree, own.script))
    names = vars(own.script) | _imported_modules(nodes)
    return list(_follow(own, nodes, own.script.__name__, names, {frame.f_code for frame in frames}))


def steps_of_function(own: OwnCode, function: object) -> list[Step]:
    return list(_enter(own, function, set(), 0))


def _follow(
    own: OwnCode,
    nodes: Iterable[ast.AST],
    module: str,
    names: dict[str, Any],
    seen: set[CodeType],
    line: int = 0,
) -> Iterator[Step]:
    for node in nodes:
        yield (step := Step(node, module, names, line or getattr(node, "lineno", 0)))
        for called in [node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", ()):
            yield from _enter(own, step.value_of(called), seen, step.line)


def _enter(own: OwnCode, called: object, seen: set[CodeType], line: int) -> Iterator[Step]:
    if issubclass(type(called), type):
        called = inspect.getattr_static(called, "__init__")
    # A decorator, such as `functools.cache`, keeps the function under this name.
    called = inspect.getattr_static(called, "__wrapped__", called)
    if type(called) is not FunctionType or (code := called.__code__) in seen:
        return
    seen.add(code)
    if not own.holds(module := str(called.__globals__.get("__name__"))):
        return
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    except (OSError, SyntaxError, TokenError):  # It has no source, or is a lambda inside a statement.
        return
    hidden = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    names = {name: value for name, value in called.__globals__.items() if name not in hidden}
    yield from _follow(own, nodes, module, names | _imported_modules(nodes), seen, line)


def _imported_modules(nodes: list[ast.AST]) -> dict[str, ModuleType]:
    """For an `import` inside a function, whose name is no global."""
    aliases = [alias for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {each.asname or each.name: sys.modules[each.name] for each in aliases if each.name in sys.modules}
