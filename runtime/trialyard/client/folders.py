"""Walks the user's folders for what to ship, within the limits and by the ignore patterns."""

import os
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from heapq import nlargest
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from trialyard.ignore import Ignored
from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError
from trialyard.model.quantities import format_bytes
from trialyard.model.runtime_env import RuntimeEnv
from trialyard.storage.folder import DATABASE, ORIGIN
from trialyard.text import counted

IGNORE_FILE = ".trialyardignore"
_LEFT_OUT_BY_DEFAULT = [".*", "__pycache__/"]
_NOT_SHIPPED_MARKERS = {"pyvenv.cfg", DATABASE, ORIGIN}
"""Files that mark a folder as a Python environment, an experiment, or the copy of a job."""
_LARGEST_NAMED, _NOTABLE_SHARE = 3, 0.01
"""The error for too large a folder names this many of its parts, if they take that share of a limit."""
_FILES_MEASURED_PAST_LIMIT = 10_000
_ADVICE = (
    f"In runtime_env, name what trials do not need under `excludes` (or in {IGNORE_FILE}), and data that the "
    "nodes can reach under `links`. What a trial writes under an excluded name is not kept."
)


class WorkingDir(NamedTuple):
    files: dict[str, Path]
    links: dict[str, str]
    """Both are by their path in the folder."""
    empty: list[str]


