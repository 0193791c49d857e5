"""The gRPC server around the service: token, limits, health checks and reflection."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from trialyard.manager.service import Context
from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import HEADER, bearer, code_of, same_secret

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

Handler = Callable[[Any, Context], Awaitable[Any]]


async def bound_server(
    parts: Sequence[object], token: str, host: str, port: int
) -> tuple[grpc.aio.Server, int]:
    """Returns the server, yet to be started, and its port. Each of `parts` has some of the
    service's methods.
    """
    server = grpc.aio.server(interceptors=[_TokenCheck(token)], options=_OPTIONS)
    handlers = {
        method.name: _handler(getattr(part, method.name), method)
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
        port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise InvalidRequestError(
            f"The manager cannot listen on {host}:{port}: the port is taken, or the address is not this "
            "machine's. Choose another --port (0 picks a free one) or --node-ip-address."
        ) from None
    return server, port


class _TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._expected = bearer(token)

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get(HEADER, "")
        is_health_check = handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/")
        if is_health_check or same_secret(given, self._expected):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: object, context: Context) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "This call needs the cluster's token.")


def _handler(method: Handler, declared: Any) -> Any:
    """Messages are parsed inside the call, so that a malformed one gets a status like any other mistake."""
    kind = getattr(pb, declared.input_type.name)

    def parse(data: bytes) -> Any:
        try:
            return kind.FromString(data)
        except DecodeError:
            raise InvalidRequestError(f"The message is not a valid {kind.__name__}.") from None

    async def call(given: Any, context: Context) -> Any:
        try:
            message = (parse(data) async for data in given) if declared.client_streaming else parse(given)
            return await method(message, context)
        except TrialyardError as refusal:
            await context.abort(code_of(refusal), str(refusal)[:_LONGEST_MESSAGE])

    return _HANDLER_KINDS[declared.client_streaming, declared.server_streaming](
        call, response_serializer=_encoded
    )


def _encoded(answer: Message | bytes) -> bytes:
    return answer if isinstance(answer, bytes) else answer.SerializeToString()
