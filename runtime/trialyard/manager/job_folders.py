"""The folders of submitted jobs. Every method waits for the disk, so the manager calls them on threads."""

import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.model.quantities import format_bytes
from trialyard.model.specs import JobSpec, uid_of
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.files import piece_from
from trialyard.storage import folder
from trialyard.storage.receiver import check_room
from trialyard.trial.scratch import remove_tree
from trialyard.worker.pieces import size_of, write_pieces

_DRAFTS = ".incoming"
_NAME_CHARACTERS = 40
_MOST_PIECES = 10 * limits.SHIPPED_FILES


class JobFolders:
    """A job's folder and its record cannot be made, or removed, in one step. So for that moment the folder
    is noted as in doubt, and a manager that starts removes each such folder that no job names.
    """

    def __init__(self, home: Path, storage_path: str | None = None) -> None:
        self._home, self._doubts = home, home / "jobs-in-doubt"
        self.store_in(storage_path)

    def store_in(self, storage_path: str | None) -> None:
        """For new jobs. Earlier ones stay where they are."""
        self.root = Path(storage_path or self._home / "jobs")

    def clear_leftovers(self, is_in_use: Callable[[Path], bool]) -> None:
        remove_tree(self.root / _DRAFTS)
        for note in self._doubts.glob("*"):
            if not is_in_use(path := note.readlink()):
                remove_tree(path)
            note.unlink()

    def path_for(self, spec: JobSpec) -> Path:
        return (
            self.root / f"{folder.folder_name(spec.name[:_NAME_CHARACTERS]).lstrip('.')}-{uid_of(spec.key)}"
        )

    def new_draft(self, root: Path, names: Collection[str]) -> "Draft":
        """`root` holds, or will hold, the folder of its job."""
        with _storing(root):
            (root / _DRAFTS).mkdir(0o700, parents=True, exist_ok=True)
            return Draft(Path(tempfile.mkdtemp(dir=root / _DRAFTS)), names)

    def doubt(self, path: Path) -> None:
        """The note is a link to the folder, since a link is made whole or not at all."""
        with _storing(self._doubts):
            self._doubts.mkdir(exist_ok=True)
            self._note_of(path).unlink(missing_ok=True)
            self._note_of(path).symlink_to(path)
            folder.sync(self._doubts)

    def settle(self, path: Path, is_in_use: bool) -> None:
        if not is_in_use:
            remove_tree(path)
        self._note_of(path).unlink(missing_ok=True)

    def _note_of(self, path: Path) -> Path:
        return self._doubts / uid_of(str(path))


class Draft:
    """An upload as it arrives. It is private to the head's user, since it may hold a job's variables."""

    def __init__(self, path: Path, names: Collection[str]) -> None:
        self._path, self._names = path, names
        self._bytes = self._pieces = 0

    def write(self, messages: Iterable[pb.FilePiece]) -> None:
        for piece in map(piece_from, messages):
            # With no link among them, no path can lead out of the folder.
            if isinstance(piece.data, str) or piece.path.partition("/")[0] not in self._names:
                raise InvalidRequestError(f"An upload cannot hold {piece.path!r:.200}.")
            self._bytes, self._pieces = self._bytes + len(piece.data or b""), self._pieces + 1
            if self._bytes > limits.UPLOAD_BYTES or self._pieces > _MOST_PIECES:
                raise InvalidRequestError(
                    f"The upload passes the limit of {format_bytes(limits.UPLOAD_BYTES)} and "
                    f"{_MOST_PIECES:,} files and folders."
                )
            with _storing(self._path.parent.parent):
                check_room(self._path, size_of(piece))
                write_pieces(self._path, [piece])

    def sync(self) -> None:
        with _storing(self._path.parent.parent):
            folder.sync_tree(self._path)

    def move_to(self, target: Path) -> None:
        with _storing(target.parent):
            target.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._path.rename(target)
            folder.sync(target.parent)

    def discard(self) -> None:
        remove_tree(self._path)


@contextmanager
def _storing(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrialyardError(
            f"The head cannot write to {place}: {error.strerror}. Nothing was changed. If its disk is full, "
            "`trialyard delete` removes an ended job and its files."
        ) from None