def ignore_patterns(folder: Path, excludes: Iterable[str]) -> list[str]:
    try:
        return [*(folder / IGNORE_FILE).read_text(encoding="utf-8-sig").splitlines(), *excludes]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return list(excludes)
    except UnicodeError:
        raise InvalidRequestError(f"{folder / IGNORE_FILE} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InvalidRequestError(f"{folder / IGNORE_FILE} cannot be read: {error.strerror}.") from None


def left_out(patterns: list[str]) -> Ignored:
    """The user's patterns come last, so that `!.env` brings a hidden file back."""
    return Ignored([*_LEFT_OUT_BY_DEFAULT, *patterns])


def named_links(base: Path, links: Iterable[str]) -> dict[str, str]:
    """One that lies outside `base` goes by its last name."""
    found: dict[str, str] = {}
    for given in links:
        path = Path(os.path.normpath(base / os.path.expanduser(given)))
        name = str(path.relative_to(base)) if path.is_relative_to(base) else path.name
        if name in ("", ".") or found.setdefault(name, os.path.realpath(path)) != os.path.realpath(path):
            raise InvalidRequestError(f"links has {given!r}, which would have no name of its own in a trial.")
    return _outermost(found)


def _outermost(links: dict[str, str]) -> dict[str, str]:
    """A link inside another would be made in the original."""
    return {name: to for name, to in links.items() if not any(str(p) in links for p in Path(name).parents)}


def working_dir(env: RuntimeEnv, storage: Path, advice: str = _ADVICE) -> WorkingDir:
    """All that the folder holds, but hidden files, Python environments and experiments."""
    assert env.working_dir
    if not (folder := Path(env.working_dir)).is_dir():
        raise InvalidRequestError(f"working_dir must be a folder, but there is none at {folder}.")
    links, files, subfolders = named_links(folder, env.links), dict[str, Path](), set[str]()
    ignored, size = left_out(ignore_patterns(folder, env.excludes)), 0
    skip = {storage.resolve(), *(folder / name for name in links)}
    for path in (paths := walk(folder, folder, ignored, skip, with_folders=True)):
        name = str(path.relative_to(folder))
        if path.is_file():
            files[name], size = path, size + size_of(path)
            if len(files) > limits.SHIPPED_FILES or size > limits.SHIPPED_BYTES:
                raise too_large(folder, files.values(), filter(Path.is_file, paths), advice)
        elif not path.is_symlink():
            subfolders.add(name)
        else:
            target = Path(os.path.realpath(path))
            is_shipped = target.is_relative_to(folder) and not ignored(os.path.relpath(target, folder), True)
            links[name] = os.path.relpath(target, path.parent) if is_shipped else str(target)
    holders = {os.path.dirname(name) for name in [*files, *subfolders]}
    return WorkingDir(files, _outermost(links), sorted(subfolders - holders))


def walk(
    folder: Path, root: Path, ignored: Ignored, skip: Container[Path], with_folders: bool = False
) -> Iterator[Path]:
    """The readable files, and the links that lead to no file. Patterns are relative to `root`."""
    for parent, folders, names in os.walk(folder):
        if parent != str(root) and (_NOT_SHIPPED_MARKERS & set(names) or "conda-meta" in folders):
            folders.clear()
            continue
        if with_folders and parent != str(folder):
            yield Path(parent)
        inside = [(Path(parent, name), name in folders) for name in sorted(folders + names)]
        folders.clear()
        for path, is_folder in inside:
            if path in skip or ignored(str(path.relative_to(root)), is_folder):
                continue
            if path.is_symlink() and not path.is_file():
                yield path
            elif is_folder:
                folders.append(path.name)
            elif path.is_file() and os.access(path, os.R_OK):
                yield path


def is_job_file_with_variables(path: Path) -> bool:
    """Such a file is not shipped to trials. Its values may be secrets, and the shipped files are a part of
    the experiment, which anyone may pull.
    """
    content = b""
    if path.suffix != ".py" and size_of(path) <= limits.YAML_BYTES:
        with suppress(OSError):
            content = path.read_bytes().replace(b"\0", b"")  # Without the zero bytes of UTF-16.
    if not (b"env_vars" in content and b"command" in content):
        return False
    # Imported here, since few sweeps need YAML, and it is slow to import.
    from trialyard.userfiles.yaml_tree import YamlError, load

    try:
        root = load(path).root
    except YamlError:
        # One that someone is in the middle of editing has the same secrets.
        return path.suffix in (".yaml", ".yml")
    env = root.child("runtime_env")
    return bool(root.child("command") and env and (found := env.child("env_vars")) and found.value)


def size_of(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _largest_folders(folder: Path, files: Iterable[Path]) -> str:
    """By their share of whichever limit they take more of."""
    sizes, counts = Counter[str](), Counter[str]()
    for path in files:
        if path.is_relative_to(folder) and len(parts := path.relative_to(folder).parts) > 1:
            sizes[parts[0]] += size_of(path)
            counts[parts[0]] += 1

    def share(name: str) -> float:
        return max(sizes[name] / limits.SHIPPED_BYTES, counts[name] / limits.SHIPPED_FILES)

    largest = [name for name in nlargest(_LARGEST_NAMED, sizes, key=share) if share(name) > _NOTABLE_SHARE]
    return ", ".join(
        f"{name}/ ({format_bytes(sizes[name])}, {counted(counts[name], 'file')})" for name in largest
    )


def too_large(
    folder: Path, files: Iterable[Path], rest: Iterable[Path] = (), advice: str = _ADVICE
) -> InvalidRequestError:
    """`files` are those that were found until the limit was passed. Some of the `rest` are looked at too."""
    found = list(files)
    cause = f"{found[-1]} passes it"
    if len(found) <= limits.SHIPPED_FILES:
        largest = sorted(found, key=size_of, reverse=True)[:_LARGEST_NAMED]
        cause = "it holds " + ", ".join(f"{path} ({format_bytes(size_of(path))})" for path in largest)
    if subfolders := _largest_folders(folder, chain(found, islice(rest, _FILES_MEASURED_PAST_LIMIT))):
        cause += f". Its largest folders are {subfolders}"
    return InvalidRequestError(
        f"{folder} is too large to send to the nodes: the limit is {limits.SHIPPED_FILES:,} files and "
        f"{format_bytes(limits.SHIPPED_BYTES)}, and {cause}. {advice}"
    )
