"""Who a request comes from, and signing in.

A link's key only reads, and never a log or a file. Those, and every change, need a token: in a header, or
exchanged for a session's cookie by signing in.
"""

import time
from enum import Enum, auto
from typing import NamedTuple

from aiohttp import web

from trialyard.manager.permissions import Caller
from trialyard.manager.users import Users
from trialyard.model.errors import InvalidRequestError
from trialyard.rpc.access import AccessError, ForbiddenError
from trialyard.scheduler.state import Job

REFUSAL = (
    "This page needs a key. Open the link that `trialyard start` printed, which is also dashboard_url in "
    "`trialyard status --json`."
)
SESSION_SECONDS = 7 * 24 * 3600
_KEY_SECONDS = 400 * 24 * 3600
"""Browsers keep no cookie for longer."""


class Right(Enum):
    """What a route asks of its viewer. Each includes those above it."""

    NONE = auto()
    VIEW = auto()
    """Any key or token."""
    RESULTS = auto()
    """The key or the token of the job's owner, or of an admin."""
    OWN = auto()
    """The same, but signed in."""


class Viewer(NamedTuple):
    caller: Caller
    is_signed_in: bool

    def check(self, right: Right, job: Job) -> None:
        if right == Right.OWN and not self.is_signed_in:
            raise ForbiddenError(
                "Sign in as the job's owner, or as an admin, to see this or to change the job."
            )
        if right in (Right.RESULTS, Right.OWN):
            self.caller.check_owns(job)

    def may(self, right: Right, job: Job) -> bool:
        try:
            self.check(right, job)
        except ForbiddenError:
            return False
        return True


VIEWER, JOB = web.RequestKey("viewer", Viewer), web.RequestKey("job", Job)


class Sessions:
    def __init__(self, users: Users) -> None:
        self._users = users
        self._key_cookie, self._session_cookie = users.cookie_name, f"{users.cookie_name}-session"

    def viewer_of(self, request: web.Request) -> Viewer:
        """From the link, else from a bearer header, else from the cookies."""
        users, (scheme, _, bearer) = self._users, request.headers.get("Authorization", "").partition(" ")
        if "token" in request.query:
            # A link never signs in, even with a token. Another site could make the browser follow one.
            signed_in, given = None, request.query["token"]
        elif scheme.lower() == "bearer":
            signed_in, given = users.caller_with_whole_token(bearer.strip()), bearer.strip()
        else:
            # Not aiohttp's parser, which may stop at an odd cookie of another program on this host.
            pairs = (each.strip().partition("=") for each in request.headers.get("Cookie", "").split(";"))
            cookies = {name: value for name, _, value in pairs}
            signed_in = users.caller_in(cookies.get(self._session_cookie, ""), time.time())
            given = cookies.get(self._key_cookie, "")
        caller = signed_in or users.holder_of(given) or users.caller_with_whole_token(given)
        if not (caller and users.dashboard_key_of(caller)):
            raise AccessError(REFUSAL)
        return Viewer(caller, is_signed_in=bool(signed_in))

    def remember_link(self, request: web.Request, response: web.StreamResponse) -> None:
        if "token" in request.query:
            key = self._users.dashboard_key_of(request[VIEWER].caller)
            _set_cookie(request, response, self._key_cookie, key, _KEY_SECONDS)

    async def show(self, request: web.Request) -> web.Response:
        caller, is_signed_in = request[VIEWER]
        name = "the cluster's token" if caller.owner.has_cluster_token else caller.user
        return web.json_response({"name": name, "is_signed_in": is_signed_in})

    async def sign_in(self, request: web.Request) -> web.Response:
        token = str((await body_of(request)).get("token", "")).strip()
        if self._users.holder_of(token):
            raise InvalidRequestError("That is the key of a link, which only reads. Sign in with your token.")
        if not (caller := self._users.caller_with_whole_token(token)) or caller.job:
            raise InvalidRequestError("The cluster refused that token: it is wrong or revoked.")
        session = self._users.session_for(caller, int(time.time()) + SESSION_SECONDS)
        response = web.json_response({})
        _set_cookie(request, response, self._session_cookie, session, SESSION_SECONDS)
        return response

    async def sign_out(self, request: web.Request) -> web.Response:
        _set_cookie(request, response := web.json_response({}), self._session_cookie, "", 0)
        return response


def check_is_from_own_page(request: web.Request) -> None:
    """A browser sends our cookies with the requests of other sites too, if they are on the same host.

    But it says where each comes from. And it lets another site send JSON only after asking us, which is
    never answered with a yes.
    """
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    is_own = site == "same-origin" if site else origin is None or origin.partition("://")[2] == request.host
    if not is_own or request.content_type != "application/json":
        raise ForbiddenError("A change must come from the dashboard's own pages, as JSON.")


async def body_of(request: web.Request) -> dict[str, object]:
    try:
        return dict(await request.json())
    except (ValueError, TypeError, LookupError, RecursionError):
        raise InvalidRequestError("The request's body must be a JSON object.") from None


def _set_cookie(
    request: web.Request, response: web.StreamResponse, name: str, value: str, seconds: int
) -> None:
    response.set_cookie(name, value, max_age=seconds, httponly=True, samesite="Lax", secure=request.secure)
