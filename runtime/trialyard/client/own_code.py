"""Which of the modules that this process has imported are the user's own, and what they import in turn."""

import ast
import importlib.util
import inspect
import linecache
import sys
import traceback
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cached_property
from numbers import Number
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType

from trialyard.libraries import Libraries
from trialyard.model.script import SCRIPT_NAMES

PICKLED_BY_NAME = (ModuleType, type, FunctionType, BuiltinFunctionType)
_CONSTANT = (type(None), str, bytes, Number, tuple, frozenset, PurePath, Enum)


class OwnCode:
    """`origin` is the function or class that the user wants to run on the nodes."""

    def __init__(self, origin: object) -> None:
        main = sys.modules["__main__"]
        self.file = str(vars(main).get("__file__") or "")
        # Under `python -m package.module`, or in a notebook, imports start from the working folder.
        folder = (root_of(main) or Path(self.file).resolve().parent) if self.file else Path.cwd()
        self.libraries = Libraries(own=[folder])
        self.script = None if self.file and self.libraries.hold(self.file) else main
        """None if the program is an installed one, such as pytest or our own command."""
        self.main_roots = [folder] if self.script and not self.libraries.is_folder(folder) else []
        """The folders of the script and of the trainable's module."""
        self.modules = {name: each for name, each in sys.modules.copy().items() if self._is_own(name, each)}
        self.by_value = [each for each in self.modules.values() if _is_being_imported(each)]
        """Importing one of these in a trial would start the sweep again, or not find it."""
        if (name := _module_name(origin)) in self.modules:
            root = root_of(module := self.modules[name])
            if root and root in {Path(each).resolve() for each in sys.path}:
                self.main_roots.append(root)
            elif module not in self.by_value:
                self.by_value.append(module)
        self.tree = _script_tree(main) if self.script else ast.Module([], [])
        """The script, or the cells that a notebook has run."""

    @cached_property
    def mutable_globals(self) -> dict[int, list[tuple[str, str]]]:
        """By id, the objects that are globals of modules which a trial imports, with each module and name."""
        found: dict[int, list[tuple[str, str]]] = {}
        for name, module in self.modules.items():
            for attribute, value in list(vars(module).items()) if module not in self.by_value else ():
                if is_mutable(value) and not attribute.startswith("__"):
                    found.setdefault(id(value), []).append((name, attribute))
        return found

    def holds(self, module: str) -> bool:
        return module in SCRIPT_NAMES or module in self.modules

    def imported_by_script(self) -> list[str]:
        """The user's own modules, in the script's order.

        An import inside a function counts if that function has led to this call, as a `main` has. One in the
        trainable runs when the trial reaches it, and one in any other function is the driver's business.
        """
        names: list[str] = []
        for module in filter(None, [self.script, *filter(_is_being_imported, self.by_value)]):
            tree = self.tree if module is self.script else tree_of(module)
            nodes = running_code(tree, module)
            names += [_package_of(module), *_imported(nodes, module), *_modules_of_globals(module)]
        importable = self.modules.keys() - {each.__name__ for each in self.by_value}
        return [name for name in dict.fromkeys(names) if name in importable]

    def imported_for_effect(self) -> list[str]:
        """The modules that the script imports and never names again, as to register plugins."""
        used = {node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name)}
        statements = [
            node
            for node in top_level(self.tree)
            if isinstance(node, ast.Import | ast.ImportFrom)
            and not any((alias.asname or alias.name.partition(".")[0]) in used for alias in node.names)
        ]
        return list(_imported(statements, self.script)) if self.script and self.file else []

    def reached_from(self, names: Iterable[str]) -> list[str]:
        """These modules and, for each of the user's own, those that importing it imports."""
        reached: dict[str, None] = {}
        waiting = list(names)[::-1]
        while waiting:
            if (name := waiting.pop()) not in reached and name in sys.modules:
                reached[name] = None
                if (module := self.modules.get(name)) and module not in self.by_value:
                    inner = [*_imported(top_level(tree_of(module)), module), *_modules_of_globals(module)]
                    waiting += [*inner[::-1], name.rpartition(".")[0]]
        return list(reached)

    def _is_own(self, name: str, module: object) -> bool:
        # Through `vars`, since a lazy module imports much on any attribute.
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if not isinstance(file, str) or name.partition(".")[0] in (*SCRIPT_NAMES, "trialyard"):
            return False
        return not self.libraries.hold(file) and Path(file).is_file()


