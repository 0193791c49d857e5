"""The gRPC server around the service: TLS, tokens and permissions, limits, health checks and reflection."""

import sqlite3
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from trialyard.manager.loop import Manager
from trialyard.manager.permissions import RULES, Caller, Rule
from trialyard.manager.service import Context
from trialyard.manager.users import Users
from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.private_files import TlsFiles
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import HEADER, USER_HEADER, RevokedError, bearer, code_of
from trialyard.text import printable

_SERVICE = pb.DESCRIPTOR.services_by_name["ResourceManager"]
_LONGEST_MESSAGE = 2000
"""A status travels in a header, and gRPC drops the call if its headers pass 8 KiB."""
_OPTIONS = [
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    # With it on, a second head on the same port would silently share the first one's callers.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.keepalive_permit_without_calls", 1),
    # A driver that is only stopped, as in a debugger, answers no ping and must keep its job for a while.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 600_000),
    ("grpc.http2.ping_timeout_ms", 600_000),
    # Every agent reconnects at the same moment after a restart.
    ("grpc.server.max_pending_requests", limits.NODES + limits.ACTIVE_JOBS),
    ("grpc.server.max_pending_requests_hard_limit", limits.NODES + limits.ACTIVE_JOBS),
]

_HANDLER_KINDS: dict[tuple[bool, bool], Any] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}
"""By whether the client streams, and whether the server does."""

Handler = Callable[[Any, Caller, Context], Awaitable[Any]]


async def bound_server(
    parts: Sequence[object], manager: Manager, host: str, port: int, tls: TlsFiles | None = None
) -> tuple[grpc.aio.Server, int]:
    """Returns the server, yet to be started, and its port. Each of `parts` has some of the gRPC methods."""
    server = grpc.aio.server(interceptors=[_TokenCheck(manager.users)], options=_OPTIONS)
    handlers = {
        method.name: _handler(getattr(part, method.name), method, manager)
        for method in _SERVICE.methods
        for part in parts
        if hasattr(part, method.name)
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)])
    checks = health.aio.HealthServicer()
    await checks.set(_SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(
        [_SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    try:
        if tls:
            credentials = grpc.ssl_server_credentials([(tls.key.read_bytes(), tls.certificate.read_bytes())])
            port = server.add_secure_port(f"{host}:{port}", credentials)
        else:
            port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise InvalidRequestError(
            f"The manager cannot listen on {host}:{port}: the port is taken, or the address is not this "
            "machine's. Choose another --port (0 picks a free one) or --node-ip-address."
        ) from None
    return server, port


class _TokenCheck(grpc.aio.ServerInterceptor):
    """It also covers reflection, and calls that do not exist."""

    def __init__(self, users: Users) -> None:
        self._users = users

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        is_health_check = handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/")
        if is_health_check or _caller(self._users, handler_call_details.invocation_metadata):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: object, context: Context) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "This call needs a valid token.")


def _caller(users: Users, metadata: Any) -> Caller | None:
    headers = dict(metadata)
    given, claimed = headers.get(HEADER, ""), headers.get(USER_HEADER, b"")[: limits.NAME_LENGTH]
    if not given.startswith(bearer("")):
        return None
    return users.caller(given.removeprefix(bearer("")), printable(claimed.decode(errors="replace")))


def _handler(method: Handler, declared: Any, manager: Manager) -> Any:
    """Messages are parsed inside the call, so that a malformed one gets a status like any other mistake."""
    kind, rule = getattr(pb, declared.input_type.name), RULES[declared.name]

    def parse(data: bytes) -> Any:
        try:
            return kind.FromString(data)
        except DecodeError:
            raise InvalidRequestError(f"The message is not a valid {kind.__name__}.") from None

    async def call(given: Any, context: Context) -> Any:
        try:
            if not (caller := _caller(manager.users, context.invocation_metadata())):
                raise RevokedError("The token has just been revoked.")
            caller.check_role(rule)
            message: Any = (
                (parse(data) async for data in given) if declared.client_streaming else parse(given)
            )
            if rule == Rule.OWNER:
                caller.check_owns(manager.jobs.find(message.job, caller))
            with manager.users.until_revoked(caller):
                return await method(message, caller, context)
        except TrialyardError as refusal:
            await context.abort(code_of(refusal), str(refusal)[:_LONGEST_MESSAGE])
        except sqlite3.Error as error:
            await context.abort(grpc.StatusCode.ABORTED, f"The head cannot use its store: {error}.")

    return _HANDLER_KINDS[declared.client_streaming, declared.server_streaming](
        call, response_serializer=_encoded
    )


def _encoded(answer: Message | bytes) -> bytes:
    return answer if isinstance(answer, bytes) else answer.SerializeToString()
