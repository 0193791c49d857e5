"""Turns `runtime_env`'s `pip` into the files from which any node can install the job's packages.

Requirements files are joined into one. The wheels and folders that they name are shipped, and the lines
that name them are changed to lead to the copies, so that nothing refers back to this machine.
"""

import hashlib
import json
import os
import re
import shlex
import tomllib
from collections.abc import Iterable, Iterator
from itertools import filterfalse, islice
from pathlib import Path
from urllib.parse import unquote, urlsplit

from trialyard.client import folders
from trialyard.libraries import spelled
from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError
from trialyard.model.quantities import format_bytes
from trialyard.model.requirements import (
    CONSTRAINTS,
    PROJECT,
    REQUIREMENTS,
    SUMMARY,
    Summary,
    without_credentials,
)
from trialyard.model.runtime_env import RuntimeEnv
from trialyard.model.script import JOB_PACKAGES

_ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_SHORT_OPTIONS = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-f": "--find-links",
    "-i": "--index-url",
}
_WITH_VALUE = (
    *_SHORT_OPTIONS.values(),
    "--extra-index-url",
    "--trusted-host",
    "--no-binary",
    "--only-binary",
)
_FLAGS = ("--no-index", "--pre", "--prefer-binary", "--require-hashes")
_COMMENT = re.compile(r"(^|\s)#.*")
_REQUIREMENT = re.compile(
    r"(?s)(?P<name>[\w.-]+\s*(\[[^]]*\])?\s*@\s*)?(?P<target>.*?)(?P<rest>(\[[^]]*\])?(\s*;.*|\s+--.*)?)"
)
_WITH_VERSION = re.compile(r"([\w.-]+)\s*(\[[^]]*\])?\s*\(?\s*[=<>~]")


def package_entries(env: RuntimeEnv, storage: Path) -> dict[str, Path | bytes]:
    """By their names in the archive. Empty if the job asks for no packages."""
    if not env.pip:
        return {}
    shipment = _Shipment(env, storage)
    files = shipment.files
    files[REQUIREMENTS] = _joined(shipment.rewrite(_whole_options(env.pip), "runtime_env's pip", ()))
    digest = hashlib.sha256()
    for name, content in sorted(files.items()):
        data = _read(content) if isinstance(content, Path) else content
        digest.update(os.fsencode(name) + hashlib.sha256(data).digest())
    summary = Summary(digest.hexdigest(), sorted(shipment.pinned), shipment.on_nodes)
    files[SUMMARY] = json.dumps(summary._asdict()).encode()
    return {f"{JOB_PACKAGES}/{name}": content for name, content in files.items()}


