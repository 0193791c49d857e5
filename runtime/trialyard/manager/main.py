"""The manager's process. The head's agent starts it, and starts it again if it dies."""

import asyncio
import gc
import logging
import os
import resource
import sqlite3
from pathlib import Path

from trialyard import processes
from trialyard.children import Message, Parent
from trialyard.logs import log_to
from trialyard.manager.downloads import Downloads
from trialyard.manager.drivers import Drivers
from trialyard.manager.exec_service import ExecService
from trialyard.manager.job_folders import JobFolders
from trialyard.manager.loop import Manager
from trialyard.manager.server import bound_server
from trialyard.manager.service import Service
from trialyard.manager.store import Store
from trialyard.manager.submissions import Submissions
from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.model.queues import parse_queues
from trialyard.scheduler.ledger import DEFAULT_MAX_DRIVERS
from trialyard.web.dashboard import Dashboard


async def serve(parent: Parent) -> None:
    settings = parent.settings
    manager = Manager(Store(Path(settings["store"])), parse_queues(settings["queues"]))
    manager.core.ledger.max_drivers = settings.get("max_drivers", DEFAULT_MAX_DRIVERS)
    home = Path(settings["store"]).parent
    service, folders = Service(manager), JobFolders(home, settings.get("storage_path"))
    execs = ExecService(manager, settings["token"])
    parts = [service, Submissions(manager, folders), Downloads(manager), execs]
    # First, so that of two ports that are both taken, the user hears of the one that they chose.
    server, port = await bound_server(parts, settings["token"], settings["host"], settings["port"])
    dashboard_port = _open_dashboard(manager.dashboard, settings)
    service.dashboard_url = manager.dashboard.url(settings["host"])
    execs.address = f"{settings['host']}:{port}"
    for_drivers = {"address": execs.address, "token": settings["token"]}
    Drivers(
        manager,
        settings["family"],
        for_drivers | {"packages": settings.get("packages", str(home / "overlays"))},
    )
    await server.start()
    parent.send({"port": port, "dashboard_port": dashboard_port, "has_run": True})
    logging.info("the manager listens on port %d, and its dashboard on %d", port, dashboard_port)
    try:
        await manager.run()
    except sqlite3.Error as error:
        logging.error("cannot write %s: %s", settings["store"], error)
        raise TrialyardError(f"The manager cannot write {settings['store']}: {error}.") from None


def _open_dashboard(dashboard: Dashboard, settings: Message) -> int:
    try:
        return dashboard.listen(settings["dashboard_host"], settings["dashboard_port"], settings["token"])
    except InvalidRequestError as error:
        # A cluster that is running must not stop because its dashboard's port was taken during a restart.
        if not settings.get("has_run"):
            raise
        logging.warning("%s", error)
        return dashboard.listen(settings["dashboard_host"], 0, settings["token"])


def main() -> None:
    parent = Parent()
    processes.set_mark(processes.Mark(parent.settings["family"]))
    processes.on_parent_death(parent.pid, lambda: os._exit(0))
    log_to(Path(parent.settings["log"]))
    # Each agent and driver holds a socket.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # By default the collector walks every node and stream over and over, and finds next to nothing.
    gc.freeze()
    gc.set_threshold(20_000)
    with parent.reporting_errors():
        asyncio.run(serve(parent))


if __name__ == "__main__":
    main()
