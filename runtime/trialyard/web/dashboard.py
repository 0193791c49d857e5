"""The dashboard's parts, joined to a manager."""

import asyncio
import json
import threading
import time
from collections.abc import Callable

from trialyard.model.errors import InvalidRequestError
from trialyard.private_files import TlsFiles
from trialyard.web import metrics
from trialyard.web.history import History
from trialyard.web.server import Route, Server
from trialyard.web.source import Source
from trialyard.web.view import cluster_view

_SHARE = 0.1
"""The most of the manager's time that one route may take, however many read it."""


class Dashboard:
    """Made on the manager's loop."""

    def __init__(self, source: Source) -> None:
        self._source, self._metrics = source, metrics.Metrics(source)
        self.history = History(source, self._metrics)
        self._server: Server | None = None
        self._root = ""

    def listen(
        self, host: str, port: int, own_ip: str, key_for: Callable[[str], str], tls: TlsFiles | None = None
    ) -> int:
        """Returns the port. `own_ip` stands in for `host` in links if it listens on every address."""
        routes = {
            "/": Route("text/html; charset=utf-8", _page),
            "/state": Route("application/json", _Shared(self._state)),
            "/metrics": Route(metrics.CONTENT_TYPE, _Shared(self._metrics.text)),
        }
        try:
            self._server = Server(host, port, routes, key_for, tls)
        except (OSError, TypeError) as error:
            raise InvalidRequestError(
                f"The dashboard cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}. Choose "
                "another --dashboard-port (0 picks a free one) or --dashboard-host."
            ) from None
        threading.Thread(target=self._server.serve_forever, name="dashboard", daemon=True).start()
        host, port = self._server.socket.getsockname()
        self._root = f"{'https' if tls else 'http'}://{own_ip if host == '0.0.0.0' else host}:{port}/"
        return int(port)

    def url(self, key: str) -> str:
        return self._root and key and f"{self._root}?token={key}"

    def close(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def _state(self) -> bytes:
        return json.dumps(cluster_view(self._source, self.history), separators=(",", ":")).encode()


class _Shared:
    """Builds an answer on the manager's loop, and gives it again until its cost has been spread thin."""

    def __init__(self, build: Callable[[], bytes]) -> None:
        self._build, self._loop = build, asyncio.get_running_loop()
        self._answer, self._good_until = b"", 0.0

    def __call__(self) -> bytes:
        return asyncio.run_coroutine_threadsafe(self._read(), self._loop).result()

    async def _read(self) -> bytes:
        if (started := time.monotonic()) >= self._good_until:
            self._answer = self._build()
            self._good_until = started + (time.monotonic() - started) / _SHARE
        return self._answer


def _page() -> bytes:
    # Jinja is loaded only if somebody looks.
    from trialyard.web import render

    return render.page("dashboard", ("draw.js", "nodes.js", "jobs.js", "dashboard.js")).encode()
