"""The connection between a supervisor and its runner."""

import pickle
from multiprocessing.connection import Connection


class Channel(Connection):
    def send(self, obj: object) -> None:
        """The inherited method sets up a pickler for each message, which doubles the cost of a small one."""
        self.send_bytes(pickle.dumps(obj))
