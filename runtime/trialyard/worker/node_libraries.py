"""The environment beneath an overlay, and how the overlay and its installer get to see it."""

import json
import os
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from trialyard.libraries import installed_versions, spelled

_STAND_IN = "trialyard-stand-in"


class _Distribution(NamedTuple):
    name: str
    version: Version
    extras: list[str]
    requirements: list[Requirement]


class NodeLibraries:
    def __init__(self) -> None:
        # A new process is asked, since this one's path has the job's files and whatever Ray has added.
        given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        self.pythonpath = [each for each in given if each and "_ray_pkg_" not in each]
        asked = [sys.executable, "-P", "-c", "import json, sys; print('\\n' + json.dumps(sys.path))"]
        said = subprocess.check_output(
            asked, env=os.environ | {"PYTHONPATH": os.pathsep.join(self.pythonpath)}
        )
        self._folders: list[str] = json.loads(said.splitlines()[-1])
        self.versions = installed_versions(self._folders)

    @contextmanager
    def shown_in(self, site_packages: Path) -> Iterator[None]:
        """uv sees only the environment that it installs into. So meanwhile that has a stand-in for each of
        the node's distributions, with its name, version and requirements, and no files. uv keeps those that
        satisfy the job, and replaces the others.
        """
        for name, version, extras, requirements in self._distributions:
            (folder := site_packages / f"{name}-{version}.dist-info").mkdir()
            fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
            fields += [f"Provides-Extra: {extra}" for extra in extras]
            fields += [f"Requires-Dist: {requirement}" for requirement in requirements]
            (folder / "METADATA").write_text("\n".join(fields) + "\n")
            (folder / "WHEEL").write_text("Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            (folder / _STAND_IN).touch()
            files = ("METADATA", "WHEEL", "RECORD", _STAND_IN)
            (folder / "RECORD").write_text("".join(f"{folder.name}/{file},,\n" for file in files))
        yield
        for marker in list(site_packages.glob(f"*.dist-info/{_STAND_IN}")):
            shutil.rmtree(marker.parent)

    def conflicts(self, installed: dict[str, str]) -> list[str]:
        """The requirements of the node's remaining distributions that the `installed` versions break."""
        return [
            f"{name} {version} needs {needed.name}{needed.specifier}, but the job has {has}"
            for name, version, _, requirements in self._distributions
            if name not in installed
            for needed in requirements
            if (has := installed.get(spelled(needed.name)))
            and not needed.specifier.contains(has, prereleases=True)
            and (not needed.marker or needed.marker.evaluate({"extra": ""}))
        ]

    def lay_beneath(self, site_packages: Path, python: Path) -> None:
        """Has the overlay's Python find the node's libraries after its own, and run the node's programs."""
        # A venv's --system-site-packages would lead to the base Python, and not to the node's own venv.
        sites = [*[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE), *site.getsitepackages()]
        lines = [f"import site; site.addsitedir({each!a})" for each in sites if os.path.isdir(each)]
        if installed_versions(self.pythonpath).keys() & installed_versions([str(site_packages)]).keys():
            # PYTHONPATH comes before any environment, and would hide the job's versions.
            lines.append(f"import sys; sys.path.insert(0, {str(site_packages)!a})")
        # Python reads these files in the order of their names, and the overlay's own should come first.
        (site_packages / "zzz-node-libraries.pth").write_text("\n".join(lines) + "\n")
        # A program such as torchrun names the node's Python in its first line, and would not see the overlay.
        for program in Path(sysconfig.get_path("scripts")).glob("*"):
            if not os.path.lexists(wrapper := python.with_name(program.name)) and _is_python_script(program):
                wrapper.write_text(f'#!/bin/sh\nexec {shlex.join([str(python), str(program)])} "$@"\n')
                wrapper.chmod(0o755)

    @cached_property
    def _distributions(self) -> list[_Distribution]:
        """Of several with one name, the one that `import` finds."""
        found: dict[str, _Distribution] = {}
        for each in metadata.distributions(path=self._folders):
            fields = each.metadata  # Each use of this property parses the file again.
            name, version = (next(iter(fields.get_all(key, [])), "") for key in ("Name", "Version"))
            if (name := spelled(name)) and name not in found:
                needs = _parsed(fields.get_all("Requires-Dist") or each.requires or [])
                with suppress(InvalidVersion):
                    extras = fields.get_all("Provides-Extra", [])
                    found[name] = _Distribution(name, Version(version), extras, list(needs))
        return list(found.values())


def _parsed(requirements: list[str]) -> Iterator[Requirement]:
    for text in requirements:
        with suppress(InvalidRequirement):
            requirement = Requirement(text)
            requirement.url = None  # The node has it already, wherever it came from.
            yield requirement


def _is_python_script(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        # Installers name a Python whose path is long in the second line, after `#!/bin/sh`.
        first, second = file.readline(1024), file.readline(1024)
        is_wrapped = second.startswith(b"'''exec'") and b"python" in second
        return first.startswith(b"#!") and (b"python" in first or is_wrapped)
    return False
