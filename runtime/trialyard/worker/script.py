"""Sets up in a trial what the script's top level left in the driver, without running the script again.

The script's functions and classes come in the trainable's pickle. Here they get a `__main__` module to live
in, so that plain `pickle` finds them by name, in the trial and in its child processes.
"""

import builtins
import importlib
import importlib.util
import multiprocessing
import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from itertools import takewhile
from pathlib import Path, PurePath
from types import FunctionType, ModuleType
from typing import Any

from trialyard import interpreter_settings, pickles
from trialyard.libraries import Libraries
from trialyard.model.param_space import ParamSpace
from trialyard.model.script import DEFINITIONS, SCRIPT_NAMES
from trialyard.trial.scratch import ScratchFolder
from trialyard.worker.package import Package

SCRATCH_VARIABLE = "TRIALYARD_SLOT"
_MAIN_OF_CHILDREN = "trialyard.worker.child_main"
_PRELOAD_OF_CHILDREN = "trialyard.worker.child_preload"

Loaded = tuple[Callable[[dict[str, Any]], object], ParamSpace]


class _OwnModuleError(BaseException):
    """It is no `Exception`, so that a library's `except Exception` around an import lets it pass."""


class _OnlyLibraries:
    """First in `sys.meta_path`, it refuses the import of the user's own modules."""

    def __init__(self, package: Package | None, preloaded: list[str]) -> None:
        self._libraries = Libraries(own=[each for each in sys.path if package and str(package.path) in each])
        self._allowed = {name.partition(".")[0] for name in preloaded}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] in self._allowed:
            return None
        others = (
            each.find_spec(name, path, target) for each in sys.meta_path[sys.meta_path.index(self) + 1 :]
        )
        spec = next(filter(None, others), None)
        if spec and spec.has_location and not self._libraries.hold(spec.origin or ""):
            raise _OwnModuleError
        return spec


