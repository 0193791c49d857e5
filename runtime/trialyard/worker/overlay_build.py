"""Builds one overlay with uv, and checks it."""

import configparser
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from trialyard.libraries import installed_versions
from trialyard.model.requirements import CONSTRAINTS, PROJECT, REQUIREMENTS, Summary, without_credentials
from trialyard.text import printable_lines
from trialyard.worker.installer_settings import VARIABLE, as_credentials, installer_settings
from trialyard.worker.node_libraries import NodeLibraries
from trialyard.worker.overlay_cache import BuildSite

_PROTECTED = ("ray", "trialyard")
"""A trial's process talks to the node's own, so it must have the very same."""
_MESSAGE_LENGTH = 6000
_SECRET_NAME = re.compile("TOKEN|PASSWORD|SECRET|_KEY")
_SHORTEST_SECRET = 4
"""To hide a shorter value, such as `1`, would garble the message and protect nothing."""


class BuildError(Exception):
    pass


class Build:
    def __init__(
        self, source: Path, summary: Summary, variables: Mapping[str, str], private: Collection[str]
    ) -> None:
        self._source, self._summary, self._node = source, summary, NodeLibraries()
        text = (source / REQUIREMENTS).read_text("utf-8")
        constraints = (each.read_text("utf-8") for each in source.glob(CONSTRAINTS.format("*")))
        self._named = set(VARIABLE.findall("\n".join([text, *constraints])))
        hidden = {*private, *self._named, *filter(_SECRET_NAME.search, variables)}
        self._hidden = {name: variables[name] for name in hidden & variables.keys()}
        self._unset = sorted(self._named - variables.keys())
        try:
            self._settings = installer_settings(text.splitlines(), variables)
        except (configparser.Error, ValueError) as error:
            # The error's later lines quote the file, which may hold a password.
            cause = str(error).partition("\n")[0]
            raise BuildError(f"pip's settings there cannot be read. Mend its pip.conf: {cause}") from None

    def inputs(self) -> object:
        """All that decides the result, beside the shipped files and what the indexes hold."""
        lines, variables = self._settings
        uvs = sorted(item for item in variables.items() if item[0].startswith("UV_"))
        paths = (each for path in map(Path, self._summary.on_nodes) for each in [path, *path.rglob("*")])
        files = sorted((str(each), each.stat().st_mtime_ns) for each in paths if each.is_file())
        return [sys.executable, sys.version, sorted(self._node.versions.items()), lines, uvs, files]

    def run(self, site: BuildSite) -> dict[str, Any]:
        """Returns the fields of an `Overlay`."""
        root, python = site.folder / "env", site.folder / "env/bin/python"
        venv.create(root, symlinks=True)
        site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": root, "platbase": root}))
        with self._node.shown_in(site_packages):
            self._install(site, python)
        installed = installed_versions([str(site_packages)])
        if refused := [name for name in _PROTECTED if name in installed or (site_packages / name).exists()]:
            raise BuildError(self._refusal(refused[0]))
        self._node.lay_beneath(site_packages, python)
        conflicts = []
        if replaced := sorted(installed.keys() & self._node.versions.keys()):
            conflicts = self._node.conflicts(installed)
            self._check_imports(python, site)
        shutil.rmtree(site.folder / "source")
        return {
            "python": str(python),
            "base_python": sys.executable,
            "site_packages": str(site_packages),
            "chosen": sorted({*installed, *self._summary.pinned}),
            "replaced": replaced,
            "conflicts": conflicts,
        }

    def _install(self, site: BuildSite, python: Path) -> None:
        # A copy, since building a package writes into its folder, and other jobs may share the original.
        work = shutil.copytree(self._source, site.folder / "source")
        # uv looks for its settings in every folder above, and any user can write to /tmp.
        (site.folder / "uv.toml").touch()
        pins = {
            name: f"{name}=={self._node.versions[name]}" for name in self._node.versions.keys() & _PROTECTED
        }
        (site.folder / "node.txt").write_text("\n".join(pins.values()))
        command = [find_uv_bin(), "pip", "install", "--python", str(python), "--no-python-downloads"]
        command += ["--cache-dir", str(site.downloads), "--link-mode", "hardlink", "--color", "never"]
        command += ["--quiet", "--constraints", str(site.folder / "node.txt")]
        # Through standard input, since an index's URL may hold a password.
        command += ["--requirements", "-", *["--requirements", PROJECT] * (work / PROJECT).exists()]
        if message := self._run(command, site, "\n".join(self._settings.lines)):
            for name, pin in pins.items():
                if re.search(rf"(?<![\w.-]){re.escape(pin)}|URLs for package `{name}`", message):
                    raise BuildError(f"{self._refusal(name)} uv said:\n{message}")
            if self._unset:
                raise BuildError(
                    f"they use ${{{self._unset[0]}}}, which the job does not have. Give it in the "
                    f"env_vars of runtime_env. uv said:\n{message}"
                )
            raise BuildError(f"uv said:\n{message}")

    def _check_imports(self, python: Path, site: BuildSite) -> None:
        """Otherwise every trial's process would die as it starts, and the node would get the blame."""
        if message := self._run([str(python), "-P", "-c", "import ray, trialyard.worker.runner"], site):
            raise BuildError(
                "they replace a library that Ray or trialyard needs with a version that it cannot use. Allow "
                f"the node's version of the one that this names:\n{message}"
            )

    def _run(self, command: list[str], site: BuildSite, text: str = "") -> str:
        """Returns what to show of its failure, or "" if it succeeded."""
        variables = self._settings.variables | {"GIT_TERMINAL_PROMPT": "0"}
        # The job's own modules must not hide those of a package's build, nor those that are being checked.
        variables["PYTHONPATH"] = os.pathsep.join(self._node.pythonpath)
        done = subprocess.run(
            command,
            input=text.encode(),
            cwd=site.folder / "source",
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=site.locks,
        )
        if not done.returncode:
            return ""
        message = self._without_secrets(done.stdout.decode(errors="replace").strip())
        if len(message) > _MESSAGE_LENGTH:
            message = f"{message[: _MESSAGE_LENGTH // 2]}\n[...]\n{message[-_MESSAGE_LENGTH // 2 :]}"
        return printable_lines(message) or f"Nothing, and it ended with status {done.returncode}."

    def _without_secrets(self, message: str) -> str:
        for name, value in sorted(self._hidden.items(), key=lambda each: -len(each[1])):
            # uv shows a URL without its user and password, or with stars in their place.
            for form in (value, as_credentials(value), re.sub(r"^\w+://([^/]*@)?", "", value).rstrip("/")):
                if len(form) >= _SHORTEST_SECRET:
                    message = message.replace(form, f"${{{name}}}")
        for name in self._named & self._hidden.keys():
            # A password with these characters breaks its URL, and uv shows its parts as host and path.
            for part in re.split("[@/#?:]", self._hidden[name].rpartition("://")[2]):
                if len(part) >= _SHORTEST_SECRET:
                    message = re.sub(re.escape(part), "****", message, flags=re.IGNORECASE)
        return without_credentials(message)

    def _refusal(self, name: str) -> str:
        has = f"{name} {self._node.versions.get(name, '')}".strip()
        return (
            f"they would replace the node's {has}, which every trial shares with its node. Remove {name} "
            "from the requirements, or allow that version."
        )
