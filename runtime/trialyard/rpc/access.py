"""How the token travels, and how errors cross the wire."""

import hmac
import os
import pwd

import grpc

from trialyard.model.errors import InfeasibleError, InvalidRequestError, TrialyardError

HEADER = "authorization"
USER_HEADER = "trialyard-user-bin"


class UnreachableError(TrialyardError):
    """The manager did not answer. It may be restarting."""


class AccessError(TrialyardError):
    """The manager refused the token."""


class RevokedError(AccessError):
    """Ends a call whose token was valid when it began."""


class ForbiddenError(AccessError):
    """The token is valid, but its user may not do this."""


class SupersededError(TrialyardError):
    """The stream was replaced, or its node is no longer a part of the cluster."""


_CODES = {
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    InfeasibleError: grpc.StatusCode.FAILED_PRECONDITION,
    SupersededError: grpc.StatusCode.ABORTED,
    ForbiddenError: grpc.StatusCode.PERMISSION_DENIED,
}


def bearer(token: str) -> str:
    return f"Bearer {token}"


def unix_user() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # The user of a container may have no name.
        return str(os.geteuid())


def same_secret(given: str | bytes, expected: str) -> bool:
    """In constant time."""
    raw = given.encode(errors="replace") if isinstance(given, str) else given
    return hmac.compare_digest(raw, expected.encode())


def code_of(error: TrialyardError) -> grpc.StatusCode:
    if isinstance(error, RevokedError):
        return grpc.StatusCode.UNAUTHENTICATED
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), grpc.StatusCode.ABORTED)


def older_head(address: str) -> TrialyardError:
    return TrialyardError(
        f"The head at {address} runs an older trialyard, which lacks this call. Upgrade trialyard there and "
        "on the nodes, and start them again. Or else this is not its manager's port."
    )


def error_of(failure: grpc.RpcError, address: str, has_tls: bool) -> TrialyardError:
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
            f"The cluster at {address} refused the token: it is missing, wrong or revoked. Get one from an "
            f"admin, and run `trialyard login {address}` or set TRIALYARD_TOKEN. The cluster's own is in the "
            "file `token` in the head's TRIALYARD_HOME."
        )
    # gRPC has no code for a failed handshake.
    if has_tls and any(word in details.lower() for word in ("tls", "ssl", "verif")):
        return UnreachableError(
            f"What answers at {address} is not the head that this token is for, so the token was not sent. "
            "Check the address. If the head has a new authority or no longer uses TLS, you need a new token."
        )
    # The port is open, but what listens there does not speak our protocol, as with TLS on one side only.
    is_open = code == grpc.StatusCode.UNAVAILABLE and "refused" not in details
    hint = " A head that uses TLS answers only to tokens that start with `tls~`."
    return UnreachableError(
        f"No trialyard head answers at {address} ({code.name}). Check the address, or start one with "
        f"`trialyard start --head`.{hint * (is_open and not has_tls)}"
    )
