"""Starts, watches and kills the drivers of submitted jobs, as the scheduler has decided.

A driver outlives the manager that started it, so that its trials do. The next manager finds it by its mark.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trialyard import processes
from trialyard.children import Child
from trialyard.manager.loop import Manager
from trialyard.scheduler import events
from trialyard.scheduler.ledger import Decisions
from trialyard.scheduler.state import DriverState, Job
from trialyard.storage import job_folder
from trialyard.text import printable

DRIVER_PART = 1
"""In a driver's mark. A script that it runs has the next number."""
_POLL_SECONDS, _QUICK_POLL_SECONDS = 0.2, 0.02
_TAIL_BYTES = 1000
_DAEMON_VARIABLES = ("GRPC_ENABLE_FORK_SUPPORT",)
"""They are set for our daemons alone. A driver runs users' code, so it does not inherit them."""

log = logging.getLogger(__name__)


class Drivers:
    """`settings` go to each driver. They say how to reach the manager."""

    def __init__(self, manager: Manager, family: int, settings: Mapping[str, Any]) -> None:
        self._manager, self._family, self._settings = manager, family, settings
        self._tasks: dict[tuple[Job, int], asyncio.Task[None]] = {}
        manager.after_commit = self._start_new
        marked = processes.marked_processes()
        for job in manager.core.ledger.with_driver:
            own = [pid for pid, mark in marked if mark == self._mark_of(job)]
            self._watch(job, self._adopt(job, own))

    def _start_new(self, decisions: Decisions) -> None:
        for job in decisions.jobs:
            if job.hosting and not job.needs_driver and (job, job.hosting.drivers) not in self._tasks:
                self._watch(job, self._run(job))

    def _watch(self, job: Job, until_exit: Coroutine[None, None, tuple[str, bool]]) -> None:
        """`until_exit` returns how the driver ended, in words, and whether it ended with the head."""
        assert job.hosting
        number = job.hosting.drivers

        async def watch() -> None:
            cause, with_head = await until_exit
            await self._kill(job)
            log.info("driver %d of %s %s", number, printable(job.title), cause.partition(":")[0])
            await self._manager.apply(events.DriverExited(job.number, number, cause, with_head))
            del self._tasks[job, number]

        self._tasks[job, number] = asyncio.create_task(watch())

    async def _run(self, job: Job) -> tuple[str, bool]:
        assert job.hosting
        output = Path(job.hosting.submission.folder, job_folder.TERMINAL)
        try:
            child, offset = await asyncio.to_thread(self._spawn, job, job.hosting.drivers, output)
        except OSError as error:
            return f"could not be started: {error}.", False
        await self._await_exit(job, lambda: child.process.poll() is None)
        child.stop()
        if (status := child.process.returncode) < 0:
            return f"was killed by {processes.signal_name(-status)}.", False
        last = await asyncio.to_thread(_last_line, output, offset)
        return f"exited with status {status}{': ' * bool(last)}{last or '.'}", False

    async def _adopt(self, job: Job, pids: list[int]) -> tuple[str, bool]:
        await self._await_exit(job, lambda: any(map(processes.is_running, pids)))
        return "ended." if pids else "ended with the head.", not pids

    def _spawn(self, job: Job, number: int, output: Path) -> tuple[Child, int]:
        assert job.hosting
        module = "trialyard.executor." + ("hosted_script" if job.is_script else "hosted_sweep")
        settings = {
            **self._settings,
            "id": job.id,
            "token": self._manager.users.token_of(job),
            "spec": asdict(replace(job.spec, driver=number)),
            "controls": asdict(job.controls),
            "folder": job.hosting.submission.folder,
        }
        env = {name: value for name, value in os.environ.items() if name not in _DAEMON_VARIABLES}
        with output.open("ab") as file:
            offset, child = file.tell(), Child(module, settings, env | {"PYTHONUNBUFFERED": "1"}, file)
        with suppress(ProcessLookupError):
            processes.set_mark(self._mark_of(job), child.process.pid)
        return child, offset

    async def _await_exit(self, job: Job, is_running: Callable[[], bool]) -> None:
        assert job.hosting
        hosting = job.hosting
        while is_running():
            if hosting.driver == DriverState.KILLED:
                await self._kill(job)
            await asyncio.sleep(_QUICK_POLL_SECONDS if hosting.is_dismissed else _POLL_SECONDS)

    async def _kill(self, job: Job) -> None:
        """All that the job's driver has started, too."""
        own = self._mark_of(job)
        await asyncio.to_thread(processes.kill_until_gone, lambda mark: mark[:2] == own[:2])

    def _mark_of(self, job: Job) -> processes.Mark:
        return processes.Mark(self._family, processes.lease_tag(job.number), DRIVER_PART)


def _last_line(output: Path, offset: int) -> str:
    with suppress(OSError), output.open("rb") as file:
        file.seek(max(offset, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return printable(file.read().decode(errors="replace").strip().rpartition("\n")[2])
    return ""
