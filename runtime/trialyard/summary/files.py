"""A trial's files, and the end of a log."""

import codecs
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from urllib.parse import quote

from trialyard.model.errors import InvalidRequestError
from trialyard.storage.output_log import read_inside
from trialyard.summary.values import Record
from trialyard.text import printable

FILES = 1000
PART_BYTES = 2**18


def file_list(folder: Path) -> Record:
    found = list(islice(_walk(folder), FILES + 1)) if not folder.is_symlink() else []
    files = [
        {
            "name": printable(name),
            "quoted": quote(os.fsencode(name), safe=""),
            "bytes": facts.st_size if stat.S_ISREG(facts.st_mode) else None,
        }
        for name, facts in found[:FILES]
    ]
    return {"files": files, "has_more": len(found) > FILES}


def _walk(top: Path) -> Iterator[tuple[str, os.stat_result]]:
    """A link is listed, and never followed. What a trial wrote comes before its checkpoints."""
    for folder, folders, files in os.walk(top):
        folders.sort(key=lambda name: (name.startswith("checkpoint_"), name))
        for name in sorted(files) + [each for each in folders if Path(folder, each).is_symlink()]:
            with suppress(FileNotFoundError):
                yield str(Path(folder, name).relative_to(top)), Path(folder, name).lstat()


def file_part(folder: Path, name: str, offset: int) -> bytes:
    data = read_inside(folder, folder / name, offset, PART_BYTES)
    # After the read, so that a checkpoint which is replaced meanwhile does not pass for a shorter file.
    if not (folder / name).is_file():
        raise InvalidRequestError(f"There is no file {printable(name)} any more.")
    return data


def log_end(folder: Path, name: str, offset: int) -> Record:
    """What follows `offset` or, if that is a lot, only the last part. `start` tells which."""
    size = 0
    with suppress(FileNotFoundError):
        size = (folder / name).lstat().st_size
    start = max(offset if offset <= size else 0, size - PART_BYTES)
    data = read_inside(folder, folder / name, start, PART_BYTES)
    # The first bytes of a character whose rest is not written yet are left for the next call.
    text, length = codecs.utf_8_decode(data, "replace", False)
    return {"text": text, "start": start, "end": start + length}
