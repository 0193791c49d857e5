"""The user's files on a node, where Ray has unpacked their archive."""

import importlib.util
import json
import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path

from trialyard.model.script import MANIFEST, OWN_FILES, WORKING_DIR, Manifest


class Package:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.manifest = Manifest([], [], {}, [], [])
        # Without one it is of format 1, whose modules lie at the top of the archive.
        with suppress(FileNotFoundError):
            self.manifest = Manifest(**json.loads((self.path / MANIFEST).read_bytes()))

    @classmethod
    def named(cls, name: str) -> "Package | None":
        """Ray has put it on `sys.path`."""
        return next((cls(each) for each in sys.path if name and each.endswith(name)), None)

    def copy_of(self, original: str) -> str:
        return f"{self.path / OWN_FILES}{original}"

    def put_on_path(self) -> None:
        """Each copy takes the place that its original has in the driver's `sys.path`. Subprocesses follow."""
        manifest = self.manifest
        first = [*map(self.copy_of, manifest.first), str(self.path)]
        rest = [self.copy_of(each) if each in manifest.last else each for each in sys.path]
        last = [*map(self.copy_of, manifest.last), str(self.path / WORKING_DIR)]
        sys.path[:] = dict.fromkeys([*first, *rest, *filter(os.path.isdir, last)])
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*first, *inherited]))
        if manifest.located:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        file = self.manifest.located.get(name)
        if not (file and os.path.exists(copy := self.copy_of(file))):
            return None
        return importlib.util.spec_from_file_location(name, copy)

    def link_originals(self) -> None:
        """Links whatever was not shipped, and that this node has at the driver's path, into the copy.

        The folders above the modules count too, for code such as `Path(__file__).parents[2] / "data"`.
        """
        waiting, excluded = ["/"], set(self.manifest.excluded)
        while waiting:
            copy = self.copy_of(original := waiting.pop())
            with suppress(OSError):
                # Not `os.walk`, which looks at the target of every link: one may be on a mount that hangs.
                present = {each.name: each.is_dir(follow_symlinks=False) for each in os.scandir(copy)}
                waiting += [os.path.join(original, name) for name, is_folder in present.items() if is_folder]
                # The originals' compiled modules would be overwritten with ours.
                for name in set(os.listdir(original)) - {*present, "__pycache__"}:
                    if (target := os.path.join(original, name)) not in excluded:
                        with suppress(FileExistsError):  # Another slot of this node was quicker.
                            os.symlink(target, os.path.join(copy, name))

    def node_has_folder_of(self, file: str) -> bool:
        """It does if only `file` has since been deleted, and not if it has another folder at that path."""
        if os.path.exists(file):
            return True
        folder, name = os.path.split(file)
        with suppress(OSError), os.scandir(self.copy_of(folder)) as copies:
            shipped = {each.name for each in copies if not each.is_symlink()} - {name, "__pycache__"}
            present = os.listdir(folder)
            return not shipped or not shipped.isdisjoint(present)
        return False

    def missing_originals(self) -> list[str]:
        return [each for each in dict.fromkeys(self.manifest.too_large) if not os.path.exists(each)]
