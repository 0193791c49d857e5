"""How the token travels, and how errors cross the wire."""

import hmac

import grpc

from trialyard.model.errors import InfeasibleError, InvalidRequestError, TrialyardError

HEADER = "authorization"


class UnreachableError(TrialyardError):
    """The manager did not answer. It may be restarting."""


class AccessError(TrialyardError):
    """The manager refused the token."""


class SupersededError(TrialyardError):
    """The stream was replaced, or its node is no longer a part of the cluster."""


_CODES = {
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    InfeasibleError: grpc.StatusCode.FAILED_PRECONDITION,
    SupersededError: grpc.StatusCode.ABORTED,
}


def bearer(token: str) -> str:
    return f"Bearer {token}"


def same_secret(given: str | bytes, expected: str) -> bool:
    """In constant time."""
    raw = given.encode(errors="replace") if isinstance(given, str) else given
    return hmac.compare_digest(raw, expected.encode())


def code_of(error: TrialyardError) -> grpc.StatusCode:
    return _CODES.get(type(error), grpc.StatusCode.ABORTED)


def older_head(address: str) -> TrialyardError:
    return TrialyardError(
        f"The head at {address} runs an older trialyard, which lacks this call. Upgrade trialyard there and "
        "on the nodes, and start them again."
    )


def error_of(failure: grpc.RpcError, address: str) -> TrialyardError:
    code, details = failure.code(), failure.details() or ""
    for kind, its_code in _CODES.items():
        if code == its_code:
            return kind(details)
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return InvalidRequestError(f"The manager refused a message as too large: {details}")
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return older_head(address)
    if code == grpc.StatusCode.UNAUTHENTICATED:
        return AccessError(
            f"The cluster at {address} refused the token. Set TRIALYARD_TOKEN to the content of the file "
            "`token` in the head's TRIALYARD_HOME."
        )
    return UnreachableError(
        f"No trialyard head answers at {address} ({code.name}). Check the address, or start one with "
        "`trialyard start --head`."
    )
