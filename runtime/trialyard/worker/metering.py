"""What one attempt uses, as its supervisor gathers it.

The node's agent samples all the attempt's processes and its GPUs, but at most twice a second. The attempt's
own process knows its exact peak and CPU time, but nothing of the others. The larger figure counts.
"""

import json
import os
import socket
import time
from contextlib import suppress

from trialyard import processes
from trialyard.model.messages import Setup, Usage
from trialyard.model.samples import AGENT_VARIABLE, Sample
from trialyard.model.slots import Ending

_FIRST_ASK_SECONDS, _ASK_SECONDS = 2, 12
"""Each question costs the agent about a millisecond, so they grow rarer as the attempt goes on."""
_SHORTEST_SAMPLED_SECONDS = 0.2
_ROUTINE_TIMEOUT, _LAST_TIMEOUT = 0.5, 10
"""The trial's reports wait meanwhile. The last answer may take longer, since it says who is to blame."""


def ask_agent(
    lease: int, part: int = 1, since: float = 0, has_failed: bool = False, timeout: float = _LAST_TIMEOUT
) -> tuple[list[Sample], str]:
    """The part's samples, and the ending that the agent wants for the lease. A silent agent has neither."""
    question = {"lease": lease, "part": part, "since": since, "failed": has_failed}
    with suppress(OSError, KeyError, ValueError), socket.socket(socket.AF_UNIX) as link:
        link.settimeout(timeout)
        link.connect(f"\0{os.environ[AGENT_VARIABLE]}")
        link.sendall(f"{json.dumps({'usage': question})}\n".encode())
        with link.makefile("rb") as lines:
            answer = json.loads(lines.readline())
        return [Sample(*each) for each in answer["samples"]], answer["ending"]
    return [], ""


class Meter:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._began = self._asked_at = self._sampled_at = time.monotonic()
        self._own_peak = self._mapped_files = self._sampled_peak = 0
        self._own_cpu = self._sampled_cpu = self._gpu_seconds = self._gpu_busy = 0.0
        self._gpu_memory: int | None = None
        self._sent_peak = 0

    def look(self, pid: int, inherited_bytes: int) -> Usage | None:
        """While the attempt runs. Returns its usage when that is worth sending to the driver."""
        figures = processes.memory_figures(pid, "status")
        self._mapped_files = max(self._mapped_files, figures.get("RssFile", 0) + figures.get("RssShmem", 0))
        self.note_own(Usage(max(figures.get("VmHWM", 0), figures.get("VmRSS", 0))), inherited_bytes)
        pause = min(_ASK_SECONDS, max(_FIRST_ASK_SECONDS, self._asked_at - self._began))
        if is_due := time.monotonic() > self._asked_at + pause:
            self._ask_agent(_ROUTINE_TIMEOUT, has_failed=False)
        if not (is_due or self.usage.peak_memory_bytes > self._sent_peak * 1.05):
            return None
        self._sent_peak = self.usage.peak_memory_bytes
        return self.usage

    def note_own(self, own: Usage, inherited_bytes: int) -> None:
        """The kernel's peak of a process includes mapped files, and shared memory such as Ray's object store.

        The agent's samples count the shared memory that is the trial's own.
        """
        self._own_peak = max(self._own_peak, own.peak_memory_bytes - inherited_bytes - self._mapped_files)
        self._own_cpu = max(self._own_cpu, own.cpu_seconds)

    def is_overruled(self, has_failed: bool) -> bool:
        """At the attempt's end: whether the agent is ending the lease, for a cause that decides its outcome.

        The kernel may have killed just one process of an attempt that has then ended well.
        """
        is_sampled = time.monotonic() > self._began + _SHORTEST_SAMPLED_SECONDS
        if not (has_failed or is_sampled or processes.cgroup_of(self._setup.lease)):
            return False
        ending = self._ask_agent(_LAST_TIMEOUT, has_failed)
        return ending == Ending.OUT_OF_MEMORY or (has_failed and bool(ending))

    @property
    def usage(self) -> Usage:
        percent = round(self._gpu_busy / self._gpu_seconds, 1) if self._gpu_seconds else None
        peak, seconds = max(self._own_peak, self._sampled_peak), max(self._own_cpu, self._sampled_cpu)
        return Usage(peak, round(seconds, 6), percent, self._gpu_memory)

    def _ask_agent(self, timeout: float, has_failed: bool) -> str:
        """Takes the new samples, and returns the lease's ending."""
        self._asked_at, setup = time.monotonic(), self._setup
        samples, ending = ask_agent(setup.lease, setup.rank + 1, self._sampled_at, has_failed, timeout)
        for sample in samples:
            self._add(sample)
        return ending

    def _add(self, sample: Sample) -> None:
        # The first sample's time began before the attempt did.
        seconds = min(sample.seconds, sample.time - self._began)
        self._sampled_at, self._sampled_peak = sample.time, max(self._sampled_peak, sample.memory_bytes)
        self._sampled_cpu += sample.cpus * seconds
        if sample.gpu_percent is not None:
            self._gpu_seconds += seconds
            self._gpu_busy += sample.gpu_percent * seconds
        if sample.gpu_memory_bytes is not None:
            self._gpu_memory = max(self._gpu_memory or 0, sample.gpu_memory_bytes)
