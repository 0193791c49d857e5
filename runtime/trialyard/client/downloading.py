"""Writes the files that the head sends into a folder: all of them or none, and never outside that folder."""

import fcntl
import filecmp
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import dropwhile
from pathlib import Path, PurePosixPath

from trialyard.client.retrying import retried
from trialyard.model.errors import TrialyardError
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.client import Client
from trialyard.rpc.files import piece_from
from trialyard.storage import checkpoints, folder
from trialyard.text import printable
from trialyard.trial.scratch import remove_tree
from trialyard.worker.pieces import write_pieces

DRAFT_PREFIX = ".incoming-"
_CHECKPOINTS_LISTED = 50_000
"""A request names at most this many checkpoints that are here already. Any others are sent again."""
_LINKS_SHOWN = 3


def download(
    client: Client,
    request: pb.DownloadRequest,
    target: Path,
    on_arrival: Callable[[Path], None] = lambda _: None,
) -> None:
    """They are laid over what `target` holds. Its checkpoints are not sent again. `on_arrival` gets the
    folder in which they have all arrived, before anything in `target` is replaced.

    If the connection breaks, it starts again from the beginning.
    """
    held = (str(path.relative_to(target)) for path in target.glob("trial-*/checkpoint_*"))
    request.have.extend(list(filter(checkpoints.is_checkpoint, held))[:_CHECKPOINTS_LISTED])
    failure = (
        f"The connection to {client.address} broke before the files had arrived. They are still on the "
        "head, so try again."
    )
    retried(lambda: _download_once(client, request, target, on_arrival), failure)


def _download_once(
    client: Client, request: pb.DownloadRequest, target: Path, on_arrival: Callable[[Path], None]
) -> None:
    with _draft_in(target) as draft:
        links: dict[str, str] = {}
        for message in client.download(request):
            for piece in map(piece_from, message.pieces):
                # Made last, so that nothing is written through one.
                if isinstance(piece.data, str):
                    links[piece.path] = piece.data
                else:
                    write_pieces(draft, [piece])
        _make_links(draft, links)
        on_arrival(draft)
        folder.sync_tree(draft)
        _lay_over(draft, target)


@contextmanager
def _draft_in(target: Path) -> Iterator[Path]:
    made, draft = [each for each in (target, *target.parents) if not each.exists()], None
    try:
        target.mkdir(parents=True, exist_ok=True)
        with _locked_without_old_drafts(target):
            yield (draft := Path(tempfile.mkdtemp(prefix=DRAFT_PREFIX, dir=target)))
        made = []
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise TrialyardError(
            f"{target} cannot be written to: {cause}. The job's files are still on the head."
        ) from None
    finally:
        if draft:
            remove_tree(draft)
        for each in made:
            with suppress(OSError):
                each.rmdir()


@contextmanager
def _locked_without_old_drafts(target: Path) -> Iterator[None]:
    """Every download holds a shared lock on its target. So one that finds itself alone can remove the drafts
    there, which killed ones have left.
    """
    with folder.flocked(target, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_alone:
        for each in target.glob(f"{DRAFT_PREFIX}*") if is_alone else ():
            remove_tree(each)
    with folder.flocked(target, fcntl.LOCK_SH):
        yield


def _make_links(draft: Path, links: dict[str, str]) -> None:
    left_out = []
    for name, to in links.items():
        if _stays_inside(name, to) and not any(str(each) in links for each in PurePosixPath(name).parents):
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).symlink_to(to)
        else:
            left_out.append(printable(f"{name} -> {to}"))
    if left_out:
        named = ", ".join(left_out[:_LINKS_SHOWN]) + ", ..." * (len(left_out) > _LINKS_SHOWN)
        warnings.warn(f"Links that lead out of the experiment are not fetched: {named}.", stacklevel=1)


def _stays_inside(name: str, to: str) -> bool:
    """A `..` may only come first. After a name it could follow another link, and lead anywhere."""
    parts = PurePosixPath(to).parts
    down = list(dropwhile(lambda part: part == "..", parts))
    return not to.startswith("/") and ".." not in down and len(parts) - len(down) <= name.count("/")


def _lay_over(source: Path, target: Path) -> None:
    """The store comes last, so that it never names a checkpoint which is not there yet."""
    for name in sorted(os.listdir(source), key=lambda each: each == folder.DATABASE):
        new, old = source / name, target / name
        if _is_folder(new) and _is_folder(old):
            _lay_over(new, old)
            continue
        if _is_folder(old):
            shutil.rmtree(old)
        elif _is_folder(new):
            old.unlink(missing_ok=True)
        new.replace(old)
    folder.sync(target)


def rename_conflicts(source: Path, target: Path, since: float, mark: str) -> list[tuple[Path, str]]:
    """Puts `mark` in the name of each entry of `source` that would replace a folder of `target`, or a file
    there that was changed after the Unix time `since`. Returns each such path in `target`, with the new name.
    """
    renamed = []
    for name in sorted(os.listdir(source)):
        new, old = source / name, target / name
        if _is_folder(new) and _is_folder(old):
            renamed += rename_conflicts(new, old, since, mark)
        elif os.path.lexists(old) and (_is_folder(old) or old.lstat().st_ctime > since):
            is_same = new.is_file() and old.is_file() and filecmp.cmp(new, old, shallow=False)
            if not is_same:
                renamed.append((old, new.rename(new.with_stem(f"{new.stem}.{mark}")).name))
    return renamed


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
