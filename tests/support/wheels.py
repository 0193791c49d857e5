"""Tiny distributions, for tests that install packages without an index."""

import textwrap
import zipfile
from pathlib import Path

OFFLINE = ["--no-index", "--find-links wheels"]


def make_wheel(folder, name, version, source="", requires=()):
    """Its one module has `__version__`, and its program `NAME-version` prints that."""
    info = f"{name}-{version}.dist-info"
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
    files = {
        f"{name}/__init__.py": f"__version__ = {version!r}\ndef main(): print(__version__)\n{source}",
        f"{info}/METADATA": "\n".join(["Metadata-Version: 2.1", *fields, ""]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name}-version = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{each},,\n" for each in [*files, f"{info}/RECORD"])
    Path(folder).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := Path(folder, f"{name}-{version}-py3-none-any.whl"), "w") as wheel:
        for entry, text in files.items():
            wheel.writestr(zipfile.ZipInfo(entry), text)
    return path


def make_project(folder, name, version, while_building="pass"):
    """A source folder that needs no build tool. Its build runs the statements `while_building`."""
    wheel = make_wheel(folder, name, version).name
    Path(folder, "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        f'[project]\nname = "{name}"\nversion = "{version}"\n'
    )
    steps = f"{textwrap.dedent(while_building)}\nshutil.copy({wheel!r}, target)\nreturn {wheel!r}"
    Path(folder, "backend.py").write_text(
        f"import os, shutil, time\ndef build_wheel(target, *_, **__):\n{textwrap.indent(steps, '    ')}\n"
    )