class _Shipment:
    def __init__(self, env: RuntimeEnv, storage: Path) -> None:
        self.files: dict[str, Path | bytes] = {}
        self.pinned, self.on_nodes = set[str](), list[str]()
        self._base, self._excludes = Path(env.working_dir or os.getcwd()), env.excludes
        self._skip = {
            storage.resolve(),
            *(self._base / n for n in folders.named_links(self._base, env.links)),
        }
        self._copies: dict[Path, str] = {}
        self._bytes = 0

    def rewrite(self, lines: Iterable[str], where: str, parents: tuple[Path, ...]) -> Iterator[str]:
        """One requirement or option a line. `parents` are the files that are being read, outermost first."""
        for line in filter(None, (_COMMENT.sub("", each).strip() for each in lines)):
            if line.startswith("-"):
                for option, value in _options(line, where):
                    yield from self._option(option, value, where, parents)
            elif line.endswith((".txt", PROJECT)) and "://" not in line:
                yield from self._option("--requirement", line, where, parents)
            else:
                yield self._requirement(line, where)

    def _option(self, option: str, value: str, where: str, parents: tuple[Path, ...]) -> Iterator[str]:
        # As for pip, these paths start at the file that names them, and those of packages do not.
        folder = parents[-1].parent if parents else self._base
        if option == "--editable":
            yield self._requirement(value, where)  # Nobody edits a node's copy.
        elif option in ("--requirement", "--constraint") and (path := _local(value, folder)):
            if path in parents:
                raise InvalidRequestError(
                    f"{where} includes {path}, which leads back to it. Remove that line."
                )
            if not path.is_file():
                raise InvalidRequestError(
                    f"{where} names the file {value}, but there is none at {path}. pip takes the path of a "
                    "requirements file or pyproject.toml, or a list such as ['numpy==2.1.0']."
                )
            if path.suffix.lower() == ".toml":
                yield from self._project(path)
                return
            text = re.sub(r"(?m)^(?!\s*#)(.*)\\\n", r"\1", "\n".join(_text(path).splitlines()))
            lines = list(self.rewrite(text.split("\n"), str(path), (*parents, path)))
            if option == "--constraint":
                # Its options apply to the whole install, and the node fills in only those of the main file.
                options = [each for each in lines if each.startswith("-")]
                name = CONSTRAINTS.format(len(self.files))
                self.files[name] = _joined([each for each in lines if not each.startswith("-")])
                lines = [*options, f"{option} {name}"]
            yield from lines
        elif option in ("--find-links", "--index-url", "--extra-index-url"):
            start = folder if (folder / value).exists() else self._base
            yield f"{option} {self._ship(value, start, where, only_archives=option == '--find-links')}"
        else:
            yield f"{option} {value}".strip()

    def _requirement(self, line: str, where: str) -> str:
        self._note_pin(line)
        parts = _REQUIREMENT.fullmatch(line)
        assert parts
        name, target = parts["name"] or "", parts["target"]
        is_path = name or "/" in target or target.startswith(".") or target.endswith(_ARCHIVES)
        if not is_path or (copy := self._ship(target, self._base, where)) == target:
            return line
        # Without the space, the semicolon of a marker would be read as part of the path.
        return name + copy + re.sub(r"\s*;", " ;", parts["rest"], count=1)

    def _note_pin(self, requirement: str) -> None:
        if found := _WITH_VERSION.match(requirement):
            self.pinned.add(spelled(found[1]))

    def _project(self, path: Path) -> Iterator[str]:
        """Its dependencies. If it has indexes or sources under `tool.uv`, uv reads it on the node instead."""
        try:
            tables = tomllib.loads(text := _text(path))
            listed = tables.get("project", {}).get("dependencies")
            for_uv = tables.get("tool", {}).get("uv", {})
            local = [
                name
                for name, its in for_uv.get("sources", {}).items()
                for source in (its if isinstance(its, list) else [its])
                if source.keys() & {"path", "workspace"}
            ]
        except (tomllib.TOMLDecodeError, AttributeError) as error:
            raise InvalidRequestError(f"{path} is not a valid pyproject.toml: {error}.") from None
        instead = "To install the project itself with all that it needs, name its folder, as in pip: ['.']."
        if not isinstance(listed, list):
            raise InvalidRequestError(f"{path} has no list of dependencies under [project]. {instead}")
        if not for_uv:
            yield from (self._requirement(str(each).strip(), str(path)) for each in listed)
            return
        if local:
            raise InvalidRequestError(
                f"{path} takes {local[0]} from a path under [tool.uv.sources], which is not shipped with it. "
                f"{instead}"
            )
        if self.files.setdefault(PROJECT, text.encode()) != text.encode():
            raise InvalidRequestError(f"pip takes one pyproject.toml, but {path} is a second. {instead}")
        for requirement in listed:
            self._note_pin(str(requirement))

    def _ship(self, given: str, start: Path, where: str, only_archives: bool = False) -> str:
        """Returns what the nodes get in place of `given`."""
        if not (path := _local(given, start)):
            return given
        if path in self._copies:
            return self._copies[path]
        found = list(islice(self._files_in(path, only_archives), limits.SHIPPED_FILES + 1))
        size = self._bytes + sum(map(folders.size_of, found))
        fits = size <= limits.SHIPPED_BYTES and len(self.files) + len(found) <= limits.SHIPPED_FILES
        if not (fits and path.exists()) and given.startswith(("/", "file:/")):
            self.on_nodes.append(str(path))
            return given
        if not path.exists():
            raise InvalidRequestError(f"{where} names {given}, but there is nothing at {path}.")
        if not fits:
            raise InvalidRequestError(
                f"{where} names {given}, which is too large to send to the nodes: the limit for a job's "
                f"packages is {limits.SHIPPED_FILES:,} files and {format_bytes(limits.SHIPPED_BYTES)}. Put "
                "it where every node can read it and give its absolute path, or name what the install does "
                "not need under `excludes`."
            )
        # A folder's own name is left out, so that the same files give the same digest wherever they lie.
        copy, top = f"local/{len(self._copies)}", path if path.is_dir() else path.parent
        # An archive holds no empty folder, and uv refuses a --find-links that is missing.
        if not found:
            self.files[f"{copy}/empty"] = b""
        self.files |= {f"{copy}/{each.relative_to(top)}": each for each in found}
        self._bytes, self._copies[path] = size, f"./{copy}" if path.is_dir() else f"./{copy}/{path.name}"
        return self._copies[path]

    def _files_in(self, path: Path, only_archives: bool) -> Iterable[Path]:
        if not path.is_dir():
            return [path] if path.is_file() else []
        if only_archives:
            return (each for each in path.glob("*") if each.name.endswith(_ARCHIVES) and each.is_file())
        root = self._base if path.is_relative_to(self._base) else path
        ignored = folders.left_out(folders.ignore_patterns(root, self._excludes))
        # A folder that is named is wanted, even if a pattern keeps it out of the trials' folders.
        if path != root and ignored(str(path.relative_to(root)), True):
            root, ignored = path, folders.left_out(folders.ignore_patterns(path, ()))
        files = filter(Path.is_file, folders.walk(path, root, ignored, self._skip))
        return filterfalse(folders.is_job_file_with_variables, files)


