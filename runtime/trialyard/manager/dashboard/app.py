"""The dashboard's routes, with the right that each asks for."""

import asyncio
import gzip
import socket
import sqlite3
import ssl
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import cache, partial

from aiohttp import web

from trialyard.manager.dashboard.access import JOB, REFUSAL, VIEWER, Right, Sessions, check_is_from_own_page
from trialyard.manager.dashboard.answers import gzipped
from trialyard.manager.dashboard.cluster_routes import ClusterRoutes
from trialyard.manager.dashboard.experiment_routes import ExperimentRoutes
from trialyard.manager.dashboard.job_routes import JobRoutes
from trialyard.manager.loop import Manager
from trialyard.manager.service import Service
from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.rpc.access import AccessError, ForbiddenError
from trialyard.summary.process import QueryProcess
from trialyard.text import printable
from trialyard.web import render

CONNECTIONS = 512
_SILENCE_SECONDS = 10
_BODY_BYTES = 2**14
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_STATUSES = {ForbiddenError: 403, InvalidRequestError: 400}

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def routes(
    manager: Manager, service: Service, sessions: Sessions, queries: QueryProcess
) -> list[tuple[str, str, Right, Handler]]:
    cluster = ClusterRoutes(manager)
    jobs, experiments = JobRoutes(manager, service), ExperimentRoutes(manager, queries)
    job, trial = "/api/jobs/{job}", "/api/jobs/{job}/trials/{trial}"
    return [
        ("GET", "/", Right.VIEW, partial(_page, sessions, "cluster")),
        # These pages are empty until they have asked the routes below, so they need not find their job.
        ("GET", "/jobs/{name}", Right.VIEW, partial(_page, sessions, "job")),
        ("GET", "/jobs/{name}/trials/{trial}", Right.VIEW, partial(_page, sessions, "job")),
        ("GET", "/state", Right.VIEW, cluster.state),
        ("GET", "/metrics", Right.VIEW, cluster.metrics),
        ("GET", "/api/past-jobs", Right.VIEW, cluster.past_jobs),
        ("GET", "/api/usage", Right.VIEW, cluster.usage),
        ("GET", "/api/session", Right.VIEW, sessions.show),
        ("POST", "/api/sign-in", Right.NONE, sessions.sign_in),
        ("POST", "/api/sign-out", Right.NONE, sessions.sign_out),
        ("GET", job, Right.VIEW, jobs.job),
        ("GET", f"{job}/sweep", Right.RESULTS, experiments.sweep),
        ("GET", f"{job}/curves", Right.RESULTS, experiments.curves),
        ("GET", trial, Right.RESULTS, experiments.trial),
        ("GET", f"{job}/log", Right.OWN, experiments.log),
        ("GET", f"{trial}/log", Right.OWN, experiments.log),
        ("GET", f"{trial}/files", Right.OWN, experiments.files),
        ("GET", f"{trial}/file", Right.OWN, experiments.file),
        ("POST", f"{job}/pause", Right.OWN, jobs.pause),
        ("POST", f"{job}/resume", Right.OWN, jobs.resume),
        ("POST", f"{job}/priority", Right.OWN, jobs.priority),
        ("POST", f"{job}/cancel", Right.OWN, jobs.cancel),
        ("POST", f"{trial}/stop", Right.OWN, jobs.stop_trial),
        ("GET", "/{unknown:.*}", Right.VIEW, _no_such_page),
    ]


async def serve(
    manager: Manager, service: Service, listening: socket.socket, tls: ssl.SSLContext | None
) -> None:
    app, sessions = web.Application(client_max_size=_BODY_BYTES), Sessions(manager.users)
    app.on_response_prepare.append(_add_headers)
    with closing(QueryProcess()) as queries:
        for method, path, right, handler in routes(manager, service, sessions, queries):
            app.add_routes([web.route(method, path, partial(_handle, manager, sessions, right, handler))])
        # There is no log of requests, since their addresses may hold a token.
        runner = web.AppRunner(
            app,
            access_log=None,
            keepalive_timeout=_SILENCE_SECONDS,
            handler_cancellation=True,
            shutdown_timeout=0.1,
        )
        await runner.setup()
        assert runner.server
        try:
            async with await asyncio.get_running_loop().create_server(
                partial(_ConnectionLimit, runner.server),
                sock=listening,
                ssl=tls,
                ssl_handshake_timeout=_SILENCE_SECONDS if tls else None,
            ):
                await asyncio.Event().wait()
        finally:
            await runner.cleanup()


class _ConnectionLimit(asyncio.Protocol):
    """Hands a connection to aiohttp, which has no limit of its own. Browsers must not use up the file
    descriptors that agents and drivers need.
    """

    def __init__(self, server: web.Server) -> None:
        self._server = server

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if len(self._server.connections) >= CONNECTIONS:
            return transport.close()
        transport.set_protocol(handler := self._server())
        handler.connection_made(transport)


async def _handle(
    manager: Manager, sessions: Sessions, right: Right, handler: Handler, request: web.Request
) -> web.StreamResponse:
    try:
        if request.method == "POST":
            check_is_from_own_page(request)
        if right != Right.NONE:
            viewer = request[VIEWER] = sessions.viewer_of(request)
            if "job" in request.match_info:
                request[JOB] = manager.jobs.find(request.match_info["job"], viewer.caller)
                viewer.check(right, request[JOB])
        return await handler(request)
    except TrialyardError as error:
        if type(error) is AccessError:
            return await _refusal(request)
        return web.Response(status=_STATUSES.get(type(error), 409), text=printable(str(error)))
    except sqlite3.Error as error:
        return web.Response(status=409, text=f"The head cannot use its store: {error}.")


async def _refusal(request: web.Request) -> web.Response:
    is_browser = "text/html" in request.headers.get("Accept", "")
    response = await _rendered(request, "refusal") if is_browser else web.Response(text=REFUSAL)
    response.set_status(401)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


async def _page(sessions: Sessions, name: str, request: web.Request) -> web.Response:
    sessions.remember_link(request, response := await _rendered(request, name))
    return response


async def _rendered(request: web.Request, name: str) -> web.Response:
    return await gzipped(request, await asyncio.to_thread(_gzipped_page, name), "text/html")


@cache
def _gzipped_page(name: str) -> bytes:
    return gzip.compress(render.page(name, refusal=REFUSAL).encode(), 4)


async def _no_such_page(_: web.Request) -> web.Response:
    return web.Response(status=404, text="There is no such page. Try / or /metrics.\n")


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers["Server"] = "trialyard"
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
