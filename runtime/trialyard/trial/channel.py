"""The connection between a supervisor and its runner."""

import os
import pickle
import struct
from multiprocessing.connection import Connection


class Channel(Connection):
    _unsent = b""

    def send(self, obj: object) -> None:
        """The inherited method sets up a pickler for each message, which doubles the cost of a small one."""
        self.send_with_next(obj)
        data, self._unsent = memoryview(self._unsent), b""
        while data:
            data = data[os.write(self.fileno(), data) :]

    def send_with_next(self, obj: object) -> None:
        """Each write wakes the other process, and that is most of what a very short trial costs."""
        data = pickle.dumps(obj)
        self._unsent += struct.pack("!i", len(data)) + data  # As `recv` expects it.
