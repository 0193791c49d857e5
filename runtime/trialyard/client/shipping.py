"""Chooses which of the user's files go to the nodes, and zips them."""

import io
import json
import os
import re
import sys
import sysconfig
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from trialyard.client import folders
from trialyard.client.own_code import OwnCode, root_of
from trialyard.ignore import Ignored
from trialyard.model import limits
from trialyard.model.quantities import format_bytes
from trialyard.model.runtime_env import RuntimeEnv
from trialyard.model.script import MANIFEST, OWN_FILES, Manifest

_SMALL_FILE_BYTES = 2**20
_SMALL_FOLDER_BYTES, _SMALL_FOLDER_FILES = 10 * 2**20, 200
"""What is larger, and is not code, is taken for data. A node links it to the original."""
_BESIDE_BYTES, _BESIDE_FILES = 20 * 2**20, 1000
"""For all that lies beside the modules of one folder, which may be a home folder full of other things."""
_IMPORT = re.compile(rb"^\s*(?:import|from)\s+(\w+)", re.MULTILINE)


class Shipment:
    """The user's `needed` modules, all else that their folders offer for import, and small files."""

    def __init__(self, own: OwnCode, needed: Iterable[str], env: RuntimeEnv, storage: Path | None) -> None:
        self.files: dict[Path, int] = {}
        """With their sizes."""
        self.warnings: list[str] = []
        self._own, self._env, self._bytes = own, env, 0
        base = Path(env.working_dir or os.getcwd())
        self._skip = {base / name for name in folders.named_links(base, env.links)}
        if storage:
            self._skip.add(storage)
        self._excluded, self._too_large = list[Path](), list[Path]()
        self._located: dict[str, str] = {}
        on_path = [Path(each).resolve() for each in sys.path]
        imported = self._by_root(needed, on_path)
        # A trainable may import from a folder that the script has only added to `sys.path`.
        others = [each for each in on_path if own.script and not own.libraries.is_folder(each)]
        roots = [each for each in dict.fromkeys([*own.main_roots, *imported, *others]) if each.is_dir()]
        for root in roots:
            self._add_code(root, imported.get(root, set()), root in on_path or root in own.main_roots)
        for root in roots:
            if root in imported or root in own.main_roots:
                self._add_small_files(root)
        stdlib = Path(sysconfig.get_path("stdlib")).resolve()
        early = on_path[: on_path.index(stdlib)] if stdlib in on_path else on_path
        used = [root for root in roots if any(path.is_relative_to(root) for path in self.files)]
        self._first = [each for each in dict.fromkeys([*early, *own.main_roots]) if each in used]
        self._last = [each for each in dict.fromkeys(on_path) if each in used and each not in self._first]

    def holds(self, module: str) -> bool:
        file = Path(self._own.modules[module].__file__ or "")
        return file in self.files or file.resolve() in self.files

    def entries(self) -> dict[str, Path | bytes]:
        """By their names in the archive."""
        if not self.files:
            return {}
        first, last, excluded, too_large = (
            list(map(str, each)) for each in (self._first, self._last, self._excluded, self._too_large)
        )
        manifest = json.dumps(asdict(Manifest(first, last, self._located, excluded, too_large)))
        return {MANIFEST: manifest.encode(), **{f"{OWN_FILES}{path}": path for path in self.files}}

    def _by_root(self, needed: Iterable[str], on_path: list[Path]) -> dict[Path, set[Path]]:
        """The top-level modules and packages that were imported, by the folder that holds them."""
        found: dict[Path, set[Path]] = {}
        for name in needed:
            module = self._own.modules[name]
            file, root, top = Path(module.__file__ or "").resolve(), root_of(module), name.partition(".")[0]
            if root in on_path and root:
                found.setdefault(root, set()).add(root / top if "." in name else _entry_of(root / top, file))
            elif name == top and module not in self._own.by_value:
                entry = file.parent if file.name == "__init__.py" else file
                found.setdefault(entry.parent, set()).add(entry)
                self._located[name] = str(file)
        return found

    def _add_code(self, root: Path, imported: set[Path], is_searched: bool) -> None:
        ignored = self._ignored(root)
        rest = [path for path in _listed(root) if is_searched and _is_importable(path)]
        for entry in dict.fromkeys([*sorted(imported), *rest]):
            if entry.name == "trialyard" or ignored(entry.name, entry.is_dir()):
                continue
            found, size = list[Path](), self._bytes
            for path in self._code_in(entry, root, ignored):
                found.append(path)
                size += folders.size_of(path)
                if len(self.files) + len(found) > limits.SHIPPED_FILES or size > limits.SHIPPED_BYTES:
                    self._leave_out(entry, root, found, entry in imported)
                    break
            else:
                self._add(found)

    def _code_in(self, entry: Path, root: Path, ignored: Ignored) -> Iterator[Path]:
        is_package = (entry / "__init__.py").is_file()
        for path in folders.walk(entry, root, ignored, self._skip) if entry.is_dir() else [entry]:
            if path in self.files:
                continue
            if path.suffix == ".py" or path == entry or (is_package and _is_small(path)):
                if path.is_file():
                    yield path
            elif is_package:
                self._too_large.append(path)

    def _leave_out(self, entry: Path, root: Path, found: list[Path], is_imported: bool) -> None:
        if root in self._own.main_roots:
            raise folders.too_large(root, [*self.files, *found])
        if is_imported:
            self.warnings.append(
                f"{entry} is not sent to the nodes, since it would pass the limit of "
                f"{limits.SHIPPED_FILES:,} files and {format_bytes(limits.SHIPPED_BYTES)}. Each node must "
                "have it installed, or at that path."
            )

    def _add_small_files(self, root: Path) -> None:
        ignored = self._ignored(root)
        most_files = min(limits.SHIPPED_FILES, len(self.files) + _BESIDE_FILES)
        most_bytes = min(limits.SHIPPED_BYTES, self._bytes + _BESIDE_BYTES)
        for entry in sorted(_listed(root), key=lambda path: (path.is_dir(), folders.size_of(path))):
            if entry in self._skip or entry.name == "trialyard" or ignored(entry.name, entry.is_dir()):
                continue
            found = self._small_files_in(entry, root, ignored)
            size = sum(map(folders.size_of, found or ()))
            if found is None or len(self.files) + len(found) > most_files or self._bytes + size > most_bytes:
                # A package's code is shipped already, and its large files are noted one by one.
                if not (entry / "__init__.py").is_file():
                    self._too_large.append(entry)
            else:
                self._add(found)

    def _small_files_in(self, entry: Path, root: Path, ignored: Ignored) -> list[Path] | None:
        """None if it is too large as a whole."""
        if not entry.is_dir():
            return (
                ([entry] if _is_small(entry) else None) if entry.is_file() and entry not in self.files else []
            )
        found, large, size = list[Path](), list[Path](), 0
        for count, path in enumerate(folders.walk(entry, root, ignored, self._skip), 1):
            if path not in self.files and _is_small(path):
                found.append(path)
                size += folders.size_of(path)
            elif path not in self.files:
                large.append(path)
            if entry.is_symlink() or count > _SMALL_FOLDER_FILES or size > _SMALL_FOLDER_BYTES:
                return None
        self._too_large += large
        return found

    def _add(self, paths: list[Path]) -> None:
        sizes = {path: folders.size_of(path) for path in paths}
        self.files.update(sizes)
        self._bytes += sum(sizes.values())

    def _ignored(self, root: Path) -> "_NotingIgnored":
        return _NotingIgnored(root, folders.ignore_patterns(root, self._env.excludes), self._excluded)


