"""Tells installed libraries, which every node has, from the user's own code, which is shipped."""

import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

PYTHON_VERSION = sysconfig.get_python_version()
"""Such as 3.11. A function that was pickled by value loads only under the same."""
_METADATA = re.compile(r"(?P<name>[^-]+)-(?P<version>[^-]+)(-py[\d.]+)?\.(dist|egg)-info")


class Libraries:
    """The folders that hold libraries, as `sys.path` is now. `own` names some that never do."""

    def __init__(self, own: Iterable[str | Path] = ()) -> None:
        folders = [*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(__file__)]
        folders += [sysconfig.get_path(name) for name in ("stdlib", "scripts")]
        # Such as the target of `pip install --target`, or an environment that a .pth file adds.
        added = {each for each in sys.path if any(name.endswith(".dist-info") for name in _names_in(each))}
        real = set(map(os.path.realpath, folders))
        real |= set(map(os.path.realpath, added)) - set(map(os.path.realpath, own))
        self._prefixes = tuple(os.path.join(each, "") for each in real)
        self._real: dict[str, str] = {}

    def hold(self, file: str | Path) -> bool:
        return self.is_folder(os.path.dirname(file))

    def is_folder(self, folder: str | Path) -> bool:
        return self._real_folder(os.fspath(folder)).startswith(self._prefixes)

    def _real_folder(self, folder: str) -> str:
        """With a slash at its end. `realpath` alone would look at each parent again for each of the hundreds
        of folders that a script's libraries have.
        """
        if folder not in self._real:
            parent, name = os.path.split(folder)
            is_plain = name not in ("", ".", "..") and not os.path.islink(folder)
            real = self._real_folder(parent) + name if is_plain else os.path.realpath(folder)
            self._real[folder] = os.path.join(real, "")
        return self._real[folder]


def search_path() -> str:
    """A PATH on which `python` is the one that has trialyard, whether or not its venv was active."""
    return os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])


def spelled(distribution: str) -> str:
    """Its name as in the name of its metadata's folder."""
    return re.sub(r"[-_.]+", "_", distribution).lower()


def installed_versions(folders: Sequence[str] | None = None) -> dict[str, str]:
    """By distribution. It reads only the names of their folders: `importlib.metadata` parses a file for each,
    which would add a tenth of a second to the start of every slot.
    """
    searched = sys.path if folders is None else folders
    found = (_METADATA.fullmatch(name) for folder in reversed(searched) for name in _names_in(folder))
    return {spelled(each["name"]): each["version"] for each in found if each}


def version_differences(drivers: Mapping[str, str], used: Iterable[str]) -> dict[str, str]:
    """This machine's version of each distribution that differs from the driver's, and has a `used` module."""
    ours, modules = installed_versions(), set(used)
    differing = (name for name, version in ours.items() if drivers.get(name, version) != version)
    return {name: ours[name] for name in sorted(differing) if modules & _modules_of(name)}


def _modules_of(distribution: str) -> set[str]:
    from importlib import metadata  # It is slow to import, and versions seldom differ.

    modules = {distribution}
    with suppress(metadata.PackageNotFoundError):
        found = metadata.distribution(distribution)
        modules.update((found.read_text("top_level.txt") or "").split())
        modules.update(re.findall(r"^(\w+)(?:/|\.py,)", found.read_text("RECORD") or "", re.MULTILINE))
    return modules


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder or ".")
    except OSError:
        return []
