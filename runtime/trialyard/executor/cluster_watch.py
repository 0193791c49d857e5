"""The driver's thread that asks the manager questions, so that a stalled manager holds up no tick."""

import threading
import time
from collections.abc import Callable

from trialyard.client.job_stream import JobStream
from trialyard.client.snapshots import Snapshots, Wait
from trialyard.executor.controller import Controller
from trialyard.executor.events import ClusterChanged
from trialyard.model.errors import TrialyardError
from trialyard.model.quantities import CPU, GPU, GPU_MEMORY, STEP
from trialyard.rpc.records import summed

_LOOK_SECONDS = 0.25
_QUESTION_SECONDS = 1


class ClusterWatch:
    def __init__(
        self, snapshots: Snapshots, controller: Controller, post: Callable[[ClusterChanged], None]
    ) -> None:
        self.job_id = ""
        self.wait = Wait()
        """Why the job waits, as the manager last said."""
        self.living: dict[str, str] = {}
        """Ray's id of each living node, by its name."""
        self.largest_gpu = 0
        """Its memory in bytes, or 0."""
        self._snapshots, self._controller, self._post = snapshots, controller, post
        self._stopped = threading.Event()

    def look(self) -> ClusterChanged:
        nodes = self._snapshots.living()
        self.living = {node.spec.name: node.spec.ray_id for node in nodes}
        working = sum(CPU in node.spec.total or GPU in node.spec.total for node in nodes)
        sizes = [size for node in nodes for size in node.spec.gpu_memory_bytes]
        self.largest_gpu, gpu_memory = max(sizes, default=0), {GPU_MEMORY: STEP * sum(sizes)}
        return ClusterChanged(summed([*(node.spec.total for node in nodes), gpu_memory]), working)

    def start(self, job: JobStream) -> None:
        threading.Thread(target=self._watch, args=[job], name="trialyard-watch", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self, job: JobStream) -> None:
        read_version, ask_at = -1, 0.0
        with self._snapshots.cached():
            while not self._stopped.wait(_LOOK_SECONDS):
                try:
                    # The snapshot is read only when the manager's messages have named a new version.
                    if (version := job.snapshot_version) != read_version and self._snapshots.refresh():
                        read_version = version
                        self._post(self.look())
                    if self.job_id and time.monotonic() > ask_at:
                        ask_at = time.monotonic() + _QUESTION_SECONDS
                        self.wait = self._snapshots.wait_of(self.job_id) if self._lacks_slots() else Wait()
                # The connection was closed under this call, or the job is gone, which its stream will say.
                except (TrialyardError, ValueError):
                    continue

    def _lacks_slots(self) -> bool:
        state = self._controller.job_state
        return sum(wanted for _, wanted in state.demands.values()) > len(state.slots)
