"""The manager's process. The head's agent starts it, and starts it again if it dies."""

import asyncio
import logging
import os
import resource
import sqlite3
from pathlib import Path

from trialyard import processes
from trialyard.children import Parent
from trialyard.logs import log_to
from trialyard.manager.loop import Manager
from trialyard.manager.server import start_server
from trialyard.manager.service import Service
from trialyard.manager.store import Store
from trialyard.model.errors import TrialyardError
from trialyard.model.queues import parse_queues


async def serve(parent: Parent) -> None:
    settings = parent.settings
    manager = Manager(Store(Path(settings["store"])), parse_queues(settings["queues"]))
    _server, port = await start_server(
        Service(manager), settings["token"], settings["host"], settings["port"]
    )
    parent.send({"port": port, "dashboard_port": settings["dashboard_port"]})
    logging.info("the manager listens on port %d", port)
    try:
        await manager.run()
    except sqlite3.Error as error:
        logging.error("cannot write %s: %s", settings["store"], error)
        raise TrialyardError(f"The manager cannot write {settings['store']}: {error}.") from None


def main() -> None:
    parent = Parent()
    processes.set_mark(processes.Mark(parent.settings["family"]))
    processes.on_parent_death(parent.pid, lambda: os._exit(0))
    log_to(Path(parent.settings["log"]))
    # Each agent and driver holds a socket.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with parent.told_of_errors():
        asyncio.run(serve(parent))


if __name__ == "__main__":
    main()