def _whole_options(items: Iterable[str]) -> Iterator[str]:
    """A list may have an option and its value as two items, as a command line does."""
    lines = (line for item in items for line in item.splitlines())
    for line in lines:
        lacks_value = _SHORT_OPTIONS.get(line, line) in _WITH_VALUE
        yield f"{line} {shlex.quote(next(lines, ''))}" if lacks_value else line


def _options(line: str, where: str) -> Iterator[tuple[str, str]]:
    """Each by its long name, with its value."""
    shown = without_credentials(line)
    try:
        words = iter(shlex.split(line))
    except ValueError as error:
        raise InvalidRequestError(f"{where} has {shown!r}, which cannot be read: {error}.") from None
    for word in words:
        is_short = word[:2] in _SHORT_OPTIONS
        option, value = (_SHORT_OPTIONS[word[:2]], word[2:]) if is_short else word.partition("=")[::2]
        if option not in (*_WITH_VALUE, *_FLAGS):
            raise InvalidRequestError(
                f"{where} has {shown!r}, but {without_credentials(option)} is no option of a requirements "
                f"file. Give each requirement a line of its own. The options are "
                f"{', '.join([*_WITH_VALUE, *_FLAGS])}."
            )
        if option in _WITH_VALUE and not (value := value or next(words, "")):
            raise InvalidRequestError(f"{where} has {shown!r}, but {option} needs a value after it.")
        yield option, value


def _local(given: str, start: Path) -> Path | None:
    """None for a URL, and for what depends on a variable, which the node fills in."""
    if "${" in given or ("://" in given and not given.startswith("file:")):
        return None
    path = unquote(urlsplit(given).path) if given.startswith("file:") else os.path.expanduser(given)
    return Path(os.path.normpath(start / path))


def _text(path: Path) -> str:
    data = _read(path)
    try:
        # It goes by the byte order mark: PowerShell's `pip freeze > requirements.txt` writes UTF-16.
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise InvalidRequestError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"{path} cannot be read: {error.strerror}.") from None


def _joined(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode(errors="replace")
