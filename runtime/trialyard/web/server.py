"""The dashboard's HTTP server: who may read, and nothing that writes."""

import hashlib
import logging
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from trialyard.private_files import TlsFiles

CONNECTIONS = 64
REFUSAL = (
    "This page needs a key. Open the link that `trialyard start` printed, which is also dashboard_url in "
    "`trialyard status --json`."
)
_COOKIE = "trialyard-"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

log = logging.getLogger(__name__)


class Route(NamedTuple):
    content_type: str
    read: Callable[[], bytes]


class Server(ThreadingTCPServer):
    """`key_for` turns a key or a token into the read-only key that goes with it, or into "" to refuse it."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = CONNECTIONS

    def __init__(
        self,
        host: str,
        port: int,
        routes: Mapping[str, Route],
        key_for: Callable[[str], str],
        tls: TlsFiles | None,
    ) -> None:
        self.routes, self.key_for, self.has_tls = routes, key_for, bool(tls)
        self._places = threading.Semaphore(CONNECTIONS)
        super().__init__((host, port), _Handler)
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls.certificate, tls.key)
            # Each handshake is left to its connection's thread, so that a silent client holds up no other.
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def process_request(self, request: Any, client_address: Any) -> None:
        if self._places.acquire(blocking=False):
            super().process_request(request, client_address)
        else:
            self.shutdown_request(request)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        finally:
            self._places.release()

    def handle_error(self, request: socket.socket | tuple[bytes, socket.socket], client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError | ssl.SSLError):
            log.exception("the dashboard could not answer")


class _Handler(BaseHTTPRequestHandler):
    server: Server
    server_version, sys_version = "trialyard", ""
    timeout = 10

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        server = self.server
        if not (key := next(filter(None, map(server.key_for, self._credentials(query))), "")):
            self._answer(HTTPStatus.UNAUTHORIZED, REFUSAL.encode(), {"WWW-Authenticate": "Bearer"})
        elif route := server.routes.get(path):
            # Browsers share cookies between the ports of a host, so each key's has a name of its own.
            name = _COOKIE + hashlib.sha256(key.encode()).hexdigest()[:8]
            cookie = f"{name}={key}; HttpOnly; SameSite=Lax{'; Secure' * server.has_tls}"
            headers = {"Content-Type": route.content_type} | ({"Set-Cookie": cookie} if path == "/" else {})
            self._answer(HTTPStatus.OK, route.read(), headers)
        else:
            self._answer(HTTPStatus.NOT_FOUND, b"There is no such page. Try / or /metrics.\n", {})

    do_HEAD = do_GET

    def _credentials(self, query: str) -> list[str]:
        """From the link, else from a bearer header, else from the cookies."""
        if in_link := parse_qs(query, keep_blank_values=True).get("token"):
            return in_link[:1]
        scheme, _, secret = self.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return [secret.strip()]
        # Not SimpleCookie, which drops them all if another program on this host has set an odd one.
        cookies = (each.strip().partition("=") for each in self.headers.get("Cookie", "").split(";"))
        return [value for name, _, value in cookies if name.startswith(_COOKIE)]

    def _answer(self, status: HTTPStatus, body: bytes, headers: dict[str, str]) -> None:
        self.send_response(status)
        usual = {"Content-Type": "text/plain; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (_HEADERS | usual | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """A request's line may hold the token."""
