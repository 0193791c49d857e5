"""Writes what a slot sends for the experiment's folder: checkpoints, a trial's files, and its log."""

import errno
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from trialyard.model.messages import Ended, Keeping, Kept, Message, Output, Piece, Reported, Warned
from trialyard.storage.checkpoints import INCOMING
from trialyard.storage.folder import sync_tree, writing
from trialyard.storage.trial_files import TrialFiles
from trialyard.worker.pieces import size_of, write_pieces
from trialyard.worker.trial_files import not_kept

_SPARE_BYTES, _SPARE_SHARE = 256 * 2**20, 0.1
"""A trial's files leave the lesser of these free, since a sweep cannot go on without room for its results."""


class Receiver:
    """For one rank of one slot. It puts each folder together in `incoming/` as its pieces arrive."""

    def __init__(self, files: TrialFiles, has_peers: bool = False) -> None:
        self._experiment, self._files, self._has_peers = files.experiment, files, has_peers
        self._folder: Path | None = None
        self._unwritten: dict[str, str] | None = None
        """While a trial's files arrive, those that could not be written, with the error. A checkpoint that
        cannot be written ends the sweep, but these only get a warning."""

    def receive(self, messages: list[Message]) -> list[Message]:
        """Returns the messages other than files, each report naming the folder that came for it."""
        rest: list[Message] = []
        with writing(self._experiment):
            for message in messages:
                if isinstance(message, Piece):
                    self._write(message)
                elif isinstance(message, Keeping):
                    self._start_folder()
                    self._unwritten = {}
                elif isinstance(message, Kept):
                    rest += self.receive(self._lay_over(message))
                elif isinstance(message, Reported) and message.checkpoint and self._folder:
                    rest.append(message._replace(checkpoint=f"{INCOMING}/{self._take_folder().name}"))
                else:
                    self._log(message)
                    rest.append(message)
        return rest

    def discard_partial(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = self._unwritten = None

    def _write(self, piece: Piece) -> None:
        # Each checkpoint starts with its top, so one that was cut short is never continued.
        folder = self._folder if self._folder and piece.path != "." else self._start_folder()
        if self._unwritten is None:
            write_pieces(folder, [piece])
        elif piece.path not in self._unwritten:
            try:
                check_room(folder, size_of(piece))
                write_pieces(folder, [piece])
            except OSError as error:
                self._unwritten[piece.path] = str(error.strerror)
                with suppress(OSError):
                    (folder / piece.path).unlink()

    def _lay_over(self, kept: Kept) -> list[Message]:
        """Returns the warning that is due, if any."""
        unwritten, self._unwritten = self._unwritten or {}, None
        self._files.lay_over(self._take_folder(), kept, self._has_peers)
        lost = [f"{name} ({error})" for name, error in reversed(unwritten.items())]
        return [not_kept(kept.trial, lost, f"{self._experiment} cannot take them")] if lost else []

    def _log(self, message: Message) -> None:
        if isinstance(message, Ended):
            if message.error:
                self._files.log(message.trial, message.error)
        elif isinstance(message, Output | Warned) and message.trial is not None and message.trial >= 0:
            self._files.log(message.trial, message.text)

    def _start_folder(self) -> Path:
        self.discard_partial()
        (incoming := self._experiment / INCOMING).mkdir(exist_ok=True)
        self._folder = Path(tempfile.mkdtemp(dir=incoming))
        self._folder.chmod(incoming.stat().st_mode)
        return self._folder

    def _take_folder(self) -> Path:
        folder, self._folder = self._folder, None
        assert folder
        sync_tree(folder)
        return folder


def check_room(folder: Path, size: int) -> None:
    disk = shutil.disk_usage(folder)
    # A file system that does not know its size says that it has none.
    if disk.total and disk.free - size < min(_SPARE_BYTES, disk.total * _SPARE_SHARE):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
