"""Ray Train's controller, as the process that called `fit` sees it."""

import fcntl
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import ray
from pyarrow.fs import LocalFileSystem

from trialyard.interop import train_private
from trialyard.model.training import Note, Standing

_EXIT_SECONDS = 1
"""Train's callbacks hear of an abort unless the controller is busy for longer, as when workers start."""
_MARKER_PREFIX = ".trialyard-"


def claim_marker(path: Path) -> BinaryIO:
    """Makes the file by which workers tell that they see the run's folder, and removes those of killed runs.

    A run locks its marker for as long as it keeps it open. Where there are no locks, none is removed.
    """
    for old in path.parent.glob(_MARKER_PREFIX + "[0-9a-f]" * 32):
        with suppress(OSError), old.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            old.unlink()
    marker = path.open("wb")
    with suppress(OSError):
        fcntl.flock(marker, fcntl.LOCK_EX)
    return marker


class TrainRun:
    """Making one starts the controller, on this node and outside any placement group, as Train does."""

    def __init__(self, trainer: Any, arguments: dict[str, Any], environment: dict[str, Any]) -> None:
        """`environment` is the controller's runtime environment, which the workers inherit."""
        filesystem, folder = train_private.storage_of(trainer)
        is_local = isinstance(filesystem, LocalFileSystem)
        self._marker = Path(folder, _MARKER_PREFIX + uuid.uuid4().hex).absolute() if is_local else None
        variables = environment.get("env_vars", {}) | train_private.controller_variables()
        self._controller = ray.remote(
            num_cpus=0,
            scheduling_strategy="DEFAULT",
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
            runtime_env=environment | {"env_vars": variables},
            concurrency_groups=train_private.CONCURRENCY_GROUPS,
        )(train_private.Controller).remote(self._marker and str(self._marker), **arguments)
        self._marker_file = claim_marker(self._marker) if self._marker else None
        self._running = self._controller.run.remote()

    @property
    def has_ended(self) -> bool:
        return bool(ray.wait([self._running], timeout=0)[0])

    def exchange(self, standing: Standing, answers: list[Any]) -> list[Note]:
        """Returns within a moment, unless the controller is still starting."""
        notes: list[Note] = ray.get(self._controller.exchange.remote(standing, answers))
        return notes

    def result(self) -> Any:
        ray.get(self._running)
        return ray.get(self._controller.get_result.remote())

    def close(self) -> None:
        """Ends the controller, and with it the workers. A run that has not ended by itself is aborted."""
        if self._marker and self._marker_file:
            self._marker.unlink(missing_ok=True)
            self._marker_file.close()
        with suppress(ray.exceptions.RayError):
            if self.has_ended:
                exiting = train_private.ask_to_exit(self._controller)
            else:
                # The answer is for a controller that waits for room, and would not get to the abort.
                self._controller.exchange.remote(Standing(), [None])
                exiting = self._controller.abort.remote()
            ray.wait([exiting], timeout=_EXIT_SECONDS)
            ray.kill(self._controller)