def root_of(module: ModuleType) -> Path | None:
    """The folder from which its name leads to its file."""
    file, spec = vars(module).get("__file__"), vars(module).get("__spec__")
    if not file or not spec:
        return None
    path, names = Path(file).absolute(), spec.name.split(".")
    stem = path.name.partition(".")[0]
    path = path.parent if stem == "__init__" else path.with_name(stem or path.name)
    return path.parents[len(names) - 1].resolve() if list(path.parts[-len(names) :]) == names else None


def top_level(node: ast.AST, called: Container[str] = ()) -> Iterator[ast.AST]:
    """All that runs when the module does: everything but the bodies of functions that are not `called`."""
    for child in ast.iter_child_nodes(node):
        yield child
        is_function = isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        if not is_function or getattr(child, "name", "") in called:
            yield from top_level(child, called)
        else:
            yield from top_level(ast.Tuple(getattr(child, "decorator_list", [])), called)


def running_code(tree: ast.AST, module: ModuleType) -> Iterator[ast.AST]:
    """The module's top level, and the bodies of those of its functions that have led to this call."""
    return top_level(tree, {frame.f_code.co_name for frame in running_frames(module)})


def running_frames(module: ModuleType) -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [frame for frame in frames if frame.f_globals.get("__name__") == module.__name__]


def is_mutable(value: object) -> bool:
    """Whether a copy of it could come to differ from it. Modules, classes and functions are not copied."""
    return not issubclass(type(value), (*_CONSTANT, *PICKLED_BY_NAME))


def _module_name(code: object) -> str:
    while inner := getattr(code, "func", None):
        code = inner
    return str(getattr(code, "__module__", ""))


def _is_being_imported(module: ModuleType) -> bool:
    return bool(getattr(vars(module).get("__spec__"), "_initializing", False))


def tree_of(module: ModuleType) -> ast.AST:
    with suppress(OSError, SyntaxError, ValueError):  # As for a module that has since been edited.
        if (file := str(module.__file__)).endswith(".py"):
            return ast.parse(Path(file).read_bytes())
    return ast.Module([], [])


def _script_tree(main: ModuleType) -> ast.AST:
    tree, file = ast.Module([], []), str(vars(main).get("__file__") or "")
    # IPython keeps the source of its cells under this name.
    for source in vars(main).get("_ih") or ["".join(linecache.getlines(file))]:
        with suppress(SyntaxError, ValueError):
            tree.body += ast.parse(source).body
    return tree


def _imported(nodes: Iterable[ast.AST], module: ModuleType) -> Iterator[str]:
    """Some may not be modules: `from a import b` gives both `a` and `a.b`."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                name = source_of_import(node, module)
                yield from (name, *(f"{name}.{alias.name}" for alias in node.names))


def source_of_import(node: ast.ImportFrom, module: ModuleType) -> str:
    """The full name of what `module` imports from. It raises `ImportError` for a wrong relative one."""
    return importlib.util.resolve_name("." * node.level + (node.module or ""), _package_of(module))


def _package_of(module: ModuleType) -> str:
    """Under pdb, the script has no such attribute."""
    return str(vars(module).get("__package__") or "")


def _modules_of_globals(module: ModuleType) -> Iterator[str]:
    """Where its globals come from, which also finds what a lazy library or `importlib` has imported."""
    for value in list(vars(module).values()):
        if issubclass(type(value), ModuleType):
            yield str(object.__getattribute__(value, "__dict__").get("__name__"))
        elif issubclass(type(value), type | FunctionType):
            yield str(value.__module__)