class _NotingIgnored(Ignored):
    """Leaves out what the user has excluded, and hidden files too.

    It appends the first kind to `excluded`, since a node links all else that is left out to its original.
    """

    def __init__(self, root: Path, patterns: list[str], excluded: list[Path]) -> None:
        super().__init__(patterns)
        self._root, self._excluded, self._all = root, excluded, folders.left_out(patterns)

    def __call__(self, relative: str, is_folder: bool) -> bool:
        if super().__call__(relative, is_folder):
            self._excluded.append(self._root / relative)
        return self._all(relative, is_folder)


def user_modules(origin: object) -> bytes:
    """The archive for an actor of the class `origin`."""
    own = OwnCode(origin)
    reached = own.reached_from([getattr(origin, "__module__", "")])
    needed = own.modules if own.script else [name for name in reached if name in own.modules]
    return zipped(Shipment(own, needed, RuntimeEnv(), None).entries())


def zipped(entries: Mapping[str, Path | bytes]) -> bytes:
    """The same files give the same bytes, so that Ray unpacks them once."""
    if not entries:
        return b""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name, content in sorted(entries.items()):
            # A file may be another program's, and gone by now. A zip cannot hold a name that is not UTF-8.
            with suppress(FileNotFoundError, UnicodeEncodeError):
                entry = zipfile.ZipInfo(name.encode().decode())
                entry.external_attr = (content.stat().st_mode if isinstance(content, Path) else 0o644) << 16
                data = content.read_bytes() if isinstance(content, Path) else content
                writer.writestr(entry, data, zipfile.ZIP_DEFLATED, 1)
    return archive.getvalue()


def mentioned_modules(entries: Mapping[str, Path | bytes]) -> set[str]:
    """The top-level modules that any import in the Python files names, be it inside a function."""
    found = set[bytes]()
    for content in entries.values():
        if isinstance(content, Path) and content.suffix == ".py":
            with suppress(OSError):
                found.update(_IMPORT.findall(content.read_bytes()))
    return {name.decode() for name in found}


def _listed(folder: Path) -> list[Path]:
    readable = os.access(folder, os.R_OK)
    return [path for path in sorted(folder.iterdir()) if os.access(path, os.R_OK)] if readable else []


def _entry_of(stem: Path, file: Path) -> Path:
    """The package's folder or the module's file, by the name that it has beside the others."""
    return stem if file.name == "__init__.py" else stem.with_name(stem.name + "".join(file.suffixes))


def _is_importable(path: Path) -> bool:
    is_module = path.suffix == ".py" and path.is_file()
    return path.stem.isidentifier() and (is_module or os.path.isfile(path / "__init__.py"))


def _is_small(path: Path) -> bool:
    return path.is_file() and folders.size_of(path) <= _SMALL_FILE_BYTES
