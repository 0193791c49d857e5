"""The dashboard's port. The web framework takes a fifth of a second to load, which every start of a cluster
would pay, so that waits for the first visitor.
"""

import asyncio
import importlib
import logging
import socket
import ssl

from trialyard.manager.loop import Manager
from trialyard.manager.service import Service
from trialyard.model.errors import InvalidRequestError
from trialyard.private_files import TlsFiles

log = logging.getLogger(__name__)


class Listener:
    """Keep a reference to it. It holds its task, which asyncio itself would let be collected."""

    def __init__(self, manager: Manager, service: Service, tls: TlsFiles | None) -> None:
        self._manager, self._service = manager, service
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if tls else None
        if self._tls and tls:
            self._tls.load_cert_chain(tls.certificate, tls.key)

    def listen(self, host: str, port: int, own_ip: str) -> int:
        """Returns the port. `own_ip` stands in for `host` in links if it listens on every address."""
        try:
            listening = socket.create_server((host, port))
        except (OSError, TypeError) as error:
            raise InvalidRequestError(
                f"The dashboard cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}. Choose "
                "another --dashboard-port (0 picks a free one) or --dashboard-host."
            ) from None
        host, port = listening.getsockname()
        scheme = "https" if self._tls else "http"
        self._manager.dashboard_root = f"{scheme}://{own_ip if host == '0.0.0.0' else host}:{port}/"
        self._serving = asyncio.create_task(self._serve(listening))
        self._serving.add_done_callback(self._note_end)
        return int(port)

    def _note_end(self, serving: asyncio.Task[None]) -> None:
        if not serving.cancelled():
            self._manager.dashboard_root = ""
            log.error("the dashboard has stopped; start the head again", exc_info=serving.exception())

    async def _serve(self, listening: socket.socket) -> None:
        loop, visited = asyncio.get_running_loop(), asyncio.Event()
        with listening:
            loop.add_reader(listening, visited.set)
            try:
                await visited.wait()
            finally:
                loop.remove_reader(listening)
            app = await asyncio.to_thread(importlib.import_module, "trialyard.manager.dashboard.app")
            await app.serve(self._manager, self._service, listening, self._tls)
