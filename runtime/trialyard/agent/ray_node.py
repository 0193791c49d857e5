"""The agent's hold on its Ray node, which runs under a launcher process so that it can be restarted."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from trialyard import processes
from trialyard.children import Child, Message

_START_SECONDS = 120


class RayNode:
    def __init__(self, settings: Message, env: dict[str, str]) -> None:
        self.family: int = settings["family"]
        self.spool = Path(settings["temp_dir"]) / "spool"
        self.spool.mkdir(exist_ok=True)
        env = (
            os.environ | env | {"TRIALYARD_SPOOL": str(self.spool), "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}
        )
        self.launcher = Child("trialyard.engine.launcher", settings, env)

    def ready(self, check: Callable[[], None]) -> Message:
        """Holds `ray_id` and `ray_address`. `check` may raise to end the wait."""
        return self.launcher.ready("Ray", _START_SECONDS, check)

    def clean(self, leases: set[int]) -> set[int]:
        """Kills the processes of these leases, and returns those that now have none."""
        tags = {processes.lease_tag(lease): lease for lease in leases}
        left = processes.kill_marked(lambda mark: mark.family == self.family and mark.lease in tags)
        clean = leases - {tags[mark.lease] for mark in left}
        for lease in clean:
            shutil.rmtree(self.spool / str(lease), ignore_errors=True)
        return clean

    def close(self) -> None:
        self.launcher.stop(patience=5)
        processes.kill_until_gone(lambda mark: mark.family == self.family)
        shutil.rmtree(self.spool, ignore_errors=True)
