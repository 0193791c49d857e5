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
from trialyard.manager.administration import Administration
from trialyard.manager.configuration import Configuration, present_config, storage_folder
from trialyard.manager.dashboard.listener import Listener
from trialyard.manager.downloads import Downloads
from trialyard.manager.drivers import Drivers
from trialyard.manager.exec_service import ExecService
from trialyard.manager.history import HistoryService
from trialyard.manager.job_folders import JobFolders
from trialyard.manager.loop import Manager
from trialyard.manager.server import bound_server
from trialyard.manager.service import Service
from trialyard.manager.store import Store
from trialyard.manager.submissions import Submissions
from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.model.queues import parse_queues
from trialyard.private_files import TlsFiles


async def serve(parent: Parent) -> None:
    settings, store = parent.settings, Store(Path(parent.settings["store"]))
    config, home = present_config(store, settings), Path(settings["store"]).parent
    manager = Manager(store, parse_queues(config["queues"]), settings["token"])
    folders = JobFolders(home, storage_folder(config))
    configuration, execs = Configuration(manager, folders, settings), ExecService(manager)
    parts = [
        service := Service(manager),
        Submissions(manager, folders),
        Downloads(manager),
        HistoryService(manager),
        Administration(manager, settings.get("authority")),
        configuration,
        execs,
    ]
    tls = TlsFiles.inside(settings["tls_folder"]) if settings.get("tls_folder") else None
    # First, so that of two ports that are both taken, the user hears of the one that they chose.
    server, port = await bound_server(parts, manager, settings["host"], settings["port"], tls)
    dashboard = Listener(manager, service, tls)
    dashboard_port = _open_dashboard(dashboard, settings)
    execs.address = f"{settings['host']}:{port}"
    packages = settings.get("packages", str(home / "overlays"))
    await configuration.start()
    Drivers(manager, settings["family"], {"address": execs.address, "packages": packages})
    await server.start()
    parent.send({"port": port, "dashboard_port": dashboard_port, "has_run": True})
    logging.info("the manager listens on port %d, and its dashboard on %d", port, dashboard_port)
    try:
        await manager.run()
    except sqlite3.Error as error:
        logging.error("cannot write %s: %s", settings["store"], error)
        raise TrialyardError(f"The manager cannot write {settings['store']}: {error}.") from None


def _open_dashboard(listener: Listener, settings: Message) -> int:
    def listen(port: int) -> int:
        return listener.listen(settings["dashboard_host"], port, settings["host"])

    try:
        return listen(settings["dashboard_port"])
    except InvalidRequestError as error:
        # A cluster that is running must not stop because its dashboard's port was taken during a restart.
        if not settings.get("has_run"):
            raise
        logging.warning("%s", error)
        return listen(0)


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