class ScriptLoader:
    def __init__(self, scratch: ScratchFolder, main: ModuleType | None = None) -> None:
        """Makes `main`, or a new module, this process's `__main__`."""
        self._scratch, setup = scratch, scratch.setup()
        self._script, self.package = setup.script, Package.named(setup.package)
        self.loaded: Loaded | None = None
        """The trainable and the search space."""
        self._last_library, self._asked_for = "", set[str]()
        self.modules = {"__main__": main or ModuleType("__main__")}
        """The script, and the other modules that came by value."""
        if self.package:
            self.package.put_on_path()
        # The driver's own path is a last resort, for nodes that share its disk.
        sys.path[:] = dict.fromkeys([*sys.path, *setup.sys_path])
        self._replace_main()
        interpreter_settings.apply_before_imports(self._script.interpreter)

    def load_ahead(self) -> None:
        """Loads what is the same in every trial: the libraries and, if it needs no module of the user's own,
        the trainable. A trial that meets an error which is passed over here fails with it.
        """
        sys.meta_path.insert(0, guard := _OnlyLibraries(self.package, self._script.libraries))
        try:
            for name in self._script.libraries:
                with suppress(Exception, SystemExit, _OwnModuleError):
                    importlib.import_module(name)
            if not self._script.imports:
                with suppress(Exception, SystemExit, _OwnModuleError):
                    self.load()
        finally:
            sys.meta_path.remove(guard)
        self._last_library = next(reversed(sys.modules))

    def load(self, warn: Callable[[str], None] = lambda _: None) -> None:
        """Imports the user's own modules, and then sets `loaded`."""
        for name in filter(self._is_hidden_by_library, self._script.imports):
            warn(
                f"Your module {name} is not imported in this trial, since Ray has imported another of that "
                "name into its process. Rename yours."
            )
        failures = self._import_own_modules()
        loaded = self._unpickle(self._scratch.trainable), self._unpickle(self._scratch.space)
        if self._script.uses_globals and self.package:
            for file in sorted(self.package.path.glob(f"{DEFINITIONS}/*")):
                with suppress(Exception):
                    self._unpickle(file)
        for name, error in failures.items():
            warn(f"The script imports {name}, but trials run without it, since there it raises {error}.")
        self._follow_moved_script()
        interpreter_settings.apply_after_imports(self._script.interpreter)
        self.loaded = loaded

    def own_modules(self) -> list[ModuleType]:
        """Those that this process has, in the order in which their imports ended."""
        if not self.package:
            return list(self.modules.values())
        top, own = str(self.package.path), []
        # From the end, since each module that a forked process touches costs it the copy of a page.
        for name in list(takewhile(lambda each: each != self._last_library, reversed(sys.modules))):
            module = sys.modules.get(name)
            if type(module) is ModuleType and top in str(vars(module).get("__file__")):
                own.append(module)
        return [*reversed(own), *self.modules.values()]

    def _replace_main(self) -> None:
        main = self.modules["__main__"]
        self._replaced = sys.modules["__main__"]
        """Kept, since its code is still running."""
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main
        # A child that multiprocessing spawns runs the module of this name, where it would run the script.
        main.__spec__ = ModuleSpec(_MAIN_OF_CHILDREN, None)
        if sys.version_info >= (3, 14):
            multiprocessing.set_forkserver_preload([_PRELOAD_OF_CHILDREN])
        os.environ[SCRATCH_VARIABLE] = str(self._scratch.path)
        vars(main).update(__name__="__main__", __builtins__=builtins, __getattr__=self._definition)
        if self._script.file:
            main.__file__ = self._script.file
        sys.argv = list(self._script.argv or sys.argv[:1])

    def _is_hidden_by_library(self, own_module: str) -> bool:
        found = sys.modules.get(own_module)
        return bool(found and self.package and str(self.package.path) not in str(vars(found).get("__file__")))

    def _import_own_modules(self) -> dict[str, str]:
        """Returns the errors. The script may import a module for its own use, which a node cannot import."""
        failures = {}
        for name in self._script.imports:
            try:
                importlib.import_module(name)
            except (Exception, SystemExit) as error:
                failures[name] = f"{error!r:.300}"
        return failures

    def _definition(self, name: str) -> Any:
        """The module's `__getattr__`: it loads a class that the trainable never names."""
        if self.package and name.isidentifier() and name not in self._asked_for:
            self._asked_for.add(name)  # Its pickle may name itself.
            if (file := self.package.path / DEFINITIONS / name).exists():
                return self._unpickle(file)
        raise AttributeError(f"module '__main__' has no attribute {name!r}")

    def _unpickle(self, path: Path) -> Any:
        """What an earlier pickle has defined stays, since the trial may have changed it."""
        before = {name: vars(module).copy() for name, module in self.modules.items()}
        made: list[Any] = []
        with path.open("rb") as file:
            value = pickles.load_code(file, self._globals_of, made.append)
        for name, earlier in before.items():
            vars(self.modules[name]).update(earlier)
        counts = Counter(each.__qualname__ for each in made)
        for each in made:
            if each.__qualname__.isidentifier() and (module := self._module(each.__module__)):
                # Each pickle has a copy of its own of a function. The copy in a config must be the one that
                # its name leads to, or it could not be pickled again.
                found = vars(module).setdefault(each.__qualname__, each)
                if path == self._scratch.space and counts[each.__qualname__] == 1 and _is_copy(each, found):
                    setattr(module, each.__qualname__, each)
        return value

    def _globals_of(self, pickled: dict[str, Any]) -> dict[str, Any]:
        """The globals for a function of the pickle: those of its module, if that came by value."""
        if not (module := self._module(pickled.get("__name__"))):
            return pickled
        vars(module).update({name: value for name, value in pickled.items() if not vars(module).get(name)})
        return vars(module)

    def _module(self, name: object) -> ModuleType | None:
        if name in self._script.by_value and name not in self.modules:
            self.modules[name] = sys.modules[name] = ModuleType(name)
            # To look a name up, pickle imports the top package too.
            if (top := name.partition(".")[0]) not in sys.modules and not importlib.util.find_spec(top):
                sys.modules[top] = ModuleType(top)
        return self.modules.get("__main__" if name in SCRIPT_NAMES else str(name))

    def _follow_moved_script(self) -> None:
        """On a node without the script's folder, `__file__` and paths made from it lead to the copy."""
        if not (self.package and self._script.file) or self.package.node_has_folder_of(self._script.file):
            return
        names = vars(self.modules["__main__"])
        for name, value in names.items():
            is_path = isinstance(value, str | PurePath) and str(value).startswith("/") and len(str(value)) > 1
            if is_path and self._is_only_in_copy(str(value)):
                names[name] = type(value)(self.package.copy_of(str(value)))

    def _is_only_in_copy(self, path: str) -> bool:
        assert self.package
        is_shipped = any(Path(path).is_relative_to(root) for root in self.package.manifest.first)
        is_folder_of_script = Path(path) == Path(self._script.file).parent
        exists = os.path.exists
        return is_shipped and exists(self.package.copy_of(path)) and (is_folder_of_script or not exists(path))


def _is_copy(one: object, other: object) -> bool:
    if not (isinstance(one, FunctionType) and isinstance(other, FunctionType)):
        return False
    return one.__code__ == other.__code__ and not one.__closure__
