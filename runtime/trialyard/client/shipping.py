"""Finds the user's own modules, those beside the script and the trainable, and zips them for the nodes."""

import io
import os
import site
import sys
import sysconfig
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError
from trialyard.model.quantities import format_bytes

_DATA_BYTES = 2**20
"""A larger file inside a package is taken for data that the nodes get in some other way."""


def user_modules(code: object) -> tuple[bytes, ModuleType | None]:
    """The zip and, if the nodes could not import `code`'s module by its name, that module."""
    main = getattr(sys.modules["__main__"], "__file__", None)
    # Under `python -m package.module`, or in a notebook, imports start from the working folder.
    roots = [_root_of(sys.modules["__main__"]) or Path(main).resolve().parent if main else Path.cwd()]
    module, by_value = _module_of(code), None
    if module and module.__name__ != "__main__" and not _is_installed(module):
        root = _root_of(module)
        if root in {Path(each).resolve() for each in sys.path}:
            roots += filter(None, [root])
        else:
            by_value = module
    files: dict[str, Path] = {}
    for root in dict.fromkeys(each for each in roots if not _is_library(each)):
        files = {str(path.relative_to(root)): path for path in _limited(_importable(root), root)} | files
    return zipped(files), by_value


def folder_files(folder: Path, skip: Path) -> dict[str, Path]:
    """All that a job's folder holds, but hidden files, environments and `skip`."""
    return {str(path.relative_to(folder)): path for path in _limited(_walk(folder, skip), folder)}


def zipped(files: dict[str, Path]) -> bytes:
    """The same files give the same bytes, so that Ray unpacks them once."""
    if not files:
        return b""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name, path in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = path.stat().st_mode << 16
            writer.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return archive.getvalue()


def _module_of(code: object) -> ModuleType | None:
    while inner := getattr(code, "func", None):
        code = inner
    return sys.modules.get(getattr(code, "__module__", ""))


def _root_of(module: ModuleType) -> Path | None:
    """The folder from which its name leads to its file."""
    file, spec = getattr(module, "__file__", None), module.__spec__
    if not file or not spec:
        return None
    path, names = Path(file).absolute(), spec.name.split(".")
    path = path.parent if path.stem == "__init__" else path.with_suffix("")
    return path.parents[len(names) - 1].resolve() if list(path.parts[-len(names) :]) == names else None


def _is_installed(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    built_in = module.__name__.partition(".")[0] in {"trialyard", *sys.stdlib_module_names}
    return built_in or bool(file and _is_library(Path(file)))


def _is_library(path: Path) -> bool:
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return any(path.resolve().is_relative_to(Path(each).resolve()) for each in libraries)


def _importable(root: Path) -> Iterator[Path]:
    for path in sorted(root.iterdir()) if os.access(root, os.R_OK) else ():
        if not path.stem.isidentifier() or not os.access(path, os.R_OK):
            continue
        if path.suffix == ".py" and path.is_file():
            yield path
        elif os.path.isfile(path / "__init__.py"):
            yield from (each for each in _walk(path) if each.suffix == ".py" or _size(each) <= _DATA_BYTES)
        elif str(path) in list(getattr(sys.modules.get(path.name), "__path__", ())):
            yield from (each for each in _walk(path) if each.suffix == ".py")


def _walk(folder: Path, skip: Path | None = None) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        if Path(parent) == skip or {"pyvenv.cfg", "experiment.db"} & set(names) or "conda-meta" in folders:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        yield from (path for path in paths if path.is_file() and os.access(path, os.R_OK))


def _size(path: Path) -> int:
    return path.stat().st_size


def _limited(paths: Iterable[Path], root: Path) -> Iterator[Path]:
    size = 0
    for count, path in enumerate(paths, 1):
        size += _size(path)
        if count > limits.SHIPPED_FILES or size > limits.SHIPPED_BYTES:
            raise InvalidRequestError(
                f"{root} is too large to send to the nodes: the limit is {limits.SHIPPED_FILES:,} files and "
                f"{format_bytes(limits.SHIPPED_BYTES)}, and {path} passes it. Give the code a folder of its "
                "own."
            )
        yield path
