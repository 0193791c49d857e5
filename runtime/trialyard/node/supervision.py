"""Keeps the head's manager running."""

import logging
import threading
import time

from trialyard.children import Child, Message
from trialyard.model.errors import TrialyardError

_START_SECONDS = 60

log = logging.getLogger(__name__)


class SupervisedManager:
    def __init__(self, settings: Message) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._closed = False
        self._child = Child("trialyard.manager.main", settings)

    def ready(self) -> int:
        """Returns its port. From now on, a manager that dies is started again on the same ports."""
        self._settings |= self._child.ready("The manager", _START_SECONDS)
        threading.Thread(target=self._restart_for_ever, name="manager-watch", daemon=True).start()
        return int(self._settings["port"])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._child.stop()

    def _restart_for_ever(self) -> None:
        while True:
            started = time.monotonic()
            status = self._child.process.wait()
            # At most one start a second, for a manager that dies at once, as it does on a full disk.
            time.sleep(max(0.0, started + 1 - time.monotonic()))
            with self._lock:
                if self._closed:
                    return
                log.warning("the manager ended with status %d, and is started again", status)
                self._child.stop()
                self._child = Child("trialyard.manager.main", self._settings)
            try:
                self._child.ready("The manager", _START_SECONDS)
            except TrialyardError as error:
                log.error("%s", error)
                self._child.stop()
