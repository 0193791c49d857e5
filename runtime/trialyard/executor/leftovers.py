"""Brings back the files of attempts whose slots were killed under them, as after a preemption or Ctrl-C."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

from trialyard.engine.collector import Attempts, collect
from trialyard.executor.code import Code
from trialyard.model.errors import TrialyardError
from trialyard.model.messages import Message, Warned, trial_id
from trialyard.storage.receiver import Receiver
from trialyard.storage.trial_files import TrialFiles


class Leftovers:
    """`living` gives Ray's id of each living node, by its name. It must not block."""

    def __init__(
        self,
        code: Code,
        files: TrialFiles,
        living: Callable[[], Mapping[str, str]],
        post: Callable[[list[Message]], None],
    ) -> None:
        self._code, self._files, self._living, self._post = code, files, living, post
        self._fetching: dict[threading.Thread, Attempts] = {}
        self._is_over = False

    @property
    def is_busy(self) -> bool:
        return bool(self._fetching)

    def fetch(self, node: str, attempts: Attempts, first: Callable[[], object] = lambda: None) -> None:
        """On a thread, which calls `first` before all else."""
        thread = threading.Thread(target=self._fetch, args=[node, attempts, first], daemon=True)
        self._fetching[thread] = attempts
        thread.start()

    def await_trial(self, trial: int) -> None:
        """A later attempt's files must be laid over these, and so must come after them."""
        for thread, attempts in self._fetching.copy().items():
            if any(trial == each for each, _ in attempts):
                with suppress(RuntimeError):  # It is just being started.
                    thread.join()

    def stop(self) -> None:
        self._is_over = True

    def _fetch(self, node: str, attempts: Attempts, first: Callable[[], object]) -> None:
        receiver, ray_id = Receiver(self._files, has_peers=True), self._living().get(node, "")

        def may_go_on() -> bool:
            return not self._is_over and self._living().get(node) == ray_id

        try:
            first()
            if may_go_on():
                for chunk in collect(ray_id, self._code.sweep, attempts, self._code.folders, may_go_on):
                    self._post(receiver.receive(chunk))
        except (ConnectionError, TimeoutError, TrialyardError) as error:
            trials = ", ".join(trial_id(trial) for trial, _ in attempts)
            self._post([Warned(f"The files that {trials} left on {node} could not be fetched: {error}.")])
        finally:
            receiver.discard_partial()
            del self._fetching[threading.current_thread()]
