"""Writes what a slot sends for the experiment's folder: checkpoints, a trial's files, and its log."""

import shutil
import tempfile
from pathlib import Path

from trialyard.model.messages import Ended, Kept, Message, Output, Piece, Reported, Warned
from trialyard.storage.checkpoints import INCOMING
from trialyard.storage.folder import sync_tree, writing
from trialyard.storage.trial_files import TrialFiles
from trialyard.worker.pieces import write_pieces


class Receiver:
    """For one rank of one slot. It puts each folder together in `incoming/` as its pieces arrive."""

    def __init__(self, files: TrialFiles, has_peers: bool = False) -> None:
        self._experiment, self._files, self._has_peers = files.experiment, files, has_peers
        self._folder: Path | None = None

    def receive(self, messages: list[Message]) -> list[Message]:
        """Returns the messages other than files, each report naming the folder that came for it."""
        rest: list[Message] = []
        with writing(self._experiment):
            for message in messages:
                if isinstance(message, Piece):
                    write_pieces(self._folder_for(message), [message])
                elif isinstance(message, Kept):
                    self._files.lay_over(self._take_folder(), message, self._has_peers)
                elif isinstance(message, Reported) and message.checkpoint and self._folder:
                    rest.append(message._replace(checkpoint=f"{INCOMING}/{self._take_folder().name}"))
                else:
                    self._log(message)
                    rest.append(message)
        return rest

    def _log(self, message: Message) -> None:
        if isinstance(message, Ended):
            if message.error:
                self._files.log(message.trial, message.error)
        elif isinstance(message, Output | Warned) and message.trial is not None and message.trial >= 0:
            self._files.log(message.trial, message.text)

    def _take_folder(self) -> Path:
        folder, self._folder = self._folder, None
        assert folder
        sync_tree(folder)
        return folder

    def discard_partial(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    def _folder_for(self, piece: Piece) -> Path:
        # Each folder starts with its top, so one that was cut short is never continued.
        if self._folder is None or piece.path == ".":
            self.discard_partial()
            (incoming := self._experiment / INCOMING).mkdir(exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(dir=incoming))
            self._folder.chmod(incoming.stat().st_mode)
        return self._folder
